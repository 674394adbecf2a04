//! Counts of the collectives and messages that a rank has issued, on all its communicators. They
//! tell a session whether a failed call has left its workers out of step.

use std::sync::Weak;
use std::sync::atomic::Ordering;

use ccl_core::sync::lock;
use serde::{Deserialize, Serialize};

use super::{Hub, Line, Watch, derive_id};

/// One rank's counts at some moment.
#[derive(Serialize, Deserialize)]
pub(crate) struct Tally(Vec<Counts>);

#[derive(Serialize, Deserialize)]
struct Counts {
    comm: u64,
    rank: usize,
    issued: Vec<(Line, u64)>,
}

impl Tally {
    /// Whether this rank has issued an operation that `other` has yet to match.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        let is_ahead = |ours: &Counts, theirs: &Counts| {
            ours.on(Line::Collectives) > theirs.on(Line::Collectives)
                || ours.on(Line::SendsTo(theirs.rank)) > theirs.on(Line::ReceivesFrom(ours.rank))
                || ours.on(Line::ReceivesFrom(theirs.rank)) > theirs.on(Line::SendsTo(ours.rank))
        };
        self.0
            .iter()
            .any(|ours| other.0.iter().any(|it| it.comm == ours.comm && is_ahead(ours, it)))
    }
}

impl Watch {
    /// The counts of this rank's open communicators, this one among them.
    pub fn tally(&self) -> Tally {
        let counts =
            |watch: &Self| Counts { comm: watch.id, rank: watch.rank, issued: watch.issued() };
        Tally(self.hub.watches().iter().filter(|it| it.is_open()).map(|it| counts(it)).collect())
    }

    /// All that this rank has ever issued in the job, as one number. Those of all ranks add up to
    /// zero, with wrapping, if every operation has been issued by all who take part in it, and
    /// otherwise almost surely do not.
    pub fn balance(&self) -> u64 {
        let watches = lock(&self.hub.watches);
        let all: Vec<_> = watches.by_id.values().filter_map(Weak::upgrade).collect();
        let open = all.iter().filter(|watch| watch.is_open());
        let sum = open.fold(watches.closed_balance, |sum, it| sum.wrapping_add(it.own_balance()));
        // Dropping a watch takes the lock.
        drop(watches);
        sum
    }

    /// Notes that a call has been captured in an engine's own graph, whose replays nobody counts.
    pub fn note_foreign_capture(&self) {
        lock(&self.hub.watches).has_foreign_graphs = true;
    }

    /// Whether that has happened on any of this rank's communicators.
    pub fn has_foreign_graphs(&self) -> bool {
        lock(&self.hub.watches).has_foreign_graphs
    }

    pub(super) fn issued(&self) -> Vec<(Line, u64)> {
        self.ledgers().iter().map(|ledger| (ledger.line, ledger.issued())).collect()
    }

    /// A collective counts as a message from each rank to the next, round the ring.
    fn own_balance(&self) -> u64 {
        let (rank, size) = (self.rank, self.members.len());
        let pair = |from: usize, to: usize| derive_id(self.id, [from as u64, to as u64]);
        let weight = |line| match line {
            Line::Collectives => pair(rank, size).wrapping_sub(pair((rank + 1) % size, size)),
            Line::SendsTo(peer) => pair(rank, peer),
            Line::ReceivesFrom(peer) => pair(peer, rank).wrapping_neg(),
        };
        let ledgers = lock(&self.ledgers);
        let parts = ledgers.values().map(|it| weight(it.line).wrapping_mul(it.issued()));
        parts.fold(0, u64::wrapping_add)
    }
}

impl Hub {
    /// Notes that the rank has left the communicator of `watch`. Says whether that was open.
    pub(super) fn close(&self, watch: &Watch) -> bool {
        let balance = &mut lock(&self.watches).closed_balance;
        let was_open = watch.opened.swap(false, Ordering::Relaxed);
        *balance = balance.wrapping_add(if was_open { watch.own_balance() } else { 0 });
        was_open
    }
}

impl Counts {
    fn on(&self, line: Line) -> u64 {
        self.issued.iter().find(|it| it.0 == line).map_or(0, |it| it.1)
    }
}
