//! A point on a stream that the host, or another stream, can wait for.

use std::fmt;
use std::time::Duration;

use ccl_core::Result;

use super::{Doubts, Mark};
use crate::Device;

/// The work that was on a stream when [`Stream::record`](crate::Stream::record) was called.
#[derive(Clone)]
pub struct Event {
    pub(super) device: Device,
    /// `None` on the inline stream, where the work is done already.
    pub(super) mark: Option<Mark>,
    pub(super) doubts: Doubts,
}

impl Event {
    /// Whether the work is done, without waiting; or the error of an operation among it.
    pub fn is_complete(&self) -> Result<bool> {
        let done = self.mark.as_ref().map_or(Ok(true), |mark| mark.wait(Duration::ZERO))?;
        if done { self.doubts.poll() } else { self.doubts.check().map(|()| false) }
    }

    /// Waits until the work is done, and returns the error of an operation among it.
    pub fn synchronize(&self) -> Result<()> {
        self.drain().and_then(|()| self.doubts.settle())
    }

    /// Waits until the work is over, whether or not it succeeded.
    pub(crate) fn drain(&self) -> Result<()> {
        self.mark.as_ref().map_or(Ok(()), |mark| self.doubts.drain(mark, self.device.timeout()))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("device", &self.device).finish_non_exhaustive()
    }
}
