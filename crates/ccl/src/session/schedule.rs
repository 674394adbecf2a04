//! The queue of a session's jobs: it gives them to all workers in one order, keeps back those whose
//! needs may yet fail, and collects the replies. Nothing here waits.

mod audit;

use std::collections::VecDeque;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Ranks, Result};

use self::audit::Audit;
use super::link::{Entry, Hold, Link};
use super::outcome::{Cause, Failure, Need, Outcome, What};
use super::wire::{self, Command, Reply};
use crate::launch::channel::Notice;
use crate::launch::outcome::{echo, explains, may_be_echo};

/// The most unfinished jobs, and the bytes in them past which no more are taken.
const MAX_JOBS: usize = 1024;
const MAX_BYTES: usize = 64 << 20;
/// How much longer the controller waits than its workers do, whose timeouts say more.
const GRACE: Duration = Duration::from_millis(500);
const ENDED: &str = "the session cannot go on";

pub(super) struct Schedule {
    pub links: Vec<Link>,
    group_size: usize,
    timeout: Duration,
    next_id: u64,
    /// The unfinished ones, in order.
    jobs: VecDeque<Job>,
    bytes: usize,
    /// When a job last finished.
    progress: Instant,
    /// Whether anything has happened since [`advance`](Self::advance) last said so.
    moved: bool,
    /// Errors of calls that the program may not have been given.
    untold: VecDeque<Arc<Cause>>,
    /// Why the session cannot go on.
    broken: Option<Error>,
    audit: Audit,
}

struct Job {
    outcome: Arc<Outcome>,
    /// What a call waits for. A fetch is sent at once, since it changes nothing.
    needs: Option<Vec<Need>>,
    bytes: usize,
    /// How many workers have not answered.
    missing: usize,
    payloads: Vec<Vec<u8>>,
    failure: Option<Failure>,
    fatal: bool,
    /// Its part of the workers' balance, with that of the finished jobs that directly follow it.
    balance: u64,
}

/// What becomes of the job that is next for a worker.
enum Turn {
    Send,
    Wait,
    Fail(Failure),
}

impl Schedule {
    pub fn new(links: Vec<Link>, group_size: usize, timeout: Duration) -> Self {
        let (next_id, jobs, bytes, moved, untold, broken, audit) = Default::default();
        let progress = Instant::now();
        Self {
            links,
            group_size,
            timeout,
            next_id,
            jobs,
            bytes,
            progress,
            moved,
            untold,
            broken,
            audit,
        }
    }

    pub fn next_id(&self) -> u64 {
        self.next_id
    }

    pub fn is_full(&self) -> bool {
        self.jobs.len() >= MAX_JOBS || self.bytes >= MAX_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Queues a job, whose id is [`next_id`](Self::next_id). A call has `needs`.
    pub fn add(
        &mut self,
        what: What,
        ranks: Range<usize>,
        frame: Vec<u8>,
        needs: Option<Vec<Need>>,
    ) -> Arc<Outcome> {
        let (id, bytes, missing, frame) = (self.next_id, frame.len(), ranks.len(), Arc::new(frame));
        for link in &mut self.links[ranks.clone()] {
            link.queue.push_back(Entry { job: Some(id), frame: frame.clone() });
        }
        let payloads = vec![Vec::new(); if needs.is_some() { 0 } else { missing }];
        let made = Arc::new(Outcome { id, what, ranks, result: OnceLock::new() });
        let (outcome, (failure, fatal, balance)) = (made.clone(), Default::default());
        self.jobs.push_back(Job {
            outcome,
            needs,
            bytes,
            missing,
            payloads,
            failure,
            fatal,
            balance,
        });
        (self.next_id, self.bytes) = (id + 1, self.bytes + bytes);
        made
    }

    /// Has the workers drop a call's results, after the jobs so far.
    pub fn free(&mut self, made: &Outcome) {
        let Ok(frame) = wire::frame(&Command::Free(made.id), &[]).map(Arc::new) else { return };
        for link in &mut self.links[made.ranks.clone()] {
            link.queue.push_back(Entry { job: None, frame: frame.clone() });
        }
    }

    /// Takes the replies that have come, and sends what can be sent. Says whether anything happened.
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

    /// Whether some thread must go on advancing it, even if the program waits for nothing.
    pub fn needs_attention(&self) -> bool {
        self.links.iter().any(Link::needs_attention) || self.is_auditing()
    }

    pub fn check(&self) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)
    }

    /// The first error of a call that the program has not been given. The others are dropped.
    pub fn take_untold(&mut self) -> Result<()> {
        let untold = std::mem::take(&mut self.untold);
        let first = untold.iter().find(|cause| !cause.is_told());
        first.map_or(Ok(()), |cause| Err(cause.tell(self.next_id)))
    }

    /// How much longer a wait that began at `since` may last.
    pub fn patience(&self, since: Instant) -> Duration {
        self.timeout.saturating_add(GRACE).saturating_sub(since.max(self.progress).elapsed())
    }

    /// The error of a wait for the jobs up to `id` that has lasted too long.
    pub fn overdue(&self, id: u64) -> Error {
        let awaited = self.index(id).map(|index| &self.jobs[index].outcome.ranks);
        let awaited = &self.links[awaited.map_or(0..self.links.len(), Range::clone)];
        let first = awaited.iter().filter_map(Link::next_job).min();
        let Some(job) = first.and_then(|id| self.index(id)).map(|index| &self.jobs[index]) else {
            return Error::new(ErrorKind::Timeout, "timed out waiting for the workers to end");
        };
        let Outcome { id, what, ranks, .. } = &*job.outcome;
        let is_late = |&rank: &usize| self.links[rank].next_job().is_some_and(|next| next <= *id);
        let late: Vec<_> = ranks.clone().filter(is_late).collect();
        let mut message = format!("timed out waiting for {} to finish {what}", Ranks(&late));
        if let Some(failure) = &job.failure {
            message += &format!(", after {}", failure.cause.error);
        }
        Error::new(ErrorKind::Timeout, message).with_ranks(late)
    }

    /// Takes the lifeline of `rank`, once the worker has had its order.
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
            link.hold = Hold::None;
            link.notify(&stop);
        }
        let failure = Failure::new(error.clone());
        for job in self.jobs.iter().filter(|job| job.needs.is_some()) {
            let _ = job.outcome.result.set(Err(failure.clone()));
        }
        self.broken = Some(error);
    }

    fn index(&self, id: u64) -> Option<usize> {
        self.jobs.binary_search_by_key(&id, |job| job.outcome.id).ok()
    }

    fn collect(&mut self, rank: usize) {
        while let Some(&id) = self.links[rank].running.front() {
            let (reply, payload) = match self.links[rank].receive(&mut self.moved) {
                Ok(Some(reply)) => reply,
                Ok(None) => return,
                Err(error) => (Reply::Failed { error, balance: 0, fatal: true }, Vec::new()),
            };
            self.links[rank].running.pop_front();
            let Some(job) = self.index(id).map(|index| &mut self.jobs[index]) else { continue };
            let result = match reply {
                Reply::Done(balance) => {
                    job.balance = job.balance.wrapping_add(balance);
                    Ok(payload)
                }
                Reply::Refused(error) => Err(Failure::new(error)),
                Reply::Failed { error, balance, fatal } => {
                    (job.balance, job.fatal) =
                        (job.balance.wrapping_add(balance), job.fatal || fatal);
                    // After an echo, the call's other workers or a death may yet give the cause.
                    if fatal && !may_be_echo(&error) {
                        self.give_up(error.clone());
                    }
                    self.hold(rank, Hold::Paused, &error);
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
            let (true, Some(&Entry { job, .. })) = (flushed, link.queue.front()) else { return };
            let turn = self.turn(rank, job);
            let link = &mut self.links[rank];
            match turn {
                Turn::Send if link.hold == Hold::None => link.send_next(),
                // A hold starts where the worker stands, so it must have come this far.
                Turn::Fail(failure) if link.running.is_empty() => {
                    link.queue.pop_front();
                    let Some(id) = job else { continue };
                    self.hold(rank, Hold::Skipped, &failure.cause.error);
                    self.answer(rank, id, Err(failure));
                }
                _ => return,
            }
        }
    }

    /// A call is sent once its needs cannot fail it, so that all its workers run it or none does.
    /// For a change to a value, a task waits only for the worker's own group, or else the stages of
    /// a pipeline could not overlap.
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
            self.index(id).is_none_or(|index| self.jobs[index].failure.is_none())
                && group.iter().all(|link| link.next_job().is_none_or(|next| next > id))
        };
        let is_task = matches!(outcome.what, What::Task(_));
        for need in needs {
            if let Some(failure) = need.failure_for(outcome.id) {
                return Turn::Fail(Failure { cause: failure.cause.clone(), skipped: true });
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

    /// Takes the word of `rank` on a job, and finishes the job if that was the last.
    fn answer(&mut self, rank: usize, id: u64, result: Result<Vec<u8>, Failure>) {
        self.moved = true;
        let Some(index) = self.index(id) else { return };
        let job = &mut self.jobs[index];
        match result {
            Ok(payload) if job.needs.is_none() => {
                job.payloads[rank - job.outcome.ranks.start] = payload
            }
            Ok(_) => {}
            Err(failure) => {
                let is_better =
                    |first: &Failure| explains(&failure.cause.error, &first.cause.error);
                if job.failure.as_ref().is_none_or(is_better) {
                    job.failure = Some(failure);
                }
            }
        }
        job.missing -= 1;
        if job.missing > 0 {
            return;
        }
        if let (true, Some(failure)) = (job.fatal, &job.failure) {
            let cause = failure.cause.error.clone();
            self.give_up(cause);
        }
        let Some(job) = self.jobs.remove(index) else { return };
        (self.bytes, self.progress) = (self.bytes - job.bytes, Instant::now());
        let before = index.checked_sub(1).map(|before| &mut self.jobs[before].balance);
        let balance = before.unwrap_or(&mut self.audit.balance);
        *balance = balance.wrapping_add(job.balance);
        if let (Some(Failure { cause, skipped: false }), Some(_)) = (&job.failure, &job.needs) {
            self.untold.retain(|cause| !cause.is_told());
            self.untold.truncate(MAX_JOBS);
            self.untold.push_back(cause.clone());
        }
        let _ = job.outcome.result.set(job.failure.map_or(Ok(job.payloads), Err));
    }
}
