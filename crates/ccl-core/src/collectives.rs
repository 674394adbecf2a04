//! A backend's side of a communicator, and the calls that it receives.

use std::any::Any;
use std::fmt;
use std::num::NonZeroU32;
use std::ptr::NonNull;

use crate::call_site::{CallSite, at_site};
use crate::error::Result;
use crate::handle::RawStream;
use crate::op::{Op, Signature};
use crate::rendezvous::Rendezvous;
use crate::semaphore::{SemaphoreWait, Semaphores};
use crate::steps::Inboxes;
use crate::tuning::Path;

/// One rank's end of a communicator.
///
/// It watches the [`Health`](crate::Health) it was built with: once that fails, every wait ends
/// and all queued work drains, on a GPU after [`wait_until_told`](crate::Health::wait_until_told). A failure of queued work is recorded there before later work on the
/// stream begins. `ccl` keeps the deadlines, watches the other ranks and compares their calls, and
/// fails that `Health` when something is wrong. Dropping it leaves the communicator.
///
/// # Safety
///
/// An implementation writes only a call's output and residual, and touches its memory only in stream order.
pub unsafe trait Collectives: Any + Send + Sync {
    /// Refuses `calls` if it cannot do them, with `InvalidArgument` or `Unsupported`. That leaves
    /// the communicators as they were.
    fn admit(&self, _calls: &[Call<'_>]) -> Result<()> {
        Ok(())
    }

    /// Queues `calls`, which were admitted, each on its stream. The messages among them must make
    /// progress together. The first is on `self`; the others are on communicators of the same
    /// backend. On its stream a call ends after the earlier calls of its sequence (see below), even if
    /// it is empty. An error fails every communicator in `calls`.
    ///
    /// # Safety
    ///
    /// Each call is valid as [`Op`](crate::Op) describes, and its memory and stream stay alive
    /// until it is done. The caller orders a communicator's collectives, its sends to each peer
    /// and its receives from each peer: each is issued after the one before it, and runs after it
    /// too unless they are in one slice. Different such sequences may be issued concurrently.
    unsafe fn enqueue(&self, calls: &[Call<'_>]) -> Result<()>;

    /// Whether an even all-to-all may have the same memory as input and output.
    fn exchanges_in_place(&self) -> bool {
        false
    }

    /// Whether an all-reduce may have a [`norm`](crate::Op::norm). Otherwise the host does that part.
    fn takes_norms(&self) -> bool {
        false
    }

    /// Whether it compares every call with the peers' before it writes, and returns no data from a
    /// rank that has failed. `ccl` then need not.
    fn checks_calls(&self) -> bool {
        false
    }

    /// Whether a call has begun and is waiting for other ranks, if that can be told. It tells a rank
    /// whose stream has not come to a call from those that wait for it.
    fn is_waiting(&self) -> Option<bool> {
        None
    }

    /// The captured call that a graph is in just now, if any. It does not wait for the device.
    #[doc(hidden)]
    fn replay(&self) -> Option<Replay> {
        None
    }

    /// Takes the semaphores that [`Call::then_wait`] refers to, before the first call.
    #[doc(hidden)]
    fn map_semaphores(&self, _semaphores: Semaphores) {}

    /// Queues `wait` by itself.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of the device, and is not being captured.
    #[doc(hidden)]
    unsafe fn queue_wait(&self, _wait: SemaphoreWait, _stream: RawStream) -> Result<()> {
        Ok(())
    }

    /// Says where the memory of `op` lies in the windows, if that must be the same on all ranks: the
    /// number of a window and an offset in bytes, for the input and for the output.
    #[doc(hidden)]
    fn window_offsets(&self, _op: &Op<'_>) -> Option<[(usize, usize); 2]> {
        None
    }

    /// Which way such a call goes, if there are several.
    fn path(&self, _signature: &Signature) -> Option<Path> {
        None
    }

    /// The device memory that it keeps for its own work, in bytes.
    fn workspace_bytes(&self) -> usize {
        0
    }

    /// Allocates as [`Device::alloc`](crate::Device::alloc) does, for [`Device::free`](crate::Device::free), memory on which its calls can be
    /// faster. All ranks call it at once with one size. `None` on all if there is no such memory.
    fn alloc_window(&self, _bytes: usize) -> Result<Option<NonNull<u8>>> {
        Ok(None)
    }

    /// Gives each rank an inbox with halves of `bytes`, for as long as the communicator lives, if its device's
    /// kernels can write to the others'. All ranks call it at once, and get the same answer.
    #[doc(hidden)]
    fn open_inboxes(&self, _bytes: usize, _rendezvous: &mut Rendezvous) -> Result<Option<Inboxes>> {
        Ok(None)
    }

    /// The address at which its device's kernels can fail it, and then wait for the abort.
    #[doc(hidden)]
    fn alarm(&self) -> u64 {
        0
    }

    /// Tears the communicator down, with no call queued or to come. It returns within the timeout.
    fn close(&self) -> Result<()> {
        Ok(())
    }
}

/// An operation, with where it runs and where it came from.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The communicator.
    pub comm: &'a dyn Collectives,
    /// The stream, of the communicator's device.
    pub stream: RawStream,
    /// What to do.
    pub op: Op<'a>,
    /// Its place, from 0, among the communicator's collectives, or its messages to or from a peer.
    pub seq: u64,
    /// The user's line of source.
    pub site: CallSite,
    /// Set if the stream is being captured into a graph: a number below 2³¹ that no other call of
    /// the communicator has, for [`Collectives::replay`] to give back.
    #[doc(hidden)]
    pub ticket: Option<NonZeroU32>,
    /// What the stream must wait for after the call, if that can finish with wrong data.
    #[doc(hidden)]
    pub then_wait: Option<SemaphoreWait>,
}

impl<'a> Call<'a> {
    /// A call with these fields.
    #[inline]
    pub fn new(
        comm: &'a dyn Collectives,
        stream: RawStream,
        op: Op<'a>,
        seq: u64,
        site: impl Into<CallSite>,
    ) -> Self {
        Self { comm, stream, op, seq, site: site.into(), ticket: None, then_wait: None }
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stream, op, seq, site, .. } = self;
        write!(f, "#{seq}{} on {stream:?}: {op:?}", at_site(site))
    }
}

/// One stay of a graph in a captured call. Two looks that find equal values found it stuck there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replay {
    /// The call's [`ticket`](Call::ticket).
    pub ticket: NonZeroU32,
    /// Differs from stay to stay.
    pub visit: u64,
}
