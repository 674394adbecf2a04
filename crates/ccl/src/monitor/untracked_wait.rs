//! Waits that are not calls, and so show in no log: a setup, a shrink, or the verification of a
//! result.
//!
//! A rank in such a wait looks idle to the peers that wait for it. It may also be slow by itself,
//! or have other threads, so the blame passes through it only to a rank that does not respond.

use std::collections::BTreeSet;
use std::sync::Arc;

use ccl_core::sync::lock;

use super::RankMonitor;
use super::comm_monitor::RESPONSE_TIMEOUT;
use super::message::{Request, Response};

/// A guard that is held for as long as the wait lasts.
#[must_use]
pub(crate) struct UntrackedWait {
    _ranks: Arc<[usize]>,
}

impl RankMonitor {
    /// Notes that a thread of this rank cannot go on without these `ranks`.
    pub fn untracked_wait(&self, ranks: impl IntoIterator<Item = usize>) -> UntrackedWait {
        let (ranks, mut untracked_waits) =
            (ranks.into_iter().collect(), lock(&self.untracked_waits));
        untracked_waits.retain(|it| it.strong_count() > 0);
        untracked_waits.push(Arc::downgrade(&ranks));
        UntrackedWait { _ranks: ranks }
    }

    /// Returns the ranks that this one waits for, in untracked waits and in stuck calls.
    pub(super) fn needed_ranks(&self) -> BTreeSet<usize> {
        let calls = self.monitors().into_iter().flat_map(|monitor| monitor.waiting_calls());
        let mut ranks: BTreeSet<_> = calls.flat_map(|wait| wait.ranks).collect();
        lock(&self.untracked_waits)
            .iter()
            .filter_map(|it| it.upgrade())
            .for_each(|it| ranks.extend(&*it));
        ranks
    }

    /// Follows the waits of `ranks` to the nearest ranks that are not lost, and yet do not respond.
    pub(super) fn silent_behind(&self, mut ranks: Vec<usize>) -> Vec<usize> {
        let (mut reached, mut silent) = (BTreeSet::from_iter(ranks.clone()), Vec::new());
        while silent.is_empty() && !ranks.is_empty() {
            let requests = ranks.iter().map(|&rank| (rank, Request::NeededRanks));
            let responses = self.control_plane().query(0, requests, RESPONSE_TIMEOUT);
            for (rank, response) in std::mem::take(&mut ranks).into_iter().zip(responses) {
                match response {
                    Some(Response::NeededRanks(next)) => {
                        ranks.extend(next.into_iter().filter(|&it| reached.insert(it)));
                    }
                    _ if self.control_plane().is_lost(rank) => {}
                    _ => silent.push(rank),
                }
            }
        }
        silent.sort_unstable();
        silent
    }
}
