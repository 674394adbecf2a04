//! Counts of the collectives and point-to-point calls that a rank has issued, on all its
//! communicators. They tell a session whether a failed call has left its workers out of step.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use ccl_core::LaneId;
use ccl_core::sync::lock;
use serde::{Deserialize, Serialize};

use super::{CommMonitor, RankMonitor, derive_id};

/// One rank's counts at some moment, by the communicator's id.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OpCounts(BTreeMap<u64, CommCounts>);

#[derive(Clone, Serialize, Deserialize)]
struct CommCounts {
    rank: usize,
    issued: BTreeMap<LaneId, u64>,
}

impl OpCounts {
    /// Returns whether this rank has issued an operation that `other` has yet to match.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        let is_ahead = |ours: &CommCounts, theirs: &CommCounts| {
            ours.on(LaneId::Collective) > theirs.on(LaneId::Collective)
                || ours.on(LaneId::Send(theirs.rank)) > theirs.on(LaneId::Recv(ours.rank))
                || ours.on(LaneId::Recv(theirs.rank)) > theirs.on(LaneId::Send(ours.rank))
        };
        self.0.iter().any(|(id, ours)| other.0.get(id).is_some_and(|it| is_ahead(ours, it)))
    }
}

impl RankMonitor {
    /// Returns the counts of this rank's open communicators.
    pub fn op_counts(&self) -> OpCounts {
        let counts = |monitor: Arc<CommMonitor>| {
            let issued =
                monitor.logs().iter().map(|log| (log.lane, log.issued_with_requests())).collect();
            (monitor.id, CommCounts { rank: monitor.rank, issued })
        };
        let open = self.monitors().into_iter().filter(|it| it.is_open());
        OpCounts(open.map(counts).collect())
    }

    /// Returns a checksum of all that this rank has ever issued in the job. The balances of all
    /// ranks add up to zero, with wrapping, if every operation has been issued by all ranks that
    /// take part in it, and otherwise almost surely do not.
    pub fn balance(&self) -> u64 {
        let monitors = lock(&self.monitors);
        let all: Vec<_> = monitors.by_id.values().filter_map(Weak::upgrade).collect();
        let open = all.iter().filter(|monitor| monitor.is_open());
        let sum = open.fold(monitors.closed_balance, |sum, it| sum.wrapping_add(it.own_balance()));
        // Dropping a monitor takes the lock, so the lock is released before `all`.
        drop(monitors);
        sum
    }
}

impl CommMonitor {
    /// Notes that a call has been captured in an engine's graph, whose launches nobody counts.
    pub fn note_engine_capture(&self) {
        lock(&self.rank_monitor.monitors).has_engine_graphs = true;
    }

    /// Returns whether an engine has captured a call of any of this rank's communicators.
    pub fn has_engine_graphs(&self) -> bool {
        lock(&self.rank_monitor.monitors).has_engine_graphs
    }

    /// Notes that the rank has left this communicator. Returns whether it was open.
    pub(super) fn mark_closed(&self) -> bool {
        let balance = &mut lock(&self.rank_monitor.monitors).closed_balance;
        let was_open = self.opened.swap(false, Ordering::Relaxed);
        *balance = balance.wrapping_add(if was_open { self.own_balance() } else { 0 });
        was_open
    }

    /// Returns this communicator's part of the balance. A collective counts as a send from each
    /// rank to the next, round the ring.
    fn own_balance(&self) -> u64 {
        let (rank, size) = (self.rank, self.members.len());
        let pair = |from: usize, to: usize| derive_id(self.id, [from as u64, to as u64]);
        let weight = |lane| match lane {
            LaneId::Collective => pair(rank, size).wrapping_sub(pair((rank + 1) % size, size)),
            LaneId::Send(peer) => pair(rank, peer),
            LaneId::Recv(peer) => pair(peer, rank).wrapping_neg(),
        };
        let logs = lock(&self.logs);
        let parts = logs.values().map(|it| weight(it.lane).wrapping_mul(it.issued_with_requests()));
        parts.fold(0, u64::wrapping_add)
    }
}

impl CommCounts {
    fn on(&self, lane: LaneId) -> u64 {
        self.issued.get(&lane).copied().unwrap_or(0)
    }
}
