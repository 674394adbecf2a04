//! One rank's end of a communicator: what it shares with its peers, and how its waits end.

use std::future::poll_fn;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Once};
use std::task::Poll;
use std::time::Duration;

use ccl_core::{Call, Error, ErrorKind, FailureListener, Health, Ranks, Result};

use crate::collective::{Engine, Reach};
use crate::last_words;
use crate::message::Inbox;
use crate::net::{Parting, Watcher, Wire};
use crate::pipe::Route;
use crate::shm::{Bell, Segment};
use crate::wait::Waiter;

pub(crate) struct Comm {
    pub name: String,
    pub rank: usize,
    pub world: usize,
    pub health: Arc<Health>,
    pub routes: Box<[Route]>,
    pub segment: Arc<Segment>,
    /// This rank's place in the segment. If all ranks are there, each one's is its rank.
    pub seat: usize,
    /// The wires to the ranks that are not, if there are any.
    pub watcher: Option<Watcher>,
    /// Whether the host's ranks outnumber their cores, so that spinning only delays the others.
    pub crowded: bool,
    pub reach: Reach,
    pub engine: Engine,
    /// For each peer, the messages set aside for a later receive.
    pub inboxes: Box<[Mutex<Inbox>]>,
    pub announced: Once,
}

impl Comm {
    pub fn bell(&self) -> &Bell {
        &self.segment.bells()[self.seat]
    }

    pub fn wires(&self) -> &[Wire] {
        self.watcher.as_ref().map_or(&[], Watcher::wires)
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
        let Some(seat) = self.segment.verdict().failed_rank() else { return Ok(()) };
        let rank = self.routes.iter().position(|&route| route == Route::Seat(seat));
        Err(last_words::decode(&self.segment.seats()[seat].last_words(), rank.unwrap_or(seat)))
    }

    /// Fails the communicator, and returns its first error once no peer reads this rank's buffers.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let error = self.health.fail(error);
        // The listener may be running on another thread, and not have got this far.
        self.on_failure(&error);
        for peer in self.reach.threads().filter(|_| self.watcher.is_none()) {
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
        stalled: Duration,
        awaited: &impl Fn(usize) -> bool,
    ) -> Result<()> {
        let parted = |rank| Some((rank, self.parting(rank)?)).filter(|_| awaited(rank));
        let gone = self.peers().filter_map(parted).min_by_key(|&(_, how)| how == Parting::Left);
        // After the look at who has gone, since a rank that fails says so before it goes.
        self.check()?;
        let timeout = self.health.timeout();
        let (kind, ranks, what) = match gone {
            Some((rank, Parting::Left)) => {
                (ErrorKind::PeerLeft, vec![rank], "left the communicator".into())
            }
            Some((rank, Parting::Lost)) => {
                (ErrorKind::PeerLost, vec![rank], "died or became unreachable".into())
            }
            None if stalled >= timeout => {
                let late = (0..self.world).filter(|&rank| awaited(rank)).collect();
                (
                    ErrorKind::Timeout,
                    late,
                    format!("did not arrive before the timeout of {timeout:?}"),
                )
            }
            None => return Ok(()),
        };
        let message = format!("{}: {} {what}", self.describe(call), Ranks(&ranks));
        Err(Error::new(kind, message).with_ranks(ranks))
    }

    fn parting(&self, rank: usize) -> Option<Parting> {
        match self.routes[rank] {
            Route::Seat(seat) => {
                self.segment.seats()[seat].left.load(Ordering::Acquire).then_some(Parting::Left)
            }
            Route::Wire(wire) => self.wires()[wire].parting(),
        }
    }
}

impl FailureListener for Comm {
    fn on_failure(&self, error: &Error) {
        self.announced.call_once(|| {
            let words = last_words::encode(error, self.rank);
            self.segment.seats()[self.seat].write_last_words(&words);
            self.segment.verdict().raise(self.seat);
            Bell::ring_all(self.segment.bells());
            self.wires().iter().for_each(|wire| wire.part(Some(&words)));
        });
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        self.segment.seats()[self.seat].left.store(true, Ordering::Release);
        Bell::ring_all(self.segment.bells());
    }
}
