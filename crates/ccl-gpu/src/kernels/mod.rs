//! Our own kernels: their source, and compiling and loading them once for each GPU.

mod cache;

use std::ffi::CString;
use std::ptr::from_mut;
use std::sync::OnceLock;

use ccl_core::steps::{LINE, MAX_TOP_K, OPERANDS, SUMMARY_HEAD};
use ccl_core::{DType, Error, ErrorKind, Op, RawStream, ReduceOp, Result};

use crate::Vendor;
use crate::compiler::Compiler;
use crate::gpu::Gpu;
use crate::semaphores::WaitMethods;
use crate::vendor::{Kernel, Module, Shape};

/// What is compiled and loaded as one.
#[derive(Clone, Copy, Debug)]
pub enum Program {
    /// The kernels that touch no other rank's memory.
    Local,
    /// The steps of expert parallelism.
    Tokens,
    /// The collectives among at most `bound` ranks, which is one of [`BOUNDS`].
    Peer {
        /// The most ranks.
        bound: usize,
        /// Whether a row of a fused norm is spread over a cluster of blocks.
        clusters: bool,
    },
}

/// Loops over the ranks are unrolled, so few ranks get kernels of their own.
pub const BOUNDS: [usize; 3] = [2, 4, 8];

/// The most blocks of a two-shot kernel, its threads in each, and the most that one takes at once.
pub(crate) const MAX_BLOCKS: usize = 64;
pub(crate) const THREADS: usize = 512;
pub(crate) const TILE_BYTES: usize = 64 << 10;
/// The threads of a kernel that plans, or that moves rows of tokens.
pub(crate) const BLOCK: usize = 256;
/// The most threads of a push kernel.
pub(crate) const MAX_SLOTS: usize = 32 << 10;
/// What comes before the inboxes in a workspace.
pub(crate) const HEADER_BYTES: usize = 128 + 128 * MAX_BLOCKS + 4 * MAX_SLOTS;
/// Where a workspace has the word that lets kernels send.
pub(crate) const ALIVE_OFFSET: usize = 32;
/// The blocks in a cluster.
pub(crate) const CLUSTER: usize = 8;
/// The bytes that a thread moves at once.
pub(crate) const PACK: usize = 16;

/// The dtypes that have kernels, in the order of every list of them. Only the fold has f64.
const FLOATS: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];

impl Program {
    /// The whole text, for either vendor's compiler.
    pub fn source(self) -> String {
        let define = |(name, value): &(&str, usize)| format!("#define {name} {value}\n");
        let (constants, files): (&[_], &[_]) = match self {
            Self::Local => (
                &[
                    ("OP_PROD", ReduceOp::Prod as usize),
                    ("OP_MIN", ReduceOp::Min as usize),
                    ("OP_MAX", ReduceOp::Max as usize),
                    ("OP_AVG", ReduceOp::Avg as usize),
                ],
                &[include_str!("local.cu")],
            ),
            Self::Tokens => (
                &[
                    ("BLOCK", BLOCK),
                    ("LINE", LINE),
                    ("MAX_TOP_K", MAX_TOP_K),
                    ("OPERANDS", OPERANDS),
                    ("STEP_BYTES", size_of::<crate::steps::Arguments>()),
                    ("SUMMARY_HEAD", SUMMARY_HEAD),
                ],
                &[include_str!("tokens.cu"), include_str!("plan.cu"), include_str!("exchange.cu")],
            ),
            Self::Peer { bound, clusters } => (
                &[
                    ("BOUND", bound),
                    ("CLUSTER", if clusters { CLUSTER } else { 1 }),
                    ("MAX_BLOCKS", MAX_BLOCKS),
                    ("THREADS", THREADS),
                    ("TILE_BYTES", TILE_BYTES),
                    ("MAX_SLOTS", MAX_SLOTS),
                    ("HEADER_BYTES", HEADER_BYTES),
                ],
                &[include_str!("cluster.cu"), include_str!("peer.cu")],
            ),
        };
        let common =
            [include_str!("portable.cu"), include_str!("numbers.cu"), include_str!("norm.cu")];
        constants.iter().map(define).collect::<String>() + &common.concat() + &files.concat()
    }
}

/// The place of `dtype` in a list of kernels.
#[inline]
pub(crate) fn float_index(dtype: DType) -> Option<usize> {
    FLOATS.iter().position(|&float| float == dtype)
}

pub(crate) struct LocalKernels {
    pub fold: [Kernel; 4],
    pub norm: [Kernel; 3],
    pub wait: Kernel,
    fence: Kernel,
    mark: Kernel,
}

pub(crate) struct PeerKernels {
    pub push: [Kernel; 3],
    pub push_twice: [Kernel; 3],
    pub push_norm: [Kernel; 3],
    pub two_shot: [Kernel; 3],
    pub reduce_scatter: [Kernel; 3],
    pub all_gather: Kernel,
    pub all_gather_fenced: Kernel,
}

pub(crate) struct TokenKernels {
    pub cast: [Kernel; 3],
    pub cast_back: [Kernel; 3],
    pub route: [Kernel; 3],
    pub plan: Kernel,
    pub arrange: Kernel,
    pub pack: [Kernel; 3],
    pub unpack: Kernel,
    pub send_back: Kernel,
    pub sum: [Kernel; 3],
}

/// What a GPU has loaded, for good, or why it cannot.
#[derive(Default)]
pub(crate) struct Loaded {
    local: OnceLock<Result<LocalKernels>>,
    tokens: OnceLock<Result<TokenKernels>>,
    peer: [[OnceLock<Result<PeerKernels>>; 2]; BOUNDS.len()],
    pub wait_methods: OnceLock<WaitMethods>,
}

/// `Norm` of norm.cu. All zeros is no norm.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct NormArguments {
    residual: usize,
    weight: usize,
    pub row_bytes: usize,
    columns: f32,
    epsilon: f32,
}

impl NormArguments {
    #[inline]
    pub fn of(op: &Op<'_>) -> Self {
        op.norm.map_or_else(Self::default, |norm| Self {
            residual: norm.residual.ptr.addr(),
            weight: norm.weight.ptr.addr(),
            row_bytes: norm.weight.bytes,
            columns: (norm.weight.bytes / op.signature.dtype.size()) as f32,
            epsilon: norm.epsilon,
        })
    }
}

/// Loading takes seconds the first time, and may wait for the whole device.
impl<V: Vendor> Gpu<V> {
    pub fn local_kernels(&self) -> Result<&LocalKernels> {
        let load = || {
            let module = self.load(Program::Local)?;
            Ok(LocalKernels {
                fold: self.family(module, "fold")?,
                norm: self.family(module, "norm")?,
                wait: self.kernel(module, "wait_for_semaphore".into())?,
                fence: self.kernel(module, "fence".into())?,
                mark: self.kernel(module, "mark".into())?,
            })
        };
        self.loaded.local.get_or_init(load).as_ref().map_err(Error::clone)
    }

    pub fn token_kernels(&self) -> Result<&TokenKernels> {
        let load = || {
            let module = self.load(Program::Tokens)?;
            Ok(TokenKernels {
                cast: self.family(module, "cast")?,
                cast_back: self.family(module, "cast_back")?,
                route: self.family(module, "route")?,
                plan: self.kernel(module, "plan".into())?,
                arrange: self.kernel(module, "arrange".into())?,
                pack: self.family(module, "pack")?,
                unpack: self.kernel(module, "unpack".into())?,
                send_back: self.kernel(module, "send_back".into())?,
                sum: self.family(module, "sum")?,
            })
        };
        let logged = || {
            let tested = load().and_then(|it| crate::steps::self_test::run(self, &it).map(|()| it));
            tested.inspect_err(|why| tracing::warn!("experts' tokens pass through the host: {why}"))
        };
        self.loaded.tokens.get_or_init(logged).as_ref().map_err(Error::clone)
    }

    /// The kernels for `BOUNDS[size]` ranks.
    pub fn peer_kernels(&self, size: usize, clusters: bool) -> Result<&PeerKernels> {
        let load = || {
            let module = self.load(Program::Peer { bound: BOUNDS[size], clusters })?;
            Ok(PeerKernels {
                push: self.family(module, "push")?,
                push_twice: self.family(module, "push_twice")?,
                push_norm: self.family(module, "push_norm")?,
                two_shot: self.family(module, "two_shot")?,
                reduce_scatter: self.family(module, "reduce_scatter")?,
                all_gather: self.kernel(module, "all_gather".into())?,
                all_gather_fenced: self.kernel(module, "all_gather_fenced".into())?,
            })
        };
        let place = &self.loaded.peer[size][usize::from(clusters)];
        place.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// Loads all that a communicator and its splits may need, where loading later could wait for a
    /// rank in the same context. `ranks` is its size, if it may use the peer path.
    pub fn load_ahead(&self, ranks: Option<usize>, clusters: bool) {
        // Whoever needs the kernels gets the error.
        let _ = self.local_kernels().and_then(|_| self.token_kernels());
        for size in (0..BOUNDS.len()).filter(|&size| ranks > Some(BOUNDS[size] / 2)) {
            let _ = self.peer_kernels(size, clusters);
        }
    }

    /// Queues a write to a word of pinned memory, by a kernel if one is loaded. CUDA's own fill is
    /// several times slower, and can be held up by the fills of other graphs.
    ///
    /// # Safety
    ///
    /// The word and `stream` stay alive until it is done.
    pub unsafe fn mark(&self, word: *mut u8, value: u32, stream: RawStream) -> Result<()> {
        #[repr(C)]
        struct Mark(*mut u8, u32);
        let is_trusted = self.loaded.wait_methods.get().is_none_or(|methods| methods.kernel);
        // SAFETY: the caller's promise, and the struct is that of local.cu.
        self.enter(|vendor| unsafe {
            match self.loaded.local.get().filter(|_| is_trusted) {
                Some(Ok(kernels)) => self.launch(kernels.mark, (1, 1), Mark(word, value), stream),
                _ => vendor.fill(word, value, 1, stream),
            }
        })
    }

    /// Queues a release and acquire fence at system scope. The thread is in the GPU's context.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn fence(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise, and the kernel ignores its argument.
        unsafe { self.launch(self.local_kernels()?.fence, (1, 1), 0_u32, stream) }
    }

    /// Queues `kernel`. The thread is in the GPU's context.
    ///
    /// # Safety
    ///
    /// `argument` is the kernel's one parameter, and the memory that it names and `stream` stay
    /// alive until the kernel is done.
    #[inline]
    pub unsafe fn launch<T>(
        &self,
        kernel: Kernel,
        (blocks, threads): (usize, usize),
        mut argument: T,
        stream: RawStream,
    ) -> Result<()> {
        let shape = Shape { blocks: blocks as u32, threads: threads as u32, shared_bytes: 0 };
        // SAFETY: the caller's promise; the runtime copies the argument before it returns.
        unsafe { self.vendor.launch(kernel, shape, &mut [from_mut(&mut argument).cast()], stream) }
    }

    fn load(&self, program: Program) -> Result<Module> {
        let module = self.relaxed(|vendor| {
            let (compiler, source) = (Compiler::load(&V::COMPILER)?, program.source());
            let options = Vec::from_iter(vendor.target_option(self.ordinal)?);
            let (identity, target) = (format!("{:?}", compiler.info()), options.concat());
            // hiprtc picks the target by itself, so the card's name stands for it.
            let entry = cache::Entry::new(&[&source, &identity, &target, &self.info.name]);
            // SAFETY: the image is the compiler's output, or has that output's checksum.
            let load = |image: &[u8]| unsafe { vendor.load_module(image) };
            if let Some(module) = entry.read().and_then(|image| load(&image).ok()) {
                return Ok(module);
            }
            let image = compiler.compile(&source, &options)?;
            load(&image).inspect(|_| entry.write(&image))
        });
        module.map_err(|cause| {
            Error::new(ErrorKind::Unsupported, format!("ccl's kernels cannot be built: {cause}"))
        })
    }

    /// The kernel `name` for each of the first `N` float types.
    fn family<const N: usize>(&self, module: Module, name: &str) -> Result<[Kernel; N]> {
        let mut kernels = [Kernel(std::ptr::null_mut()); N];
        for (kernel, dtype) in kernels.iter_mut().zip(FLOATS) {
            *kernel = self.kernel(module, format!("{name}_{dtype}"))?;
        }
        Ok(kernels)
    }

    /// Looking a kernel up also loads it, where the runtime would put that off until its launch.
    fn kernel(&self, module: Module, name: String) -> Result<Kernel> {
        let name = CString::new(name).map_err(Error::other)?;
        // SAFETY: a module is never unloaded.
        self.relaxed(|vendor| unsafe { vendor.kernel(module, &name) })
    }
}
