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
use super::link::{Entry, Hold, Link, MAX_JOBS};
use super::outcome::{Cause, Failure, Need, Outcome, What};
use super::wire::{self, Aftermath, Command, Reply};
use crate::launch::channel::Notice;
use crate::launch::outcome::{echo, explains, may_be_echo};

/// The controller waits this much longer than its workers do, because their timeouts say more.
const GRACE: Duration = Duration::from_millis(500);
const ENDED: &str = "the session cannot go on";

pub(super) struct Schedule {
    pub links: Vec<Link>,
    group_size: usize,
    timeout: Duration,
    next_id: u64,
    /// The unfinished RPCs, in order.
    jobs: VecDeque<Job>,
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
struct Job {
    outcome: Arc<Outcome>,
    /// What a call waits for. A fetch has `None` and is sent at once, since it changes nothing.
    needs: Option<Vec<Need>>,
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
enum Turn {
    Send,
    Wait,
    Fail(Failure),
}

impl Schedule {
    pub fn new(links: Vec<Link>, group_size: usize, timeout: Duration) -> Self {
        let (next_id, jobs, moved, failures, broken, audit) = Default::default();
        Self { links, group_size, timeout, next_id, jobs, moved, failures, broken, audit }
    }

    pub fn next_id(&self) -> u64 {
        self.next_id
    }

    pub fn is_full(&self, ranks: Range<usize>) -> bool {
        self.links[ranks].iter().any(Link::is_full)
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Queues an RPC, whose id is [`next_id`](Self::next_id). Only a call has `dependencies`.
    pub fn add(
        &mut self,
        what: What,
        ranks: Range<usize>,
        frame: Vec<u8>,
        needs: Option<Vec<Need>>,
    ) -> Arc<Outcome> {
        let (id, frame) = (self.next_id, Arc::new(frame));
        for link in &mut self.links[ranks.clone()] {
            link.push(Entry { job: Some(id), frame: frame.clone() });
        }
        let payloads = vec![Vec::new(); if needs.is_some() { 0 } else { ranks.len() }];
        let answers = Answers { payloads, ..Answers::default() };
        let outcome = Arc::new(Outcome { id, what, ranks, result: OnceLock::new() });
        self.jobs.push_back(Job { outcome: outcome.clone(), needs, answers, later_balance: 0 });
        self.next_id += 1;
        outcome
    }

    /// Has the workers drop a call's results, after the RPCs so far.
    pub fn free(&mut self, made: &Outcome) {
        let Ok(frame) = wire::frame(&Command::Free(made.id), &[]).map(Arc::new) else { return };
        for link in &mut self.links[made.ranks.clone()] {
            link.push(Entry { job: None, frame: frame.clone() });
        }
    }

    /// Takes the replies that have come, and sends what can be sent. Returns whether anything
    /// happened.
    pub fn advance(&mut self) -> bool {
        (0..self.links.len()).for_each(|rank| self.collect(rank));
        let mut moved = false;
        loop {
            (0..self.links.len()).for_each(|rank| self.dispatch(rank));
            if !self.moved {
                self.review();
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
        self.links.iter().any(Link::needs_attention) || self.is_auditing()
    }

    pub fn check(&self) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)
    }

    /// Returns the oldest error of a call that the program has not been given.
    pub fn take_untold(&self) -> Result<()> {
        self.untold().map_or(Ok(()), |cause| Err(cause.tell(self.next_id)))
    }

    /// Returns how much longer a wait for the RPCs up to `id`, which began at `since`, may last.
    pub fn patience(&self, since: Instant, id: u64) -> Duration {
        let awaited = self.links.iter().filter(|link| link.owes(id));
        let last = awaited.map(|link| link.progress).fold(since, Instant::max);
        self.timeout.saturating_add(GRACE).saturating_sub(last.elapsed())
    }

    /// Returns the error of a wait for the RPCs up to `id` that has lasted too long.
    pub fn overdue(&self, id: u64) -> Error {
        let awaited = self.index(id).map(|index| &self.jobs[index].outcome.ranks);
        let awaited = &self.links[awaited.map_or(0..self.links.len(), Range::clone)];
        let first = awaited.iter().filter_map(Link::next_job).min();
        let Some(job) = first.and_then(|id| self.index(id)).map(|index| &self.jobs[index]) else {
            return Error::new(ErrorKind::Timeout, "timed out waiting for the workers to end");
        };
        let Outcome { id, what, ranks, .. } = &*job.outcome;
        let late: Vec<_> = ranks.clone().filter(|&rank| self.links[rank].owes(*id)).collect();
        let mut message = format!("timed out waiting for {} to finish {what}", Ranks(&late));
        if let Some(failure) = &job.answers.failure {
            message += &format!(", after {}", failure.cause.error);
        }
        Error::new(ErrorKind::Timeout, message).with_ranks(late)
    }

    /// Takes the lifeline of `rank`, once the worker has been sent its spec.
    pub fn attach(&mut self, rank: usize, lifeline: Arc<UnixStream>) {
        self.links[rank].lifeline = Some(lifeline);
        self.broken.iter().for_each(|error| self.links[rank].notify(&Notice::Stop(echo(error))));
    }

    /// Refuses all later calls, and returns why the session could not go on, if it could not.
    pub fn close(&mut self) -> Result<()> {
        self.check()?;
        self.broken = Some(super::shut_down().context(ENDED));
        self.links.iter().for_each(|link| link.notify(&Notice::Resume));
        Ok(())
    }

    /// Notes that `rank` will answer no more.
    pub fn lose(&mut self, rank: usize, error: Error) {
        self.collect(rank);
        self.links[rank].gone.get_or_insert(error.clone());
        self.give_up(error.clone());
        while let Some(id) = self.links[rank].running.pop_front() {
            self.answer(rank, id, Err(Failure::new(error.clone())));
        }
    }

    /// Fails the unfinished calls, all later ones, and the workers' communicators.
    pub fn give_up(&mut self, cause: Error) {
        let error = cause.clone().context(ENDED);
        self.moved = true;
        if let Some(first) = &mut self.broken {
            if explains(&error, first) {
                *first = error;
            }
            return;
        }
        let stop = Notice::Stop(echo(&cause));
        for link in &mut self.links {
            link.hold = None;
            link.notify(&stop);
        }
        let failure = Failure::new(error.clone());
        for job in self.jobs.iter().filter(|job| job.needs.is_some()) {
            let _ = job.outcome.result.set(Err(failure.clone()));
        }
        self.broken = Some(error);
    }

    fn untold(&self) -> Option<&Arc<Cause>> {
        self.failures.iter().map(|(_, cause)| cause).find(|cause| !cause.was_told_by(self.next_id))
    }

    fn index(&self, id: u64) -> Option<usize> {
        self.jobs.binary_search_by_key(&id, |job| job.outcome.id).ok()
    }

    fn collect(&mut self, rank: usize) {
        while let Some(&id) = self.links[rank].running.front() {
            let (reply, payload) = match self.links[rank].receive(&mut self.moved) {
                Ok(Some(reply)) => reply,
                Ok(None) => return,
                Err(error) => (Reply::Failed(error, 0, Aftermath::Fatal), Vec::new()),
            };
            self.links[rank].running.pop_front();
            let Some(index) = self.index(id) else { continue };
            let answers = &mut self.jobs[index].answers;
            let result = match reply {
                Reply::Done(balance) => {
                    answers.balance = answers.balance.wrapping_add(balance);
                    Ok(payload)
                }
                Reply::Refused(error) => Err(Failure::new(error)),
                Reply::Failed(error, balance, aftermath) => {
                    answers.balance = answers.balance.wrapping_add(balance);
                    answers.fatal |= aftermath == Aftermath::Fatal;
                    self.audit.has_graphs |= aftermath == Aftermath::Uncounted;
                    // After a secondary failure, the call's other workers or a death may yet give
                    // the cause.
                    if aftermath == Aftermath::Fatal && !may_be_echo(&error) {
                        self.give_up(error.clone());
                    }
                    self.hold(rank, Hold { job: id, cause: error.clone(), paused: true });
                    Err(Failure::new(error))
                }
            };
            self.answer(rank, id, result);
        }
    }

    fn dispatch(&mut self, rank: usize) {
        loop {
            let link = &mut self.links[rank];
            let flushed = link.gone.is_some() || link.flush(&mut self.moved);
            let (true, Some(&Entry { job, .. })) = (flushed, link.peek()) else { return };
            let turn = self.turn(rank, job);
            let link = &mut self.links[rank];
            match turn {
                // A control message that precedes the lifeline would be lost. Holding back the
                // session's first call rules that out.
                Turn::Send if link.hold.is_none() && link.lifeline.is_some() => link.send_next(),
                // A suspension starts where the worker stands, so the worker must have come this
                // far.
                Turn::Fail(failure) if link.running.is_empty() => {
                    link.pop();
                    let Some(id) = job else { continue };
                    let cause = failure.cause.error.clone();
                    self.hold(rank, Hold { job: id, cause, paused: false });
                    self.answer(rank, id, Err(failure));
                }
                _ => return,
            }
        }
    }

    /// Decides what to do with the RPC `id`, which is next for `rank`.
    ///
    /// A call is sent once its dependencies cannot fail it, so that all of a group run it or none
    /// does. For a change to a value, a task waits only for the worker's own group, or else the
    /// stages of a pipeline could not overlap.
    fn turn(&self, rank: usize, job: Option<u64>) -> Turn {
        if let Some(error) = &self.links[rank].gone {
            return Turn::Fail(Failure::new(error.clone()));
        }
        let job = job.and_then(|id| self.index(id)).map(|index| &self.jobs[index]);
        let Some(Job { outcome, needs: Some(needs), .. }) = job else { return Turn::Send };
        if let Some(failure) = outcome.failure() {
            return Turn::Fail(failure.clone());
        }
        let group = self.links.chunks(self.group_size).nth(rank / self.group_size).unwrap_or(&[]);
        let is_past = |id| {
            self.index(id).is_none_or(|index| self.jobs[index].answers.failure.is_none())
                && !group.iter().any(|link| link.owes(id))
        };
        let is_task = matches!(outcome.what, What::Task(_));
        for need in needs {
            if let Some(failure) = need.failure_for(outcome.id) {
                return Turn::Fail(Failure { cause: failure.cause.clone(), skipped: vec![rank] });
            }
            match need {
                _ if need.outcome().result.get().is_some() => {}
                Need::Change(change)
                    if is_task && change.ranks.contains(&rank) && is_past(change.id) => {}
                _ => return Turn::Wait,
            }
        }
        Turn::Send
    }

    /// Takes the answer of `rank` to an RPC, and finishes the RPC if that answer was the last.
    fn answer(&mut self, rank: usize, id: u64, result: Result<Vec<u8>, Failure>) {
        (self.moved, self.links[rank].progress) = (true, Instant::now());
        let Some(index) = self.index(id) else { return };
        let Job { outcome, needs, answers, .. } = &mut self.jobs[index];
        match result {
            Ok(payload) if needs.is_none() => {
                answers.payloads[rank - outcome.ranks.start] = payload
            }
            Ok(_) => {}
            Err(failure) => {
                answers.failed += 1;
                answers.skipped.extend(&failure.skipped);
                let is_better =
                    |first: &Failure| explains(&failure.cause.error, &first.cause.error);
                if answers.failure.as_ref().is_none_or(is_better) {
                    answers.failure = Some(failure);
                }
            }
        }
        answers.count += 1;
        if answers.count == outcome.ranks.len() {
            self.finish(index);
        }
    }

    fn finish(&mut self, index: usize) {
        if let Some(cause) = self.harm_of(&self.jobs[index]) {
            self.give_up(cause);
        }
        let Some(Job { outcome, needs, answers, later_balance }) = self.jobs.remove(index) else {
            return;
        };
        let before = index.checked_sub(1).map(|before| &mut self.jobs[before].later_balance);
        let balance = before.unwrap_or(&mut self.audit.balance);
        *balance = balance.wrapping_add(answers.balance).wrapping_add(later_balance);
        let Answers { payloads, mut failure, mut skipped, .. } = answers;
        if let (Some(failure), Some(_)) = (&mut failure, needs) {
            self.remember(outcome.id, &failure.cause);
            if !failure.skipped.is_empty() {
                skipped.sort_unstable();
                failure.skipped = skipped;
            }
        }
        let _ = outcome.result.set(failure.map_or(Ok(payloads), Err));
    }

    fn remember(&mut self, id: u64, cause: &Arc<Cause>) {
        let first = self.jobs.front().map_or(self.next_id, |job| job.outcome.id);
        self.failures.retain(|(_, cause)| !cause.was_told_by(first));
        let is_known = self.failures.iter().any(|(_, known)| Arc::ptr_eq(known, cause));
        if !is_known && self.failures.len() < MAX_JOBS {
            self.failures.push((id, cause.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use ccl_cpu::exchange::Exchange;

    use super::*;

    #[test]
    fn a_worker_gets_no_job_before_it_can_get_notices() -> Result<()> {
        let links = vec![Link::new(Exchange::create(1)?.controller_ends(0))];
        let mut schedule = Schedule::new(links, 1, Duration::MAX);
        schedule.add(What::Other("a call"), 0..1, vec![0], Some(Vec::new()));
        schedule.advance();
        assert!(schedule.links[0].running.is_empty());
        schedule.attach(0, Arc::new(UnixStream::pair()?.0));
        schedule.advance();
        assert_eq!(schedule.links[0].running, [0]);
        Ok(())
    }
}
