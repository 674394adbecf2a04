//! Borrowed streams by handle, for front ends whose callers pass a handle with each call.

use std::ffi::c_void;
use std::sync::Mutex;

use ccl_core::sync::lock;

use super::Stream;
use crate::Device;

/// More than PyTorch's pools hold.
const MAX_KNOWN: usize = 256;

/// The streams of recent calls. Calls on two [`Stream`]s are ordered by a wait even if both have one
/// handle, so each handle is wrapped once.
pub struct KnownStreams {
    device: Device,
    newest_first: Mutex<Vec<Stream>>,
}

impl KnownStreams {
    /// None yet, on `device`.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), newest_first: Mutex::default() }
    }

    /// The device that they are on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The stream with this handle.
    ///
    /// # Safety
    ///
    /// As for [`Stream::from_raw`]. What is remembered is used only when `raw` is passed again.
    pub unsafe fn get(&self, raw: *mut c_void) -> Stream {
        let mut streams = lock(&self.newest_first);
        if let Some(known) = streams.iter().find(|stream| stream.as_raw() == raw) {
            return known.clone();
        }
        streams.truncate(MAX_KNOWN - 1);
        // SAFETY: the caller's promise.
        streams.insert(0, unsafe { Stream::from_raw(&self.device, raw) });
        streams[0].clone()
    }
}
