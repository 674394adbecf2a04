//! The monitor of one communicator: its logs, and what its ranks have told each other.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{
    Absence, Collectives, Error, ErrorKind, ExtendedDeadline, FailureListener, Health, History,
    LaneId, Op, Peers, Ranks, Record, Rendezvous, Result,
};

use super::RankMonitor;
use super::call_exchange::{CallExchange, RemoteCalls};
use super::compare::AtomicChecks;
use super::delivery::Delivery;
use super::final_log::FinalLog;
use super::hold::FailureHold;
use super::message::{Notice, Request, Response};
use super::watchdog::Stall;
use crate::device::{Device, Progress, Verifier};
use crate::lane::{LogEntry, OpLog};
use crate::sys;

/// How many calls a rank's history shows.
const HISTORY_LEN: u64 = 16;
/// How many captured calls can still be named when a graph is stuck in one.
const MAX_CAPTURED: usize = 1 << 16;
/// How long a rank that is alive may take to respond to a request.
pub(super) const RESPONSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The monitor of one communicator. Rank numbers are the communicator's, unless a name says that
/// they are the job's.
pub(crate) struct CommMonitor {
    pub(super) rank_monitor: Arc<RankMonitor>,
    pub(super) name: String,
    pub(super) rank: usize,
    /// The job's number for each rank.
    pub(super) members: Box<[usize]>,
    pub id: u64,
    pub health: Arc<Health>,
    pub checks: AtomicChecks,
    /// Whether the communicator's error has been returned to the program. It orders nothing.
    pub error_seen: Arc<AtomicBool>,
    pub hold: FailureHold,
    pub(super) delivery: Delivery,
    /// The rank's device, which is set with the backend.
    pub(super) device: OnceLock<Device>,
    /// Set during setup, if there are other ranks and the backend does not compare calls.
    pub(super) exchange: OnceLock<CallExchange>,
    pub(super) remote_calls: Mutex<RemoteCalls>,
    /// The backend, from setup until the rank leaves.
    pub(super) backend: Mutex<Option<Arc<dyn Collectives>>>,
    /// The deadline of setup, until there is a backend.
    pub(super) setup_deadline: Mutex<Option<Instant>>,
    /// Whether the backend leaves the comparison of calls to the monitor.
    pub(super) needs_verification: OnceLock<bool>,
    pub(super) logs: Mutex<BTreeMap<LaneId, Arc<OpLog>>>,
    /// The next call's position among all lanes. Threads that call at once may take the same
    /// number. It orders nothing.
    order: AtomicU32,
    /// The last captured op id, and the captured calls that have the ids up to it, latest first.
    captured: Mutex<(u32, VecDeque<(u64, LogEntry)>)>,
    /// How long the oldest call of each lane has been unfinished.
    pub(super) stalls: Mutex<BTreeMap<LaneId, Arc<Mutex<Stall>>>>,
    /// How long the call that a graph is running has been unfinished.
    pub(super) replay: Mutex<Stall>,
    /// The final log of each rank that has left.
    pub(super) left: Box<[OnceLock<FinalLog>]>,
    pub(super) history: Arc<History>,
    /// Whether the failure came in the notice of a peer in this process. It orders nothing.
    is_failure_relayed: AtomicBool,
    /// Whether the program was given the communicator. It orders nothing.
    pub(super) opened: AtomicBool,
}

impl CommMonitor {
    pub(super) fn new(
        rank_monitor: Arc<RankMonitor>,
        id: u64,
        name: &str,
        members: &[usize],
        rendezvous: &Rendezvous,
    ) -> Arc<Self> {
        let health = rendezvous.health();
        let rank = members.iter().position(|&member| member == rank_monitor.control_plane().rank());
        let monitor = Arc::new(Self {
            rank_monitor,
            name: name.to_owned(),
            rank: rank.expect("a rank monitors only communicators that it is in"),
            members: members.into(),
            id,
            health: health.clone(),
            checks: AtomicChecks::default(),
            error_seen: Arc::default(),
            hold: FailureHold::default(),
            delivery: Delivery::default(),
            device: OnceLock::new(),
            exchange: OnceLock::new(),
            remote_calls: Mutex::default(),
            backend: Mutex::default(),
            setup_deadline: Mutex::new(Some(rendezvous.deadline())),
            needs_verification: OnceLock::new(),
            logs: Mutex::default(),
            order: AtomicU32::new(0),
            captured: Mutex::default(),
            stalls: Mutex::default(),
            replay: Mutex::default(),
            left: members.iter().map(|_| OnceLock::new()).collect(),
            history: Arc::new(History::new(members.len())),
            is_failure_relayed: AtomicBool::new(false),
            opened: AtomicBool::new(false),
        });
        health.attach(Arc::downgrade(&monitor) as Weak<dyn Peers>);
        health.subscribe(&monitor);
        monitor
    }

    /// Sets the backend that runs the calls, before the first call is made.
    pub fn set_backend(self: &Arc<Self>, device: &Device, backend: &Arc<dyn Collectives>) {
        self.device.get_or_init(|| device.clone());
        device.add_verifier(Arc::downgrade(self) as Weak<dyn Verifier>);
        self.needs_verification.get_or_init(|| !backend.checks_calls());
        *lock(&self.backend) = Some(backend.clone());
        *lock(&self.setup_deadline) = None;
    }

    /// Notes that setup has succeeded.
    pub fn open(&self) {
        self.opened.store(true, Ordering::Relaxed);
    }

    pub fn is_open(&self) -> bool {
        self.opened.load(Ordering::Relaxed)
    }

    /// Closes this rank's connections without a notice, as its death would.
    pub fn disconnect(&self) {
        self.rank_monitor.control_plane().close();
    }

    pub fn job_rank(&self) -> usize {
        self.members[self.rank]
    }

    /// Tells the other ranks that this one will make no more calls, and releases the backend.
    pub fn leave(&self) {
        // The notice of a failure must come first, and the error must have the peers' last calls.
        if self.health.check().is_err() {
            self.history.collect();
        }
        // A rank whose setup failed in a shrink tries again, and must not be taken for gone.
        if self.rank_monitor.close(self) {
            for peer in self.peers_on(LaneId::Collective) {
                let final_log = FinalLog::of(self, peer);
                self.rank_monitor
                    .control_plane()
                    .notify([self.members[peer]], &Notice::Left { comm: self.id, final_log });
            }
        }
        drop(lock(&self.backend).take());
    }

    pub fn members(&self) -> &[usize] {
        &self.members
    }

    /// Returns the log of `lane`, which is made on first use.
    pub fn log(self: &Arc<Self>, lane: LaneId) -> Arc<OpLog> {
        let new = || {
            // Calls must stay until the slowest peer has made them too, and has been compared.
            let length = match lane {
                _ if !self.needs_verification() => 2 * HISTORY_LEN as usize,
                LaneId::Collective => 4096,
                _ => 1024,
            };
            let verifier = (Arc::downgrade(self) as Weak<dyn Verifier>, lane);
            let progress =
                Progress::new(self.health.clone(), self.error_seen.clone(), Some(verifier));
            Arc::new(OpLog::new(lane, progress, length, &self.peers_on(lane)))
        };
        lock(&self.logs).entry(lane).or_insert_with(new).clone()
    }

    /// Records the next call in `log`, whose lane is locked. `op` supplies variable counts.
    #[inline(always)]
    pub fn record(&self, log: &OpLog, entry: &mut LogEntry, op: Option<&Op>) {
        (entry.order, entry.millis) = (self.order.load(Ordering::Relaxed), sys::coarse_clock());
        self.order.store(entry.order.wrapping_add(1), Ordering::Relaxed);
        let with_counts =
            op.filter(|op| op.signature.kind.is_uneven() && self.needs_verification());
        let is_due =
            with_counts.is_some_and(|op| log.record_counts(op, self.rank, self.members.len()));
        if (log.record(entry) || is_due) && self.needs_verification() {
            self.rank_monitor.wake_watchdog();
        }
    }

    /// Remembers call `seq` of its lane, which is being captured, and returns its captured op id.
    /// The backend reports that id while a graph is running the call.
    pub fn captured_op_id(&self, seq: u64, entry: LogEntry) -> Option<NonZeroU32> {
        let (last, calls) = &mut *lock(&self.captured);
        *last = *last % (i32::MAX as u32) + 1;
        calls.truncate(MAX_CAPTURED - 1);
        calls.push_front((seq, entry));
        NonZeroU32::new(*last)
    }

    /// Returns the last calls of every rank that responds, by rank and oldest first.
    pub fn gather_history(&self) -> Vec<Record> {
        if self.health.check().is_err() {
            return self.history.collect();
        }
        let ranks: Vec<_> = (0..self.members.len()).collect();
        let records =
            |response| if let Some(Response::History(them)) = response { them } else { vec![] };
        self.query(&ranks, Request::History, RESPONSE_TIMEOUT)
            .into_iter()
            .flat_map(records)
            .collect()
    }

    /// Returns whether the backend leaves the comparison of calls to the monitor.
    #[inline]
    pub fn needs_verification(&self) -> bool {
        self.needs_verification.get() == Some(&true)
    }

    /// Returns whether an engine has captured one of the calls in a graph of its own.
    pub(super) fn has_engine_launches(&self) -> bool {
        self.logs().iter().any(|log| log.engine_launches.get().is_some())
    }

    pub(super) fn logs(&self) -> Vec<Arc<OpLog>> {
        lock(&self.logs).values().cloned().collect()
    }

    pub(super) fn find_log(&self, lane: LaneId) -> Option<Arc<OpLog>> {
        lock(&self.logs).get(&lane).cloned()
    }

    /// Returns the number and entry of the captured call that has `captured_op_id`.
    pub(super) fn captured(&self, captured_op_id: NonZeroU32) -> Option<(u64, LogEntry)> {
        let (last, calls) = &*lock(&self.captured);
        calls.get(last.checked_sub(captured_op_id.get())? as usize).copied()
    }

    /// Returns the other ranks that a call on `lane` needs.
    pub(super) fn peers_on(&self, lane: LaneId) -> Vec<usize> {
        let ranks = lane.peer().map_or(0..self.members.len(), |peer| peer..peer + 1);
        ranks.filter(|&rank| rank != self.rank).collect()
    }

    /// Sends `request` to each of `ranks`, and returns their responses. For a rank that has left,
    /// the response comes from its final log.
    pub(super) fn query(
        &self,
        ranks: &[usize],
        request: Request,
        timeout: Duration,
    ) -> Vec<Option<Response>> {
        let present: Vec<_> =
            ranks.iter().filter(|&&rank| self.left[rank].get().is_none()).collect();
        let requests = present.iter().map(|&&rank| (self.members[rank], request));
        let responses = self.rank_monitor.control_plane().query(self.id, requests, timeout);
        let mut responses: BTreeMap<_, _> = present.into_iter().zip(responses).collect();
        let response =
            |rank: &usize| match (responses.remove(rank).flatten(), self.left[*rank].get()) {
                (None | Some(Response::Unknown), Some(final_log)) => {
                    Some(final_log.respond(request))
                }
                (response, _) => response,
            };
        ranks.iter().map(response).collect()
    }

    /// Handles every message that has reached this host.
    pub fn catch_up(&self) {
        self.rank_monitor.control_plane().catch_up(&self.rank_monitor);
    }

    pub(super) fn respond(&self, job_rank: usize, request: Request) -> Response {
        let Some(from) = self.rank_of(job_rank) else { return Response::Unknown };
        match request {
            Request::Digest { lane, count } => {
                let log = self.find_log(lane);
                let count = log.as_ref().map_or(0, |log| count.min(log.issued()));
                Response::Digest { count, digest: log.map_or(Some(0), |it| it.digest(count, from)) }
            }
            Request::Call { lane, seq } => {
                let found = self.find_log(lane).and_then(|log| log.description(seq, from));
                found.map_or(Response::Unknown, Response::Call)
            }
            Request::Status { lane, seq } => Response::Status(self.op_status(lane, seq)),
            Request::History => Response::History(self.records()),
            Request::WaitingCalls | Request::NeededRanks => Response::Unknown,
        }
    }

    pub(super) fn handle_notice(&self, job_rank: usize, notice: Notice) {
        let Some(from) = self.rank_of(job_rank) else { return };
        match notice {
            Notice::Failed { error, relayed, records, .. } => {
                self.history.add(from, records);
                // Within a process a notice is a function call, so acting on relays would nest
                // calls as deep as there are ranks. The first rank to fail notifies every other by
                // itself.
                let is_local = self.rank_monitor.control_plane().is_local(job_rank);
                if !(relayed && is_local) {
                    self.is_failure_relayed.store(is_local, Ordering::Relaxed);
                    self.health.fail(error);
                }
            }
            Notice::Left { final_log, .. } => {
                self.left[from].get_or_init(|| final_log);
                self.history.add(from, Vec::new());
                self.health.notify_absence();
                self.rank_monitor.mailbox.wake();
            }
            Notice::Digest { lane, seq, digest, .. } => self.handle_digest(from, lane, seq, digest),
            Notice::Step { .. } => {}
        }
    }

    /// Acts on the ranks that the control plane has lost.
    pub(super) fn note_losses(&self) {
        let lost = |&rank: &usize| self.absence(rank) == Some(Absence::Lost);
        let lost = (0..self.members.len()).filter(lost).map(|rank| self.history.add(rank, vec![]));
        if lost.count() > 0 {
            self.health.notify_absence();
        }
    }

    /// Converts a rank of the job to a rank of this communicator, if it is a member.
    pub fn rank_of(&self, job_rank: usize) -> Option<usize> {
        let same = (self.members.get(job_rank) == Some(&job_rank)).then_some(job_rank);
        same.or_else(|| self.members.iter().position(|&member| member == job_rank))
    }

    /// Notifies the peers of this rank's failure. Each keeps only the first error that it gets.
    fn announce(&self, error: &Error) {
        let (error, records) = (error.seen_by_peers(self.rank).clipped(4096), self.records());
        // In a shrink, peers may differ on the members, and only the job's numbering is shared.
        let error = error.numbered_for(Some(&self.members));
        let cause = error.clone().context(format_args!("on {:?}", self.name));
        *lock(&self.rank_monitor.last_failure) = Some(cause);
        let relayed = self.is_failure_relayed.load(Ordering::Relaxed);
        let peers = self.peers_on(LaneId::Collective).into_iter().map(|peer| self.members[peer]);
        self.rank_monitor.control_plane().notify(
            peers,
            &Notice::Failed { comm: self.id, error, relayed, records: records.clone() },
        );
        self.history.add(self.rank, records);
    }

    /// Returns this rank's last calls, oldest first. It does not ask the device, whose driver may
    /// block.
    fn records(&self) -> Vec<Record> {
        let (now, next) = (sys::coarse_clock(), self.order.load(Ordering::Relaxed));
        let mut records = Vec::new();
        for log in self.logs() {
            let (finished, issued) = (log.finished(), log.issued());
            // The call that is holding things up may be far behind the last that was queued.
            let recent = issued.saturating_sub(HISTORY_LEN);
            for seq in (finished < recent).then_some(finished).into_iter().chain(recent..issued) {
                let (Some(entry), Some(it)) = (log.entry(seq), log.description(seq, self.rank))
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
        let old = records.len().saturating_sub(HISTORY_LEN as usize);
        let kept = records.into_iter().enumerate().filter(|(at, (_, head, _))| *at >= old || *head);
        kept.map(|(_, (.., record))| record).collect()
    }
}

impl Verifier for CommMonitor {
    fn verify(&self, lane: LaneId, seq: u64, waits: bool) -> bool {
        self.verify_results(lane, seq, waits)
    }

    fn needs_peers(&self) -> bool {
        self.needs_verification()
    }

    fn compare_ahead(&self, lane: LaneId, seq: u64) {
        if let Some(log) = self.find_log(lane).filter(|_| self.compares_calls()) {
            self.compare_briefly(&log, seq + 1);
        }
    }

    fn is_unfinished(&self, lane: LaneId, seq: u64) -> bool {
        self.find_log(lane).is_some_and(|log| log.finished() <= seq)
    }

    fn is_holding(&self) -> bool {
        self.is_holding()
    }

    fn note_error_seen(&self) {
        self.note_error_seen();
    }

    fn report_held_calls(&self) -> Result<()> {
        self.poll_held_calls()
    }

    fn hold_host_reader(&self) {
        self.hold_host_reader();
    }

    fn forbid_reading_drained(&self) {
        self.forbid_reading_drained();
    }
}

impl FailureListener for CommMonitor {
    fn on_failure(&self, error: &Error) {
        self.begin_hold(error);
        self.announce(error);
        self.rank_monitor.mailbox.wake();
    }
}

impl Peers for CommMonitor {
    fn absence(&self, rank: usize) -> Option<Absence> {
        // A rank sends notice that it has left before its connection ends.
        let lost = self.rank_monitor.control_plane().is_lost(self.members[rank]);
        self.left[rank].get().map(|_| Absence::Left).or(lost.then_some(Absence::Lost))
    }

    fn explain(&self, error: Error) -> Error {
        // The failure is certain, and the vendor may end its kernels before the cause is known.
        self.close_semaphores();
        self.find_cause(error)
    }

    fn wait_until_abortable(self: Arc<Self>) {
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
        self.logs().iter().for_each(|log| log.progress.fail_dependents(error));
    }

    fn has_unfinished_calls(&self) -> bool {
        let is_over = |log: &OpLog| {
            log.poll().is_ok_and(|(over, _)| over == log.issued())
                && log.engine_launches.get().is_none_or(|it| it.is_idle())
        };
        !self.logs().iter().all(|log| is_over(log))
    }

    fn finish_for_exit(&self, waits: bool) -> Option<String> {
        self.report_at_exit(waits)
    }

    fn abandon_held_calls(&self) -> bool {
        self.abandon_at_exit()
    }

    fn close_trace(&self) {
        crate::device::trace::close_all();
    }

    fn end_hold(&self) {
        self.release_all();
    }

    fn all_gather(&self, step: u64, value: Vec<u8>, deadline: Instant) -> Result<Vec<Vec<u8>>> {
        self.rank_monitor.control_plane().send_step(&self.members, self.id, step, value);
        let mut extended_deadline = ExtendedDeadline::after(deadline);
        let mut values =
            self.rank_monitor.mailbox.collect(self.id, step, &self.members, |missing| {
                self.check_setup()?;
                if extended_deadline.until().is_some() {
                    return Ok(Vec::new());
                }
                let missing: Vec<_> =
                    missing.iter().filter_map(|&rank| self.rank_of(rank)).collect();
                let (timeout, ranks) = (self.health.timeout(), Ranks(&missing));
                let message = format!("set-up timed out after {timeout:?} waiting for {ranks}");
                Err(self.find_cause(Error::new(ErrorKind::Timeout, message).with_ranks(missing)))
            })?;
        Ok(self.members.iter().filter_map(|member| values.remove(member)).collect())
    }

    fn check_setup(&self) -> Result<()> {
        let absent = self.absent(&self.peers_on(LaneId::Collective), "set-up");
        // Health is checked second, since a rank that fails sends its notice before it goes.
        self.health.check().and(absent.map_or(Ok(()), Err))
    }
}

impl Drop for CommMonitor {
    fn drop(&mut self) {
        lock(&self.rank_monitor.monitors).by_id.remove(&self.id);
        self.rank_monitor.mailbox.close(self.id);
    }
}
