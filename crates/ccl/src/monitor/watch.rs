//! The monitor's side of one communicator: its ledgers, and what its ranks have told each other.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{
    Absence, Collectives, Error, ErrorKind, FailureListener, Health, History, Op, Overtime, Peers,
    Ranks, Record, Rendezvous, Result,
};

use super::call_exchange::{CallExchange, RemoteCalls};
use super::compare::Mode;
use super::farewell::Farewell;
use super::hold::Hold;
use super::message::{Answer, Notice, Question};
use super::report::Report;
use super::watchdog::Stall;
use super::{Entry, Hub, Ledger, Line};
use crate::device::stream::Progress;
use crate::{Device, sys};

/// How many calls a rank's history shows.
const HISTORY: u64 = 16;
/// How many captured calls can still be named when a graph is stuck in one.
const MAX_CAPTURED: usize = 1 << 16;
/// How long a rank that is alive may take to answer.
pub(super) const PATIENCE: Duration = Duration::from_millis(500);

/// Ranks are the communicator's own, unless a name says that they are the job's.
pub(crate) struct Watch {
    pub(super) hub: Arc<Hub>,
    pub(super) name: String,
    pub(super) rank: usize,
    pub(super) members: Box<[usize]>,
    pub id: u64,
    pub health: Arc<Health>,
    pub checks: Mode,
    /// Whether the communicator's error has been returned to the program. It orders nothing.
    pub error_seen: Arc<AtomicBool>,
    pub hold: Hold,
    pub(super) report: Report,
    /// Set with the backend.
    pub(super) device: OnceLock<Device>,
    /// Set during set-up, if there are other ranks and the backend does not compare calls.
    pub(super) exchange: OnceLock<CallExchange>,
    pub(super) remote_calls: Mutex<RemoteCalls>,
    /// The backend, from set-up until the rank leaves.
    pub(super) backend: Mutex<Option<Arc<dyn Collectives>>>,
    /// Until there is one, the deadline of set-up.
    pub(super) set_up_by: Mutex<Option<Instant>>,
    /// Whether the backend leaves comparing calls to us.
    unchecked: OnceLock<bool>,
    pub(super) ledgers: Mutex<BTreeMap<Line, Arc<Ledger>>>,
    /// Threads that call at once may take the same number. It orders nothing.
    order: AtomicU32,
    /// The last ticket, and the calls that have the tickets up to it.
    captured: Mutex<(u32, VecDeque<(u64, Entry)>)>,
    pub(super) replay: Mutex<Stall>,
    /// What each rank said on leaving.
    pub(super) left: Box<[OnceLock<Farewell>]>,
    pub(super) history: Arc<History>,
    /// Whether a peer's notice is making it fail. It orders nothing.
    told: AtomicBool,
    /// Whether the program was given the communicator. It orders nothing.
    pub(super) opened: AtomicBool,
}

impl Watch {
    pub(super) fn new(
        hub: Arc<Hub>,
        id: u64,
        name: &str,
        members: &[usize],
        rendezvous: &Rendezvous,
    ) -> Arc<Self> {
        let health = rendezvous.health();
        let rank = members.iter().position(|&member| member == hub.post().rank());
        let (checks, error_seen, backend, unchecked, ledgers) = Default::default();
        let (order, captured, replay, told, opened) = Default::default();
        let watch = Arc::new(Self {
            hub,
            name: name.to_owned(),
            rank: rank.expect("a rank watches only communicators that it is in"),
            members: members.into(),
            id,
            health: health.clone(),
            checks,
            error_seen,
            hold: Hold::default(),
            report: Report::default(),
            device: OnceLock::new(),
            exchange: OnceLock::new(),
            remote_calls: Mutex::default(),
            backend,
            set_up_by: Mutex::new(Some(rendezvous.deadline())),
            unchecked,
            ledgers,
            order,
            captured,
            replay,
            left: members.iter().map(|_| OnceLock::new()).collect(),
            history: Arc::new(History::new(members.len())),
            told,
            opened,
        });
        health.attach(Arc::downgrade(&watch) as Weak<dyn Peers>);
        health.subscribe(&watch);
        watch
    }

    /// Says which backend runs the calls, before the first is made.
    pub fn serve(self: &Arc<Self>, device: &Device, backend: &Arc<dyn Collectives>) {
        self.device.get_or_init(|| device.clone());
        self.register();
        self.unchecked.get_or_init(|| !backend.checks_calls());
        *lock(&self.backend) = Some(backend.clone());
        *lock(&self.set_up_by) = None;
    }

    /// Notes that set-up has succeeded.
    pub fn open(&self) {
        self.opened.store(true, Ordering::Relaxed);
    }

    pub fn is_open(&self) -> bool {
        self.opened.load(Ordering::Relaxed)
    }

    /// Ends this rank's connections without a word, as its death would.
    pub fn cut_off(&self) {
        self.hub.post().close();
    }

    pub fn job_rank(&self) -> usize {
        self.members[self.rank]
    }

    /// Tells the other ranks that this one will make no more calls, and lets go of the backend.
    pub fn leave(&self) {
        // The news of a failure must come first, and the error is to have the peers' last calls.
        if self.health.check().is_err() {
            self.history.collect();
        }
        // A rank whose set-up failed in a shrink tries again, and must not be taken for gone.
        if self.hub.close(self) {
            for peer in self.peers_on(Line::Collectives) {
                let farewell = Farewell::of(self, peer);
                self.hub
                    .post()
                    .tell([self.members[peer]], &Notice::Left { comm: self.id, farewell });
            }
        }
        drop(lock(&self.backend).take());
    }

    pub fn members(&self) -> &[usize] {
        &self.members
    }

    /// The ledger of `line`, which is made on first use.
    pub fn ledger(self: &Arc<Self>, line: Line) -> Arc<Ledger> {
        let new = || {
            // Calls must stay until the slowest peer has made them too, and has been compared.
            let length = match line {
                _ if !self.is_unchecked() => 2 * HISTORY as usize,
                Line::Collectives => 4096,
                _ => 1024,
            };
            let progress = Progress::watched(self, line);
            Arc::new(Ledger::new(line, progress, length, &self.peers_on(line)))
        };
        lock(&self.ledgers).entry(line).or_insert_with(new).clone()
    }

    /// Enters the next call of a ledger, whose lane is locked. `op` has its lists of counts.
    #[inline(always)]
    pub fn enter(&self, ledger: &Ledger, entry: &mut Entry, op: Option<&Op>) {
        (entry.order, entry.millis) = (self.order.load(Ordering::Relaxed), sys::coarse_clock());
        self.order.store(entry.order.wrapping_add(1), Ordering::Relaxed);
        let uneven = op.filter(|op| op.signature.kind.is_uneven() && self.is_unchecked());
        let is_due =
            uneven.is_some_and(|op| ledger.enter_counts(op, self.rank, self.members.len()));
        if (ledger.enter(entry) || is_due) && self.is_unchecked() {
            self.hub.wake_watchdog();
        }
    }

    /// Remembers call `seq` of its line, which is being captured, and gives its ticket.
    pub fn ticket(&self, seq: u64, entry: Entry) -> Option<NonZeroU32> {
        let (last, calls) = &mut *lock(&self.captured);
        *last = *last % (i32::MAX as u32) + 1;
        calls.truncate(MAX_CAPTURED - 1);
        calls.push_front((seq, entry));
        NonZeroU32::new(*last)
    }

    /// The last calls of every rank that answers, by rank and oldest first.
    pub fn gather_history(&self) -> Vec<Record> {
        if self.health.check().is_err() {
            return self.history.collect();
        }
        let ranks: Vec<_> = (0..self.members.len()).collect();
        let records = |answer| if let Some(Answer::History(them)) = answer { them } else { vec![] };
        self.ask(&ranks, Question::History, PATIENCE).into_iter().flat_map(records).collect()
    }

    #[inline]
    pub fn is_unchecked(&self) -> bool {
        self.unchecked.get() == Some(&true)
    }

    /// Whether call `seq` of `line` is still the watchdog's to time.
    pub fn is_unfinished(&self, line: Line, seq: u64) -> bool {
        self.find(line).is_some_and(|ledger| ledger.finished() <= seq)
    }

    /// Whether the program has captured one of its calls in a graph of its own.
    pub(super) fn has_replays(&self) -> bool {
        self.ledgers().iter().any(|ledger| ledger.replays.get().is_some())
    }

    pub(super) fn ledgers(&self) -> Vec<Arc<Ledger>> {
        lock(&self.ledgers).values().cloned().collect()
    }

    pub(super) fn find(&self, line: Line) -> Option<Arc<Ledger>> {
        lock(&self.ledgers).get(&line).cloned()
    }

    /// The number and entry of the captured call that has `ticket`.
    pub(super) fn captured(&self, ticket: NonZeroU32) -> Option<(u64, Entry)> {
        let (last, calls) = &*lock(&self.captured);
        calls.get(last.checked_sub(ticket.get())? as usize).copied()
    }

    /// The other ranks that a call on `line` needs.
    pub(super) fn peers_on(&self, line: Line) -> Vec<usize> {
        let ranks = line.peer().map_or(0..self.members.len(), |peer| peer..peer + 1);
        ranks.filter(|&rank| rank != self.rank).collect()
    }

    /// Puts one question to each of `ranks`. For one that has left, its farewell answers.
    pub(super) fn ask(
        &self,
        ranks: &[usize],
        question: Question,
        patience: Duration,
    ) -> Vec<Option<Answer>> {
        let present: Vec<_> =
            ranks.iter().filter(|&&rank| self.left[rank].get().is_none()).collect();
        let questions = present.iter().map(|&&rank| (self.members[rank], question));
        let answers = self.hub.post().ask(self.id, questions, patience);
        let mut answers: BTreeMap<_, _> = present.into_iter().zip(answers).collect();
        let answer = |rank: &usize| match (answers.remove(rank).flatten(), self.left[*rank].get()) {
            (None | Some(Answer::Unknown), Some(farewell)) => Some(farewell.answer(question)),
            (answer, _) => answer,
        };
        ranks.iter().map(answer).collect()
    }

    pub fn catch_up(&self) {
        self.hub.post().catch_up(&self.hub);
    }

    pub(super) fn answer(&self, job_rank: usize, question: Question) -> Answer {
        let Some(from) = self.rank_of(job_rank) else { return Answer::Unknown };
        match question {
            Question::Digest { line, count } => {
                let ledger = self.find(line);
                let count = ledger.as_ref().map_or(0, |ledger| count.min(ledger.issued()));
                Answer::Digest {
                    count,
                    digest: ledger.map_or(Some(0), |it| it.digest(count, from)),
                }
            }
            Question::Call { line, seq } => {
                let found = self.find(line).and_then(|ledger| ledger.description(seq, from));
                found.map_or(Answer::Unknown, Answer::Call)
            }
            Question::Standing { line, seq } => Answer::Standing(self.standing(line, seq)),
            Question::History => Answer::History(self.records()),
            Question::Awaited | Question::Needed => Answer::Unknown,
        }
    }

    pub(super) fn hear(&self, job_rank: usize, notice: Notice) {
        let Some(from) = self.rank_of(job_rank) else { return };
        match notice {
            Notice::Failed { error, relayed, records, .. } => {
                self.history.add(from, records);
                // Within a process a notice is a call, so acting on relays would nest them as
                // deep as there are ranks. The first to fail reaches every rank by itself.
                if !(relayed && self.hub.post().is_local(job_rank)) {
                    self.told.store(self.hub.post().is_local(job_rank), Ordering::Relaxed);
                    self.health.fail(error);
                }
            }
            Notice::Left { farewell, .. } => {
                self.left[from].get_or_init(|| farewell);
                self.history.add(from, Vec::new());
                self.health.notify_absence();
                self.hub.mailbox.wake();
            }
            Notice::Digest { line, seq, digest, .. } => self.hear_digest(from, line, seq, digest),
            Notice::Step { .. } => {}
        }
    }

    /// Acts on the ranks that the post has lost.
    pub(super) fn note_losses(&self) {
        let lost = |&rank: &usize| self.absence(rank) == Some(Absence::Lost);
        let lost = (0..self.members.len()).filter(lost).map(|rank| self.history.add(rank, vec![]));
        if lost.count() > 0 {
            self.health.notify_absence();
        }
    }

    pub fn rank_of(&self, job_rank: usize) -> Option<usize> {
        let same = (self.members.get(job_rank) == Some(&job_rank)).then_some(job_rank);
        same.or_else(|| self.members.iter().position(|&member| member == job_rank))
    }

    /// Tells the peers of this rank's failure. They heed only the first word of it.
    fn announce(&self, error: &Error) {
        let (error, records) = (error.seen_by_peers(self.rank).clipped(4096), self.records());
        // In a shrink, peers may differ on the members, and only the job's numbering is shared.
        let error = error.numbered_for(Some(&self.members));
        let cause = error.clone().context(format_args!("on {:?}", self.name));
        *lock(&self.hub.last_failure) = Some(cause);
        let relayed = self.told.load(Ordering::Relaxed);
        let peers = self.peers_on(Line::Collectives).into_iter().map(|peer| self.members[peer]);
        self.hub.post().tell(
            peers,
            &Notice::Failed { comm: self.id, error, relayed, records: records.clone() },
        );
        self.history.add(self.rank, records);
    }

    /// This rank's last calls, oldest first. It does not ask the device, whose driver may block.
    fn records(&self) -> Vec<Record> {
        let (now, next) = (sys::coarse_clock(), self.order.load(Ordering::Relaxed));
        let mut records = Vec::new();
        for ledger in self.ledgers() {
            let (finished, issued) = (ledger.finished(), ledger.issued());
            // The call that is holding things up may be far behind the last that was queued.
            let recent = issued.saturating_sub(HISTORY);
            for seq in (finished < recent).then_some(finished).into_iter().chain(recent..issued) {
                let (Some(entry), Some(it)) =
                    (ledger.entry(seq), ledger.description(seq, self.rank))
                else {
                    continue;
                };
                let mut record = Record::default();
                (record.rank, record.seq, record.finished) = (self.rank, seq, seq < finished);
                (record.call, record.site) = (it.call.chars().take(256).collect(), it.site);
                record.age = Duration::from_millis(now.saturating_sub(entry.millis));
                records.push((next.wrapping_sub(entry.order) as i32, seq == finished, record));
            }
        }
        records.sort_by_key(|(back, _, record)| (std::cmp::Reverse(*back), record.seq));
        let old = records.len().saturating_sub(HISTORY as usize);
        let kept = records.into_iter().enumerate().filter(|(at, (_, head, _))| *at >= old || *head);
        kept.map(|(_, (.., record))| record).collect()
    }
}

impl FailureListener for Watch {
    fn on_failure(&self, error: &Error) {
        self.begin_hold(error);
        self.announce(error);
        self.hub.mailbox.wake();
    }
}

impl Peers for Watch {
    fn absence(&self, rank: usize) -> Option<Absence> {
        // A rank says that it has left before its connection ends.
        let lost = self.hub.post().is_lost(self.members[rank]);
        self.left[rank].get().map(|_| Absence::Left).or(lost.then_some(Absence::Lost))
    }

    fn explain(&self, error: Error) -> Error {
        // The failure is certain, and the vendor may end its kernels before the cause is known.
        self.close_semaphores();
        self.find_cause(error)
    }

    fn wait_until_told(self: Arc<Self>) {
        self.hold_failed_calls();
    }

    fn note_abort_request(&self) {
        self.release_for_abort();
    }

    fn release_streams(&self) {
        if let Some(exchange) = self.exchange.get() {
            exchange.words.release();
        }
    }

    fn history(&self) -> Arc<History> {
        self.history.clone()
    }

    fn fail_dependents(&self, error: &Error) {
        self.ledgers().iter().for_each(|ledger| ledger.progress.fail_dependents(error));
    }

    fn has_unfinished_calls(&self) -> bool {
        let is_over = |ledger: &Ledger| {
            ledger.poll().is_ok_and(|(over, _)| over == ledger.issued())
                && ledger.replays.get().is_none_or(|it| it.is_idle())
        };
        !self.ledgers().iter().all(|ledger| is_over(ledger))
    }

    fn finish_for_exit(&self, waits: bool) -> Option<String> {
        self.report_at_exit(waits)
    }

    fn abandon_held_calls(&self) -> bool {
        self.abandon_at_exit()
    }

    fn close_trace(&self) {
        crate::trace::close_all();
    }

    fn end_hold(&self) {
        self.release_all();
    }

    fn all_gather(&self, step: u64, value: Vec<u8>, deadline: Instant) -> Result<Vec<Vec<u8>>> {
        self.hub.post().tell_step(&self.members, self.id, step, value);
        let mut overtime = Overtime::after(deadline);
        let mut values = self.hub.mailbox.collect(self.id, step, &self.members, |missing| {
            self.check_setup()?;
            if overtime.until().is_some() {
                return Ok(Vec::new());
            }
            let missing: Vec<_> = missing.iter().filter_map(|&rank| self.rank_of(rank)).collect();
            let (timeout, ranks) = (self.health.timeout(), Ranks(&missing));
            let message = format!("set-up timed out after {timeout:?} waiting for {ranks}");
            Err(self.find_cause(Error::new(ErrorKind::Timeout, message).with_ranks(missing)))
        })?;
        Ok(self.members.iter().filter_map(|member| values.remove(member)).collect())
    }

    fn check_setup(&self) -> Result<()> {
        let absent = self.absent(&self.peers_on(Line::Collectives), "set-up");
        // After that look, since a rank that fails says so before it goes.
        self.health.check().and(absent.map_or(Ok(()), Err))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        lock(&self.hub.watches).by_id.remove(&self.id);
        self.hub.mailbox.close(self.id);
    }
}
