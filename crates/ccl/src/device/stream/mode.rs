//! The three ways in which a stream takes work, and how work is ordered and recorded in each.

use std::fmt;
use std::sync::Arc;
use std::thread::ThreadId;

use ccl_core::sync::lock;
use ccl_core::{RawStream, Result};

use crate::device::{CaptureEpoch, Device, PendingOps, PooledEvent, Stream};

/// How work given to a stream right now will run.
#[derive(Clone, Copy)]
pub(crate) enum StreamMode<'a> {
    /// The work runs on the calling thread, before the call returns.
    Inline(&'a Device),
    /// The work runs later, in the background. The stream was found not to be capturing in this
    /// epoch.
    Deferred(&'a Stream, CaptureEpoch),
    /// The work runs whenever someone launches the graph that is being captured.
    Captured(&'a Stream),
}

/// A row of a trace: a backend's stream, or one thread's share of it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct TraceTrack(RawStream, Option<ThreadId>);

impl StreamMode<'_> {
    #[inline]
    pub fn raw(self) -> RawStream {
        match self {
            Self::Inline(_) => RawStream::NULL,
            Self::Deferred(stream, _) => stream.0.raw,
            Self::Captured(stream) => stream.captured_raw(),
        }
    }

    pub fn trace_track(self) -> TraceTrack {
        let shared = matches!(self, Self::Deferred(stream, _) if !stream.0.identity.is_per_thread);
        TraceTrack(self.raw(), (!shared).then(|| std::thread::current().id()))
    }

    /// Returns whether the stream is in a capture that the program has begun with the vendor's API.
    #[inline]
    pub fn is_engine_capture(self) -> bool {
        matches!(self, Self::Captured(stream) if stream.our_capture().is_none())
    }

    /// Returns whether both give work to one [`Stream`], or both run it inline.
    pub fn is(self, other: Self) -> bool {
        match (self, other) {
            (Self::Inline(a), Self::Inline(b)) => a == b,
            (Self::Deferred(a, _), Self::Deferred(b, _))
            | (Self::Captured(a), Self::Captured(b)) => Arc::ptr_eq(&a.0, &b.0),
            _ => false,
        }
    }

    /// Returns whether work is deferred to the stream of `event`, and so follows it without a wait.
    #[inline]
    pub fn is_stream_of(self, event: &PooledEvent) -> bool {
        matches!(self, Self::Deferred(stream, _) if stream.is_stream_of(event))
    }

    /// Orders the coming work after `event`, which is of the same backend and follows `pending`.
    pub fn follow(self, event: &PooledEvent, pending: &PendingOps) -> Result<()> {
        match self {
            Self::Inline(device) => pending.drain(event, device.timeout()),
            Self::Deferred(stream, _) => stream.follow(event),
            Self::Captured(_) => Ok(()),
        }
    }

    /// Records an event after the work just queued, whose success depends on `pending`, if that
    /// work can be waited for. It records `reusable` again if nothing else holds that.
    #[inline]
    pub fn record(
        self,
        reusable: Option<PooledEvent>,
        pending: &PendingOps,
    ) -> Result<Option<PooledEvent>> {
        match self {
            Self::Inline(_) => Ok(None),
            Self::Deferred(stream, epoch) => {
                lock(&stream.0.state).pending.merge(pending);
                stream.record_from_pool(epoch, &stream.device().0.events, reusable).map(Some)
            }
            Self::Captured(stream) => {
                stream.current_capture().map_or(Ok(()), |it| it.release(stream)).map(|()| None)
            }
        }
    }

    /// Records a timed event after the work so far, unless that work is being captured.
    pub fn record_timed(self) -> Result<Option<PooledEvent>> {
        match self {
            Self::Inline(device) => {
                // SAFETY: a device with an inline stream takes timed events on it.
                unsafe { device.0.timed_events.record(RawStream::NULL) }.map(Some)
            }
            Self::Deferred(stream, epoch) => {
                stream.record_from_pool(epoch, &stream.device().0.timed_events, None).map(Some)
            }
            Self::Captured(_) => Ok(None),
        }
    }
}

impl Stream {
    #[cold]
    fn captured_raw(&self) -> RawStream {
        lock(&self.0.state).capture_stream.as_ref().unwrap_or(self).0.raw
    }
}

impl fmt::Display for TraceTrack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1 {
            Some(thread) => write!(f, "default stream of {thread:?}"),
            None => write!(f, "stream {:p}", self.0.0),
        }
    }
}
