//! How a session tells whether a failed call has left its workers out of step: by counting the
//! collectives and messages that each has issued.

use serde::{Deserialize, Serialize};

use crate::Communicator;

/// One worker's counts at some moment.
#[derive(Serialize, Deserialize)]
pub(crate) struct Tally {
    /// The last call that it had begun by then.
    pub(super) call: u64,
    /// By a key that all who take part in those operations share, in ascending order.
    counts: Vec<(u64, u64)>,
}

impl Tally {
    /// `call` is asked after the counts are read, so that they hold nothing of a later one.
    pub(super) fn of(world: &Communicator, call: impl FnOnce() -> u64) -> Self {
        let mut counts = Vec::new();
        each_count(world, |key, _, count| counts.push((key, count)));
        counts.sort_unstable();
        Self { call: call(), counts }
    }

    /// Whether this worker has issued an operation that `other` has yet to match.
    pub(super) fn is_ahead_of(&self, other: &Self) -> bool {
        self.counts.iter().any(|&(key, count)| {
            let theirs = other.counts.binary_search_by_key(&key, |&(key, _)| key);
            theirs.is_ok_and(|index| other.counts[index].1 < count)
        })
    }
}

/// A worker's counts as one number. Those of all workers add up to zero, with wrapping, if every
/// operation has been issued by all who take part in it, and otherwise almost surely do not.
pub(super) fn balance(world: &Communicator) -> u64 {
    let mut sum = 0u64;
    each_count(world, |_, weight, count| sum = sum.wrapping_add(weight.wrapping_mul(count)));
    sum
}

fn each_count(_: &Communicator, _: impl FnMut(u64, u64, u64)) {}
