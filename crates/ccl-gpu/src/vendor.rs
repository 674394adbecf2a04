//! What a GPU vendor supplies: library names and device calls, one for one and unchecked.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use ccl_core::{DeviceInfo, Error, ErrorKind, LibraryInfo, LinkKind, RawEvent, RawStream, Result};
use serde::{Deserialize, Serialize};

use crate::compiler::CompilerNames;
use crate::discovery::Search;

/// A vendor's device runtime.
///
/// Methods that take no ordinal act on the calling thread's current context. Callers of the unsafe
/// ones pass live handles and memory of that context, as the vendor's function requires.
///
/// # Safety
///
/// Each method does what the CUDA driver's function of that purpose does.
pub unsafe trait Vendor: Sized + Send + Sync + 'static {
    /// The name of the backend.
    const NAME: &str;
    /// Whose memory and streams the backend works on.
    const DEVICE_KIND: ccl_core::DeviceKind = ccl_core::DeviceKind::Other;
    /// The device runtime's library.
    const RUNTIME: Search;
    /// The collective library.
    const COLLECTIVES: Search;
    /// The run-time compiler.
    const COMPILER: CompilerNames;
    /// The variables that hide devices.
    const VISIBILITY: &[&str];
    /// The variable and value that give streams as many hardware queues as there can be.
    const MOST_QUEUES: (&str, &str);
    /// Whether our peer kernels are used without being asked for.
    const KERNELS_BY_DEFAULT: bool;

    /// The process's runtime, loaded on first use. It needs no device.
    fn get() -> Result<&'static Self>;
    /// Describes the runtime's library.
    fn library(&self) -> LibraryInfo;

    /// Starts the runtime and counts the visible devices, of which there may be none.
    fn device_count(&self) -> Result<usize>;
    /// Describes a device without making a context on it.
    fn device_info(&self, ordinal: c_int) -> Result<DeviceInfo>;
    /// Whether kernels of device `from` can address memory of device `to`.
    fn can_access(&self, from: c_int, to: c_int) -> Result<bool>;
    /// Lets kernels address the memory of device `peer`, if they cannot yet.
    fn enable_access(&self, peer: c_int) -> Result<()>;
    /// What a device offers to kernels.
    fn capacity(&self, ordinal: c_int) -> Result<Capacity>;
    /// What joins two devices, each given with its ordinal if it is visible.
    fn link(&self, from: (&DeviceInfo, c_int), to: (&DeviceInfo, Option<c_int>)) -> LinkKind;
    /// A device's primary context, which stays for the life of the process.
    fn primary_context(&self, ordinal: c_int) -> Result<Context>;
    /// The calling thread's context.
    fn current_context(&self) -> Result<Context>;
    /// The device of the calling thread's context, or 0 if it has none.
    fn current_ordinal(&self) -> Result<c_int>;
    /// Changes the calling thread's context.
    unsafe fn set_context(&self, context: Context) -> Result<()>;

    /// Allocates memory that can be exported. It may wait for the whole device.
    fn malloc(&self, bytes: usize) -> Result<*mut u8>;
    /// As [`malloc`](Self::malloc), and a running kernel sees what other devices write there.
    fn malloc_shared(&self, bytes: usize) -> Result<*mut u8> {
        self.malloc(bytes)
    }
    /// Allocates pinned host memory that kernels reach at the same address, uncached.
    fn malloc_host(&self, bytes: usize) -> Result<*mut u8>;
    /// Pins whole pages of host memory, and gives the address at which kernels reach them, uncached.
    unsafe fn register_host(&self, memory: *mut u8, bytes: usize) -> Result<*mut u8>;
    /// Undoes [`register_host`](Self::register_host). It waits for the whole device.
    unsafe fn unregister_host(&self, memory: *mut u8) -> Result<()>;
    /// Frees what [`malloc`](Self::malloc) gave. It waits for the whole device.
    unsafe fn free(&self, memory: *mut u8) -> Result<()>;
    /// Makes a pool for the stream-ordered allocator; an error where there is none to rely on.
    fn create_pool(&self, _properties: &PoolProperties) -> Result<Pool> {
        no_pools()
    }
    /// Sets how many unused bytes a pool keeps.
    unsafe fn set_pool_reserve(&self, _pool: Pool, _bytes: u64) -> Result<()> {
        no_pools()
    }
    /// Lets another device use a pool's memory.
    unsafe fn share_pool(&self, _pool: Pool, _access: &PoolAccess) -> Result<()> {
        no_pools()
    }
    /// Allocates in stream order.
    unsafe fn alloc_async(&self, _pool: Pool, _bytes: usize, _on: RawStream) -> Result<*mut u8> {
        no_pools()
    }
    /// Frees in stream order.
    unsafe fn free_async(&self, _memory: *mut u8, _stream: RawStream) -> Result<()> {
        no_pools()
    }
    /// Queues setting memory to zero.
    unsafe fn zero(&self, memory: *mut u8, bytes: usize, stream: RawStream) -> Result<()>;
    /// Queues setting `count` words of device memory, or of pinned host memory, to `value`.
    unsafe fn fill(&self, memory: *mut u8, value: u32, count: usize, on: RawStream) -> Result<()>;
    /// Queues a copy; either side may be host memory.
    unsafe fn copy(&self, from: *const u8, to: *mut u8, bytes: usize, on: RawStream) -> Result<()>;

    /// The least and the most urgent stream priority. Lower numbers are more urgent; 0 is normal.
    fn priority_range(&self) -> Result<(c_int, c_int)>;
    /// Makes a stream that does not wait for the default stream.
    fn create_stream(&self, priority: c_int) -> Result<RawStream>;
    /// Releases a stream.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;
    /// Waits for a stream, with no deadline.
    unsafe fn synchronize(&self, stream: RawStream) -> Result<()>;
    /// Queues a call of `function` with `data` on a thread of the runtime.
    unsafe fn call_host(&self, function: HostFn, data: *mut c_void, on: RawStream) -> Result<()>;
    /// Makes later work on `stream` wait until `word`, in registered memory, is at least `value`.
    unsafe fn wait_value(&self, _word: *mut u8, _value: u64, _stream: RawStream) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "streams cannot wait for a value"))
    }

    /// Makes an event. Only a timed one can be measured, and it may cost more.
    fn create_event(&self, timed: bool) -> Result<RawEvent>;
    /// Releases an event.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;
    /// Makes `event` stand for the work now on `stream`.
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()>;
    /// Makes later work on `stream` wait for `event`.
    unsafe fn queue_wait(&self, event: RawEvent, stream: RawStream) -> Result<()>;
    /// Whether `event` is complete.
    unsafe fn is_complete(&self, event: RawEvent) -> Result<bool>;
    /// The milliseconds between two complete, timed events.
    unsafe fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Result<f32>;

    /// Sets which captures forbid this thread's unsafe calls, and returns the mode before.
    fn swap_capture_mode(&self, mode: CaptureMode) -> Result<CaptureMode>;
    /// Whether `stream` is being captured.
    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool>;
    /// Begins to capture `stream`.
    unsafe fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Result<()>;
    /// Ends a capture, and readies its graph for launching.
    unsafe fn end_capture(&self, stream: RawStream) -> Result<Graph>;
    /// Gives the id of the capture that `stream` is in, and the graph that it is building.
    unsafe fn capture_info(&self, stream: RawStream) -> Result<(u64, GraphDefinition)>;
    /// Gives the nodes that the next work captured on `stream` will depend on.
    unsafe fn capture_dependencies(&self, stream: RawStream) -> Result<Vec<Node>>;
    /// Makes the next work captured on `stream` depend on `nodes` too.
    unsafe fn add_capture_dependencies(&self, stream: RawStream, nodes: &[Node]) -> Result<()>;
    /// Adds a node that depends on nothing, and waits for `event` at each launch.
    unsafe fn add_wait_node(&self, graph: GraphDefinition, event: RawEvent) -> Result<Node>;
    /// Adds a node that depends on nothing, and records `event` at each launch.
    unsafe fn add_record_node(&self, graph: GraphDefinition, event: RawEvent) -> Result<Node>;
    /// Makes `to` depend on `from`.
    unsafe fn add_edge(&self, graph: GraphDefinition, from: Node, to: Node) -> Result<()>;
    /// Undoes [`add_edge`](Self::add_edge).
    unsafe fn remove_edge(&self, graph: GraphDefinition, from: Node, to: Node) -> Result<()>;
    /// Queues a graph.
    unsafe fn launch_graph(&self, graph: Graph, stream: RawStream) -> Result<()>;
    /// Releases a graph.
    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()>;

    /// Names memory from [`malloc`](Self::malloc) for other processes.
    unsafe fn export_memory(&self, memory: *mut u8) -> Result<IpcHandle>;
    /// Maps what another process exported.
    unsafe fn import_memory(&self, handle: IpcHandle) -> Result<*mut u8>;
    /// Unmaps what [`import_memory`](Self::import_memory) gave.
    unsafe fn close_memory(&self, memory: *mut u8) -> Result<()>;

    /// The compiler's option for a device, if it does not target the current one by itself.
    fn target_option(&self, ordinal: c_int) -> Result<Option<String>>;
    /// Loads the compiler's output. It may wait for the whole device.
    unsafe fn load_module(&self, image: &[u8]) -> Result<Module>;
    /// Unloads a module.
    unsafe fn unload_module(&self, module: Module) -> Result<()>;
    /// Finds a kernel by its unmangled name.
    unsafe fn kernel(&self, module: Module, name: &CStr) -> Result<Kernel>;
    /// Queues a kernel, given a pointer to each of its arguments.
    unsafe fn launch(
        &self,
        kernel: Kernel,
        shape: Shape,
        arguments: &mut [*mut c_void],
        stream: RawStream,
    ) -> Result<()>;
}

fn no_pools<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Unsupported, "the runtime's memory pools are not used"))
}

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub *mut c_void);
        // SAFETY: a handle is only a name, which the vendors let any thread use.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}
    )*};
}
handles! {
    /// What a thread's device calls go to: a CUDA context, or a HIP ordinal.
    Context,
    /// A pool of the stream-ordered allocator.
    Pool,
    /// A graph that is ready to launch.
    Graph,
    /// The nodes and edges from which a [`Graph`] is made.
    GraphDefinition,
    /// A node of a graph.
    Node,
    /// Loaded device code.
    Module,
    /// A function of a module.
    Kernel
}

/// What a stream calls on the host.
pub type HostFn = unsafe extern "C" fn(*mut c_void);

/// Device memory as another process can name it.
pub type IpcHandle = [u8; 64];

/// Whose calls a capture forbids. The values are those of both vendors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct CaptureMode(pub c_int);

impl CaptureMode {
    /// Those of every thread that is not relaxed.
    pub const GLOBAL: Self = Self(0);
    /// Nobody's.
    pub const RELAXED: Self = Self(2);
}

/// What a device offers to kernels.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Capacity {
    /// Its multiprocessors, or compute units.
    pub processors: usize,
    /// Whether blocks can form clusters, as NVIDIA's can from compute capability 9.
    pub clusters: bool,
}

/// The size of a one-dimensional launch.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Blocks in the grid.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
}

pub use pool::{PoolAccess, PoolProperties};

/// The structs that describe pools, which CUDA and HIP lay out alike. The fields have HIP's names.
#[allow(missing_docs, nonstandard_style, reason = "the names are those of the headers")]
pub mod pool {
    use std::ffi::{c_int, c_void};

    crate::constants! {
        const hipMemAllocationTypePinned: c_int = 1;
        const hipMemHandleTypeNone: c_int = 0;
        const hipMemLocationTypeDevice: c_int = 1;
        const hipMemAccessFlagsProtReadWrite: c_int = 3;
    }
    crate::structs! {
        struct hipMemLocation { type_: c_int, id: c_int }
        struct hipMemAccessDesc { location: hipMemLocation, flags: c_int }
        /// Newer headers carve fields out of the padding, for which zero is the default.
        struct hipMemPoolProps {
            allocType: c_int,
            handleTypes: c_int,
            location: hipMemLocation,
            win32SecurityAttributes: *mut c_void,
            _padding: [u8; 64],
        }
    }
    pub type PoolAccess = hipMemAccessDesc;
    pub type PoolProperties = hipMemPoolProps;
}

impl PoolProperties {
    /// A pool of plain memory on a device.
    pub fn on(ordinal: c_int) -> Self {
        Self {
            allocType: pool::hipMemAllocationTypePinned,
            handleTypes: pool::hipMemHandleTypeNone,
            location: PoolAccess::by(ordinal).location,
            win32SecurityAttributes: null_mut(),
            _padding: [0; 64],
        }
    }
}

impl PoolAccess {
    /// Reading and writing by a device.
    pub fn by(ordinal: c_int) -> Self {
        let location = pool::hipMemLocation { type_: pool::hipMemLocationTypeDevice, id: ordinal };
        Self { location, flags: pool::hipMemAccessFlagsProtReadWrite }
    }
}

/// The error for a device call that returned `code`.
#[cold]
pub fn device_error(call: &str, runtime: &str, code: c_int, text: &str) -> Error {
    // Both vendors number running out of memory 2.
    let kind = if code == 2 { ErrorKind::OutOfMemory } else { ErrorKind::Vendor };
    Error::new(kind, format!("{call} failed with {runtime} error {code}: {text}")).with_code(code)
}

/// Describes a GPU from the buffers that its runtime filled.
pub fn describe_gpu(name: &[u8], uuid: [u8; 16], pci_bus_id: &[u8]) -> DeviceInfo {
    let mut info = DeviceInfo::gpu(crate::ffi::text_in(name), uuid);
    info.pci_bus_id = Some(crate::ffi::text_in(pci_bus_id).to_ascii_lowercase());
    info
}

/// Copies the list of nodes that a runtime has given.
///
/// # Safety
///
/// `first` is the start of `count` nodes, unless there are none.
pub unsafe fn copy_nodes((first, count): (*const Node, usize)) -> Vec<Node> {
    // SAFETY: the caller's promise.
    (0..count).map(|index| unsafe { first.add(index).read() }).collect()
}

/// Gives `call` a place for its result, as C functions want, and returns what it put there.
#[inline]
pub fn output<T>(mut place: T, call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    call(&mut place).map(|()| place)
}
