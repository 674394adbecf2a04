//! Tracking: orders work against earlier work on the same bytes, and keeps its memory alive.
//!
//! All work on buffers takes the same steps, whether it is a copy, a host read or a collective:
//!
//! 1. Lock the ranges that a graph launch could touch meanwhile ([`RangeLocks`]).
//! 2. [Acquire](StreamWork::acquire) each buffer: wait for conflicting work, and inherit its
//!    [`PendingOps`].
//! 3. Hand the work to the backend.
//! 4. [Record](StreamWork::record) one event after it.
//! 5. [Release](StreamWork::release) each buffer: remember the event for later work, and for freeing.
//!
//! [`track()`] does this for work on one stream. `comm::submit` adds the lanes of communicators.

mod deferred_drop;
mod delivery;
mod pending;
mod range_lock;
mod region;

use ccl_core::Result;

use crate::device::{PooledEvent, RawBuffer, StreamMode};

pub(crate) use deferred_drop::{DeferredDrop, KeepAlive};
pub(crate) use delivery::{Purpose, polling, unreported};
pub(crate) use pending::{
    DRAIN_TIMEOUT, FAILURE_POLL_INTERVAL, PendingOps, Progress, Verifier, unfinished_work,
};
pub(crate) use range_lock::{RangeLock, RangeLocks};
pub(crate) use region::{Access, Region, RegionSet};

/// A buffer, and how work uses it.
pub(crate) type Operand<'a> = (RawBuffer<'a>, Access);

/// Work that is being given to one stream.
pub(crate) struct StreamWork<'a> {
    pub mode: StreamMode<'a>,
    /// The operations that must succeed for the work's outputs to be right.
    pub pending: PendingOps,
    /// The event after the work. There is none before [`record`](Self::record), nor after work that
    /// was captured or has run inline. After an error, nothing tells when the work ends.
    pub event: Result<Option<PooledEvent>>,
}

impl<'a> StreamWork<'a> {
    #[inline]
    pub fn new(mode: StreamMode<'a>) -> Self {
        Self { mode, pending: PendingOps::default(), event: Ok(None) }
    }

    /// Orders the work after earlier work on `buffer` that conflicts with `access`.
    #[inline(always)]
    pub fn acquire(&mut self, buffer: &RawBuffer, access: Access) -> Result<()> {
        if buffer.needs_order(self.mode) { buffer.acquire(access, self) } else { Ok(()) }
    }

    /// Records the event after the work, in `reusable` if nothing else holds that. Inline work gets
    /// an event only if it has failed, since a buffer keeps pending operations only with an event.
    #[inline(always)]
    pub fn record(&mut self, reusable: Option<PooledEvent>, has_failed: bool) {
        self.event = match self.mode {
            StreamMode::Inline(_) if has_failed => self.mode.record_timed(),
            mode => mode.record(reusable, &self.pending),
        };
    }

    /// Orders later work on `buffer`, and its freeing, after this work.
    #[inline(always)]
    pub fn release(&self, buffer: &RawBuffer, access: Access) {
        if buffer.needs_order(self.mode) {
            buffer.release(access, self);
        }
    }
}

/// Tracks the work that `enqueue` gives a stream, and returns its event, if it has one.
///
/// `mode` is asked for once the ranges are locked, since a capture may begin during that wait.
/// `enqueue` may add to the pending operations.
pub(crate) fn track<'a, 'b>(
    operands: impl Iterator<Item = Operand<'a>> + Clone,
    mode: impl FnOnce() -> Result<StreamMode<'b>>,
    enqueue: impl FnOnce(StreamMode, &mut PendingOps) -> Result<()>,
) -> Result<Option<PooledEvent>> {
    let locks = RangeLocks::of(operands.clone());
    let _guard = locks.lock();
    let mut work = StreamWork::new(mode()?);
    operands.clone().try_for_each(|(buffer, access)| work.acquire(&buffer, access))?;
    let result = enqueue(work.mode, &mut work.pending);
    work.record(None, result.is_err());
    operands.for_each(|(buffer, access)| work.release(&buffer, access));
    result.and(work.event)
}
