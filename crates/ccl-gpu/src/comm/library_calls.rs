//! Turns each operation into calls of NCCL or RCCL.

use std::ffi::c_int;
use std::ops::Range;
use std::time::Duration;

use ccl_core::{Op, OpKind, RawStream, Result, Span};

use crate::api::nccl::{BYTES, ncclMax};
use crate::api::vendor::Vendor;
use crate::comm::handle::Handle;
use crate::comm::operator::Operator;
use crate::comm::setup::SetupStream;
use crate::runtime::gpu::Gpu;

/// A rank's number, and the sizes of its communicator.
#[derive(Clone, Copy)]
pub(crate) struct CommInfo {
    pub rank: usize,
    pub world_size: usize,
    /// The most bytes that the workspace can stage for one peer.
    pub chunk: usize,
}

impl CommInfo {
    /// Lists the other ranks.
    pub fn peers(self) -> impl Iterator<Item = usize> {
        (0..self.world_size).filter(move |&peer| peer != self.rank)
    }

    /// Exchanges a byte with every peer. The library connects a pair of ranks at their first send,
    /// and doing that later could wait for a kernel of a rank in the same context.
    pub fn connect_all<V: Vendor>(self, on: &SetupStream<V>, handle: &Handle) -> Result<()> {
        let calls = LibraryCalls { gpu: on.gpu, handle, info: self, stream: on.stream };
        let parts = |_| (on.gpu.scratch.part(0..1), on.gpu.scratch.part(1..2));
        // SAFETY: the scratch memory is never freed, and this runs within `Handle::call`.
        let group = || unsafe { calls.exchange_with_peers(parts) }.map(|()| false);
        Handle::call(&[handle], || handle.library.group(group))?;
        on.wait(&handle.health, Duration::MAX).map(drop)
    }
}

/// Returns whether the library has one call for this kind of operation, so that it needs no group.
#[inline]
pub(crate) fn is_native(kind: OpKind) -> bool {
    use OpKind::*;
    matches!(kind, AllReduce | Reduce | Broadcast | AllGather | ReduceScatter | Barrier)
}

/// Returns the `length` bytes that begin `at` bytes into `whole`, cut off at the end of `whole`.
pub(crate) fn piece(whole: Range<usize>, at: usize, length: usize) -> Range<usize> {
    (whole.start + at).min(whole.end)..(whole.start + at + length).min(whole.end)
}

/// Makes calls of the library on one communicator and stream. Its methods must be called within
/// [`Handle::call`], with memory and a stream that stay alive until the work is done.
pub(crate) struct LibraryCalls<'a, V: Vendor> {
    pub gpu: &'a Gpu<V>,
    pub handle: &'a Handle,
    pub info: CommInfo,
    pub stream: RawStream,
}

/// Calls a function of the library with the communicator and the stream of a [`LibraryCalls`].
macro_rules! library_call {
    ($calls:ident.$function:ident($($argument:expr),*)) => {{
        let LibraryCalls { handle, stream, .. } = *$calls;
        let function = handle.library.api.$function;
        // SAFETY: the contract of `LibraryCalls`; the counts are those of the spans.
        let status = unsafe { function($($argument,)* handle.raw(), stream) };
        handle.library.check(stringify!($function), status)
    }};
}

impl<V: Vendor> LibraryCalls<'_, V> {
    /// Queues `op`, and returns whether the library is still doing so. All but the native kinds
    /// need a group around them.
    #[inline]
    pub unsafe fn issue(&self, op: &Op<'_>) -> Result<bool> {
        let CommInfo { rank, world_size, chunk } = self.info;
        let (kind, count, root) = (op.signature.kind, op.signature.count, op.signature.root);
        let (input, output) = (op.input.ptr.cast_const().cast(), op.output.ptr.cast());
        let sent_to = |peer| op.input.part(op.sent_to(rank, peer));
        let received_from = |peer| op.output.part(op.received_from(rank, peer));
        // SAFETY: the contract of `LibraryCalls`, for parts of the operation's own memory.
        let exchange = |peer| unsafe { self.exchange(sent_to(peer), received_from(peer), peer) };
        // SAFETY: as above.
        let keep_own_part = || unsafe { self.copy(sent_to(rank), received_from(rank)) };
        match kind {
            OpKind::Send | OpKind::Recv => exchange(root).map(|()| false),
            // With one rank a reduction is a copy, and NCCL's own loses the tail of a long average.
            // So does its pre-multiplied sum, which therefore never gets here.
            _ if world_size == 1 => keep_own_part().map(|()| false),
            OpKind::Barrier => {
                let byte = self.gpu.scratch.ptr.cast();
                library_call!(self.ncclAllReduce(byte, byte, 1, BYTES, ncclMax))
            }
            _ if count == 0 && !kind.is_uneven() => Ok(false),
            OpKind::AllReduce => {
                let reduce = Operator::of(op, self.handle)?;
                library_call!(self.ncclAllReduce(input, output, count, reduce.dtype, reduce.raw))
            }
            // SAFETY: as above.
            OpKind::Reduce => unsafe { self.reduce(op, op.input, count, root) },
            OpKind::ReduceScatter => {
                let reduce = Operator::of(op, self.handle)?;
                library_call!(self.ncclReduceScatter(
                    input,
                    output,
                    count,
                    reduce.dtype,
                    reduce.raw
                ))
            }
            OpKind::Broadcast => {
                let input = if rank == root { input } else { output };
                let bytes = op.output.bytes;
                library_call!(self.ncclBroadcast(input, output, bytes, BYTES, root as c_int))
            }
            OpKind::AllGather => {
                library_call!(self.ncclAllGather(input, output, op.input.bytes, BYTES))
            }
            OpKind::ReduceScatterV => {
                for (root, &count) in op.send_counts.iter().enumerate().filter(|(_, n)| **n > 0) {
                    // SAFETY: as above.
                    unsafe { self.reduce(op, sent_to(root), count, root) }?;
                }
                Ok(false)
            }
            // A peer may be working in place, a chunk at a time, so all ranks send in chunks.
            OpKind::AllToAll => {
                keep_own_part()?;
                for at in (0..sent_to(rank).bytes).step_by(chunk) {
                    let cut = |whole: Span| whole.part(piece(0..whole.bytes, at, chunk));
                    let parts = |peer| (cut(sent_to(peer)), cut(received_from(peer)));
                    // SAFETY: as above.
                    unsafe { self.exchange_with_peers(parts) }?;
                }
                Ok(false)
            }
            _ => {
                keep_own_part()?;
                self.info.peers().try_for_each(exchange)?;
                Ok(false)
            }
        }
    }

    /// Reduces the `count` elements of `input`, a part of the input of `op`, into its output on
    /// `root`.
    #[inline]
    unsafe fn reduce(&self, op: &Op<'_>, input: Span, count: usize, root: usize) -> Result<bool> {
        let (reduce, input) = (Operator::of(op, self.handle)?, input.ptr.cast());
        // A buffer that this rank does not use must still pass the library's pointer checks.
        let output = if self.info.rank == root { op.output.ptr.cast() } else { input };
        library_call!(self.ncclReduce(
            input,
            output,
            count,
            reduce.dtype,
            reduce.raw,
            root as c_int
        ))
    }

    /// Within a group, sends each peer the first of its `parts` and receives the second.
    pub unsafe fn exchange_with_peers(&self, parts: impl Fn(usize) -> (Span, Span)) -> Result<()> {
        self.info.peers().try_for_each(|peer| {
            let (send, receive) = parts(peer);
            // SAFETY: the contract of `LibraryCalls`.
            unsafe { self.exchange(send, receive, peer) }
        })
    }

    /// Sends and receives within a group. Both sides skip what is empty.
    unsafe fn exchange(&self, send: Span, receive: Span, peer: usize) -> Result<()> {
        if send.bytes > 0 {
            library_call!(self.ncclSend(send.ptr.cast(), send.bytes, BYTES, peer as c_int))?;
        }
        if receive.bytes > 0 {
            library_call!(self.ncclRecv(receive.ptr.cast(), receive.bytes, BYTES, peer as c_int))?;
        }
        Ok(())
    }

    /// Queues a local copy, unless it is empty or in place.
    pub unsafe fn copy(&self, from: Span, to: Span) -> Result<()> {
        if to.bytes == 0 || from.ptr == to.ptr {
            return Ok(());
        }
        // SAFETY: the contract of `LibraryCalls`; a rank sends itself as much as it receives.
        self.gpu.enter(|vendor| unsafe { vendor.copy(from.ptr, to.ptr, to.bytes, self.stream) })
    }
}
