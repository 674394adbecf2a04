//! After a failed call: finds out whether the workers are still in step.
//!
//! A worker that failed in a call, or was not sent one, is held before its next job: the *cut*.
//! If all jobs before the cut finish and the workers' balances add up to zero, nobody counted on
//! what it missed, and it goes on. Until they finish the workers are asked for their tallies, and
//! one that has issued, before the cut, what a held worker has not matched is stranded.

use std::time::{Duration, Instant};

use ccl_core::{Error, Ranks};

use super::Schedule;
use crate::launch::channel::Notice;
use crate::monitor::Tally;
use crate::session::link::Hold;

#[derive(Default)]
pub(super) struct Audit {
    /// Of the jobs before the first that is unfinished.
    pub balance: u64,
    /// Why workers are held, while any are.
    cause: Option<Error>,
    round: Option<Round>,
}

/// One request for all workers' tallies.
struct Round {
    asked: Instant,
    /// Each with the last call that its worker had begun.
    tallies: Vec<Option<(Tally, u64)>>,
    /// Whether the same workers have been held throughout.
    valid: bool,
}

impl Schedule {
    /// How often an audit asks for tallies.
    pub const TICK: Duration = Duration::from_millis(20);

    /// Takes the tally of `rank`.
    pub fn count(&mut self, rank: usize, tally: Tally, call: u64) {
        if let Some(round) = &mut self.audit.round {
            round.tallies[rank] = Some((tally, call));
        }
    }

    pub fn is_auditing(&self) -> bool {
        self.audit.cause.is_some() && self.broken.is_none() && !self.jobs.is_empty()
    }

    pub(super) fn hold(&mut self, rank: usize, hold: Hold, cause: &Error) {
        if self.broken.is_none() && self.links[rank].hold == Hold::None {
            self.links[rank].hold = hold;
            self.audit.cause.get_or_insert_with(|| cause.clone());
            self.audit.round.iter_mut().for_each(|round| round.valid = false);
        }
    }

    /// Takes the audit a step further, once nothing else can be done.
    pub(super) fn review(&mut self) {
        if self.audit.cause.is_none() || self.broken.is_some() {
            return;
        }
        let held = self.links.iter().filter(|link| link.hold != Hold::None);
        let cut = held.filter_map(|link| link.next_job()).min().unwrap_or(u64::MAX);
        if self.jobs.front().is_some_and(|job| job.outcome.id < cut) {
            self.look_for_stranded(cut);
        } else if self.audit.balance != 0 {
            self.strand("the workers' collectives or messages unmatched");
        } else if cut != u64::MAX || self.untold.iter().all(|cause| cause.is_told()) {
            // Until the program knows, it may yet call for the other end of a missed message.
            self.release(cut);
        }
    }

    fn release(&mut self, cut: u64) {
        for link in self.links.iter_mut().filter(|link| link.next_job().unwrap_or(u64::MAX) == cut)
        {
            if std::mem::replace(&mut link.hold, Hold::None) == Hold::Paused {
                link.notify(&Notice::Resume);
            }
        }
        self.audit.round.iter_mut().for_each(|round| round.valid = false);
        self.audit.cause.take_if(|_| self.links.iter().all(|link| link.hold == Hold::None));
        self.moved = true;
    }

    fn look_for_stranded(&mut self, cut: u64) {
        if let Some(round) = &self.audit.round {
            let tallies: Option<Vec<_>> = round.tallies.iter().map(Option::as_ref).collect();
            let Some(tallies) = tallies else { return };
            let held =
                || tallies.iter().zip(&self.links).filter(|(_, link)| link.hold != Hold::None);
            let is_stranded = |&rank: &usize| {
                let (tally, call) = tallies[rank];
                *call < cut && held().any(|((held, _), _)| tally.is_ahead_of(held))
            };
            let stranded: Vec<_> = (0..tallies.len()).filter(is_stranded).collect();
            if round.valid && !stranded.is_empty() {
                return self
                    .strand(&format!("{} waiting in a collective or message", Ranks(&stranded)));
            } else if round.asked.elapsed() < Self::TICK {
                return;
            }
        }
        let tallies = self.links.iter().map(|_| None).collect();
        self.audit.round = Some(Round { asked: Instant::now(), tallies, valid: true });
        self.links.iter().for_each(|link| link.notify(&Notice::Count));
    }

    fn strand(&mut self, state: &str) {
        if let Some(cause) = self.audit.cause.take() {
            self.give_up(cause.context(format_args!("a failed call has left {state}")));
        }
    }
}
