//! Holds the streams of a failed communicator until the program has been given the error.
//!
//! An engine reads its outputs with its own library, which knows nothing of the failure. So the
//! failed calls are not aborted at once, and their streams stay blocked. A program that does not come
//! for the error in time is taken to be waiting for such a stream, and its process is ended.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, Peers, Result};

use super::Watch;
use super::followers::Followers;
use crate::sys;

/// How often a hold looks at the program and at the device. Time is counted in these, since the
/// clock also runs while the process is stopped.
const TICK: Duration = Duration::from_millis(10);
/// The least that a hold lasts, in which the device has been asked what is left of the calls.
const FIRST_TICKS: u32 = 10;
/// How many quarter ticks the device gets for each answer once the program has the error.
const LAST_TICKS: u32 = 200;
/// The limit of a communicator whose failed calls drain at once.
const OFF: u64 = u64::MAX;

/// The communicators of the process, of every job.
static ALL: Mutex<Vec<Weak<Watch>>> = Mutex::new(Vec::new());

thread_local! {
    /// Whether the errors that this thread gets never reach the program.
    static IS_UNREPORTED: Cell<bool> = const { Cell::new(false) };
}

/// The atomics here order nothing.
#[derive(Default)]
pub(crate) struct Hold {
    /// In milliseconds.
    limit: AtomicU64,
    /// The thread that made the last call.
    caller: AtomicUsize,
    /// The thread that was given the error, and the work that was queued on the device by then.
    told: Mutex<Option<(usize, Followers)>>,
    /// Whether the program has dropped the communicator.
    is_dropped: AtomicBool,
    /// Whether failed calls were let go because the program had no pointer to any output.
    has_drained: AtomicBool,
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

impl Hold {
    pub fn limit(&self) -> Option<Duration> {
        Some(self.limit.load(Relaxed)).filter(|&ms| ms != OFF).map(Duration::from_millis)
    }

    pub fn set_limit(&self, limit: Option<Duration>) {
        let millis = |limit: Duration| limit.as_millis().min(u128::from(OFF - 1)) as u64;
        self.limit.store(limit.map_or(OFF, millis), Relaxed);
    }

    #[inline]
    pub(super) fn note_caller(&self) {
        self.caller.store(this_thread(), Relaxed);
    }
}

/// Runs `work`, whose errors do not count as given to the program.
pub(crate) fn unreported<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_UNREPORTED.set(self.0);
        }
    }
    let _restore = Restore(IS_UNREPORTED.replace(true));
    work()
}

impl Watch {
    /// Whether the program can read outputs without asking `ccl`, and wants to be kept from that.
    #[inline]
    pub fn holds_streams(&self) -> bool {
        self.device.get().is_some_and(|it| it.is_exposed()) && self.hold.limit.load(Relaxed) != OFF
    }

    /// Whether work on its streams waits for the program to be given the error.
    pub fn is_holding(&self) -> bool {
        self.health.check().is_err() && self.holds_streams() && lock(&self.hold.told).is_none()
    }

    /// Notes that the calling thread is being given the error. The program then knows that its work
    /// on this device has failed, so that counts for the thread's other failed communicators too.
    #[cold]
    pub fn note_error_seen(&self) {
        if IS_UNREPORTED.get() {
            return;
        }
        self.error_seen.store(true, Relaxed);
        if self.tell(this_thread(), || Followers::of(self)) {
            for other in self.failed_siblings(this_thread()) {
                other.tell(this_thread(), || Followers::of(&other));
            }
        }
    }

    /// Notes that the program has dropped the communicator. It knows of a failure that it caused.
    pub fn note_dropped(&self) {
        self.hold.is_dropped.store(true, Relaxed);
        if self
            .health
            .check()
            .is_err_and(|it| matches!(it.kind(), ErrorKind::Aborted | ErrorKind::Panic))
        {
            self.tell(this_thread(), || Followers::of(self));
        }
    }

    /// Runs `wait`, during which the program reads no output of the rank's communicators in `scope`.
    /// One that fails meanwhile lets its streams go on, and the caller must pass on its error.
    pub fn reporting<T>(&self, scope: Scope, wait: impl FnOnce() -> T) -> (T, Result<()>) {
        lock(&self.hub.reporters).counts[scope as usize] += 1;
        let result = wait();
        let reporters = &mut *lock(&self.hub.reporters);
        reporters.counts[scope as usize] -= 1;
        (result, reporters.error.take().map_or(Ok(()), Err))
    }

    /// Notes that the rank has failed as a whole, and that the program is being told so.
    pub fn release_all(&self) {
        lock(&self.hub.reporters).counts[Scope::All as usize] += 1;
    }

    /// Ends the process if failed calls have drained unseen. The program is taking a pointer to what
    /// one of them wrote, and it is too late to hold the stream.
    pub fn forbid_reading_drained(&self) {
        if self.hold.has_drained.load(Relaxed) && self.is_holding() {
            self.end_process();
        }
    }

    /// Holds back a host function on the CPU, which is queued behind a failed call.
    pub fn hold_host_function(&self) {
        let mut ticks = 0;
        while self.is_holding() && !self.hand_over_error() {
            self.sleep_or_end_process(ticks);
            ticks += 1;
        }
    }

    pub(super) fn register(self: &Arc<Self>) {
        let mut all = lock(&ALL);
        all.retain(|watch| watch.strong_count() > 0);
        all.push(Arc::downgrade(self));
    }

    /// Acts on the failure, on the thread that found it. One that aborts its own calls knows of it.
    pub(super) fn begin_hold(&self, error: &Error) {
        self.close_semaphores();
        if error.kind() == ErrorKind::Aborted && self.hold.caller.load(Relaxed) == this_thread() {
            self.tell(this_thread(), || Followers::of(self));
        }
    }

    pub(super) fn close_semaphores(&self) {
        if let Some(exchange) = self.exchange.get() {
            exchange.words.close();
        }
    }

    /// Returns once the failed calls may be aborted.
    pub(super) fn hold_failed_calls(self: &Arc<Self>) {
        self.warn_peers();
        if self.device.get().is_some_and(|it| !it.info().host_memory) {
            // Set first, so that a pointer that is taken meanwhile is noticed one way or the other.
            self.hold.has_drained.store(true, Relaxed);
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            if self.holds_streams() {
                self.hold.has_drained.store(false, Relaxed);
                self.wait_for_program();
            }
        }
        // Their calls may be queued behind ours, and would send on what ours leave.
        for other in self.on_same_device().iter().filter(|it| it.health.check().is_err()) {
            other.warn_peers();
        }
    }

    /// Gives the other communicators on its device, but for those of the job's other ranks.
    pub(super) fn on_same_device(&self) -> Vec<Arc<Self>> {
        let mut all = Vec::from_iter(lock(&ALL).iter().filter_map(Weak::upgrade));
        all.retain(|other| {
            !std::ptr::eq(&**other, self)
                && other.device.get() == self.device.get()
                && !self.hub.post().links_to(&other.hub)
        });
        all
    }

    /// Makes sure that no peer's stream goes on with data that this rank sends from now on.
    fn warn_peers(&self) {
        self.history.collect();
        if let Some(exchange) = self.exchange.get() {
            exchange.words.close_all();
        }
    }

    /// Another thread asks the device, whose driver can block for as long as the program's own wait.
    fn wait_for_program(self: &Arc<Self>) {
        let (held_ticks, silent_ticks) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicU32::new(0)));
        let (watch, held, silent) = (self.clone(), held_ticks.clone(), silent_ticks.clone());
        let builder = std::thread::Builder::new().name("ccl hold".to_owned());
        let inspector = builder.spawn(move || watch.inspect_device(&held, &silent));
        while silent_ticks.load(Relaxed) < LAST_TICKS
            && !inspector.as_ref().is_ok_and(|it| it.is_finished())
        {
            // The inspector knows better whether there is anything to report, so it goes first.
            let is_handed_over =
                || held_ticks.load(Relaxed) >= FIRST_TICKS && self.hand_over_error();
            if self.is_holding() && !is_handed_over() {
                self.sleep_or_end_process(held_ticks.fetch_add(1, Relaxed));
            } else {
                std::thread::sleep(TICK / 4);
                silent_ticks.fetch_add(1, Relaxed);
            }
        }
    }

    /// Fails the work that waits behind the failed calls, until the program has the error or no
    /// failed call can run any more. `held_ticks` stays at zero while none is on a stream, and
    /// `silent_ticks` while the device answers.
    fn inspect_device(&self, held_ticks: &AtomicU32, silent_ticks: &AtomicU32) {
        while self.is_holding() {
            let is_held = self.has_unfinished_calls();
            let may_be_replayed = self.has_replays() && !self.hold.is_dropped.load(Relaxed);
            if !is_held && !may_be_replayed {
                return;
            } else if self.hand_over_error() {
                break;
            } else if is_held {
                Followers::of(self).fail_stalled(self, || !self.is_holding());
            } else {
                held_ticks.store(0, Relaxed);
            }
            std::thread::sleep(TICK);
        }
        let told = lock(&self.hold.told).as_mut().map(|(thread, it)| (*thread, std::mem::take(it)));
        if let Some((thread, followers)) = told.filter(|_| self.has_unfinished_calls()) {
            // A call that reads a failed output may be at the end of a long queue of healthy ones.
            followers.fail_stalled(self, || {
                silent_ticks.store(0, Relaxed);
                false
            });
            for other in self.failed_siblings(thread) {
                other.tell(thread, Followers::default);
            }
        }
    }

    /// Ends the hold if a thread is in a call or a wait that is going to return the error.
    fn hand_over_error(&self) -> bool {
        let is_reported = || {
            let reporters = &mut *lock(&self.hub.reporters);
            let [for_dropped, for_all] = reporters.counts;
            let is_reported = for_all > 0 || for_dropped > 0 && self.hold.is_dropped.load(Relaxed);
            if is_reported && reporters.error.is_none() {
                reporters.error = self.health.check().err();
            }
            is_reported
        };
        let will_be_told = self.ledgers().iter().any(|ledger| ledger.is_issuing()) || is_reported();
        if will_be_told {
            self.tell(self.hold.caller.load(Relaxed), || Followers::of(self));
        }
        will_be_told
    }

    /// Notes that `thread` knows of the failure, and returns whether it is the first.
    fn tell(&self, thread: usize, followers: impl FnOnce() -> Followers) -> bool {
        if lock(&self.hold.told).is_some() {
            return false;
        }
        // Not under the lock, since it asks the device.
        let followers = followers();
        lock(&self.hold.told).get_or_insert((thread, followers));
        true
    }

    /// Gives the device's other failed communicators whose last call came from `thread`, or from the
    /// same thread as this one's.
    fn failed_siblings(&self, thread: usize) -> Vec<Arc<Self>> {
        let (mut others, threads) =
            (self.on_same_device(), [thread, self.hold.caller.load(Relaxed)]);
        others.retain(|it| {
            it.health.check().is_err() && threads.contains(&it.hold.caller.load(Relaxed))
        });
        others
    }

    fn sleep_or_end_process(&self, ticks: u32) {
        if self.hold.limit().is_some_and(|limit| ticks > FIRST_TICKS && TICK * ticks >= limit) {
            self.end_process();
        }
        std::thread::sleep(TICK);
    }

    fn end_process(&self) -> ! {
        let (rank, name) = (self.rank, &self.name);
        let error = self.health.check().err().map(|it| it.to_string()).unwrap_or_default();
        sys::exit_with(format!(
            "ccl: rank {rank} of {name:?}: {error}\nccl: ending the process: it has not asked for this \
             error, and could read wrong values; see CCL_FAILURE_HOLD\n"
        ))
    }
}

/// Gives a number that no other live thread has.
#[inline]
fn this_thread() -> usize {
    IS_UNREPORTED.with(|it| std::ptr::from_ref(it).addr())
}
