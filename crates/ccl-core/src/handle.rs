//! A backend's handles of streams, events and graphs.

use std::ffi::c_void;

/// A backend's stream handle: a `CUstream`, a `hipStream_t`, or the CPU backend's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawStream(pub *mut c_void);

/// A backend's event handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawEvent(pub *mut c_void);

/// A backend's handle of a graph that is ready to launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct RawGraph(pub *mut c_void);

// SAFETY: a handle is only a name; `Device` requires that any thread may use it.
unsafe impl Send for RawStream {}
// SAFETY: as above.
unsafe impl Sync for RawStream {}
// SAFETY: as above.
unsafe impl Send for RawEvent {}
// SAFETY: as above.
unsafe impl Sync for RawEvent {}
// SAFETY: as above.
unsafe impl Send for RawGraph {}
// SAFETY: as above.
unsafe impl Sync for RawGraph {}

impl RawStream {
    /// The null stream. On a device with host memory it is the inline stream, whose work is done
    /// before the call returns. On a GPU it is the vendor's legacy default stream.
    pub const NULL: Self = Self(std::ptr::null_mut());
}
