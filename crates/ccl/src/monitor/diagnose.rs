//! Finds the ranks that keep a call from finishing, and words the error.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{Absence, Error, ErrorKind, LaneId, Peers, Ranks, at_site};

use super::CommMonitor;
use super::comm_monitor::RESPONSE_TIMEOUT;
use super::message::{OpId, OpStatus, Request, Response, WaitingCall};
use crate::lane::{LogEntry, OpLog};

const ALL_HAVE_ISSUED: &str =
    "every rank has issued it, so a stream is held up by earlier work or the network has stalled";

/// A call that has not finished.
#[derive(Clone, Copy)]
pub(super) struct StuckCall {
    pub lane: LaneId,
    pub seq: u64,
    /// The call's entry, unless that has been overwritten.
    pub entry: Option<LogEntry>,
    /// Whether the call was captured, and a graph is running it.
    pub replayed: bool,
}

/// Why a rank is late for a call. The likeliest causes of a hang sort first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum LateReason {
    /// The rank does not respond.
    Silent,
    /// The rank has not issued the call.
    Missing,
    /// The rank has issued the call, but earlier work on its stream has not finished.
    Blocked,
    /// The rank is stuck in this other call. It is a victim too, unless all ranks wait for each
    /// other.
    WaitingIn(String),
}

impl StuckCall {
    pub fn at(log: &OpLog, seq: u64) -> Self {
        Self { lane: log.lane, seq, entry: log.entry(seq), replayed: false }
    }

    pub fn is_untimed(&self) -> bool {
        self.entry.is_some_and(|entry| entry.has(LogEntry::UNTIMED))
    }
}

impl CommMonitor {
    /// Names a call, as in `all_reduce #42 on "tp" at model.rs:88`.
    pub(super) fn describe(&self, stuck: &StuckCall) -> String {
        let (seq, name) = (stuck.seq, &self.name);
        let replay = if stuck.replayed { "a replay of " } else { "" };
        match stuck.entry {
            Some(entry) => {
                format!("{replay}{} #{seq} on {name:?}{}", entry.name(), at_site(entry.site))
            }
            None => format!("{replay}call #{seq} on {name:?}"),
        }
    }

    pub(super) fn describe_call(&self, log: &OpLog, seq: u64) -> String {
        self.describe(&StuckCall::at(log, seq))
    }

    /// Returns the error for `what`, if any of `ranks` has gone. Ranks that were lost are blamed
    /// first, since others may have left because of them.
    pub fn absent(&self, ranks: &[usize], what: &str) -> Option<Error> {
        [Absence::Lost, Absence::Left].into_iter().find_map(|how| {
            let gone: Vec<_> =
                ranks.iter().copied().filter(|&r| self.absence(r) == Some(how)).collect();
            (!gone.is_empty()).then(|| how.error(what, &gone))
        })
    }

    /// Fails this communicator with the rank's last failure, if some of these `ranks` of the job
    /// are stuck in a call that needs this rank. A rank calls it when it shrinks this communicator
    /// because another one has failed.
    pub fn propagate_failure(&self, ranks: &[usize]) {
        let cause =
            lock(&self.rank_monitor.last_failure).clone().filter(|_| self.health.check().is_ok());
        let cause = cause.map(|it| it.numbered_for(Some(&self.members)));
        let needs_us = |wait: WaitingCall| wait.ranks.contains(&self.job_rank());
        if let Some(cause) = cause.filter(|it| it.rank().is_some())
            && self
                .rank_monitor
                .waiting_calls_of(ranks)
                .into_iter()
                .flatten()
                .flatten()
                .any(needs_us)
        {
            self.health.fail(cause);
        }
    }

    /// Returns the ranks that are not lost, and yet do not respond.
    pub(super) fn silent(&self) -> Vec<usize> {
        self.rank_monitor
            .silent(&self.members)
            .into_iter()
            .filter_map(|rank| self.rank_of(rank))
            .collect()
    }

    pub(super) fn silence_error(&self, what: &str, silent: Vec<usize>) -> Error {
        let (timeout, why) = (self.health.timeout(), LateReason::Silent.explain(&silent));
        Error::new(ErrorKind::Timeout, format!("{what} timed out after {timeout:?}: {why}"))
            .with_ranks(silent)
    }

    /// Finds the ranks that keep `stuck` from finishing. Returns the call to report, which may be
    /// another of the same batch, the ranks at fault, and an explanation.
    pub(super) fn diagnose_hang(
        &self,
        stuck: StuckCall,
        timeout: Duration,
    ) -> (String, Vec<usize>, String) {
        let others = self.stalls().into_iter().filter(|other| other.lane != stuck.lane);
        let mut best: Option<(StuckCall, Vec<(LateReason, usize)>)> = None;
        for stuck in [stuck].into_iter().chain(others) {
            let late = self.late_ranks(&stuck, timeout);
            let is_cause = late.first().is_some_and(|(reason, _)| !reason.is_victim());
            if is_cause || best.as_ref().is_none_or(|(_, best)| best.is_empty()) {
                best = Some((stuck, late));
            }
            if is_cause {
                break;
            }
        }
        let (stuck, late) = best.unwrap_or((stuck, Vec::new()));
        let ranks =
            |group: &[(LateReason, usize)]| group.iter().map(|&(_, rank)| rank).collect::<Vec<_>>();
        let groups = || late.chunk_by(|a, b| a.0 == b.0);
        let mut why: Vec<_> = groups().map(|group| group[0].0.explain(&ranks(group))).collect();
        let mut at_fault = groups().next().map_or_else(Vec::new, ranks);
        match late.first() {
            None => {
                why.push(ALL_HAVE_ISSUED.to_owned());
                // What a rank sent before it left may have been lost with it.
                let is_gone = |&rank: &usize| {
                    self.rank_monitor.waiting_calls_of(&[self.members[rank]])[0].is_none()
                };
                let peers = self.peers_on(stuck.lane).into_iter();
                at_fault.extend(peers.filter(|&it| self.is_done(it, &stuck)).find(is_gone));
                why.extend(at_fault.iter().map(|rank| format!("rank {rank} has gone since")));
            }
            Some((LateReason::Silent | LateReason::Blocked, _)) => {}
            Some((LateReason::Missing, _)) => {
                let silent = self.silent_behind(&at_fault);
                at_fault = self.pass_blame(at_fault, silent, &mut why);
            }
            Some((LateReason::WaitingIn(_), _)) => {
                let victims = ranks(&late);
                let roots = self.root_causes(&victims);
                why.extend(roots.is_empty().then(|| "the ranks wait for each other".to_owned()));
                at_fault = self.pass_blame(victims, roots, &mut why);
            }
        }
        (self.describe(&stuck), at_fault, why.join("; "))
    }

    /// Returns this rank's stuck calls on this communicator.
    pub(super) fn waiting_calls(&self) -> Vec<WaitingCall> {
        let wait = |stuck @ StuckCall { lane, seq, replayed, .. }| {
            let peers = self.peers_on(lane).into_iter().filter(|&it| !self.is_done(it, &stuck));
            WaitingCall {
                call: OpId { comm: self.id, lane: lane.mirrored(self.rank), seq, replayed },
                ranks: peers.map(|rank| self.members[rank]).collect(),
            }
        };
        self.stalls().into_iter().filter(|_| self.health.check().is_ok()).map(wait).collect()
    }

    /// Returns whether `rank` has done its part in `stuck`, and left.
    fn is_done(&self, rank: usize, stuck: &StuckCall) -> bool {
        let issued = self.left[rank].get().map(|it| it.issued(stuck.lane.mirrored(self.rank)));
        !stuck.replayed && issued.is_some_and(|issued| issued > stuck.seq)
    }

    /// Returns the ranks of the job at which the waits of `victims` end: the silent ones, or else
    /// the ones that are stuck nowhere and yet missing from a call.
    fn root_causes(&self, victims: &[usize]) -> Vec<usize> {
        let silent = self.silent_behind(victims);
        if !silent.is_empty() {
            return silent;
        }
        let job: Vec<_> = (0..self.rank_monitor.control_plane().world_size()).collect();
        let waits = self.rank_monitor.waiting_calls_of(&job);
        let mut open: Vec<_> = victims.iter().map(|&rank| self.members[rank]).collect();
        let mut reached = BTreeSet::from_iter(open.clone());
        let mut idle = BTreeMap::<_, BTreeSet<_>>::new();
        while let Some(rank) = open.pop() {
            for WaitingCall { call, ranks } in waits[rank].iter().flatten() {
                open.extend(ranks.iter().filter(|&&next| reached.insert(next)));
                let is_idle = |&&next: &&usize| waits[next].as_ref().is_some_and(Vec::is_empty);
                idle.entry(*call).or_default().extend(ranks.iter().filter(is_idle));
            }
        }
        reached.retain(|&rank| waits[rank].is_none());
        if reached.is_empty() {
            // A rank that has only just come to a call, or is past it, also looks idle.
            let missing =
                |(call, ranks)| self.rank_monitor.missing_from(call, Vec::from_iter(ranks));
            reached.extend(idle.into_iter().flat_map(missing));
        }
        Vec::from_iter(reached)
    }

    /// Returns the ranks of the job that do not respond, and that `ranks` wait for.
    fn silent_behind(&self, ranks: &[usize]) -> Vec<usize> {
        self.rank_monitor
            .silent_behind(ranks.iter().filter_map(|&it| self.members.get(it).copied()).collect())
    }

    /// Returns the ranks to blame for `victims`, whose waits end at these `roots` of the job, and
    /// names the roots in `why`. If no root is in this communicator, the victims are blamed.
    fn pass_blame(
        &self,
        victims: Vec<usize>,
        roots: Vec<usize>,
        why: &mut Vec<String>,
    ) -> Vec<usize> {
        if !roots.is_empty() {
            why.push(format!("behind that is {} of the job", Ranks(&roots)));
        }
        let here: Vec<_> = roots.into_iter().filter_map(|rank| self.rank_of(rank)).collect();
        let mut at_fault = if here.is_empty() { victims } else { here };
        at_fault.sort_unstable();
        at_fault
    }

    /// Asks the ranks that `stuck` needs where they are, and returns the late ones, sorted by
    /// reason.
    fn late_ranks(&self, stuck: &StuckCall, timeout: Duration) -> Vec<(LateReason, usize)> {
        let (mut ranks, lane, seq) = (self.peers_on(stuck.lane), stuck.lane, stuck.seq);
        let mut responses =
            self.query(&ranks, Request::Status { lane: lane.mirrored(self.rank), seq }, timeout);
        ranks.push(self.rank);
        responses.push(Some(Response::Status(self.op_status(lane, seq))));
        let reason = |(rank, response)| {
            let Some(Response::Status(status)) = response else {
                return Some((response.map_or(LateReason::Silent, |_| LateReason::Missing), rank));
            };
            let own = match status {
                OpStatus { replaying: true, .. } => return None,
                _ if stuck.replayed || !status.issued => Some(LateReason::Missing),
                OpStatus { begun: Some(true), .. } => return None,
                OpStatus { begun, .. } => begun.map(|_| LateReason::Blocked),
            };
            Some((status.waiting_in.map(LateReason::WaitingIn).or(own)?, rank))
        };
        let mut late: Vec<_> = ranks.into_iter().zip(responses).filter_map(reason).collect();
        late.retain(|&(_, rank)| !self.is_done(rank, stuck));
        late.sort();
        late
    }

    /// Returns where this rank is, for a peer that waits in call `seq` of `lane`.
    pub(super) fn op_status(&self, lane: LaneId, seq: u64) -> OpStatus {
        let log = self.find_log(lane);
        let (issued, finished) = log.map_or((0, 0), |it| (it.issued(), it.finished()));
        let is_it = |stuck: &StuckCall| (stuck.lane, stuck.seq) == (lane, seq);
        let begun = lock(&self.backend).as_ref().and_then(|backend| backend.is_waiting());
        let mut elsewhere = Vec::new();
        for monitor in
            self.rank_monitor.monitors().iter().filter(|monitor| monitor.health.check().is_ok())
        {
            let stalls =
                monitor.stalls().into_iter().filter(|stuck| monitor.id != self.id || !is_it(stuck));
            elsewhere.extend(
                stalls.map(|stuck| (stuck.entry.map(|it| it.millis), monitor.describe(&stuck))),
            );
        }
        // A call that was made after this one cannot be what holds it up. A captured call is made
        // anew at each launch.
        let entry = self.find_log(lane).and_then(|log| log.entry(seq));
        let made = entry.filter(|it| !it.has(LogEntry::CAPTURED)).map(|it| it.millis);
        let first = elsewhere.into_iter().min().filter(|(at, _)| made.is_none() || *at <= made);
        OpStatus {
            issued: seq < issued,
            begun: if seq < finished { Some(true) } else { begun },
            replaying: lock(&self.replay).stuck().is_some_and(|stuck| is_it(&stuck)),
            waiting_in: first.map(|(_, call)| call),
        }
    }

    /// Returns the cause of `error`, if that is a peer's death or silence, or a mismatch.
    pub(super) fn find_cause(&self, error: Error) -> Error {
        let peers = self.peers_on(LaneId::Collective);
        let silent = self.silent();
        for log in self.logs().iter().filter(|_| self.needs_verification()) {
            let _ =
                self.compare(log, log.issued(), RESPONSE_TIMEOUT, |rank| !silent.contains(&rank));
        }
        let lost: Vec<_> =
            peers.into_iter().filter(|&r| self.absence(r) == Some(Absence::Lost)).collect();
        let needed = || {
            let unfinished =
                |it: &OpLog| self.absent_peer_error(&StuckCall::at(it, it.finished()), true);
            self.logs()
                .iter()
                .filter(|it| it.finished() < it.issued())
                .find_map(|it| unfinished(it))
        };
        match self
            .health
            .check()
            .err()
            .or_else(needed)
            .or_else(|| self.absent(&lost, &error.to_string()))
        {
            Some(cause) => cause,
            None if error.kind() == ErrorKind::Timeout && !silent.is_empty() => {
                let message = format!("{error}: {}", LateReason::Silent.explain(&silent));
                Error::new(ErrorKind::Timeout, message).with_ranks(silent)
            }
            None => {
                self.left_before_last_call().unwrap_or_else(|| self.explain_setup_timeout(error))
            }
        }
    }

    /// Adds to a timeout of setup the ranks that are holding up the ranks which it names.
    fn explain_setup_timeout(&self, error: Error) -> Error {
        let late = if error.kind() == ErrorKind::Timeout { error.ranks() } else { &[] };
        let (silent, mut why) = (self.silent_behind(late), vec![error.to_string()]);
        if silent.is_empty() {
            return error;
        }
        let at_fault = self.pass_blame(late.to_vec(), silent, &mut why);
        // The call that they wait in may have timed out meanwhile, and that error can name them all.
        let traced = || Error::new(ErrorKind::Timeout, why.join("; ")).with_ranks(at_fault);
        self.health.check().err().unwrap_or_else(traced)
    }

    /// Returns the error for a lane's last call, if a rank has left without making it. The vendor
    /// may notice that while the earlier calls are not yet known to have finished.
    fn left_before_last_call(&self) -> Option<Error> {
        let last = |it: &OpLog| Some(StuckCall::at(it, it.issued().checked_sub(1)?));
        self.logs().iter().find_map(|it| self.absent_peer_error(&last(it)?, false))
    }

    /// Returns the error for a call that needs a rank which left without making it. If `suspect` is
    /// set, a rank that has gone counts even if it may have done its part.
    pub(super) fn absent_peer_error(&self, stuck: &StuckCall, suspect: bool) -> Option<Error> {
        let lane = stuck.lane.mirrored(self.rank);
        let mut peers = self.peers_on(stuck.lane);
        peers.retain(|&peer| match self.left[peer].get() {
            Some(final_log) if !stuck.replayed => final_log.issued(lane) <= stuck.seq,
            _ => suspect && self.absence(peer).is_some(),
        });
        let what = peers.first().map(|_| self.describe(stuck))?;
        // A rank may have left because another was lost.
        let lost = |&rank: &usize| self.absence(rank) == Some(Absence::Lost);
        peers.extend(self.peers_on(stuck.lane).into_iter().filter(lost));
        peers.sort_unstable();
        peers.dedup();
        self.absent(&peers, &what)
    }
}

impl LateReason {
    fn is_victim(&self) -> bool {
        matches!(self, Self::WaitingIn(_))
    }

    fn explain(&self, ranks: &[usize]) -> String {
        let [is, has, does] =
            if ranks.len() == 1 { ["is", "has", "does"] } else { ["are", "have", "do"] };
        let ranks = Ranks(ranks);
        match self {
            Self::Silent => {
                format!("{ranks} {does} not answer (a stopped process, or a host cut off)")
            }
            Self::Missing => format!("{ranks} {has} not arrived"),
            Self::Blocked => format!("{ranks} {has} issued it, but {is} held up by earlier work"),
            Self::WaitingIn(call) => format!("{ranks} {is} waiting in {call}"),
        }
    }
}
