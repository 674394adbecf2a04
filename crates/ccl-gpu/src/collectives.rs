//! A communicator, and which way each of its calls goes.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use ccl_core::steps::Inboxes;
use ccl_core::{
    Call, Collectives, Error, ErrorKind, Op, OpKind, Path, RawStream, Rendezvous, Replay, Result,
    Signature, Span,
};
use smallvec::SmallVec;

use crate::device::PER_THREAD_STREAM;
use crate::exit::Visit;
use crate::handle::{Handle, Owner};
use crate::kernels::float_index;
use crate::nccl::{Nccl, ncclComm_t};
use crate::peer::Peers;
use crate::queue::{End, Queue, is_native};
use crate::sharing::PrivateCopy;
use crate::staged::Staged;
use crate::{Vendor, window};

pub(crate) struct Communicator<V: Vendor> {
    pub owner: Owner<V>,
    pub end: End,
    /// The same on all ranks, and different for every communicator.
    pub id: u64,
    pub reproducible: bool,
    pub unordered_graphs: bool,
    /// Whether every rank has the norm's kernel.
    pub takes_norms: bool,
    /// Whether any rank shares its context with another.
    pub crowded: bool,
    pub peers: Option<Peers>,
    /// Part of the workspace, which the handle keeps.
    pub staging: Span,
    pub workspace_bytes: usize,
    /// No other rank may take the copy while this communicator uses its host id.
    pub _copy: Arc<OnceLock<PrivateCopy>>,
}

/// The library and the handle behind a communicator of `V`, for measuring what `ccl` adds to a call.
/// The handle is freed when the communicator fails.
pub fn bare<V: Vendor>(comm: &dyn Collectives) -> Option<(&'static Nccl, ncclComm_t)> {
    let handle = &(comm as &dyn Any).downcast_ref::<Communicator<V>>()?.owner.handle;
    Some((&handle.library.api, handle.raw()))
}

/// How a call is done. Only between `Swap` and `Library` may ranks differ.
pub(crate) enum Route<'a> {
    Peer(&'a Peers),
    Fold,
    Swap,
    Library,
}

/// Something for each call of a batch. Up to 16 need no allocation.
pub(crate) type List<T> = SmallVec<[T; 16]>;

// SAFETY: the library, our kernels and our copies write only the parts of the output and residual
// that `Op` names, and do so on the call's stream.
unsafe impl<V: Vendor> Collectives for Communicator<V> {
    fn admit(&self, calls: &[Call<'_>]) -> Result<()> {
        calls.iter().try_for_each(|call| self.sibling(call)?.admit_one(call))
    }

    unsafe fn enqueue(&self, calls: &[Call<'_>]) -> Result<()> {
        if let [call] = calls {
            let handles = [self.handle_for(call)?];
            // SAFETY: the caller's promise.
            let queued = self.owner.gpu.enter(|_| unsafe {
                if self.is_one_library_call(call) {
                    Handle::call(&handles, || self.queue(call.stream).issue(&call.op))
                } else {
                    self.issue(call, &handles)
                }
            });
            return queued.map_err(|error| Handle::fail_queueing(&handles, error));
        }
        let mut handles =
            calls.iter().map(|call| self.handle_for(call)).collect::<Result<List<_>>>()?;
        handles.sort_unstable_by_key(|&handle| &raw const *handle);
        handles.dedup_by_key(|handle| &raw const **handle);
        // SAFETY: the caller's promise.
        let queued = self.owner.gpu.enter(|_| unsafe { self.issue_batch(calls, &handles) });
        queued.map_err(|error| Handle::fail(&handles, error))
    }

    fn exchanges_in_place(&self) -> bool {
        true
    }

    fn takes_norms(&self) -> bool {
        self.takes_norms
    }

    fn replay(&self) -> Option<Replay> {
        let _visit = Visit::begin().ok()?;
        self.owner.handle.signals.replay()
    }

    fn path(&self, signature: &Signature) -> Option<Path> {
        let is_ours = self.peers.as_ref().is_some_and(|peers| peers.takes(signature));
        Some(if is_ours { Path::Peer } else { Path::Vendor })
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn alloc_window(&self, bytes: usize) -> Result<Option<NonNull<u8>>> {
        // Registering waits for the whole device, and is of no use over sockets.
        if self.crowded {
            return Ok(None);
        }
        window::alloc(self.owner.gpu, &self.owner.handle, bytes)
    }

    fn open_inboxes(&self, bytes: usize, rendezvous: &mut Rendezvous) -> Result<Option<Inboxes>> {
        self.make_inboxes(bytes, rendezvous)
    }

    fn alarm(&self) -> u64 {
        self.owner.handle.signals.address() as u64
    }

    fn close(&self) -> Result<()> {
        self.owner.close()
    }
}

impl<V: Vendor> Communicator<V> {
    /// The communicator of `call`, if it can be in a group with this one.
    #[inline]
    pub fn sibling<'a>(&'a self, call: &Call<'a>) -> Result<&'a Self> {
        if std::ptr::addr_eq(call.comm, self) { Ok(self) } else { self.other_sibling(call) }
    }

    #[inline(never)]
    fn other_sibling<'a>(&self, call: &Call<'a>) -> Result<&'a Self> {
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

    /// The handle that `call` is about to be queued with.
    #[inline]
    fn handle_for<'a>(&'a self, call: &Call<'a>) -> Result<&'a Handle> {
        let handle = &self.sibling(call)?.owner.handle;
        if call.ticket.is_some() {
            handle.note_capture();
        }
        Ok(handle)
    }

    /// Refuses what the library cannot do, before anything is queued.
    #[inline]
    fn admit_one(&self, call: &Call<'_>) -> Result<()> {
        let (op, handle) = (&call.op, &self.owner.handle);
        if op.tag != 0 && op.signature.kind.is_point_to_point() {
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

    #[inline]
    fn route(&self, op: &Op<'_>) -> Route<'_> {
        let Signature { kind, dtype, reduce, .. } = op.signature;
        match &self.peers {
            Some(peers) if peers.takes(&op.signature) => Route::Peer(peers),
            _ if self.end.world_size == 1 => Route::Library,
            // The library's reductions of integers are exact already.
            _ if self.reproducible && reduce.is_some() && float_index(dtype).is_some() => {
                Route::Fold
            }
            _ if kind == OpKind::AllToAll && op.input.overlaps(op.output) => Route::Swap,
            _ => Route::Library,
        }
    }

    /// Whether nothing has to be queued around the library's own call for it.
    #[inline]
    fn is_one_library_call(&self, Call { op, ticket, .. }: &Call<'_>) -> bool {
        is_native(op.signature.kind)
            && ticket.is_none()
            && op.norm.is_none()
            && matches!(self.route(op), Route::Library)
    }

    /// Our kernels share one workspace, so a graph that nobody orders does without them.
    #[inline]
    pub fn route_of(&self, call: &Call<'_>) -> Route<'_> {
        match self.route(&call.op) {
            Route::Peer(_) if self.unordered_graphs && call.ticket.is_some() => Route::Library,
            route => route,
        }
    }

    #[inline]
    fn queue(&self, stream: RawStream) -> Queue<'_, V> {
        Queue { gpu: self.owner.gpu, handle: &self.owner.handle, end: self.end, stream }
    }

    /// Queues one call, in as many steps as it takes. The thread is in the GPU's context.
    #[inline(never)]
    pub unsafe fn issue(&self, call: &Call<'_>, handles: &[&Handle]) -> Result<()> {
        let (gpu, op, stream) = (self.owner.gpu, &call.op, call.stream);
        let staged = Staged { queue: self.queue(stream), handles, op };
        let (calls, mut is_normed) = (std::slice::from_ref(call), false);
        // SAFETY: the caller vouches for the call, and orders it after the one before.
        unsafe {
            match self.route_of(call) {
                Route::Peer(peers) => Handle::call(handles, || {
                    is_normed = peers.issue(gpu, op, call.ticket.map_or(0, u32::from), stream)?;
                    Ok(false)
                }),
                Route::Fold => self.showing_tickets(calls, || staged.reduce(self.staging)),
                Route::Swap => self.showing_tickets(calls, || staged.swap(self.staging)),
                Route::Library => self.issue_together(calls, handles),
            }?;
            if is_normed { Ok(()) } else { staged.norm() }
        }
    }

    /// Hands `calls` to the library, so that they make progress together. The thread is in the
    /// GPU's context.
    #[inline]
    pub unsafe fn issue_together(&self, calls: &[Call<'_>], handles: &[&Handle]) -> Result<()> {
        // SAFETY: the caller vouches for the call, and this runs within `Handle::call`.
        let issue =
            |call: &Call<'_>| unsafe { self.sibling(call)?.queue(call.stream).issue(&call.op) };
        let group = || calls.iter().try_fold(false, |busy, call| Ok(busy | issue(call)?));
        let queue = || match calls {
            [call] if is_native(call.op.signature.kind) => issue(call),
            _ => self.owner.handle.library.group(group),
        };
        // SAFETY: as above.
        unsafe { self.showing_tickets(calls, || Handle::call(handles, queue)) }
    }

    /// Runs `queue`, and makes a graph show the tickets of `calls` while it is in that work.
    #[inline]
    unsafe fn showing_tickets(
        &self,
        calls: &[Call<'_>],
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let show = |is_in: bool| {
            // Of a communicator's tickets, the first is written last.
            calls.iter().rev().try_for_each(|call| {
                let Some(ticket) = call.ticket else { return Ok(()) };
                let Self { owner: Owner { gpu, handle, .. }, end, .. } = self.sibling(call)?;
                if end.world_size == 1 {
                    return Ok(());
                }
                let word = handle.signals.ticket(call.op.signature.kind.is_point_to_point());
                let value = if is_in { ticket.get() } else { 0 };
                // SAFETY: a captured communicator's word is kept for good, and the stream is live.
                unsafe { gpu.mark(word, value, call.stream) }
            })
        };
        show(true).and_then(|()| queue()).and_then(|()| show(false))
    }
}

#[cold]
fn unsupported(message: String) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}
