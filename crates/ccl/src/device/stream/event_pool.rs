//! Pooled, shared events, each of which stands for the work on a stream up to some point.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{RawEvent, RawStream, Result};

use crate::device::{Device, StreamId};

/// A recorded event, which returns to its pool when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct PooledEvent(ManuallyDrop<Arc<EventSlot>>);

/// A device's spare events.
pub(crate) struct EventPool {
    device: Arc<dyn ccl_core::Device>,
    timed: bool,
    spare: Mutex<Vec<Arc<EventSlot>>>,
}

struct EventSlot {
    device: Arc<dyn ccl_core::Device>,
    event: RawEvent,
    /// The event's stream and its index there, if it was recorded on a [`Stream`](crate::Stream).
    position: Option<(StreamId, u64)>,
    /// The pool to return to. A spare slot has none, or the pool would own itself.
    pool: Option<Arc<EventPool>>,
}

impl EventPool {
    pub fn new(device: Arc<dyn ccl_core::Device>, timed: bool) -> Arc<Self> {
        Arc::new(Self { device, timed, spare: Mutex::default() })
    }

    /// Records an event after the work now on `stream`.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of this pool's device.
    pub unsafe fn record(self: &Arc<Self>, stream: RawStream) -> Result<PooledEvent> {
        // SAFETY: the caller's promise.
        unsafe { self.record_at(stream, None, None) }
    }

    /// Does what [`record`](Self::record) does, with the same contract, for an event with a
    /// `position`. It records `reusable` again, if that is of this pool and has no clones.
    #[inline(always)]
    pub(super) unsafe fn record_at(
        self: &Arc<Self>,
        stream: RawStream,
        position: Option<(StreamId, u64)>,
        reusable: Option<PooledEvent>,
    ) -> Result<PooledEvent> {
        let is_ours =
            |pooled: &PooledEvent| pooled.0.pool.as_ref().is_some_and(|it| Arc::ptr_eq(it, self));
        // With no weak references, nobody can clone the only one.
        let reusable =
            reusable.filter(|pooled| Arc::strong_count(&pooled.0) == 1 && is_ours(pooled));
        let mut pooled = reusable.map_or_else(|| self.take(), Ok)?;
        Arc::get_mut(&mut pooled.0).expect("it has no clones").position = position;
        // SAFETY: the slot owns the event, and the stream is alive by the caller's contract.
        unsafe { self.device.record_event(pooled.0.event, stream)? };
        Ok(pooled)
    }

    /// Takes an event from the pool, and lets `record` record it.
    pub fn record_with(
        self: &Arc<Self>,
        record: impl FnOnce(RawEvent) -> Result<()>,
    ) -> Result<PooledEvent> {
        let mut pooled = self.take()?;
        Arc::get_mut(&mut pooled.0).expect("it has no clones").position = None;
        record(pooled.0.event).map(|()| pooled)
    }

    /// Returns an event that is yet to be recorded.
    #[inline(never)]
    fn take(self: &Arc<Self>) -> Result<PooledEvent> {
        let spare = lock(&self.spare).pop();
        let mut slot = match spare {
            Some(slot) => slot,
            None => {
                // Each event in use holds the pool, so this makes room for all of them to return.
                lock(&self.spare).reserve(Arc::strong_count(self));
                let device = self.device.clone();
                let event =
                    if self.timed { device.create_timed_event() } else { device.create_event() }?;
                Arc::new(EventSlot { device, event, position: None, pool: None })
            }
        };
        Arc::get_mut(&mut slot).expect("only unshared slots are pooled").pool = Some(self.clone());
        Ok(PooledEvent(ManuallyDrop::new(slot)))
    }
}

impl PooledEvent {
    #[inline]
    pub fn stream_id(&self) -> Option<StreamId> {
        self.0.position.map(|(stream_id, _)| stream_id)
    }

    /// Returns whether this event's completion implies that of `other`.
    pub fn is_after(&self, other: &Self) -> bool {
        matches!((self.0.position, other.0.position), (Some(a), Some(b)) if a.0 == b.0 && a.1 >= b.1)
    }

    /// Waits up to `timeout`, and returns whether the work is done.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        // SAFETY: the slot owns the event.
        unsafe { self.0.device.wait_event(self.0.event, timeout) }
    }

    /// Continues a [`wait`](Self::wait) that has lasted `so_far`. It may give up early. On a GPU
    /// each wait begins by polling eagerly, which is of no use by now, so there this sleeps and
    /// polls once.
    pub fn keep_waiting(&self, so_far: Duration, timeout: Duration) -> Result<bool> {
        if self.0.device.info().host_memory {
            return self.wait(timeout);
        }
        std::thread::sleep((so_far / 8).min(timeout / 2));
        self.wait(Duration::ZERO)
    }

    /// Returns whether the work is provably done.
    pub fn is_done(&self) -> bool {
        matches!(self.wait(Duration::ZERO), Ok(true))
    }

    /// Returns the backend's event, which is then never recorded again or destroyed.
    pub fn leak(self) -> RawEvent {
        ManuallyDrop::new(self).0.event
    }

    pub fn is_timed(&self) -> bool {
        self.0.pool.as_ref().is_some_and(|pool| pool.timed)
    }

    /// Returns the time since `start`, or zero if that came later.
    ///
    /// # Safety
    ///
    /// Both events are timed, complete, and of one device.
    pub unsafe fn since(&self, start: &Self) -> Result<Duration> {
        // SAFETY: the slots own the events, and the rest is the caller's contract.
        unsafe { self.0.device.elapsed(start.0.event, self.0.event) }
    }

    /// Makes later work on `stream` wait for this event.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of `device`, not the inline one, and the event is of its backend.
    pub unsafe fn stream_wait(&self, device: &Device, stream: RawStream) -> Result<()> {
        // SAFETY: the slot owns the event, and the rest is the caller's contract.
        unsafe { device.raw().queue_wait(self.0.event, stream) }
    }
}

impl Drop for PooledEvent {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut slot = unsafe { ManuallyDrop::take(&mut self.0) };
        // Of two last clones dropped at once neither may look unique; the event is then destroyed.
        if Arc::strong_count(&slot) == 1
            && let Some(pool) = Arc::get_mut(&mut slot).and_then(|slot| slot.pool.take())
        {
            lock(&pool.spare).push(slot);
        }
    }
}

impl Drop for EventSlot {
    fn drop(&mut self) {
        // SAFETY: the slot owns the event.
        unsafe { self.device.destroy_event(self.event) };
    }
}
