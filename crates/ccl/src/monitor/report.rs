//! Decides when the program has been given a communicator's error, which ends its [hold](super::hold).

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, Peers, Result};

use super::CommMonitor;
use super::followers::{Followers, PAUSE};
use crate::device::{Purpose, polling};

/// How long a poll waits for a judgement. The hold gives up if the device does not answer.
const MOST_PAUSES: u32 = 400;

thread_local! {
    /// Zero until it is asked for.
    static THREAD: Cell<u64> = const { Cell::new(0) };
}

/// What the program knows, while it has not been given the error in a way that ends the hold.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Heard {
    Nothing,
    /// It has the error of another communicator on the device.
    OfSibling,
    /// A thread that is not known to issue the calls has polled its error, or a sibling's.
    ByPoll,
}

/// The atomics here order nothing.
#[derive(Default)]
pub(super) struct Report {
    /// The thread that made the last call.
    caller: AtomicU64,
    /// The thread that was given the error, and the work that was queued on the device by then.
    told: Mutex<Option<(u64, Followers)>>,
    /// A [`Heard`].
    heard: AtomicU8,
    /// Whether the program has aborted the communicator, be it after a failure.
    is_aborted: AtomicBool,
    /// Whether the program has dropped the communicator.
    is_dropped: AtomicBool,
    /// Whether it was failed for a call that stalled on another stream than the cause's.
    is_failed_on_suspicion: AtomicBool,
    /// How many of its lanes are among [`Followers`] whose judgement the program may be asking for.
    pub judgements: AtomicU32,
}

/// Which of a rank's communicators someone will report the failures of.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    Dropped,
    All,
}

/// Those who stand between a rank's communicators and the program, and will give it their errors
/// before it can read anything.
#[derive(Default)]
pub(super) struct Reporters {
    /// How many there are for each [`Scope`].
    counts: [usize; 2],
    /// The first failure that was left to them.
    error: Option<Error>,
}

impl Report {
    #[inline]
    pub fn note_caller(&self) {
        self.caller.store(this_thread(), Relaxed);
    }

    pub fn note_failure_on_suspicion(&self) {
        self.is_failed_on_suspicion.store(true, Relaxed);
    }

    pub fn is_given(&self) -> bool {
        lock(&self.told).is_some()
    }

    fn heard(&self) -> Heard {
        [Heard::Nothing, Heard::OfSibling, Heard::ByPoll][self.heard.load(Relaxed) as usize]
    }

    /// Gives the thread that has the error, and the work that was queued when it got it.
    pub fn take_followers(&self) -> Option<(u64, Followers)> {
        lock(&self.told).as_mut().map(|(thread, it)| (*thread, std::mem::take(it)))
    }

    fn hear(&self, heard: Heard) {
        self.heard.fetch_max(heard as u8, Relaxed);
    }

    fn is_called_by_this_thread(&self) -> bool {
        self.caller.load(Relaxed) == this_thread()
    }
}

impl CommMonitor {
    /// Notes that the calling thread is being given the error.
    #[cold]
    pub fn note_error_seen(&self) {
        if Purpose::current() == Purpose::Internal {
            return;
        }
        self.error_seen.store(true, Relaxed);
        // Nothing tells which thread launches the program's own graphs.
        let is_issuer = self.report.is_called_by_this_thread() && !self.has_replays();
        if Purpose::current() == Purpose::Poll && !is_issuer {
            self.report.hear(Heard::ByPoll);
        } else {
            self.tell_this_thread();
        }
    }

    /// See [`Verifier::report_held_calls`].
    pub(super) fn poll_held_calls(&self) -> Result<()> {
        let may_be_ours = || self.report.is_called_by_this_thread() || self.has_replays();
        if self.is_holding() && may_be_ours() && self.has_unfinished_calls() {
            polling(|| self.note_error_seen());
            return self.health.check();
        }
        Ok(())
    }

    /// Notes that the program has dropped the communicator. It knows of a failure that it caused.
    pub fn note_dropped(&self) {
        self.report.is_dropped.store(true, Relaxed);
        let is_own = |error: Error| matches!(error.kind(), ErrorKind::Aborted | ErrorKind::Panic);
        let knows = self.report.is_aborted.load(Relaxed) || self.heard() != Heard::Nothing;
        if self.health.check().is_err_and(|error| knows || is_own(error)) {
            self.tell(this_thread(), || Followers::of(self));
        }
    }

    /// Ends the hold for a program that aborts the communicator once it has heard of the failure, or
    /// on the thread that made the calls, even if they had failed already.
    pub(super) fn release_for_abort(&self) {
        if self.heard() != Heard::Nothing {
            self.tell_this_thread();
        } else if self.report.is_called_by_this_thread() {
            self.tell(this_thread(), || Followers::of(self));
        }
        self.report.is_aborted.store(true, Relaxed);
    }

    /// Notes the failure, on the thread that found it. One that aborts its own calls knows of it.
    pub(super) fn note_own_abort(&self, error: &Error) {
        if error.kind() == ErrorKind::Aborted && self.report.is_called_by_this_thread() {
            self.tell(this_thread(), || Followers::of(self));
        }
    }

    /// Runs `wait`, during which the program reads no output of the rank's communicators in `scope`.
    /// One that fails meanwhile lets its streams go on, and the caller must pass on its error.
    pub fn reporting<T>(&self, scope: Scope, wait: impl FnOnce() -> T) -> (T, Result<()>) {
        lock(&self.rank_monitor.reporters).counts[scope as usize] += 1;
        let result = wait();
        let reporters = &mut *lock(&self.rank_monitor.reporters);
        reporters.counts[scope as usize] -= 1;
        (result, reporters.error.take().map_or(Ok(()), Err))
    }

    /// Notes that the rank has failed as a whole, and that the program is being told so.
    pub fn release_all(&self) {
        lock(&self.rank_monitor.reporters).counts[Scope::All as usize] += 1;
    }

    /// Gives what the program knows. A watchdog that has polled one error need not poll the others.
    pub(super) fn heard(&self) -> Heard {
        let is_polled =
            |other: &Arc<Self>| other.report.heard() == Heard::ByPoll && other.is_holding();
        if self.on_same_device().iter().any(is_polled) {
            Heard::ByPoll
        } else {
            self.report.heard()
        }
    }

    /// Waits while it is being decided whether another communicator's failure takes this one with it.
    #[inline]
    pub fn await_judgement(&self) {
        let mut pauses = 0;
        while self.report.judgements.load(Relaxed) > 0
            && pauses < MOST_PAUSES
            && self.health.check().is_ok()
        {
            std::thread::sleep(PAUSE);
            pauses += 1;
        }
    }

    /// Whether the program may yet launch a graph of its own that has one of the calls.
    pub(super) fn may_be_replayed(&self) -> bool {
        self.has_replays() && !self.report.is_dropped.load(Relaxed)
    }

    /// Lets the error that `thread` was given stand for the program's other failed communicators on the
    /// device, which it could otherwise not recover from one by one. The exceptions are those that it
    /// might go on using: graphs return no error, and a failure on suspicion has no visible cause.
    pub(super) fn tell_siblings(&self, thread: u64, followers: impl Fn(&Self) -> Followers) {
        let threads = [thread, self.report.caller.load(Relaxed)];
        for other in self.on_same_device().iter().filter(|it| it.health.check().is_err()) {
            let Report { caller, is_dropped, is_failed_on_suspicion, .. } = &other.report;
            if !Arc::ptr_eq(&self.rank_monitor, &other.rank_monitor)
                && !threads.contains(&caller.load(Relaxed))
            {
                continue;
            }
            other.report.hear(if self.report.heard() == Heard::ByPoll {
                Heard::ByPoll
            } else {
                Heard::OfSibling
            });
            let may_be_used = other.has_replays() || is_failed_on_suspicion.load(Relaxed);
            if !may_be_used || is_dropped.load(Relaxed) {
                other.tell(thread, || followers(other));
            }
        }
    }

    /// Ends the hold if a thread is in a call or a wait that is going to return the error.
    pub(super) fn hand_over_error(&self) -> bool {
        let is_reported = || {
            let reporters = &mut *lock(&self.rank_monitor.reporters);
            let [for_dropped, for_all] = reporters.counts;
            let is_reported =
                for_all > 0 || for_dropped > 0 && self.report.is_dropped.load(Relaxed);
            if is_reported && reporters.error.is_none() {
                reporters.error = self.health.check().err();
            }
            is_reported
        };
        let will_be_told = self.logs().iter().any(|log| log.is_issuing()) || is_reported();
        if will_be_told {
            self.tell(self.report.caller.load(Relaxed), || Followers::of(self));
        }
        will_be_told
    }

    /// Notes that `thread` knows of the failure, and returns whether it is the first.
    fn tell(&self, thread: u64, followers: impl FnOnce() -> Followers) -> bool {
        if self.report.is_given() {
            return false;
        }
        // Not under the lock, since it asks the device.
        let followers = followers().awaited();
        lock(&self.report.told).get_or_insert((thread, followers));
        true
    }

    fn tell_this_thread(&self) {
        if self.tell(this_thread(), || Followers::of(self)) {
            self.tell_siblings(this_thread(), Followers::of);
        }
    }
}

/// Gives a number that no other thread has had.
#[inline]
fn this_thread() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    if THREAD.get() == 0 {
        THREAD.set(LAST.fetch_add(1, Relaxed) + 1);
    }
    THREAD.get()
}
