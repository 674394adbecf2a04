//! What the flight recorder shows: the last calls of each rank.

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
    /// The rank that made it.
    pub rank: usize,
    /// Its place, from 0, among the communicator's collectives, or its messages to or from a peer.
    pub seq: u64,
    /// The call: `all_reduce(1000 × f32, sum)`.
    pub call: String,
    /// Where the call was made: `src/model.rs:88`. It is empty for a call from another language.
    pub site: String,
    /// How long before this record it was made, to a few milliseconds.
    pub age: Duration,
    /// Whether it was known to be over.
    pub finished: bool,
}

/// `rank 2: #41 all_reduce(1000 × f32, sum) at src/model.rs:88, 1.2s ago, unfinished`.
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
    told: BTreeMap<usize, Vec<Record>>,
    missing: usize,
    /// When those that are still missing are given up. The first to ask sets it.
    deadline: Option<Instant>,
}

impl History {
    /// How long a rank that is alive may take to speak.
    const PATIENCE: Duration = Duration::from_millis(400);

    /// Expects to hear of each of `world_size` ranks.
    pub fn new(world_size: usize) -> Self {
        let state = State { missing: world_size, ..State::default() };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Takes the first word of `rank`. One that is gone has no records.
    pub fn add(&self, rank: usize, records: Vec<Record>) {
        let state = &mut *lock(&self.state);
        state.told.entry(rank).or_insert_with(|| {
            state.missing = state.missing.saturating_sub(1);
            records
        });
        self.changed.notify_all();
    }

    /// Waits until every rank has spoken or has had its time, and gives the records by rank.
    pub fn collect(&self) -> Vec<Record> {
        let mut state = lock(&self.state);
        let deadline = *state.deadline.get_or_insert_with(|| Instant::now() + Self::PATIENCE);
        let left = deadline.saturating_duration_since(Instant::now());
        let waited = self.changed.wait_timeout_while(state, left, |state| state.missing > 0);
        waited.unwrap_or_else(PoisonError::into_inner).0.told.values().flatten().cloned().collect()
    }
}

/// An error's share in a [`History`], which has no part in comparing errors.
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
