//! The steps by which the ranks of a new communicator exchange what they need.
//!
//! They go through a store until `ccl` has connected the ranks to each other, and from then on over
//! those connections, which outlive the store's host and show at once who has died.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec;
use crate::error::{Error, ErrorKind, Ranks, Result};
use crate::health::{Absence, Health};
use crate::store::Store;

/// How long a rank waits on the store between looks at its health and at the peers' failures.
const SLICE: Duration = Duration::from_millis(50);
/// How long the store gets for a request that reports or tidies, where the deadline may be past.
const GRACE: Duration = Duration::from_secs(2);

/// How long a wait goes on once it has found its deadline past.
const OVERTIME: Duration = Duration::from_secs(1);

/// One rank's part in setting up one communicator. All ranks take the same steps in the same order.
#[derive(Debug)]
pub struct Rendezvous {
    store: Arc<dyn Store>,
    health: Arc<Health>,
    rank: usize,
    world_size: usize,
    deadline: Instant,
    steps: usize,
    /// How many of them went through the store.
    stored: usize,
}

/// The end of one wait in set-up: a moment after it has seen the deadline pass. A rank that was
/// itself stopped until then so gives its peers time, and they all get to say that they are waiting.
#[derive(Debug)]
pub struct Overtime {
    end: Instant,
    has_begun: bool,
}

impl Overtime {
    /// For a wait with this deadline.
    pub fn after(deadline: Instant) -> Self {
        Self { end: deadline, has_begun: false }
    }

    /// When to look next, or `None` if the wait is over.
    pub fn until(&mut self) -> Option<Instant> {
        let now = Instant::now();
        if now >= self.end && !self.has_begun {
            (self.end, self.has_begun) = (now + OVERTIME, true);
        }
        (now < self.end).then_some(self.end)
    }
}

impl Rendezvous {
    /// Begins set-up, which has the timeout of `health` in all. No one else uses `store`'s keys.
    pub fn new(store: Arc<dyn Store>, health: Arc<Health>, rank: usize, world_size: usize) -> Self {
        Self { deadline: health.deadline(), store, health, rank, world_size, steps: 0, stored: 0 }
    }

    /// Makes these the steps of the `nth` addition to a communicator that is already set up.
    #[doc(hidden)]
    #[must_use]
    pub fn for_addition(self, nth: usize) -> Self {
        Self { steps: (nth + 1) << 16, ..self }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// The health of the communicator being made.
    pub fn health(&self) -> &Arc<Health> {
        &self.health
    }

    /// When set-up must end.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Gives every rank every rank's value, in rank order. A timeout names those that are missing.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        self.gather(value, &mut || Ok(()))
    }

    /// Waits for every rank, where `is_lost` already tells which have died.
    #[doc(hidden)]
    pub fn meet(&mut self, is_lost: impl Fn(usize) -> bool) -> Result<()> {
        let (ranks, mut first_loss) = (0..self.world_size, None);
        // A rank that fails closes its connections before it says why, so it gets time to.
        let mut trouble = || {
            let lost: Vec<_> = ranks.clone().filter(|&rank| is_lost(rank)).collect();
            if lost.is_empty() {
                return Ok(());
            }
            let (since, lost) = first_loss.get_or_insert((Instant::now(), lost));
            if since.elapsed() < OVERTIME {
                Ok(())
            } else {
                Err(Absence::Lost.error("set-up", lost))
            }
        };
        self.gather(&(), &mut trouble).map(drop)
    }

    /// Fails if this rank has been aborted or any rank has reported a failure. A backend calls this
    /// while it waits for something other than the store.
    pub fn check(&self) -> Result<()> {
        self.health.check()?;
        if let Some(peers) = self.health.peers() {
            return peers.check_setup();
        }
        let deadline = self.deadline + GRACE;
        if self.store.check(&[FAILURE_KEY], deadline)? {
            return Err(codec::decode(&self.store.get(FAILURE_KEY, deadline)?)?);
        }
        // A rank whose time is up asks who else is merely waiting.
        if Instant::now() >= self.deadline {
            self.store.set(ROLL_CALL_KEY, b"", deadline)?;
        } else if !self.store.check(&[ROLL_CALL_KEY], deadline)? {
            return Ok(());
        }
        self.store.set(&waiting_key(self.rank), b"", deadline)
    }

    /// The cause of `error`, the failure of a wait for ranks that may be waiting in their turn.
    pub fn explain(&self, error: Error) -> Error {
        if self.health.peers().is_some() || error.kind() != ErrorKind::Timeout {
            return self.health.explain(error);
        }
        match self.without(waiting_key) {
            Ok(absent) if absent.is_empty() || absent == error.ranks() => error,
            Ok(absent) => self.timed_out(absent),
            Err(silence) => silence,
        }
    }

    /// Tells the other ranks that this one cannot go on, unless another has spoken first.
    #[doc(hidden)]
    pub fn report(&self, error: &Error) {
        if self.health.peers().is_some() {
            self.health.fail(error.clone());
        } else if let Ok(bytes) = codec::encode(&error.seen_by_peers(self.rank)) {
            // If the store is gone too, the peers find that out for themselves.
            let _ = self.store.compare_set(FAILURE_KEY, b"", &bytes, Instant::now() + GRACE);
        }
    }

    /// Removes this rank's keys. Call it once every rank is known to have taken the last step.
    #[doc(hidden)]
    pub fn finish(self) {
        let own = (0..self.stored).map(|step| rank_key(step, self.rank));
        let results = (0..self.stored).filter(|_| self.rank == 0).map(result_key);
        let deadline = Instant::now() + GRACE;
        // A store that is gone holds no keys.
        let roll = [waiting_key(self.rank), ROLL_CALL_KEY.to_owned()];
        let _ = own
            .chain(results)
            .chain(roll)
            .try_for_each(|key| self.store.delete(&key, deadline).map(drop));
    }

    /// An error of `trouble` ends a wait on the store, unless a rank has reported one.
    fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        value: &T,
        trouble: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<T>> {
        let step = self.steps;
        self.steps += 1;
        if let Some(peers) = self.health.peers() {
            let values = peers.all_gather(step as u64, codec::encode(value)?, self.deadline)?;
            return values.iter().map(|bytes| codec::decode(bytes)).collect();
        }
        self.stored = self.steps;
        let (store, deadline) = (&self.store, self.deadline + GRACE);
        store.set(&rank_key(step, self.rank), &codec::encode(value)?, deadline)?;
        // Rank 0 collects, so that the store sees a few requests a rank, not one a pair of ranks.
        if self.rank != 0 {
            return codec::decode(&self.get(&result_key(step), step, trouble)?);
        }
        let values = (0..self.world_size)
            .map(|rank| codec::decode(&self.get(&rank_key(step, rank), step, trouble)?))
            .collect::<Result<Vec<T>>>()?;
        store.set(&result_key(step), &codec::encode(&values)?, deadline)?;
        Ok(values)
    }

    fn get(
        &self,
        key: &str,
        step: usize,
        trouble: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<u8>> {
        // Each slice costs the store four requests, so more ranks take longer slices.
        let slice = SLICE.max(Duration::from_millis(self.world_size as u64));
        let mut overtime = Overtime::after(self.deadline);
        while let Some(end) = overtime.until() {
            match self.store.get(key, end.min(Instant::now() + slice)) {
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    let found = trouble();
                    self.check().and(found)?;
                }
                result => return result,
            }
        }
        let missing = self.without(|rank| rank_key(step, rank))?;
        if missing.is_empty() {
            // Rank 0 may be about to say that it has given up on the last to come.
            return self
                .store
                .get(key, Instant::now() + OVERTIME)
                .or_else(|_| self.check().and(Err(self.timed_out(vec![0]))));
        }
        Err(self.explain(self.timed_out(missing)))
    }

    /// The ranks whose `key` is not in the store.
    fn without(&self, key: impl Fn(usize) -> String) -> Result<Vec<usize>> {
        let (deadline, mut ranks) = (Instant::now() + GRACE, Vec::new());
        for rank in 0..self.world_size {
            ranks.extend((!self.store.check(&[&key(rank)], deadline)?).then_some(rank));
        }
        Ok(ranks)
    }

    fn timed_out(&self, missing: Vec<usize>) -> Error {
        let (timeout, ranks) = (self.health.timeout(), Ranks(&missing));
        let message = format!("set-up timed out after {timeout:?} waiting for {ranks}");
        Error::new(ErrorKind::Timeout, message).with_ranks(missing)
    }
}

const FAILURE_KEY: &str = "failure";
const ROLL_CALL_KEY: &str = "roll call";

fn waiting_key(rank: usize) -> String {
    format!("waiting/{rank}")
}

fn rank_key(step: usize, rank: usize) -> String {
    format!("{step}/{rank}")
}

fn result_key(step: usize) -> String {
    format!("{step}/all")
}
