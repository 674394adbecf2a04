//! The three ways in which a stream takes work, and how work is ordered and marked in each.

use ccl_core::{RawStream, Result};

use super::{Doubts, Mark, Stream};
use crate::Device;

/// How work given to a stream right now will run.
#[derive(Clone, Copy)]
pub(crate) enum Queue<'a> {
    /// On the calling thread, before the call returns.
    Inline(&'a Device),
    /// Later, in the background.
    Deferred(&'a Stream),
    /// Whenever someone else launches the graph that is being captured.
    Captured(&'a Stream),
}

impl Queue<'_> {
    pub fn raw(self) -> RawStream {
        match self {
            Self::Inline(_) => RawStream::NULL,
            Self::Deferred(stream) | Self::Captured(stream) => stream.0.raw,
        }
    }

    /// Whether both defer work to one stream, so that one mark serves both.
    pub fn is(self, other: Self) -> bool {
        matches!((self, other), (Self::Deferred(a), Self::Deferred(b)) if a.0.id == b.0.id)
    }

    /// Orders the coming work after `mark`, which is of the same backend and follows `doubts`.
    pub fn follow(self, mark: &Mark, doubts: &Doubts) -> Result<()> {
        match self {
            Self::Inline(device) => doubts.drain(mark, device.timeout()),
            Self::Deferred(stream) => stream.follow(mark),
            Self::Captured(_) => Ok(()),
        }
    }

    /// Marks the work just queued, whose success depends on `doubts`, if it can be waited for.
    pub fn mark(self, doubts: &Doubts) -> Result<Option<Mark>> {
        match self {
            Self::Deferred(stream) => stream.mark(doubts).map(Some),
            Self::Inline(_) | Self::Captured(_) => Ok(None),
        }
    }
}
