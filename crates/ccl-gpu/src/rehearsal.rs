//! The stream on which a communicator's set-up runs kernels.

use std::time::Duration;

use ccl_core::{Health, RawEvent, RawStream, Result};

use crate::Vendor;
use crate::gpu::{Gpu, log_failure, poll};

/// It is made before any rank's kernel spins, since making a stream may wait for the whole device.
pub(crate) struct Rehearsal<V: Vendor> {
    pub gpu: &'static Gpu<V>,
    pub stream: RawStream,
    event: RawEvent,
}

impl<V: Vendor> Rehearsal<V> {
    pub fn new(gpu: &'static Gpu<V>) -> Result<Self> {
        gpu.relaxed(|vendor| {
            Ok(Self { gpu, event: vendor.create_event(false)?, stream: vendor.create_stream(0)? })
        })
    }

    /// Waits up to `patience` for the work so far, unless `health` fails. Returns whether it is done.
    pub fn wait(&self, health: &Health, patience: Duration) -> Result<bool> {
        // SAFETY: the stream and the event are ours.
        self.gpu.relaxed(|vendor| unsafe {
            vendor.record_event(self.event, self.stream)?;
            poll(patience, || health.check().and_then(|()| vendor.is_complete(self.event)))
        })
    }
}

impl<V: Vendor> Drop for Rehearsal<V> {
    fn drop(&mut self) {
        // SAFETY: they are not used again.
        unsafe {
            log_failure(self.gpu.relaxed(|vendor| vendor.destroy_event(self.event)));
            log_failure(self.gpu.destroy_stream(self.stream));
        }
    }
}
