//! The sends to one peer, which enter the pipe one after another in the order of their start.

use std::collections::{TryReserveError, VecDeque};

use ccl_core::Span;

use super::queue::Transfers;
use super::transfer::{Envelope, Outcome, Transfer, TransferRef};
use crate::span::{bytes, span_of};
use crate::transport::pipe::{self, Channel};
use crate::transport::{Comm, Waiter};

#[derive(Default)]
pub(super) struct Outbox {
    sends: VecDeque<Outgoing>,
    /// Whether sends were cancelled. The pipe may end within a message, so nothing more can be
    /// sent.
    is_closed: bool,
    /// Whether the communicator's failure has cancelled a send.
    has_lost_sends: bool,
}

/// A message that is not yet all in the pipe.
struct Outgoing {
    envelope: Envelope,
    /// How many bytes of the envelope are still to be sent.
    envelope_left: usize,
    /// The data that is still to be sent.
    rest: Span,
    owner: Owner,
}

/// What keeps the data of a message alive.
enum Owner {
    Transfer(TransferRef),
    /// The request was dropped, and this is a copy of what was left of its input.
    Copy {
        _bytes: Vec<u8>,
    },
}

impl Outbox {
    #[inline]
    pub fn add(&mut self, send: TransferRef) {
        if self.is_closed {
            return send.finish(Outcome::Cancelled);
        }
        let (envelope, rest) = (send.get().envelope, send.get().data);
        let (envelope_left, owner) = (size_of::<Envelope>(), Owner::Transfer(send));
        self.sends.push_back(Outgoing { envelope, envelope_left, rest, owner });
    }

    /// Lets `send` go on from a copy of its input, if it is unfinished.
    pub fn detach(&mut self, send: &Transfer) -> Result<(), TryReserveError> {
        let is_it = |it: &&mut Outgoing| matches!(it.owner, Owner::Transfer(it) if it.is(send));
        // A request that is dropped at once is the last.
        let Some(outgoing) = self.sends.iter_mut().rfind(is_it) else { return Ok(()) };
        let mut copy = Vec::new();
        copy.try_reserve_exact(outgoing.rest.bytes)?;
        // SAFETY: the send is unfinished, so its input may be read.
        copy.extend_from_slice(unsafe { bytes(outgoing.rest) });
        outgoing.rest = span_of(&mut copy);
        outgoing.owner = Owner::Copy { _bytes: copy };
        Ok(())
    }

    /// Returns whether a send is unfinished, or was when the communicator failed.
    pub fn has_unsent(&self) -> bool {
        self.has_lost_sends || !self.sends.is_empty()
    }

    /// Closes the outbox because the communicator has failed.
    pub fn fail(&mut self) {
        self.has_lost_sends = self.has_unsent();
        self.close();
    }

    /// Cancels the unfinished sends, and all later ones.
    pub fn close(&mut self) {
        self.is_closed = true;
        for outgoing in self.sends.drain(..) {
            outgoing.finish(Outcome::Cancelled);
        }
    }
}

impl Transfers for Outbox {
    #[inline]
    fn step(&mut self, comm: &Comm, waiter: &Waiter, peer: usize) -> bool {
        let Some(next) = self.sends.front_mut() else { return false };
        let envelope = bytemuck::bytes_of_mut(&mut next.envelope);
        let sent = envelope.len() - next.envelope_left;
        let mut parts = [span_of(&mut envelope[sent..]), next.rest];
        // SAFETY: the owner keeps the data readable, and the outbox is locked.
        let has_moved =
            unsafe { pipe::write(comm, waiter, peer, Channel::PointToPoint, &mut parts) };
        (next.envelope_left, next.rest) = (parts[0].bytes, parts[1]);
        if next.envelope_left + next.rest.bytes == 0
            && let Some(sent) = self.sends.pop_front()
        {
            sent.finish(Outcome::Done);
        }
        has_moved
    }

    #[inline]
    fn is_idle(&self) -> bool {
        self.sends.is_empty()
    }
}

impl Outgoing {
    #[inline]
    fn finish(self, outcome: Outcome) {
        if let Owner::Transfer(send) = self.owner {
            send.finish(outcome);
        }
    }
}
