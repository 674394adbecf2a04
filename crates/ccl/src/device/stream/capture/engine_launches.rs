//! Orders a lane against the graphs that an engine has captured its calls in, and launches itself.

use std::time::Duration;

use ccl_core::{LaunchOrder, RawEvent, Result};

use crate::device::{Device, PooledEvent, StreamMode};

/// The launch order of one lane, which exists from the lane's first call in an engine's capture on.
pub(crate) struct EngineLaunches {
    device: Device,
    order: Box<dyn LaunchOrder>,
    /// The event after the lane's earlier calls, unless those had finished.
    earlier: Option<RawEvent>,
}

impl EngineLaunches {
    /// Makes the order for a lane whose `last` call has this event, if the device can order
    /// launches.
    pub fn new(device: &Device, last: Option<&PooledEvent>) -> Result<Option<Self>> {
        let Some(order) = device.raw().create_launch_order()? else { return Ok(None) };
        let earlier = last.filter(|last| !last.is_done()).map(|last| last.clone().leak());
        Ok(Some(Self { device: device.clone(), order, earlier }))
    }

    /// Orders the coming call on `mode` after the lane's last call, be that eager or in a graph.
    pub fn before_call(&self, mode: StreamMode) -> Result<()> {
        let (device, stream) = (self.device.raw(), mode.raw());
        // SAFETY: the stream is alive and of the device, and the events are never destroyed.
        unsafe {
            match mode {
                StreamMode::Deferred(..) => device.queue_wait(self.order.event(), stream),
                _ if mode.is_engine_capture() => self.order.before_call(stream, self.earlier),
                _ => Ok(()),
            }
        }
    }

    /// Makes the call that was just given to `mode` the lane's last.
    pub fn after_call(&self, mode: StreamMode) -> Result<()> {
        let (device, stream) = (self.device.raw(), mode.raw());
        // SAFETY: as above.
        unsafe {
            match mode {
                StreamMode::Deferred(..) => device.record_event(self.order.event(), stream),
                _ if mode.is_engine_capture() => self.order.after_call(stream),
                _ => Ok(()),
            }
        }
    }

    /// Waits up to `timeout` for the calls of all launches so far, and returns whether they are done.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        // SAFETY: the event is never destroyed.
        unsafe { self.device.raw().wait_event(self.order.event(), timeout) }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.wait(Duration::ZERO), Ok(true))
    }

    /// Returns an event after the calls of all launches so far, unless they are done.
    pub fn pending(&self) -> Option<PooledEvent> {
        // SAFETY: the pool gives a live event of the device.
        let copy = |event| unsafe { self.order.copy_event(event) };
        if self.is_idle() { None } else { self.device.0.events.record_with(copy).ok() }
    }
}
