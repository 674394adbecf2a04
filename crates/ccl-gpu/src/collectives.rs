//! Every operation, as calls of the vendor's library.

use std::any::Any;
use std::ffi::c_int;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ccl_core::{Call, Collectives, Error, ErrorKind, Op, OpKind, RawStream, Result, Span};
use smallvec::SmallVec;

use crate::Vendor;
use crate::device::PER_THREAD_STREAM;
use crate::gpu::{Gpu, log_failure, poll};
use crate::handle::{Handle, Owner};
use crate::nccl::{self, BYTES, ncclDataType_t, ncclMax, ncclRedOp_t};
use crate::sharing::PrivateCopy;

pub(crate) struct Communicator<V: Vendor> {
    pub owner: Owner<V>,
    pub end: End,
    /// No other rank may take the copy while this communicator uses its host id.
    _copy: Arc<OnceLock<PrivateCopy>>,
}

/// A rank's place in a communicator.
#[derive(Clone, Copy)]
pub(crate) struct End {
    rank: usize,
    world_size: usize,
}

// SAFETY: the library and our copies write only the parts of the output that `Op` names, and do so
// on the call's stream.
unsafe impl<V: Vendor> Collectives for Communicator<V> {
    fn admit(&self, calls: &[Call<'_>]) -> Result<()> {
        calls.iter().try_for_each(|call| self.sibling(call)?.admit_one(call))
    }

    unsafe fn enqueue(&self, calls: &[Call<'_>]) -> Result<()> {
        let mut handles = SmallVec::<[&Handle; 4]>::new();
        for call in calls {
            let handle = &*self.sibling(call)?.owner.handle;
            let address = |handle: &&Handle| std::ptr::from_ref(*handle);
            if let Err(index) = handles.binary_search_by_key(&address(&handle), address) {
                handles.insert(index, handle);
            }
        }
        let issue = |call: &Call<'_>| {
            let Self { owner, end, .. } = self.sibling(call)?;
            let queue = Queue { gpu: owner.gpu, handle: &owner.handle, stream: call.stream };
            // SAFETY: the caller vouches for the call, and this runs within `Handle::call`.
            unsafe { queue.issue(&call.op, *end) }
        };
        // The library pairs messages in order. Ranks agree on the order of their collectives, some
        // of which are made of messages, but not on how sends and receives fall between them.
        let grouped = || {
            let is_message = |call: &&Call<'_>| call.op.signature.kind.is_point_to_point();
            let collectives = calls.iter().filter(|call| !is_message(call));
            let mut ordered = collectives.chain(calls.iter().filter(is_message));
            let group = || ordered.try_fold(false, |busy, call| Ok(busy | issue(call)?));
            self.owner.handle.library.group(group)
        };
        Handle::call(&handles, || {
            self.owner.gpu.enter(|_| match calls {
                [call] if is_native(call.op.signature.kind) => issue(call),
                _ => grouped(),
            })
        })
    }

    fn close(&self) -> Result<()> {
        self.owner.close()
    }
}

impl<V: Vendor> Communicator<V> {
    pub fn new(
        owner: Owner<V>,
        copy: Arc<OnceLock<PrivateCopy>>,
        rank: usize,
        world_size: usize,
    ) -> Self {
        Self { owner, end: End { rank, world_size }, _copy: copy }
    }

    /// The communicator of `call`, if it can be in a group with this one.
    #[inline]
    fn sibling<'a>(&'a self, call: &Call<'a>) -> Result<&'a Self> {
        if std::ptr::addr_eq(call.comm, self) {
            return Ok(self);
        }
        let library = self.owner.handle.library;
        let other = (call.comm as &dyn Any).downcast_ref::<Self>();
        other.filter(|other| std::ptr::eq(other.owner.handle.library, library)).ok_or_else(|| {
            unsupported(format!(
                "a batch cannot span communicators that use different copies of {}; where ranks \
                 share a GPU, split them from one communicator",
                library.name
            ))
        })
    }

    /// Refuses what the library cannot do, before anything is queued.
    #[inline]
    fn admit_one(&self, call: &Call<'_>) -> Result<()> {
        let (op, handle) = (&call.op, &self.owner.handle);
        if op.tag != 0 {
            let name = handle.library.name;
            return Err(unsupported(format!("{op}: {name} matches messages by order; use tag 0")));
        }
        if call.stream == PER_THREAD_STREAM && handle.is_non_blocking() {
            return Err(unsupported(format!(
                "{op}: a non-blocking {} communicator cannot use the per-thread default stream; \
                 use another stream, or unset NCCL_COMM_BLOCKING",
                handle.library.name
            )));
        }
        Ok(())
    }
}

impl End {
    /// Exchanges a byte with every peer. The library connects a pair on its first message, and
    /// doing that later could wait for a kernel of a rank in the same context.
    pub fn connect_all<V: Vendor>(self, gpu: &Gpu<V>, handle: &Handle) -> Result<()> {
        let vendor = gpu.vendor;
        let queue = Queue { gpu, handle, stream: vendor.create_stream(0)? };
        let scratch = Span { ptr: gpu.scratch(), bytes: 2 };
        let exchange = |peer| {
            // SAFETY: the scratch memory is never freed, and this runs within `Handle::call`.
            unsafe { queue.exchange(scratch.part(0..1), scratch.part(1..2), peer) }
        };
        let mut peers = (0..self.world_size).filter(|&peer| peer != self.rank);
        let queued = Handle::call(&[handle], || {
            handle.library.group(|| peers.try_for_each(exchange).map(|()| false))
        });
        // SAFETY: the stream and the event are ours, and each is released after its last use.
        unsafe {
            let done = queued.and_then(|()| vendor.create_event(false)).and_then(|event| {
                let complete = || handle.health.check().and_then(|()| vendor.is_complete(event));
                let recorded = vendor.record_event(event, queue.stream);
                let done = recorded.and_then(|()| poll(Duration::MAX, complete));
                log_failure(vendor.destroy_event(event));
                done
            });
            log_failure(vendor.destroy_stream(queue.stream));
            done.map(drop)
        }
    }
}

/// Whether one call of the library does it, so that it needs no group.
fn is_native(kind: OpKind) -> bool {
    use OpKind::*;
    matches!(kind, AllReduce | Reduce | Broadcast | AllGather | ReduceScatter | Barrier)
}

/// Where an operation goes. Its methods are called within [`Handle::call`], with memory and a
/// stream that stay alive until the work is done.
struct Queue<'a, V: Vendor> {
    gpu: &'a Gpu<V>,
    handle: &'a Handle,
    stream: RawStream,
}

/// Calls the library on a [`Queue`]'s communicator and stream.
macro_rules! queue {
    ($queue:ident.$function:ident($($argument:expr),*)) => {{
        let Queue { handle, stream, .. } = *$queue;
        let function = handle.library.api.$function;
        // SAFETY: the contract of `Queue`; the counts are those of the spans.
        let status = unsafe { function($($argument,)* handle.raw(), stream) };
        handle.library.check(stringify!($function), status)
    }};
}

impl<V: Vendor> Queue<'_, V> {
    /// Queues `op`, and returns whether the library is still doing so. All but the native kinds
    /// need a group around them.
    #[inline]
    unsafe fn issue(&self, op: &Op<'_>, End { rank, world_size }: End) -> Result<bool> {
        let (kind, count, root) = (op.signature.kind, op.signature.count, op.signature.root);
        let (input, output) = (op.input.ptr.cast_const().cast(), op.output.ptr.cast());
        let sent_to = |peer| op.input.part(op.sent_to(rank, peer));
        let received_from = |peer| op.output.part(op.received_from(rank, peer));
        // SAFETY: the contract of `Queue`, for parts of the operation's own memory.
        let exchange = |peer| unsafe { self.exchange(sent_to(peer), received_from(peer), peer) };
        // SAFETY: as above.
        let keep_own_part = || unsafe { self.copy(sent_to(rank), received_from(rank)) };
        match kind {
            OpKind::Send | OpKind::Recv => exchange(root).map(|()| false),
            // One rank's reduction is a copy, and NCCL's own loses the tail of a long average.
            _ if world_size == 1 => keep_own_part().map(|()| false),
            OpKind::Barrier => {
                let byte = self.gpu.scratch().cast();
                queue!(self.ncclAllReduce(byte, byte, 1, BYTES, ncclMax))
            }
            _ if count == 0 && !kind.is_uneven() => Ok(false),
            OpKind::AllReduce => {
                let (dtype, reduce) = reduction(op)?;
                queue!(self.ncclAllReduce(input, output, count, dtype, reduce))
            }
            OpKind::Reduce => {
                let (dtype, reduce) = reduction(op)?;
                // A buffer that this rank does not use must still pass the library's pointer checks.
                let output = if rank == root { output } else { op.input.ptr.cast() };
                queue!(self.ncclReduce(input, output, count, dtype, reduce, root as c_int))
            }
            OpKind::ReduceScatter => {
                let (dtype, reduce) = reduction(op)?;
                queue!(self.ncclReduceScatter(input, output, count, dtype, reduce))
            }
            OpKind::Broadcast => {
                let input = if rank == root { input } else { output };
                queue!(self.ncclBroadcast(input, output, op.output.bytes, BYTES, root as c_int))
            }
            OpKind::AllGather => queue!(self.ncclAllGather(input, output, op.input.bytes, BYTES)),
            OpKind::ReduceScatterV => {
                let (dtype, reduce) = reduction(op)?;
                for (root, &count) in op.send_counts.iter().enumerate().filter(|(_, n)| **n > 0) {
                    let input = sent_to(root).ptr.cast();
                    let output = if rank == root { output } else { input };
                    queue!(self.ncclReduce(input, output, count, dtype, reduce, root as c_int))?;
                }
                Ok(false)
            }
            _ => {
                keep_own_part()?;
                (0..world_size).filter(|&peer| peer != rank).try_for_each(exchange)?;
                Ok(false)
            }
        }
    }

    /// Sends and receives within a group. Both sides skip what is empty.
    unsafe fn exchange(&self, send: Span, receive: Span, peer: usize) -> Result<()> {
        if send.bytes > 0 {
            queue!(self.ncclSend(send.ptr.cast(), send.bytes, BYTES, peer as c_int))?;
        }
        if receive.bytes > 0 {
            queue!(self.ncclRecv(receive.ptr.cast(), receive.bytes, BYTES, peer as c_int))?;
        }
        Ok(())
    }

    unsafe fn copy(&self, from: Span, to: Span) -> Result<()> {
        if to.bytes == 0 || from.ptr == to.ptr {
            return Ok(());
        }
        // SAFETY: the contract of `Queue`; a rank sends itself as much as it receives.
        self.gpu.enter(|vendor| unsafe { vendor.copy(from.ptr, to.ptr, to.bytes, self.stream) })
    }
}

#[inline]
fn reduction(op: &Op<'_>) -> Result<(ncclDataType_t, ncclRedOp_t)> {
    let mapped = op.signature.reduce.and_then(|reduce| nccl::reduction(op.signature.dtype, reduce));
    mapped.ok_or_else(|| Error::other(format!("{op} is not a reduction that the library has")))
}

#[cold]
fn unsupported(message: String) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}
