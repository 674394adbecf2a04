//! The three ways in which a stream takes work, and how work is ordered and marked in each.

use std::fmt;
use std::thread::ThreadId;

use ccl_core::sync::lock;
use ccl_core::{RawStream, Result};

use super::{Doubts, Era, Mark, Stream};
use crate::Device;

/// How work given to a stream right now will run.
#[derive(Clone, Copy)]
pub(crate) enum Queue<'a> {
    /// On the calling thread, before the call returns.
    Inline(&'a Device),
    /// Later, in the background.
    Deferred(Live<'a>),
    /// Whenever someone launches the graph that is being captured.
    Captured(&'a Stream),
}

/// A stream that was found not to be capturing.
#[derive(Clone, Copy)]
pub(crate) struct Live<'a> {
    pub stream: &'a Stream,
    pub(super) era: Era,
}

/// A queue as a trace shows it: a backend's stream, or one thread's share of it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Track(RawStream, Option<ThreadId>);

impl Queue<'_> {
    #[inline]
    pub fn raw(self) -> RawStream {
        match self {
            Self::Inline(_) => RawStream::NULL,
            Self::Deferred(live) => live.stream.0.raw,
            Self::Captured(stream) => stream.captured_raw(),
        }
    }

    pub fn track(self) -> Track {
        let shared = matches!(self, Self::Deferred(live) if !live.stream.0.per_thread);
        Track(self.raw(), (!shared).then(|| std::thread::current().id()))
    }

    /// The id of the stream that it defers work to.
    pub fn deferred_to(self) -> Option<u64> {
        if let Self::Deferred(live) = self { Some(live.stream.0.id) } else { None }
    }

    /// Whether it is in a capture that the program has begun by itself.
    #[inline]
    pub fn is_foreign_capture(self) -> bool {
        matches!(self, Self::Captured(stream) if stream.our_recording().is_none())
    }

    /// Whether both defer work to one stream, so that one mark serves both.
    pub fn is(self, other: Self) -> bool {
        self.deferred_to().is_some_and(|id| other.deferred_to() == Some(id))
    }

    /// Whether the coming work is after `mark` as it is, being deferred on the same timeline.
    #[inline]
    pub fn carries(self, mark: &Mark) -> bool {
        matches!(self, Self::Deferred(live) if live.stream.carries(mark))
    }

    /// Orders the coming work after `mark`, which is of the same backend and follows `doubts`.
    pub fn follow(self, mark: &Mark, doubts: &Doubts) -> Result<()> {
        match self {
            Self::Inline(device) => doubts.drain(mark, device.timeout()),
            Self::Deferred(live) => live.stream.follow(mark),
            Self::Captured(_) => Ok(()),
        }
    }

    /// Marks the work just queued, whose success depends on `doubts`, if it can be waited for.
    pub fn mark(self, doubts: &Doubts) -> Result<Option<Mark>> {
        self.mark_with(None, doubts)
    }

    /// As [`mark`](Self::mark), for work that returned an error. Inline work gets one too, since a
    /// buffer keeps doubts only with a mark.
    #[cold]
    pub fn mark_failed(self, doubts: &Doubts) -> Result<Option<Mark>> {
        if let Self::Inline(_) = self { self.stamp() } else { self.mark(doubts) }
    }

    /// As [`mark`](Self::mark), with the event of `spent` if nothing else needs that.
    #[inline]
    pub fn mark_with(self, spent: Option<Mark>, doubts: &Doubts) -> Result<Option<Mark>> {
        match self {
            Self::Inline(_) => Ok(None),
            Self::Deferred(Live { stream, era }) => {
                stream.mark(era, stream.device().marks(), spent, doubts).map(Some)
            }
            Self::Captured(stream) => {
                stream.recording().map_or(Ok(()), |it| it.release(stream)).map(|()| None)
            }
        }
    }

    /// A mark that notes when the work so far is done, unless that is being captured.
    pub fn stamp(self) -> Result<Option<Mark>> {
        match self {
            Self::Inline(device) => {
                // SAFETY: a device with an inline stream takes timed events on it.
                unsafe { device.timed_marks().record(RawStream::NULL) }.map(Some)
            }
            Self::Deferred(Live { stream, era }) => {
                stream.mark(era, stream.device().timed_marks(), None, &Doubts::default()).map(Some)
            }
            Self::Captured(_) => Ok(None),
        }
    }
}

impl Stream {
    #[cold]
    fn captured_raw(&self) -> RawStream {
        lock(&self.0.state).carrier.as_ref().unwrap_or(self).0.raw
    }
}

impl fmt::Display for Track {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1 {
            Some(thread) => write!(f, "default stream of {thread:?}"),
            None => write!(f, "stream {:p}", self.0.0),
        }
    }
}
