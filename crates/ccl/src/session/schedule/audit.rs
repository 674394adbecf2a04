//! Finds out, after a failed call, whether the workers are still in step.
//!
//! A worker that failed in a call, or was not sent one, is suspended before its next RPC: the
//! *cut*. If all RPCs before the cut finish and the workers' balances add up to zero, nobody
//! counted on what the worker missed, and it resumes. Until those RPCs finish, the workers are
//! asked for their operation counts. A worker is *stranded* if it has issued, before the cut, an
//! operation that a suspended worker has not matched.
//!
//! Two things escape that check, and end the session on suspicion: a send and a receive in separate
//! calls that were issued in ignorance of a failure, and the uncounted replays of an engine's own
//! graphs.

use std::time::{Duration, Instant};

use ccl_core::{Error, Ranks};

use super::{Job, Schedule};
use crate::launch::channel::Notice;
use crate::monitor::Tally;
use crate::session::link::Hold;

/// If an engine's graphs hide operations, the other workers have this long to fail a call as its
/// first worker did.
const GRAPH_GRACE: Duration = Duration::from_secs(2);

const MAY_BE_UNMATCHED: &str =
    "a call has failed on only some workers, which may have left a graph's collectives unmatched";

#[derive(Default)]
pub(super) struct Audit {
    /// The balance of the RPCs before the first unfinished one.
    pub balance: u64,
    /// Whether a worker that failed had calls in an engine's graphs.
    pub has_graphs: bool,
    round: Option<Round>,
}

/// One request for all workers' operation counts.
struct Round {
    asked: Instant,
    /// Each worker's counts, with the last call that the worker had begun.
    tallies: Vec<Option<(Tally, u64)>>,
    /// Whether the same workers have been suspended throughout.
    valid: bool,
}

impl Schedule {
    /// An audit asks for counts this often.
    pub const TICK: Duration = Duration::from_millis(20);

    /// Takes the counts of `rank`.
    pub fn count(&mut self, rank: usize, tally: Tally, call: u64) {
        if let Some(round) = &mut self.audit.round {
            round.tallies[rank] = Some((tally, call));
        }
    }

    pub fn is_auditing(&self) -> bool {
        !self.jobs.is_empty() && self.holds().next().is_some()
    }

    pub(super) fn hold(&mut self, rank: usize, hold: Hold) {
        if self.broken.is_none() && self.links[rank].hold.is_none() {
            self.links[rank].hold = Some(hold);
            self.audit.round.iter_mut().for_each(|round| round.valid = false);
        }
    }

    /// Returns why the session cannot go on after an RPC that all its workers have answered.
    pub(super) fn harm_of(&self, Job { outcome, needs, answers, .. }: &Job) -> Option<Error> {
        let failure = answers.failure.as_ref().filter(|_| needs.is_some());
        match failure.map(|failure| failure.cause.error.clone()) {
            Some(error) if answers.fatal => return Some(error),
            Some(error) if self.audit.has_graphs && answers.failed < answers.count => {
                return Some(error.context(MAY_BE_UNMATCHED));
            }
            _ if answers.balance == 0 => return None,
            _ => {}
        }
        // The call has one end of a point-to-point operation, which may pair with the wrong end if
        // an earlier call has failed to send or to receive.
        let mut earlier = self.failures.iter().rev().filter(|(id, _)| *id < outcome.id);
        let (_, cause) = earlier.find(|(_, cause)| !cause.was_told_by(outcome.id))?;
        let what = &outcome.what;
        Some(cause.error.clone().context(format_args!(
            "a failed call may have left the messages of {what} out of step"
        )))
    }

    /// Takes the audit a step further, once nothing else can be done.
    pub(super) fn review(&mut self) {
        let Some((_, latest)) = self.holds().max_by_key(|(_, hold)| hold.job) else { return };
        let cut = self.holds().filter_map(|(rank, _)| self.links[rank].next_job()).min();
        let cut = cut.unwrap_or(u64::MAX);
        if self.jobs.front().is_some_and(|job| job.outcome.id < cut) {
            match self.find_stranded(cut).or_else(|| self.find_overdue()) {
                Some(cause) => self.give_up(cause),
                None => self.ask_for_tallies(),
            }
        } else if self.audit.balance != 0 {
            let state = "a failed call has left the workers' collectives or messages unmatched";
            self.give_up(latest.cause.clone().context(state));
        } else if cut != u64::MAX || self.untold().is_none() {
            // Until the program knows of the failure, it may yet call for the other end of a missed
            // send or receive.
            self.release(cut);
        }
    }

    fn holds(&self) -> impl Iterator<Item = (usize, &Hold)> {
        self.links.iter().enumerate().filter_map(|(rank, link)| Some((rank, link.hold.as_ref()?)))
    }

    fn release(&mut self, cut: u64) {
        for link in &mut self.links {
            if link.next_job().unwrap_or(u64::MAX) == cut
                && link.hold.take().is_some_and(|hold| hold.paused)
            {
                link.notify(&Notice::Resume);
            }
        }
        self.audit.round.iter_mut().for_each(|round| round.valid = false);
        self.moved = true;
    }

    fn find_stranded(&self, cut: u64) -> Option<Error> {
        let round = self.audit.round.as_ref().filter(|round| round.valid)?;
        let tallies: Vec<_> = round.tallies.iter().map(Option::as_ref).collect::<Option<_>>()?;
        self.holds().find_map(|(held, hold)| {
            let is_stranded = |&rank: &usize| {
                let (tally, call) = tallies[rank];
                // Counts can overtake the replies to earlier calls, which ending the session would
                // then fail.
                let is_heard = self.links[rank].next_job().is_none_or(|next| next >= *call);
                is_heard && *call < cut && tally.is_ahead_of(&tallies[held].0)
            };
            let stranded: Vec<_> = (0..tallies.len()).filter(is_stranded).collect();
            let state = || {
                format!(
                    "a failed call has left {} waiting in a collective or message",
                    Ranks(&stranded)
                )
            };
            (!stranded.is_empty()).then(|| hold.cause.clone().context(state()))
        })
    }

    /// Finds a call that has failed on only some workers for too long. A worker that waits for a
    /// graph's collective shows in no counts.
    fn find_overdue(&self) -> Option<Error> {
        let is_overdue = |&(rank, hold): &(usize, &Hold)| {
            self.index(hold.job).is_some() && self.links[rank].progress.elapsed() >= GRAPH_GRACE
        };
        let (_, hold) = self.holds().filter(|_| self.audit.has_graphs).find(is_overdue)?;
        Some(hold.cause.clone().context(MAY_BE_UNMATCHED))
    }

    fn ask_for_tallies(&mut self) {
        let is_over = |round: &Round| {
            round.tallies.iter().all(Option::is_some) && round.asked.elapsed() >= Self::TICK
        };
        if self.audit.round.as_ref().is_none_or(is_over) {
            let tallies = self.links.iter().map(|_| None).collect();
            self.audit.round = Some(Round { asked: Instant::now(), tallies, valid: true });
            self.links.iter().for_each(|link| link.notify(&Notice::Count));
        }
    }
}
