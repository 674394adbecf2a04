//! Tells the time of day at which a timed event completed.
//!
//! A device gives only the time between two events, and a GPU rounds that to 24 bits. So events are
//! measured against a recent *anchor*: an event on an idle stream, whose time the host saw.

use std::time::{Duration, Instant, SystemTime};

use ccl_core::Result;

use crate::device::{Device, PooledEvent, Stream};

pub(super) struct Clock {
    stream: Stream,
    /// One reading of both clocks, so that setting the time of day does not bend a trace.
    origin: (Instant, Duration),
    anchor: (PooledEvent, Instant),
}

/// How long a new anchor may take. Its stream may share a hardware queue with a busy one.
const ANCHOR_TIMEOUT: Duration = Duration::from_millis(20);

impl Clock {
    pub fn new(device: &Device) -> Result<Self> {
        let stream = match device.is_host() {
            true => Stream::default_for(device)?,
            false => device.new_high_priority_stream()?,
        };
        let origin = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let first = stream.record_timed()?;
        first.synchronize()?;
        let mut clock =
            Self { stream, origin, anchor: (first.timed_event()?.clone(), Instant::now()) };
        // The first event is slow, so the host saw it late.
        clock.refresh().map(|()| clock)
    }

    /// Moves the anchor to now. Its time follows the device's clock, within what the host's allows.
    pub fn refresh(&mut self) -> Result<()> {
        let before = Instant::now();
        let event = self.stream.record_timed()?.timed_event()?.clone();
        if event.wait(ANCHOR_TIMEOUT)? {
            let after = Instant::now();
            // SAFETY: both are timed events of the stream, and were seen complete.
            let by_device = self.anchor.1 + unsafe { event.since(&self.anchor.0) }?;
            self.anchor = (event, by_device.clamp(before, after));
        }
        Ok(())
    }

    /// Returns when `event` completed, since the Unix epoch.
    ///
    /// # Safety
    ///
    /// The event is timed, complete, and of the clock's device.
    pub unsafe fn time_of(&self, event: &PooledEvent) -> Result<Duration> {
        let (anchor, at) = &self.anchor;
        // SAFETY: the caller's promise, which holds for the anchor too.
        let (after, before) = unsafe { (event.since(anchor)?, anchor.since(event)?) };
        Ok((self.origin.1 + at.duration_since(self.origin.0) + after).saturating_sub(before))
    }
}
