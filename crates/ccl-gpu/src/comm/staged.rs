//! Operations that take several steps through the workspace: the library moves a bounded chunk for
//! each rank, and then a kernel folds the chunks in rank order, or copies put them in place.

use ccl_core::{Op, OpKind, Result, Span};

use crate::api::vendor::Vendor;
use crate::comm::handle::Handle;
use crate::comm::library_calls::{End, Queue, piece};
use crate::kernels::loaded::GpuKernels;
use crate::kernels::{NormArguments, PACK, float_index};

/// Up to here every rank folds a whole all-reduce, which saves a second exchange.
const SMALL: usize = 64 << 10;

/// `Fold` of local.cu.
#[repr(C)]
struct Fold {
    input: *mut u8,
    shards: *mut u8,
    output: *mut u8,
    bytes: usize,
    stride: usize,
    rank: u32,
    world: u32,
    op: u32,
}

/// `Rows` of local.cu.
#[repr(C)]
struct Rows {
    output: *mut u8,
    bytes: usize,
    norm: NormArguments,
}

/// An operation on its way. The methods are unsafe as `Collectives::enqueue` is, and are called in
/// the GPU's context.
pub(crate) struct Staged<'a, V: Vendor> {
    pub queue: Queue<'a, V>,
    pub kernels: &'a GpuKernels<V>,
    /// The communicators of the batch.
    pub handles: &'a [&'a Handle],
    pub op: &'a Op<'a>,
}

impl<V: Vendor> Staged<'_, V> {
    /// Any reduction of floats, with the bits of the ordered reduction.
    pub unsafe fn reduce(&self, staging: Span) -> Result<()> {
        let (op, End { rank, world_size, chunk }) = (self.op, self.queue.end);
        let is_shared_out =
            op.signature.kind == OpKind::AllReduce && op.input.bytes * world_size > SMALL;
        let share = op.input.bytes.div_ceil(world_size).next_multiple_of(PACK);
        // The bytes of every rank's input that `folder` folds.
        let shard = |folder: usize| match is_shared_out {
            true => piece(0..op.input.bytes, folder * share, share),
            false => op.sent_to(rank, folder),
        };
        let own = shard(rank);
        let output = if is_shared_out { op.output.part(own.clone()) } else { op.output };
        let longest = (0..world_size).map(|folder| shard(folder).len()).max().unwrap_or(0);
        let kernel =
            self.kernels.local_kernels()?.fold[float_index(op.signature.dtype).unwrap_or(0)];
        for at in (0..longest).step_by(chunk) {
            let input = op.input.part(piece(own.clone(), at, chunk));
            let inbox = |peer| staging.part(peer * chunk..peer * chunk + input.bytes);
            // SAFETY: the caller's promise, for parts of the operation and of the workspace.
            unsafe {
                self.exchange(|peer| (op.input.part(piece(shard(peer), at, chunk)), inbox(peer)))
            }?;
            let fold = Fold {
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
                unsafe { self.queue.gpu.launch(kernel, shape, fold, self.queue.stream) }?;
            }
        }
        if is_shared_out {
            // SAFETY: as above.
            unsafe { self.exchange(|peer| (output, op.output.part(shard(peer)))) }?;
        }
        Ok(())
    }

    /// An all-to-all in place. A peer that has two buffers sends the same chunks.
    pub unsafe fn swap(&self, staging: Span) -> Result<()> {
        let (op, end @ End { rank, chunk, .. }) = (self.op, self.queue.end);
        for at in (0..op.sent_to(rank, rank).len()).step_by(chunk) {
            let part = |peer| op.output.part(piece(op.sent_to(rank, peer), at, chunk));
            let inbox = |peer| staging.part(peer * chunk..peer * chunk + part(peer).bytes);
            // SAFETY: the caller's promise, for parts of the operation and of the workspace.
            unsafe {
                self.exchange(|peer| (part(peer), inbox(peer)))?;
                end.peers().try_for_each(|peer| self.queue.copy(inbox(peer), part(peer)))?;
            }
        }
        Ok(())
    }

    /// Turns the sums in the output into the result of the operation's norm, if it has one.
    pub unsafe fn norm(&self) -> Result<()> {
        let (gpu, output, norm) = (self.queue.gpu, self.op.output, NormArguments::of(self.op));
        if norm.row_bytes == 0 || output.bytes == 0 {
            return Ok(());
        }
        let kernel =
            self.kernels.local_kernels()?.norm[float_index(self.op.signature.dtype).unwrap_or(0)];
        let threads = norm.row_bytes.div_ceil(PACK).next_multiple_of(32).min(1024);
        let shape = ((output.bytes / norm.row_bytes).min(1 << 20), threads);
        let rows = Rows { output: output.ptr, bytes: output.bytes, norm };
        // SAFETY: the caller's promise.
        unsafe { gpu.launch(kernel, shape, rows, self.queue.stream) }
    }

    /// One group, in which each peer is sent the first of its `parts` and fills the second.
    unsafe fn exchange(&self, parts: impl Fn(usize) -> (Span, Span)) -> Result<()> {
        // SAFETY: the caller's promise, and this runs within `Handle::call`.
        let group = || unsafe { self.queue.exchange_with_peers(parts) }.map(|()| false);
        Handle::call(self.handles, || self.queue.handle.library.group(group))
    }
}
