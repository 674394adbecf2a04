//! A backend, and the communicators that it makes.

use std::any::Any;
use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::steps::Inboxes;
use crate::{
    Call, DType, Device, Op, Path, RawStream, ReduceOp, Rendezvous, Result, SemaphoreWait,
    Semaphores, Signature, Tuning,
};

/// A way to run collectives: the CPU, NCCL, RCCL, or one written elsewhere.
///
/// # Safety
///
/// What [`connect`](Self::connect) gives works on the memory and the streams of the devices that
/// [`open`](Self::open) gives. `ccl` tells backends apart by [`name`](Self::name) alone, so those
/// of one name, the built-in ones included, must accept each other's memory, streams and events.
pub unsafe trait Backend: Send + Sync {
    /// The name that users select it by, in lower case.
    fn name(&self) -> &str;

    /// How many devices are visible, at least one; otherwise why the backend cannot work here and
    /// what to do about it. It loads libraries as needed, and never panics.
    fn device_count(&self) -> Result<usize>;

    /// The ordinal of the device that the calling thread has selected. It needs no collective
    /// library, and fails if no device is visible.
    fn current_ordinal(&self) -> Result<usize> {
        Ok(0)
    }

    /// Whether its driver is installed but does not start, so that devices may be there unseen.
    #[doc(hidden)]
    fn has_broken_driver(&self) -> bool {
        false
    }

    /// Sets what the driver reads as it starts, as soon as ranks may be going to share a device.
    /// It must do no harm if they do not, and loads nothing.
    #[doc(hidden)]
    fn prepare_driver_for_sharing(&self) {}

    /// Readies the process for ranks that share a device. Where that is asked for, it is called
    /// before they connect. Other threads may be running.
    fn prepare_sharing(&self) {}

    /// Opens a device. An ordinal out of range is an error that gives the count.
    fn open(&self, ordinal: usize) -> Result<Arc<dyn Device>>;

    /// Makes this rank's end of a communicator, on a device that [`open`](Self::open) gave. Every
    /// rank calls it. It returns by the deadline of `rendezvous`, and soon after any rank fails.
    /// `ccl` then warms the communicator up with an all-reduce of f32 for its maximum, and a barrier.
    fn connect(
        &self,
        device: &Arc<dyn Device>,
        setup: &Setup,
        rendezvous: &mut Rendezvous,
    ) -> Result<Arc<dyn Collectives>>;

    /// Each library that the backend loads, or why it cannot be loaded. It needs no device.
    fn libraries(&self) -> Vec<Result<LibraryInfo>> {
        Vec::new()
    }

    /// What the vendor's library is given to reduce `dtype` with `op`, or with no `op` to move it.
    /// `None` if there is no such library, or if the dtype does not support `op`.
    fn mapping(&self, _dtype: DType, _op: Option<ReduceOp>) -> Option<Mapping> {
        None
    }
}

/// A shared library in use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LibraryInfo {
    /// What its vendor calls it.
    pub name: String,
    /// The file that was loaded.
    pub path: PathBuf,
    /// The version that it reports.
    pub version: String,
    /// The optional features that it lacks.
    pub missing: Vec<MissingFeature>,
}

/// What a library is too old to have.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MissingFeature {
    /// What cannot be done without it.
    pub feature: String,
    /// The version that brings it.
    pub since: String,
}

/// A dtype and an operator, by the names of the vendor's constants.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mapping {
    /// The vendor's dtype.
    pub dtype: String,
    /// The vendor's operator, in a reduction.
    pub op: Option<String>,
}

/// What the user chose for a communicator.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Setup {
    /// What messages call the communicator.
    pub name: String,
    /// Whether several ranks may use one GPU.
    pub share_devices: bool,
    /// How a GPU communicator does its calls.
    pub tuning: Tuning,
    /// The address to listen on, if peers have to connect to this rank. `None` is loopback.
    pub listen: Option<IpAddr>,
    /// The address to give those peers, where it is not the one listened on.
    pub advertise: Option<IpAddr>,
    /// What those peers must prove that they know.
    pub secret: Option<String>,
}

/// Leaves out the secret.
impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Setup")
            .field("name", &self.name)
            .field("share_devices", &self.share_devices)
            .field("tuning", &self.tuning)
            .field("listen", &self.listen)
            .field("advertise", &self.advertise)
            .finish_non_exhaustive()
    }
}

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

    /// Allocates as [`Device::alloc`] does, for [`Device::free`], memory on which its calls can be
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

/// One stay of a graph in a captured call. Two looks that find equal values found it stuck there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replay {
    /// The call's [`ticket`](Call::ticket).
    pub ticket: NonZeroU32,
    /// Differs from stay to stay.
    pub visit: u64,
}
