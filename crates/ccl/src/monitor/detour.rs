//! Waits that are not calls, and so show in no ledger: a set-up, a shrink, the check of a result.
//!
//! A rank in one looks idle to the peers that wait for it. It may as well be slow by itself, or have
//! other threads, so the blame passes through it only to a rank that does not answer.

use std::collections::BTreeSet;
use std::sync::Arc;

use ccl_core::sync::lock;

use super::Hub;
use super::message::{Answer, Question};
use super::watch::PATIENCE;

/// Lasts as long as the wait.
#[must_use]
pub(crate) struct Detour {
    _ranks: Arc<[usize]>,
}

impl Hub {
    /// Notes that a thread of this rank cannot go on without these `ranks`.
    pub fn detour(&self, ranks: impl IntoIterator<Item = usize>) -> Detour {
        let (ranks, mut detours) = (ranks.into_iter().collect(), lock(&self.detours));
        detours.retain(|it| it.strong_count() > 0);
        detours.push(Arc::downgrade(&ranks));
        Detour { _ranks: ranks }
    }

    /// The ranks that this one waits for, on detours and in stuck calls.
    pub(super) fn needed(&self) -> BTreeSet<usize> {
        let calls = self.watches().into_iter().flat_map(|watch| watch.awaited());
        let mut ranks: BTreeSet<_> = calls.flat_map(|wait| wait.ranks).collect();
        lock(&self.detours).iter().filter_map(|it| it.upgrade()).for_each(|it| ranks.extend(&*it));
        ranks
    }

    /// Follows the waits of `ranks` to the nearest that are not lost, and yet do not answer.
    pub(super) fn silent_behind(&self, mut ranks: Vec<usize>) -> Vec<usize> {
        let (mut reached, mut silent) = (BTreeSet::from_iter(ranks.clone()), Vec::new());
        while silent.is_empty() && !ranks.is_empty() {
            let questions = ranks.iter().map(|&rank| (rank, Question::Needed));
            let answers = self.post().ask(0, questions, PATIENCE);
            for (rank, answer) in std::mem::take(&mut ranks).into_iter().zip(answers) {
                match answer {
                    Some(Answer::Needed(next)) => {
                        ranks.extend(next.into_iter().filter(|&it| reached.insert(it)));
                    }
                    _ if self.post().is_lost(rank) => {}
                    _ => silent.push(rank),
                }
            }
        }
        silent.sort_unstable();
        silent
    }
}
