//! Compares a rank's calls with its peers', for backends that do not do so themselves.
//!
//! A log has a running digest of its calls, so one request to each peer checks all calls up to some
//! number. Where digests differ, bisection finds the first call that differs.

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Peers, Result};
use ccl_net::Backoff;

use super::CommMonitor;
use super::message::{RESPONSE_TIMEOUT, Request, Response};
use crate::config::Checks;
use crate::lane::{CallDescription, OpLog};

/// A [`Checks`] that any thread may change. It orders nothing.
#[derive(Default)]
pub(crate) struct AtomicChecks(AtomicU8);

impl AtomicChecks {
    #[inline]
    pub fn get(&self) -> Checks {
        Checks::ALL[self.0.load(Ordering::Relaxed) as usize]
    }

    pub fn set(&self, checks: Checks) {
        self.0.store(checks as u8, Ordering::Relaxed);
    }
}

/// The outcome of one request to each peer, where no calls differ.
#[derive(Default)]
pub(super) struct Comparison {
    /// The peers that did not respond.
    pub silent: Vec<usize>,
    /// Whether some peer has made fewer calls than were compared, or is lost.
    behind: bool,
}

impl CommMonitor {
    /// Returns whether a call must be compared before it is queued.
    #[inline]
    pub fn is_strict(&self) -> bool {
        match self.checks.get() {
            // Calls are not compared as they are issued if all ranks began with their checks off.
            Checks::Background => self.exchange.get().is_some_and(|it| !it.is_on),
            Checks::Strict => self.needs_verification(),
            Checks::Off => false,
        }
    }

    /// Waits until every peer has made the same calls as `log` has. The watchdog keeps the
    /// deadline.
    pub fn wait_until_matched(&self, log: &OpLog) -> Result<()> {
        let (count, mut backoff) = (log.issued(), Backoff::up_to(Duration::from_millis(20)));
        let spin_until = Instant::now() + Duration::from_micros(200);
        loop {
            let comparison = self.compare(log, count, RESPONSE_TIMEOUT, |_| true)?;
            if comparison.silent.is_empty() && !comparison.behind {
                return Ok(());
            } else if Instant::now() < spin_until {
                std::thread::yield_now();
            } else {
                backoff.sleep(self.health.deadline());
            }
        }
    }

    pub(super) fn compares_calls(&self) -> bool {
        self.needs_verification() && self.checks.get() != Checks::Off
    }

    /// Calls [`compare`](Self::compare) with a short timeout, and leaves slow peers for later.
    pub(super) fn compare_briefly(&self, log: &OpLog, count: u64) {
        // A thread that polls leaves at most one request unanswered.
        let should_query = |peer| self.control_plane().unanswered(self.members[peer]) < 2;
        let _ = self.compare(log, count, RESPONSE_TIMEOUT / 4, should_query);
    }

    /// Compares up to `count` calls with each peer that is not known to match on them and that
    /// `should_query` allows. A difference fails the communicator.
    pub(super) fn compare(
        &self,
        log: &OpLog,
        count: u64,
        timeout: Duration,
        should_query: impl Fn(usize) -> bool,
    ) -> Result<Comparison> {
        self.health.check()?;
        let (mut comparison, mut too_old) = (Comparison::default(), false);
        let latest = log.issued();
        let mut open: Vec<_> = log.matched.iter().collect();
        open.retain(|(_, matched)| matched.load(Ordering::Relaxed) < count);
        let skipped = open.extract_if(.., |it| self.absence(it.0).is_none() && !should_query(it.0));
        comparison.silent.extend(skipped.map(|(peer, _)| peer));
        let peers: Vec<_> = open.iter().map(|(peer, _)| *peer).collect();
        let lane = log.lane.mirrored(self.rank);
        let responses = self.query(&peers, Request::Digest { lane, count }, timeout);
        for ((peer, matched), response) in open.into_iter().zip(responses) {
            let Some(Response::Digest { count: made, digest }) = response else {
                match self.absence(*peer) {
                    None => comparison.silent.push(*peer),
                    Some(_) => comparison.behind = true,
                }
                continue;
            };
            comparison.behind |= made < count;
            match digest.zip(log.digest(made, *peer)) {
                Some((theirs, ours)) if theirs != ours => {
                    return Err(self.health.fail(self.mismatch(log, *peer, made)));
                }
                // Calls that are too old for a log are covered by the digests of later ones.
                None if count < latest => too_old = true,
                _ => {
                    matched.fetch_max(made, Ordering::Relaxed);
                }
            }
        }
        if too_old {
            return self.compare(log, log.issued(), timeout, should_query);
        }
        self.health.check().map(|()| comparison)
    }

    /// Returns the error for the first of `count` calls that differs from the call of `peer`.
    fn mismatch(&self, log: &OpLog, peer: usize, count: u64) -> Error {
        let lane = log.lane.mirrored(self.rank);
        let differ = |count| {
            let response = self.query(&[peer], Request::Digest { lane, count }, RESPONSE_TIMEOUT);
            let Some(Response::Digest { digest, .. }) = response[0] else { return None };
            Some(digest? != log.digest(count, peer)?)
        };
        let (mut same, mut different) = (0, count);
        while different - same > 1 && self.is_healthy() {
            let middle = same.midpoint(different);
            *(if differ(middle) == Some(true) { &mut different } else { &mut same }) = middle;
        }
        let (seq, pair) = (same, [self.rank.min(peer), self.rank.max(peer)]);
        let calls = self.calls_at(log, seq, &pair);
        let (Some(entry), Some(ours), Some(theirs), Some(false)) =
            (log.entry(seq), log.description(seq, peer), &calls[peer], differ(same))
        else {
            let (name, [low, high]) = (&self.name, pair);
            let message = format!(
                "ranks {low} and {high} made different calls on {name:?}, up to #{seq} and too long \
                 ago to show; CCL_CHECKS=strict finds them"
            );
            return Error::new(ErrorKind::Mismatch, message).with_ranks(pair);
        };
        let (what, dtype) =
            (format!("{} #{seq} on {:?}", entry.name(), self.name), entry.signature.dtype);
        if let (Some((_, [to, from])), Some((their_dtype, [to_us, from_us]))) =
            (ours.pair_counts, theirs.pair_counts)
            && dtype == their_dtype
            && (to, from) != (from_us, to_us)
        {
            let (own, other) = ((self.rank, entry.site.to_string()), (peer, theirs.site.clone()));
            let ((sender, here), sent, (receiver, there), expected) =
                if to == from_us { (other, to_us, own, from) } else { (own, to, other, from_us) };
            let sites = if here.is_empty() { here } else { format!(", at {here} and {there}") };
            let message = format!(
                "{what}: rank {sender} sends {sent} × {dtype} to rank {receiver}, which expects \
                 {expected}{sites}"
            );
            return Error::new(ErrorKind::Mismatch, message).with_ranks(pair);
        }
        let calls = calls.into_iter().map(|call| call.map(|it| (it.call, it.site)));
        let error = Error::mismatch(what, &calls.collect::<Vec<_>>());
        if log.lane.peer().is_some() { error.with_ranks(pair) } else { error }
    }

    /// Returns call `seq` of each rank on the lane. Ranks outside `pair` get a moment to make the
    /// call, since the majority is taken to be right.
    fn calls_at(&self, log: &OpLog, seq: u64, pair: &[usize]) -> Vec<Option<CallDescription>> {
        let mut calls = vec![None; self.members.len()];
        let mut missing = self.peers_on(log.lane);
        calls[self.rank] = log.description(seq, self.rank);
        let request = Request::Call { lane: log.lane.mirrored(self.rank), seq };
        let (deadline, mut backoff) =
            (Instant::now() + RESPONSE_TIMEOUT, Backoff::up_to(RESPONSE_TIMEOUT / 16));
        loop {
            let responses = self.query(&missing, request, RESPONSE_TIMEOUT);
            for (&rank, response) in missing.iter().zip(responses) {
                if let Some(Response::Call(call)) = response {
                    calls[rank] = Some(call);
                }
            }
            missing.retain(|rank| {
                calls[*rank].is_none() && !pair.contains(rank) && self.absence(*rank).is_none()
            });
            if missing.is_empty() || !self.is_healthy() || !backoff.sleep(deadline) {
                return calls;
            }
        }
    }
}
