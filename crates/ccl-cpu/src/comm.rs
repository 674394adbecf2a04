//! One rank's end of a communicator: what it shares with its peers, and how its waits end.

use std::future::poll_fn;
use std::sync::atomic::Ordering;
use std::sync::{Mutex, Once};
use std::task::Poll;

use ccl_core::{Call, Error, ErrorKind, FailureListener, Health, Ranks, Result};

use crate::collective::{Reach, Sequence};
use crate::message::Inbox;
use crate::shm::{Bell, Segment};
use crate::wait::Waiter;

pub(crate) struct Comm {
    pub name: String,
    pub rank: usize,
    pub world: usize,
    pub health: std::sync::Arc<Health>,
    pub segment: Segment,
    /// Whether the ranks outnumber their cores, so that spinning only delays the others.
    pub crowded: bool,
    pub reach: Reach,
    pub sequence: Mutex<Sequence>,
    /// For each peer, the messages set aside for a later receive.
    pub inboxes: Box<[Mutex<Inbox>]>,
    pub announced: Once,
}

impl Comm {
    pub fn bell(&self) -> &Bell {
        &self.segment.bells()[self.rank]
    }

    /// The other ranks, starting after this one, so that not all begin with the same.
    #[inline]
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.world).chain(0..self.rank)
    }

    /// Waits until `ready` gives a value, or the communicator fails. `awaited` lists the ranks that
    /// it is waiting for just now.
    #[inline]
    pub fn until<T>(
        &self,
        waiter: &Waiter,
        call: &Call,
        mut ready: impl FnMut() -> Option<T>,
        awaited: impl Fn(usize) -> bool,
    ) -> impl Future<Output = Result<T>> {
        poll_fn(move |_| {
            let mut found = ready();
            if found.is_none()
                && let Some(stalled) = waiter.stalled()
                && let Err(error) = self.look_for_trouble(call, stalled, &awaited)
            {
                // What a peer did before it failed or left still counts.
                found = ready();
                if found.is_none() {
                    return Poll::Ready(Err(error));
                }
            }
            found.map_or(Poll::Pending, |value| {
                waiter.progress();
                Poll::Ready(Ok(value))
            })
        })
    }

    /// The failure of this rank or of a peer, if there is one.
    pub fn check(&self) -> Result<()> {
        self.health.check()?;
        let failed = self.segment.verdict().failed_rank();
        failed.map_or(Ok(()), |rank| Err(self.segment.seats()[rank].read_error()))
    }

    /// Fails the communicator, and returns its first error once no peer reads this rank's buffers.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let error = self.health.fail(error);
        // The listener may be running on another thread, and not have got this far.
        self.on_failure(&error);
        for peer in self.peers().filter(|&peer| self.reach.is_thread(peer)) {
            while !self.segment.seats()[peer].lease.is_free() {
                std::thread::yield_now();
            }
        }
        error
    }

    /// `all_reduce #42 on "tp"`.
    pub fn describe(&self, call: &Call) -> String {
        format!("{} #{} on {:?}", call.op.signature.kind, call.seq, self.name)
    }

    fn look_for_trouble(
        &self,
        call: &Call,
        stalled: std::time::Duration,
        awaited: &impl Fn(usize) -> bool,
    ) -> Result<()> {
        let has_left = |&rank: &usize| self.segment.seats()[rank].left.load(Ordering::Acquire);
        let gone: Vec<_> = (0..self.world).filter(has_left).filter(|&rank| awaited(rank)).collect();
        // After the look at who has left, since a rank that fails says so before it leaves.
        self.check()?;
        let timeout = self.health.timeout();
        if !gone.is_empty() {
            let message =
                format!("{}: {} left the communicator", self.describe(call), Ranks(&gone));
            return Err(Error::new(ErrorKind::PeerLeft, message).with_ranks(gone));
        } else if stalled >= timeout {
            let late: Vec<_> = (0..self.world).filter(|&rank| awaited(rank)).collect();
            let (call, ranks) = (self.describe(call), Ranks(&late));
            let message = format!("{call}: timed out after {timeout:?} waiting for {ranks}");
            return Err(Error::new(ErrorKind::Timeout, message).with_ranks(late));
        }
        Ok(())
    }
}

impl FailureListener for Comm {
    fn on_failure(&self, error: &Error) {
        self.announced.call_once(|| {
            self.segment.seats()[self.rank].write_error(&error.seen_by_peers(self.rank));
            self.segment.verdict().raise(self.rank);
            Bell::ring_all(self.segment.bells());
        });
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        self.segment.seats()[self.rank].left.store(true, Ordering::Release);
        Bell::ring_all(self.segment.bells());
    }
}
