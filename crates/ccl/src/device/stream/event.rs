//! A point on a stream that the host, or another stream, can wait for.

use std::time::{Duration, Instant};

use ccl_core::{Error, Result};

use crate::device::{Device, FAILURE_POLL_INTERVAL, PendingOps, PooledEvent, polling, unreported};

/// Stands for the work that was on a stream when [`Stream::record`](crate::Stream::record) was
/// called.
#[derive(Clone, derive_more::Debug)]
#[must_use]
pub struct Event {
    pub(super) device: Device,
    /// An untimed event of the inline stream has none, since its work is done already.
    #[debug(skip)]
    pub(super) pooled: Option<PooledEvent>,
    #[debug(skip)]
    pub(super) pending: PendingOps,
}

impl Event {
    /// Returns whether the work is done, without waiting. If an operation in that work has failed,
    /// the result is its error.
    pub fn is_complete(&self) -> Result<bool> {
        let done = self.pooled.as_ref().map_or(Ok(true), |pooled| pooled.wait(Duration::ZERO))?;
        polling(|| if done { self.pending.poll() } else { self.pending.check().map(|()| false) })
    }

    /// Waits until the work is done. If an operation in that work has failed, the result is its
    /// error.
    pub fn synchronize(&self) -> Result<()> {
        if let Some(pooled) = &self.pooled {
            let report =
                || self.device.verifiers().iter().try_for_each(|it| it.report_held_calls());
            self.pending.drain_or(pooled, self.device.timeout(), report)?;
        }
        self.pending.wait_verified()
    }

    /// Waits for both events, and returns the time on the device from `start` to this event, or
    /// zero if this event came first. Both must come from
    /// [`record_timed`](crate::Stream::record_timed), on any streams of one device.
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        self.device.require(&start.device, "start event")?;
        let (from, to) = (start.timed_event()?, self.timed_event()?);
        start.synchronize()?;
        self.synchronize()?;
        // SAFETY: both events are timed, complete, and of one device, as was checked above.
        unsafe { to.since(from) }
    }

    /// Does the work of [`Overlap::wait_ready`](crate::Overlap::wait_ready).
    pub(crate) fn wait_ready(&self, mut time_left: impl FnMut() -> Duration) -> bool {
        let (began, mut unfinished) = (Instant::now(), self.pooled.as_ref());
        loop {
            let left = time_left().min(FAILURE_POLL_INTERVAL);
            match unfinished.map(|pooled| pooled.keep_waiting(began.elapsed(), left)) {
                Some(Ok(false)) => {}
                Some(Ok(true)) => unfinished = None,
                Some(Err(_)) => return true,
                // Only the comparison with the other ranks' calls is left.
                None => std::thread::sleep(left.min(began.elapsed() / 8)),
            }
            let answer = unreported(|| match unfinished {
                Some(_) => self.pending.check().map(|()| false),
                None => self.pending.poll(),
            });
            let is_ready = !matches!(answer, Ok(false));
            if is_ready || left.is_zero() {
                return is_ready;
            }
        }
    }

    pub(crate) fn timed_event(&self) -> Result<&PooledEvent> {
        let pooled = self.pooled.as_ref().filter(|pooled| pooled.is_timed());
        pooled.ok_or_else(|| Error::invalid("only events from record_timed can be measured"))
    }

    /// Waits for the work without sleeping, for up to `limit`.
    pub(crate) fn spin(&self, limit: Duration) {
        let start = Instant::now();
        self.pending.compare_ahead();
        let Some(pooled) = &self.pooled else { return };
        while !pooled.is_done() && start.elapsed() < limit {
            std::thread::yield_now();
        }
    }

    /// Waits until the work has finished, whether or not it succeeded.
    pub(crate) fn drain(&self) -> Result<()> {
        let Some(pooled) = &self.pooled else { return Ok(()) };
        self.pending.drain(pooled, self.device.timeout())
    }
}
