//! Algorithms that pass through the workspace, a chunk at a time. The library moves one chunk from
//! each rank, and then a kernel reduces the chunks in rank order, or copies put them in place.

use ccl_core::{Op, OpKind, Result, Span};

use crate::api::vendor::Vendor;
use crate::comm::handle::Handle;
use crate::comm::library_calls::{CommInfo, LibraryCalls, piece};
use crate::kernels::loaded::GpuKernels;
use crate::kernels::{NormArguments, PACK, float_index};

/// While all ranks' inputs together are within this size, every rank reduces the whole of an
/// all-reduce, which saves a second exchange.
const MAX_UNSHARDED_BYTES: usize = 64 << 10;

/// The host's side of `ReduceArguments` in local.cu.
#[repr(C)]
struct ReduceArguments {
    input: *mut u8,
    shards: *mut u8,
    output: *mut u8,
    bytes: usize,
    stride: usize,
    rank: u32,
    world: u32,
    op: u32,
}

/// The host's side of `RowArguments` in local.cu.
#[repr(C)]
struct RowArguments {
    output: *mut u8,
    bytes: usize,
    norm: NormArguments,
}

/// An operation that is being queued. The methods have the safety requirements of
/// `Collectives::enqueue`, and are called in the GPU's context.
pub(crate) struct Staged<'a, V: Vendor> {
    pub calls: LibraryCalls<'a, V>,
    pub kernels: &'a GpuKernels<V>,
    /// The communicators of the batch.
    pub handles: &'a [&'a Handle],
    pub op: &'a Op<'a>,
}

impl<V: Vendor> Staged<'_, V> {
    /// Queues any reduction of floats, with the bits of the ordered reduction.
    pub unsafe fn reduce(&self, staging: Span) -> Result<()> {
        let (op, CommInfo { rank, world_size, chunk }) = (self.op, self.calls.info);
        let is_sharded = op.signature.kind == OpKind::AllReduce
            && op.input.bytes * world_size > MAX_UNSHARDED_BYTES;
        let share = op.input.bytes.div_ceil(world_size).next_multiple_of(PACK);
        // The range of every rank's input that the rank `reducer` reduces.
        let shard = |reducer: usize| match is_sharded {
            true => piece(0..op.input.bytes, reducer * share, share),
            false => op.sent_to(rank, reducer),
        };
        let own = shard(rank);
        let output = if is_sharded { op.output.part(own.clone()) } else { op.output };
        let longest = (0..world_size).map(|reducer| shard(reducer).len()).max().unwrap_or(0);
        let kernel = self.kernels.local_kernels()?.ordered_reduce
            [float_index(op.signature.dtype).unwrap_or(0)];
        for at in (0..longest).step_by(chunk) {
            let input = op.input.part(piece(own.clone(), at, chunk));
            let received = |peer| staging.part(peer * chunk..peer * chunk + input.bytes);
            // SAFETY: the caller's promise, for parts of the operation and of the workspace.
            unsafe {
                self.exchange(|peer| (op.input.part(piece(shard(peer), at, chunk)), received(peer)))
            }?;
            let arguments = ReduceArguments {
                input: input.ptr,
                shards: staging.ptr,
                output: output.ptr.wrapping_add(at),
                bytes: input.bytes,
                stride: chunk,
                rank: rank as u32,
                world: world_size as u32,
                op: op.signature.reduce.map_or(0, |reduce| reduce as u32),
            };
            if input.bytes > 0 {
                let shape = (input.bytes.div_ceil(256 * PACK), 256);
                // SAFETY: as above.
                unsafe {
                    self.calls.gpu.vendor.launch(kernel, shape, arguments, self.calls.stream)
                }?;
            }
        }
        if is_sharded {
            // SAFETY: as above.
            unsafe { self.exchange(|peer| (output, op.output.part(shard(peer)))) }?;
        }
        Ok(())
    }

    /// Queues an all-to-all in place. A peer that works out of place sends the same chunks.
    pub unsafe fn all_to_all_in_place(&self, staging: Span) -> Result<()> {
        let (op, info @ CommInfo { rank, chunk, .. }) = (self.op, self.calls.info);
        for at in (0..op.sent_to(rank, rank).len()).step_by(chunk) {
            let part = |peer| op.output.part(piece(op.sent_to(rank, peer), at, chunk));
            let received = |peer| staging.part(peer * chunk..peer * chunk + part(peer).bytes);
            // SAFETY: the caller's promise, for parts of the operation and of the workspace.
            unsafe {
                self.exchange(|peer| (part(peer), received(peer)))?;
                info.peers().try_for_each(|peer| self.calls.copy(received(peer), part(peer)))?;
            }
        }
        Ok(())
    }

    /// Turns the sums in the output into the result of the operation's norm, if it has one.
    pub unsafe fn norm(&self) -> Result<()> {
        let (gpu, output, norm) = (self.calls.gpu, self.op.output, NormArguments::of(self.op));
        if norm.row_bytes == 0 || output.bytes == 0 {
            return Ok(());
        }
        let kernel =
            self.kernels.local_kernels()?.norm[float_index(self.op.signature.dtype).unwrap_or(0)];
        let threads = norm.row_bytes.div_ceil(PACK).next_multiple_of(32).min(1024);
        let shape = ((output.bytes / norm.row_bytes).min(1 << 20), threads);
        let rows = RowArguments { output: output.ptr, bytes: output.bytes, norm };
        // SAFETY: the caller's promise.
        unsafe { gpu.vendor.launch(kernel, shape, rows, self.calls.stream) }
    }

    /// Queues one group, which sends each peer the first of its `parts` and receives the second.
    unsafe fn exchange(&self, parts: impl Fn(usize) -> (Span, Span)) -> Result<()> {
        // SAFETY: the caller's promise, and this runs within `Handle::call`.
        let group = || unsafe { self.calls.exchange_with_peers(parts) }.map(|()| false);
        Handle::call(self.handles, || self.calls.handle.library.group(group))
    }
}
