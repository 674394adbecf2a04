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
const PATIENCE: Duration = Duration::from_secs(5);
/// The status in place of 0 after a failure that the program has not seen.
const UNSEEN_FAILURE: c_int = 70;

/// The exit and a visitor each write their own and then read the other's, in one total order, so at
/// least one sees the other.
static BEGUN: AtomicBool = AtomicBool::new(false);
static VISITS: AtomicUsize = AtomicUsize::new(0);
/// The process that has the visitors, which a forked child is not. It orders nothing.
static PROCESS: AtomicU32 = AtomicU32::new(0);
/// How many threads of set-ups that have failed are still running. It orders nothing.
static ABANDONED: AtomicUsize = AtomicUsize::new(0);
static COMMUNICATORS: Mutex<Vec<Weak<Health>>> = Mutex::new(Vec::new());

/// A stay in the vendor's libraries or memory, which the exit waits for.
pub(crate) struct Visit(());

impl Visit {
    /// Fails once the exit has begun.
    pub fn begin() -> Result<Self> {
        let visit = Self::nested();
        if has_begun() {
            return Err(Error::new(ErrorKind::Aborted, "the process is exiting"));
        }
        Ok(visit)
    }

    /// Begins one even during the exit, for a thread that is in another and keeps the exit waiting.
    pub fn nested() -> Self {
        VISITS.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        VISITS.fetch_sub(1, Ordering::Release);
    }
}

pub(crate) fn has_begun() -> bool {
    BEGUN.load(Ordering::SeqCst)
}

/// Has the exit see to the calls of a communicator.
pub(crate) fn register(health: &Arc<Health>) {
    let mut all = lock(&COMMUNICATORS);
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(health));
}

/// Puts our handler ahead of all that the libraries have registered so far. They register more as
/// they are first used. Each call costs a few bytes for good.
pub(crate) fn get_ahead() {
    if PROCESS.swap(std::process::id(), Ordering::Relaxed) != std::process::id() {
        lock(&COMMUNICATORS).clear();
    }
    sys::on_exit(handle_exit);
}

/// Keeps our handler ahead while a thread that nobody waits for is still loading libraries. `wait`
/// waits for that thread up to the time given, and returns whether it has ended.
pub(crate) fn stay_ahead(wait: impl Fn(Duration) -> bool + Send + 'static) {
    const LONGEST_PAUSE: Duration = Duration::from_secs(10);
    get_ahead();
    ABANDONED.fetch_add(1, Ordering::Relaxed);
    let _ = std::thread::Builder::new().name("ccl-gpu-exit".into()).spawn(move || {
        // It may never end, so the pauses grow.
        let mut pause = Duration::from_millis(10);
        while !wait(pause) {
            get_ahead();
            pause = (pause + pause / 64).min(LONGEST_PAUSE);
        }
        ABANDONED.fetch_sub(1, Ordering::Relaxed);
    });
}

/// Leaves no gap in [`stay_ahead`] if it is this thread that exits: its destructors run first of
/// all.
pub(crate) fn watch_this_thread() {
    struct GetAhead;
    impl Drop for GetAhead {
        fn drop(&mut self) {
            if ABANDONED.load(Ordering::Relaxed) > 0 {
                get_ahead();
            }
        }
    }
    thread_local!(static AT_ITS_END: GetAhead = const { GetAhead });
    let _ = AT_ITS_END.try_with(|_| ());
}

extern "C" fn handle_exit(status: c_int, _: *mut c_void) {
    if PROCESS.load(Ordering::Relaxed) != std::process::id() || has_begun() {
        return;
    }
    let status = status & 0xff;
    let all = Vec::from_iter(lock(&COMMUNICATORS).iter().filter_map(|it| it.upgrade()?.peers()));
    let patience = if status == 0 { Duration::MAX } else { PATIENCE };
    let is_settled = for_each(&all, patience, move |peers| finish_calls(peers, status))
        && for_each(&all, PATIENCE, |peers| !peers.abandon_held_calls());
    if let Some(peers) = all.first() {
        peers.close_trace();
    }
    if is_settled {
        all.iter().for_each(|peers| peers.end_hold());
        BEGUN.store(true, Ordering::SeqCst);
        if poll(PATIENCE, || Ok(VISITS.load(Ordering::SeqCst) == 0)) == Ok(true) {
            return;
        }
    }
    sys::exit_now(String::new(), status)
}

/// Runs `step` for each communicator, and returns whether all gave true in time. Other threads do
/// it, since this one's state in the runtime has been destroyed.
fn for_each(
    all: &[Arc<dyn Peers>],
    patience: Duration,
    step: impl Fn(&dyn Peers) -> bool + Copy + Send + 'static,
) -> bool {
    let start = |peers: &Arc<dyn Peers>| {
        let peers = peers.clone();
        std::thread::Builder::new().name("ccl-gpu-exit".into()).spawn(move || step(&*peers)).ok()
    };
    let threads = Vec::from_iter(all.iter().filter_map(start));
    poll(patience, || Ok(threads.iter().all(JoinHandle::is_finished))) == Ok(true)
        && threads.into_iter().all(|thread| matches!(thread.join(), Ok(true)))
}

/// Waits for a communicator's calls, and ends the process if they fail unseen.
fn finish_calls(peers: &dyn Peers, status: c_int) -> bool {
    let Some(report) = peers.finish_for_exit(status == 0) else { return true };
    peers.close_trace();
    sys::exit_now(report, if status == 0 { UNSEEN_FAILURE } else { status })
}
