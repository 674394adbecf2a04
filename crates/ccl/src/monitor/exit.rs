//! Decides which of a communicator's calls a process waits for when it exits.
//!
//! Peers need a rank's sends and collectives until they have finished their own part, since data
//! that is on its way is lost with the process. They need a receive only once they have issued the
//! send.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, LaneId, Peers};

use super::CommMonitor;
use super::diagnose::StuckCall;
use super::message::{RESPONSE_TIMEOUT, Request, Response};
use crate::lane::{LogEntry, OpLog};

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The most time that counts for one poll, since the clock also runs while the process is stopped.
const MAX_COUNTED_INTERVAL: Duration = Duration::from_secs(3);
/// How long after the timeout the wait gives up. The watchdog goes first, since it names the cause.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(3);

/// How long calls that no peer needs get to finish.
const UNNEEDED_CALL_TIMEOUT: Duration = Duration::from_millis(500);

/// Why the exit has to wait for a lane.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    None,
    /// The calls have finished on this rank, but not yet on a peer.
    Delivery,
    /// The calls have not finished on this rank.
    Completion,
}

impl CommMonitor {
    /// See [`Peers::finish_for_exit`].
    pub(super) fn report_at_exit(&self, waits: bool) -> Option<String> {
        let has_lost_calls = waits && self.is_healthy() && !self.wait_for_needed_calls();
        let is_unreported = has_lost_calls && self.hold.limit().is_some()
            || self.is_holding() && self.has_unfinished_calls();
        let is_unseen = is_unreported && !self.error_seen.load(Ordering::Relaxed);
        let why = "the process is exiting, and has not asked for this error";
        (is_unseen && !self.is_healthy()).then(|| self.exit_message(why))
    }

    /// See [`Peers::abandon_held_calls`].
    pub(super) fn abandon_at_exit(&self) -> bool {
        let is_held =
            || self.holds_streams() && !self.delivery.is_delivered() && self.has_unfinished_calls();
        let started = Instant::now();
        while is_held() {
            if !self.is_healthy() || started.elapsed() >= UNNEEDED_CALL_TIMEOUT {
                let message =
                    format!("the process exited with calls unfinished on {:?}", self.name);
                self.health.fail(Error::new(ErrorKind::Aborted, message));
                self.history.collect();
                return true;
            }
            std::thread::sleep(EXIT_POLL_INTERVAL);
        }
        false
    }

    /// Waits for what peers need of the calls so far. Returns false if one of those has failed.
    fn wait_for_needed_calls(&self) -> bool {
        let lanes = Vec::from_iter(self.logs().into_iter().map(|log| {
            let sends = !matches!(log.lane, LaneId::Recv(_));
            let launches = log.engine_launches.get().filter(|_| sends).and_then(|it| it.pending());
            (log.issued(), launches, log)
        }));
        let (mut progress, mut stalled, mut need) = (0, Duration::ZERO, Need::None);
        loop {
            let needs = lanes.iter().map(|(issued, launches, log)| match launches {
                Some(launches) if !launches.is_done() => Need::Completion,
                _ => self.need_of(log, *issued),
            });
            let started = Instant::now();
            let before = std::mem::replace(&mut need, needs.max().unwrap_or(Need::None));
            // A failed call ends too, so what counts is the poll before the failure.
            if !self.is_healthy() {
                return before.max(need) != Need::Completion;
            } else if need == Need::None || lock(&self.backend).is_none() {
                // A rank that has left has waited for its calls, and may get no more responses.
                return true;
            }
            std::thread::sleep(EXIT_POLL_INTERVAL);
            let finished = lanes.iter().map(|(.., log)| log.finished()).sum();
            let has_moved = std::mem::replace(&mut progress, finished) != finished;
            let elapsed = started.elapsed().min(MAX_COUNTED_INTERVAL);
            stalled = if has_moved { Duration::ZERO } else { stalled + elapsed };
            let heads = lanes.iter().map(|(.., log)| StuckCall::at(log, log.finished()));
            let timeout =
                heads.map(|it| self.timeout_of(&it)).fold(self.health.timeout(), Ord::max);
            if stalled >= timeout.saturating_add(TIMEOUT_MARGIN) {
                let message = format!(
                    "the exit timed out after {timeout:?} waiting for all ranks to finish its calls"
                );
                self.health.fail(self.health.explain(Error::new(ErrorKind::Timeout, message)));
                return false;
            }
        }
    }

    /// Returns what peers still need of the first `count` calls of a lane.
    fn need_of(&self, log: &OpLog, count: u64) -> Need {
        let (Ok((finished, _)), Some(last)) = (log.poll(), count.checked_sub(1)) else {
            return Need::None;
        };
        let (seq, is_over) = (finished.min(last), finished > last);
        // A worker may wait for its next job in either of these, and no peer need ever send one.
        let may_be_unmatched = match log.lane {
            LaneId::Recv(_) if is_over => return Need::None,
            LaneId::Recv(_) => true,
            LaneId::Collective => log.entry(seq).is_some_and(|it| it.has(LogEntry::UNTIMED)),
            LaneId::Send(_) => false,
        };
        if !is_over && !may_be_unmatched {
            return Need::Completion;
        }
        let mut peers = self.peers_on(log.lane);
        peers.retain(|&peer| self.absence(peer).is_none());
        let request = Request::Status { lane: log.lane.mirrored(self.rank), seq };
        let responses = self.query(&peers, request, RESPONSE_TIMEOUT);
        let has_issued = |response: &_| matches!(response, Some(Response::Status(it)) if it.issued);
        let is_behind = |response: &_| match response {
            Some(Response::Status(it)) => it.begun != Some(true),
            other => other.is_none(),
        };
        if is_over && responses.iter().any(is_behind) {
            Need::Delivery
        } else if !is_over && !peers.is_empty() && responses.iter().all(has_issued) {
            Need::Completion
        } else {
            Need::None
        }
    }
}
