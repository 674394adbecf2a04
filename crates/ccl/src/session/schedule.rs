//! The state machine of a session's RPCs. It gives them to all workers in one order, keeps back an
//! RPC whose dependencies may yet fail, and collects the replies. Nothing here waits.

mod audit;

use std::collections::VecDeque;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Ranks, Result};

use self::audit::Audit;
use super::queue::{Entry, MAX_RPCS, Suspension, WorkerQueue};
use super::rpc::{Cause, Dependency, Failure, Rpc, RpcName};
use super::wire::{self, CommState, Command, Reply};
use crate::worker::failure::{is_cause_of, may_be_secondary, secondary, shut_down};
use crate::worker::protocol::ControlMessage;

/// The controller waits this much longer than its workers do, because their timeouts say more.
const TIMEOUT_MARGIN: Duration = Duration::from_millis(500);
const ENDED: &str = "the session cannot go on";

pub(super) struct Schedule {
    pub workers: Vec<WorkerQueue>,
    group_size: usize,
    timeout: Duration,
    /// The id that the next RPC will get.
    pub next_id: u64,
    /// The unfinished RPCs, in order.
    rpcs: VecDeque<OpenRpc>,
    /// Whether anything has happened since [`advance`](Self::advance) last said so.
    moved: bool,
    /// The failed calls that have not been reported to the program, or had not been when it issued
    /// an RPC that is still unfinished.
    failures: Vec<(u64, Arc<Cause>)>,
    /// Why the session cannot go on.
    broken: Option<Error>,
    audit: Audit,
}

/// An RPC that not all of its workers have answered.
struct OpenRpc {
    /// The part that the RPC's remote, waiters and dependants share.
    shared: Arc<Rpc>,
    /// What a call waits for. A fetch has `None` and is sent at once, since it changes nothing.
    deps: Option<Vec<Dependency>>,
    answers: Answers,
    /// The balance of the finished RPCs that directly follow this one.
    later_balance: u64,
}

/// What an RPC's workers have answered so far.
#[derive(Default)]
struct Answers {
    count: usize,
    payloads: Vec<Vec<u8>>,
    failure: Option<Failure>,
    /// The number of workers that failed or were skipped.
    failed: usize,
    skipped: Vec<usize>,
    fatal: bool,
    balance: u64,
}

/// What to do with the RPC that is next for a worker.
enum Dispatch {
    Send,
    Wait,
    Fail(Failure),
}

impl Schedule {
    pub fn new(workers: Vec<WorkerQueue>, group_size: usize, timeout: Duration) -> Self {
        let (next_id, rpcs, moved, failures, broken, audit) = Default::default();
        Self { workers, group_size, timeout, next_id, rpcs, moved, failures, broken, audit }
    }

    pub fn is_empty(&self) -> bool {
        self.rpcs.is_empty()
    }

    /// Queues an RPC, whose id is [`next_id`](Self::next_id). Only a call has `deps`.
    pub fn add(
        &mut self,
        name: RpcName,
        ranks: Range<usize>,
        frame: Vec<u8>,
        deps: Option<Vec<Dependency>>,
    ) -> Arc<Rpc> {
        let (id, frame) = (self.next_id, Arc::new(frame));
        for worker in &mut self.workers[ranks.clone()] {
            worker.push(Entry { rpc: Some(id), frame: frame.clone() });
        }
        let payloads = vec![Vec::new(); if deps.is_some() { 0 } else { ranks.len() }];
        let answers = Answers { payloads, ..Answers::default() };
        let shared = Arc::new(Rpc { id, name, ranks, result: OnceLock::new() });
        self.rpcs.push_back(OpenRpc { shared: shared.clone(), deps, answers, later_balance: 0 });
        self.next_id += 1;
        shared
    }

    /// Has the workers drop a call's results, after the RPCs so far.
    pub fn free(&mut self, made: &Rpc) {
        let Ok(frame) = wire::frame(&Command::Free(made.id), &[]).map(Arc::new) else { return };
        for worker in &mut self.workers[made.ranks.clone()] {
            worker.push(Entry { rpc: None, frame: frame.clone() });
        }
    }

    /// Takes the replies that have come, and sends what can be sent. Returns whether anything
    /// happened.
    pub fn advance(&mut self) -> bool {
        (0..self.workers.len()).for_each(|rank| self.collect(rank));
        let mut moved = false;
        loop {
            (0..self.workers.len()).for_each(|rank| self.dispatch(rank));
            if !self.moved {
                self.advance_audit();
            }
            if !std::mem::take(&mut self.moved) {
                return moved;
            }
            moved = true;
        }
    }

    /// Returns whether some thread must go on advancing the schedule, even if the program waits for
    /// nothing.
    pub fn needs_attention(&self) -> bool {
        let is_auditing = || !self.rpcs.is_empty() && self.suspensions().next().is_some();
        self.workers.iter().any(WorkerQueue::needs_attention) || is_auditing()
    }

    pub fn check(&self) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)
    }

    /// Returns the oldest error of a call that the program has not been given.
    pub fn take_unreported(&self) -> Result<()> {
        self.unreported().map_or(Ok(()), |cause| Err(cause.report(self.next_id)))
    }

    /// Returns how much longer a wait for the RPCs up to `id`, which began at `since`, may last.
    pub fn time_left(&self, since: Instant, id: u64) -> Duration {
        let awaited = self.workers.iter().filter(|worker| worker.owes(id));
        let last = awaited.map(|worker| worker.progress).fold(since, Instant::max);
        self.timeout.saturating_add(TIMEOUT_MARGIN).saturating_sub(last.elapsed())
    }

    /// Returns the error of a wait for the RPCs up to `id` that has lasted too long.
    pub fn timeout_error(&self, id: u64) -> Error {
        let awaited = self.index(id).map(|index| &self.rpcs[index].shared.ranks);
        let awaited = &self.workers[awaited.map_or(0..self.workers.len(), Range::clone)];
        let first = awaited.iter().filter_map(WorkerQueue::next_rpc).min();
        let Some(rpc) = first.and_then(|id| self.index(id)).map(|index| &self.rpcs[index]) else {
            return Error::new(ErrorKind::Timeout, "timed out waiting for the workers to end");
        };
        let Rpc { id, name, ranks, .. } = &*rpc.shared;
        let late: Vec<_> = ranks.clone().filter(|&rank| self.workers[rank].owes(*id)).collect();
        let mut message = format!("timed out waiting for {} to finish {name}", Ranks(&late));
        if let Some(failure) = &rpc.answers.failure {
            message += &format!(", after {}", failure.cause.error);
        }
        Error::new(ErrorKind::Timeout, message).with_ranks(late)
    }

    /// Takes the lifeline of `rank`, once the worker has been sent its spec.
    pub fn attach(&mut self, rank: usize, lifeline: Arc<UnixStream>) {
        self.workers[rank].lifeline = Some(lifeline);
        if let Some(error) = &self.broken {
            self.workers[rank].notify(&ControlMessage::Abort(secondary(error)));
        }
    }

    /// Refuses all later calls, and returns why the session could not go on, if it could not.
    pub fn close(&mut self) -> Result<()> {
        self.check()?;
        self.broken = Some(shut_down().context(ENDED));
        self.workers.iter().for_each(|worker| worker.notify(&ControlMessage::Resume));
        Ok(())
    }

    /// Notes that `rank` will answer no more.
    pub fn mark_gone(&mut self, rank: usize, error: Error) {
        self.collect(rank);
        self.workers[rank].gone.get_or_insert(error.clone());
        self.fail(error.clone());
        while let Some(id) = self.workers[rank].running.pop_front() {
            self.answer(rank, id, Err(Failure::new(error.clone())));
        }
    }

    /// Fails the unfinished calls, all later ones, and the workers' communicators.
    pub fn fail(&mut self, cause: Error) {
        let error = cause.clone().context(ENDED);
        self.moved = true;
        if let Some(first) = &mut self.broken {
            if is_cause_of(&error, first) {
                *first = error;
            }
            return;
        }
        let abort = ControlMessage::Abort(secondary(&cause));
        for worker in &mut self.workers {
            worker.suspension = None;
            worker.notify(&abort);
        }
        let failure = Failure::new(error.clone());
        for rpc in self.rpcs.iter().filter(|rpc| rpc.deps.is_some()) {
            let _ = rpc.shared.result.set(Err(failure.clone()));
        }
        self.broken = Some(error);
    }

    fn unreported(&self) -> Option<&Arc<Cause>> {
        let mut causes = self.failures.iter().map(|(_, cause)| cause);
        causes.find(|cause| !cause.was_reported_by(self.next_id))
    }

    fn index(&self, id: u64) -> Option<usize> {
        self.rpcs.binary_search_by_key(&id, |rpc| rpc.shared.id).ok()
    }

    /// Takes the replies that have come from `rank`.
    fn collect(&mut self, rank: usize) {
        while let Some(&id) = self.workers[rank].running.front() {
            let (reply, payload) = match self.workers[rank].receive(&mut self.moved) {
                Ok(Some(reply)) => reply,
                Ok(None) => return,
                Err(error) => (Reply::Failed(error, 0, CommState::Failed), Vec::new()),
            };
            self.workers[rank].running.pop_front();
            let Some(index) = self.index(id) else { continue };
            let answers = &mut self.rpcs[index].answers;
            let result = match reply {
                Reply::Done(balance) => {
                    answers.balance = answers.balance.wrapping_add(balance);
                    Ok(payload)
                }
                Reply::Refused(error) => Err(Failure::new(error)),
                Reply::Failed(error, balance, comm_state) => {
                    answers.balance = answers.balance.wrapping_add(balance);
                    answers.fatal |= comm_state == CommState::Failed;
                    self.audit.has_graphs |= comm_state == CommState::Uncounted;
                    // After a secondary failure, the call's other workers or a death may yet give
                    // the cause.
                    if comm_state == CommState::Failed && !may_be_secondary(&error) {
                        self.fail(error.clone());
                    }
                    self.suspend(rank, Suspension { rpc: id, cause: error.clone(), paused: true });
                    Err(Failure::new(error))
                }
            };
            self.answer(rank, id, result);
        }
    }

    /// Sends `rank` as much of its queue as may go now.
    fn dispatch(&mut self, rank: usize) {
        loop {
            let worker = &mut self.workers[rank];
            let flushed = worker.gone.is_some() || worker.flush(&mut self.moved);
            let (true, Some(&Entry { rpc, .. })) = (flushed, worker.peek()) else { return };
            let dispatch = self.decide(rank, rpc);
            let worker = &mut self.workers[rank];
            match dispatch {
                // A control message that precedes the lifeline would be lost. Holding back the
                // session's first call rules that out.
                Dispatch::Send if worker.suspension.is_none() && worker.lifeline.is_some() => {
                    worker.send_next()
                }
                // A suspension starts where the worker stands, so the worker must have come this
                // far.
                Dispatch::Fail(failure) if worker.running.is_empty() => {
                    worker.pop();
                    let Some(id) = rpc else { continue };
                    let cause = failure.cause.error.clone();
                    self.suspend(rank, Suspension { rpc: id, cause, paused: false });
                    self.answer(rank, id, Err(failure));
                }
                _ => return,
            }
        }
    }

    /// Decides what to do with the `rpc` that is next for `rank`.
    ///
    /// A call is sent once its dependencies cannot fail it, so that all of a group run it or none
    /// does. For a change to a value, a task waits only for the worker's own group, or else the
    /// stages of a pipeline could not overlap.
    fn decide(&self, rank: usize, rpc: Option<u64>) -> Dispatch {
        if let Some(error) = &self.workers[rank].gone {
            return Dispatch::Fail(Failure::new(error.clone()));
        }
        let rpc = rpc.and_then(|id| self.index(id)).map(|index| &self.rpcs[index]);
        let Some(OpenRpc { shared, deps: Some(deps), .. }) = rpc else {
            return Dispatch::Send;
        };
        if let Some(failure) = shared.failure() {
            return Dispatch::Fail(failure.clone());
        }
        let group = self.workers.chunks(self.group_size).nth(rank / self.group_size).unwrap_or(&[]);
        let is_past = |id| {
            self.index(id).is_none_or(|index| self.rpcs[index].answers.failure.is_none())
                && !group.iter().any(|worker| worker.owes(id))
        };
        let is_task = matches!(shared.name, RpcName::Task(_));
        for dep in deps {
            if let Some(failure) = dep.failure_for(shared.id) {
                return Dispatch::Fail(Failure { skipped: vec![rank], ..failure.clone() });
            }
            match dep {
                _ if dep.rpc().result.get().is_some() => {}
                Dependency::Change(change)
                    if is_task && change.ranks.contains(&rank) && is_past(change.id) => {}
                _ => return Dispatch::Wait,
            }
        }
        Dispatch::Send
    }

    /// Takes the answer of `rank` to an RPC, and finishes the RPC if that answer was the last.
    fn answer(&mut self, rank: usize, id: u64, result: Result<Vec<u8>, Failure>) {
        self.moved = true;
        self.workers[rank].progress = Instant::now();
        let Some(index) = self.index(id) else { return };
        let OpenRpc { shared, deps, answers, .. } = &mut self.rpcs[index];
        match result {
            Ok(payload) if deps.is_none() => answers.payloads[rank - shared.ranks.start] = payload,
            Ok(_) => {}
            Err(failure) => {
                answers.failed += 1;
                answers.skipped.extend(&failure.skipped);
                let is_better =
                    |first: &Failure| is_cause_of(&failure.cause.error, &first.cause.error);
                if answers.failure.as_ref().is_none_or(is_better) {
                    answers.failure = Some(failure);
                }
            }
        }
        answers.count += 1;
        if answers.count == shared.ranks.len() {
            self.finish(index);
        }
    }

    /// Removes an RPC that all its workers have answered, and sets its result.
    fn finish(&mut self, index: usize) {
        if let Some(cause) = self.fatal_cause(&self.rpcs[index]) {
            self.fail(cause);
        }
        let Some(OpenRpc { shared, deps, answers, later_balance }) = self.rpcs.remove(index) else {
            return;
        };
        let before = index.checked_sub(1).map(|before| &mut self.rpcs[before].later_balance);
        let balance = before.unwrap_or(&mut self.audit.balance);
        *balance = balance.wrapping_add(answers.balance).wrapping_add(later_balance);
        let Answers { payloads, mut failure, mut skipped, .. } = answers;
        if let (Some(failure), Some(_)) = (&mut failure, deps) {
            self.remember(shared.id, &failure.cause);
            if !failure.skipped.is_empty() {
                skipped.sort_unstable();
                failure.skipped = skipped;
            }
        }
        let _ = shared.result.set(failure.map_or(Ok(payloads), Err));
    }

    /// Adds the failure of the call `id` to `failures`, and drops those that no longer matter.
    fn remember(&mut self, id: u64, cause: &Arc<Cause>) {
        let first = self.rpcs.front().map_or(self.next_id, |rpc| rpc.shared.id);
        self.failures.retain(|(_, cause)| !cause.was_reported_by(first));
        let is_known = self.failures.iter().any(|(_, known)| Arc::ptr_eq(known, cause));
        if !is_known && self.failures.len() < MAX_RPCS {
            self.failures.push((id, cause.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use ccl_cpu::session_pipes::SessionPipes;

    use super::*;

    #[test]
    fn a_worker_gets_no_rpc_before_it_can_get_control_messages() -> Result<()> {
        let workers = vec![WorkerQueue::new(SessionPipes::create(1)?.controller_ends(0))];
        let mut schedule = Schedule::new(workers, 1, Duration::MAX);
        schedule.add(RpcName::Other("a call"), 0..1, vec![0], Some(Vec::new()));
        schedule.advance();
        assert!(schedule.workers[0].running.is_empty());
        schedule.attach(0, Arc::new(UnixStream::pair()?.0));
        schedule.advance();
        assert_eq!(schedule.workers[0].running, [0]);
        Ok(())
    }
}
