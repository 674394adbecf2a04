//! The flight recorder's output: the last calls of each rank.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::call_site::at_site;
use crate::sync::lock;

/// One call that a rank made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// The rank that made the call.
    pub rank: usize,
    /// The call's number, from 0, among the communicator's collectives, its sends to one peer, or
    /// its receives from one peer. Requests, such as an `irecv`, are numbered among themselves.
    ///
    /// Bootstrap makes the first one or two collectives. A captured call keeps the number that it
    /// got at capture.
    pub seq: u64,
    /// The call as text, such as `all_reduce(1000 × f32, sum)`.
    pub call: String,
    /// The line that made the call, such as `src/model.rs:88`. It is empty for a call from another
    /// language, and for the calls that bootstrap makes.
    pub site: String,
    /// The time from the call to this record, accurate to a few milliseconds.
    pub age: Duration,
    /// Whether the call was known to have finished.
    pub finished: bool,
}

/// Writes `rank 2: #41 all_reduce(1000 × f32, sum) at src/model.rs:88, 1.2s ago, unfinished`.
impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, seq, call, site, age, finished } = self;
        let state = if *finished { "" } else { ", unfinished" };
        write!(f, "rank {rank}: #{seq} {call}{}, {age:.1?} ago{state}", at_site(site))
    }
}

/// The records that the ranks of a failed communicator send each other, as they come in.
#[derive(Debug, Default)]
pub struct History {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    received: BTreeMap<usize, Vec<Record>>,
    missing: usize,
    /// The time at which the missing ranks are given up. The first call of `collect` sets it.
    deadline: Option<Instant>,
}

impl History {
    /// How long a live rank may take to send its records.
    const COLLECT_TIMEOUT: Duration = Duration::from_millis(400);

    /// Makes a history that expects records from each of `world_size` ranks.
    pub fn new(world_size: usize) -> Self {
        let state = State { missing: world_size, ..State::default() };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Stores the records of `rank`, unless it has sent some before. A rank that has gone has none.
    pub fn add(&self, rank: usize, records: Vec<Record>) {
        let state = &mut *lock(&self.state);
        state.received.entry(rank).or_insert_with(|| {
            state.missing = state.missing.saturating_sub(1);
            records
        });
        self.changed.notify_all();
    }

    /// Waits until every rank has sent its records or the time is up, and returns the records by
    /// rank.
    pub fn collect(&self) -> Vec<Record> {
        let mut state = lock(&self.state);
        let deadline =
            *state.deadline.get_or_insert_with(|| Instant::now() + Self::COLLECT_TIMEOUT);
        let left = deadline.saturating_duration_since(Instant::now());
        let waited = self.changed.wait_timeout_while(state, left, |state| state.missing > 0);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.received.values().flatten().cloned().collect()
    }
}

/// An error's reference to a [`History`]. Comparisons of errors ignore it.
#[derive(Clone, Default)]
pub(crate) struct Attached(pub Option<std::sync::Arc<History>>);

impl Attached {
    pub fn collect(&self) -> Vec<Record> {
        self.0.as_ref().map_or_else(Vec::new, |history| history.collect())
    }
}

impl PartialEq for Attached {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Attached {}

impl Serialize for Attached {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.collect().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Attached {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let records = Vec::<Record>::deserialize(deserializer)?;
        Ok(Self((!records.is_empty()).then(|| {
            let history = History::default();
            history.add(0, records);
            history.into()
        })))
    }
}
