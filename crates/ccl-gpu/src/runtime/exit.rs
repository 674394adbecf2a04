//! Finishes the calls that peers need, and ends our threads in the vendor's libraries, before the
//! process exits.
//!
//! `exit` runs those libraries' destructors with all other threads still running. A thread that is
//! inside one may then crash the process, and HIP's own waits for every kernel. So a handler of ours
//! comes first. It lets no such thread start, and waits a while for those that have, among which
//! each communicator's watcher sees to its kernels. If one is left, no destructor runs at all.
//! Nor does one if a call is left whose stream is held, since they would need it aborted.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, Health, Peers, Result};

use crate::api::sys;
use crate::runtime::poll;

/// How long the exit waits for our threads. A teardown may be waiting for a graph that is never
/// destroyed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// The status in place of 0 after a failure that the program has not seen.
const UNSEEN_FAILURE: c_int = 70;

/// The exit and a visitor each write their own and then read the other's, in one total order, so at
/// least one sees the other.
static BEGUN: AtomicBool = AtomicBool::new(false);
static GUARDS: AtomicUsize = AtomicUsize::new(0);
/// The process that has the visitors, which a forked child is not. It orders nothing.
static OWNER_PID: AtomicU32 = AtomicU32::new(0);
/// How many threads of set-ups that have failed are still running. It orders nothing.
static ABANDONED_THREADS: AtomicUsize = AtomicUsize::new(0);
static COMMUNICATORS: Mutex<Vec<Weak<Health>>> = Mutex::new(Vec::new());

/// A stay in the vendor's libraries or memory, which the exit waits for.
pub(crate) struct ExitGuard(());

impl ExitGuard {
    /// Fails once the exit has begun.
    pub fn begin() -> Result<Self> {
        let guard = Self::nested();
        if has_begun() {
            return Err(Error::new(ErrorKind::Aborted, "the process is exiting"));
        }
        Ok(guard)
    }

    /// Begins one even during the exit, for a thread that is in another and keeps the exit waiting.
    pub fn nested() -> Self {
        GUARDS.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        GUARDS.fetch_sub(1, Ordering::Release);
    }
}

pub(crate) fn has_begun() -> bool {
    BEGUN.load(Ordering::SeqCst)
}

/// Has the exit see to the calls of a communicator.
pub(crate) fn add_communicator(health: &Arc<Health>) {
    let mut all = lock(&COMMUNICATORS);
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(health));
}

/// Puts our handler ahead of all that the libraries have registered so far. They register more as
/// they are first used. Each call costs a few bytes for good.
pub(crate) fn register_handler() {
    if OWNER_PID.swap(std::process::id(), Ordering::Relaxed) != std::process::id() {
        lock(&COMMUNICATORS).clear();
    }
    sys::on_exit(handle_exit);
}

/// Keeps our handler ahead while a thread that nobody waits for is still loading libraries. `wait`
/// waits for that thread up to the time given, and returns whether it has ended.
pub(crate) fn keep_handler_first(wait: impl Fn(Duration) -> bool + Send + 'static) {
    const MAX_INTERVAL: Duration = Duration::from_secs(10);
    register_handler();
    ABANDONED_THREADS.fetch_add(1, Ordering::Relaxed);
    let _ = std::thread::Builder::new().name("ccl-gpu-exit".into()).spawn(move || {
        // It may never end, so the pauses grow.
        let mut interval = Duration::from_millis(10);
        while !wait(interval) {
            register_handler();
            interval = (interval + interval / 64).min(MAX_INTERVAL);
        }
        ABANDONED_THREADS.fetch_sub(1, Ordering::Relaxed);
    });
}

/// Leaves no gap in [`keep_handler_first`] if it is this thread that exits: its destructors run first of
/// all.
pub(crate) fn register_handler_at_thread_end() {
    struct Registrar;
    impl Drop for Registrar {
        fn drop(&mut self) {
            if ABANDONED_THREADS.load(Ordering::Relaxed) > 0 {
                register_handler();
            }
        }
    }
    thread_local!(static REGISTRAR: Registrar = const { Registrar });
    let _ = REGISTRAR.try_with(|_| ());
}

extern "C" fn handle_exit(status: c_int, _: *mut c_void) {
    if OWNER_PID.load(Ordering::Relaxed) != std::process::id() || has_begun() {
        return;
    }
    let status = status & 0xff;
    let all = Vec::from_iter(lock(&COMMUNICATORS).iter().filter_map(|it| it.upgrade()?.peers()));
    let timeout = if status == 0 { Duration::MAX } else { EXIT_TIMEOUT };
    let is_finished = for_each(&all, timeout, move |peers| finish_calls(peers, status))
        && for_each(&all, EXIT_TIMEOUT, |peers| !peers.abandon_held_calls());
    if let Some(peers) = all.first() {
        peers.close_trace();
    }
    if is_finished {
        all.iter().for_each(|peers| peers.end_hold());
        BEGUN.store(true, Ordering::SeqCst);
        if poll(EXIT_TIMEOUT, || Ok(GUARDS.load(Ordering::SeqCst) == 0)) == Ok(true) {
            return;
        }
    }
    sys::exit_now(String::new(), status)
}

/// Runs `step` for each communicator, and returns whether all gave true in time. Other threads do
/// it, since this one's state in the runtime has been destroyed.
fn for_each(
    all: &[Arc<dyn Peers>],
    timeout: Duration,
    step: impl Fn(&dyn Peers) -> bool + Copy + Send + 'static,
) -> bool {
    let start = |peers: &Arc<dyn Peers>| {
        let peers = peers.clone();
        std::thread::Builder::new().name("ccl-gpu-exit".into()).spawn(move || step(&*peers)).ok()
    };
    let threads = Vec::from_iter(all.iter().filter_map(start));
    poll(timeout, || Ok(threads.iter().all(JoinHandle::is_finished))) == Ok(true)
        && threads.into_iter().all(|thread| matches!(thread.join(), Ok(true)))
}

/// Waits for a communicator's calls, and ends the process if they fail unseen.
fn finish_calls(peers: &dyn Peers, status: c_int) -> bool {
    let Some(report) = peers.finish_for_exit(status == 0) else { return true };
    peers.close_trace();
    sys::exit_now(report, if status == 0 { UNSEEN_FAILURE } else { status })
}
