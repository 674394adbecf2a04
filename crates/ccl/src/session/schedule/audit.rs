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

use super::{OpenRpc, Schedule};
use crate::monitor::OpCounts;
use crate::session::queue::Suspension;
use crate::worker::protocol::ControlMessage;

/// If an engine's graphs hide operations, the other workers have this long to fail a call as its
/// first worker did.
const GRAPH_FAILURE_TIMEOUT: Duration = Duration::from_secs(2);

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
    counts: Vec<Option<(OpCounts, u64)>>,
    /// Whether the same workers have been suspended throughout.
    valid: bool,
}

impl Audit {
    fn invalidate_round(&mut self) {
        if let Some(round) = &mut self.round {
            round.valid = false;
        }
    }
}

impl Schedule {
    /// An audit asks for counts this often.
    pub const AUDIT_INTERVAL: Duration = Duration::from_millis(20);

    /// Takes the counts of `rank`.
    pub fn count(&mut self, rank: usize, counts: OpCounts, call: u64) {
        if let Some(round) = &mut self.audit.round {
            round.counts[rank] = Some((counts, call));
        }
    }

    pub(super) fn suspend(&mut self, rank: usize, suspension: Suspension) {
        if self.broken.is_none() && self.workers[rank].suspension.is_none() {
            self.workers[rank].suspension = Some(suspension);
            self.audit.invalidate_round();
        }
    }

    /// Returns why the session cannot go on after an RPC that all its workers have answered.
    pub(super) fn fatal_cause(&self, rpc: &OpenRpc) -> Option<Error> {
        let OpenRpc { shared, deps, answers, .. } = rpc;
        let failure = answers.failure.as_ref().filter(|_| deps.is_some());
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
        let mut earlier = self.failures.iter().rev().filter(|(id, _)| *id < shared.id);
        let (_, cause) = earlier.find(|(_, cause)| !cause.was_reported_by(shared.id))?;
        let state =
            format!("a failed call may have left the messages of {} out of step", shared.name);
        Some(cause.error.clone().context(state))
    }

    /// Takes the audit a step further, once nothing else can be done.
    pub(super) fn advance_audit(&mut self) {
        let Some((_, latest)) = self.suspensions().max_by_key(|(_, it)| it.rpc) else { return };
        let cut = self.suspensions().filter_map(|(rank, _)| self.workers[rank].next_rpc()).min();
        let cut = cut.unwrap_or(u64::MAX);
        if self.rpcs.front().is_some_and(|rpc| rpc.shared.id < cut) {
            match self.find_stranded(cut).or_else(|| self.find_overdue()) {
                Some(cause) => self.fail(cause),
                None => self.ask_for_counts(),
            }
        } else if self.audit.balance != 0 {
            let state = "a failed call has left the workers' collectives or messages unmatched";
            self.fail(latest.cause.clone().context(state));
        } else if cut != u64::MAX || self.unreported().is_none() {
            // Until the program knows of the failure, it may yet call for the other end of a missed
            // send or receive.
            self.resume(cut);
        }
    }

    pub(super) fn suspensions(&self) -> impl Iterator<Item = (usize, &Suspension)> {
        (0..).zip(&self.workers).filter_map(|(rank, it)| Some((rank, it.suspension.as_ref()?)))
    }

    fn resume(&mut self, cut: u64) {
        for worker in &mut self.workers {
            if worker.next_rpc().unwrap_or(u64::MAX) == cut
                && worker.suspension.take().is_some_and(|it| it.paused)
            {
                worker.notify(&ControlMessage::Resume);
            }
        }
        self.audit.invalidate_round();
        self.moved = true;
    }

    fn find_stranded(&self, cut: u64) -> Option<Error> {
        let round = self.audit.round.as_ref().filter(|round| round.valid)?;
        let counts: Vec<_> = round.counts.iter().map(Option::as_ref).collect::<Option<_>>()?;
        self.suspensions().find_map(|(suspended, it)| {
            let is_stranded = |&rank: &usize| {
                let (own, call) = counts[rank];
                // Counts can overtake the replies to earlier calls, which ending the session would
                // then fail.
                let has_replied = self.workers[rank].next_rpc().is_none_or(|next| next >= *call);
                has_replied && *call < cut && own.is_ahead_of(&counts[suspended].0)
            };
            let stranded: Vec<_> = (0..counts.len()).filter(is_stranded).collect();
            let ranks = (!stranded.is_empty()).then_some(Ranks(&stranded))?;
            let state =
                format!("a failed call has left {ranks} waiting in a collective or message");
            Some(it.cause.clone().context(state))
        })
    }

    /// Finds a call that has failed on only some workers for too long. A worker that waits for a
    /// graph's collective shows in no counts.
    fn find_overdue(&self) -> Option<Error> {
        let is_overdue = |&(rank, it): &(usize, &Suspension)| {
            self.index(it.rpc).is_some()
                && self.workers[rank].progress.elapsed() >= GRAPH_FAILURE_TIMEOUT
        };
        let (_, it) = self.suspensions().filter(|_| self.audit.has_graphs).find(is_overdue)?;
        Some(it.cause.clone().context(MAY_BE_UNMATCHED))
    }

    fn ask_for_counts(&mut self) {
        let is_over = |round: &Round| {
            round.counts.iter().all(Option::is_some)
                && round.asked.elapsed() >= Self::AUDIT_INTERVAL
        };
        if self.audit.round.as_ref().is_none_or(is_over) {
            let counts = self.workers.iter().map(|_| None).collect();
            self.audit.round = Some(Round { asked: Instant::now(), counts, valid: true });
            self.workers.iter().for_each(|worker| worker.notify(&ControlMessage::GetCounts));
        }
    }
}
