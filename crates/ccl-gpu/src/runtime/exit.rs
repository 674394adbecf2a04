//! The exit handler. Before the process exits, it finishes the calls that peers need, and waits for
//! our threads to leave the vendor's libraries.
//!
//! `exit` runs the destructors of those libraries while all other threads are still running. A
//! thread that is inside a library may then crash the process, and HIP's destructor waits for every
//! kernel. So our handler runs first. It lets no new thread into the libraries, and waits a while
//! for the threads that hold an [`ExitGuard`]. Those include each communicator's watcher, which
//! lets the communicator's kernels finish or aborts them.
//!
//! The process ends without running any destructor if such a thread remains, or if an unfinished
//! call holds its stream, since the destructors would need that call aborted. The C library's files
//! are flushed first.
//!
//! With status 0 the handler waits for an engine's own graphs only on this rank. It waits for a
//! pending receive, or a collective `without_timeout`, only if the peers have issued their part,
//! and otherwise treats the exit as one with a failure status. Where streams are held, such an exit
//! ends the process with its own status instead of aborting the call.
//!
//! Handlers that were registered before the first init run after ours. They may destroy a
//! communicator, but get an error if they use it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{Health, Peers, Result, ensure};

use crate::api::sys;
use crate::runtime::poll;

/// How long the exit waits for our threads. A teardown may be waiting for a graph that is never
/// destroyed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// The exit status that replaces 0 after a failure that the program has not seen.
const UNSEEN_FAILURE: c_int = 70;

/// Whether the exit has begun, and the number of live guards. The handler and a new guard each
/// write their own variable and then read the other's, in one total order, so at least one sees the
/// other.
static BEGUN: AtomicBool = AtomicBool::new(false);
static GUARDS: AtomicUsize = AtomicUsize::new(0);
/// The process whose threads hold the guards, which a forked child is not. It orders nothing.
static OWNER_PID: AtomicU32 = AtomicU32::new(0);
/// The number of threads of failed bootstraps that are still running. It orders nothing.
static ABANDONED_THREADS: AtomicUsize = AtomicUsize::new(0);
static COMMUNICATORS: Mutex<Vec<Weak<Health>>> = Mutex::new(Vec::new());

/// Makes the exit wait while a thread uses the vendor's libraries or their memory.
pub(crate) struct ExitGuard(());

impl ExitGuard {
    /// Takes a guard, or fails if the exit has begun.
    pub fn begin() -> Result<Self> {
        let guard = Self::nested();
        ensure!(!has_begun(), Aborted, "the process is exiting");
        Ok(guard)
    }

    /// Takes a guard even during the exit. The calling thread must already hold one, which keeps
    /// the exit waiting.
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

/// Returns whether the exit has begun, so that no new thread may enter the libraries.
pub(crate) fn has_begun() -> bool {
    BEGUN.load(Ordering::SeqCst)
}

/// Makes the exit handler finish the calls of the communicator that has this `health`.
pub(crate) fn add_communicator(health: &Arc<Health>) {
    let mut all = lock(&COMMUNICATORS);
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(health));
}

/// Registers our handler again, so that it runs before all that the libraries have registered so
/// far. They register more as they are first used. Each call leaks a few bytes.
pub(crate) fn register_handler() {
    if OWNER_PID.swap(std::process::id(), Ordering::Relaxed) != std::process::id() {
        lock(&COMMUNICATORS).clear();
    }
    sys::on_exit(handle_exit);
}

/// Keeps registering our handler while an abandoned thread may still be loading libraries. `wait`
/// waits for that thread up to the time given, and returns whether the thread has ended.
pub(crate) fn keep_handler_first(wait: impl Fn(Duration) -> bool + Send + 'static) {
    const MAX_INTERVAL: Duration = Duration::from_secs(10);
    register_handler();
    ABANDONED_THREADS.fetch_add(1, Ordering::Relaxed);
    let _ = ccl_core::spawn("ccl-gpu-exit", move || {
        // The thread may never end, so the intervals grow.
        let mut interval = Duration::from_millis(10);
        while !wait(interval) {
            register_handler();
            interval = (interval + interval / 64).min(MAX_INTERVAL);
        }
        ABANDONED_THREADS.fetch_sub(1, Ordering::Relaxed);
    });
}

/// Registers our handler once more when the calling thread ends, if a thread has been abandoned.
/// `exit` runs its caller's thread-local destructors before any handler, so for this thread
/// [`keep_handler_first`] has no gap.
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
    ccl_net::exit_now(status, String::new())
}

/// Runs `step` for each communicator, and returns whether every run returned true in time. The runs
/// are on new threads, since the exiting thread's state in the runtime has been destroyed.
fn for_each(
    all: &[Arc<dyn Peers>],
    timeout: Duration,
    step: impl Fn(&dyn Peers) -> bool + Copy + Send + 'static,
) -> bool {
    let start = |peers: Arc<dyn Peers>| ccl_core::spawn("ccl-gpu-exit", move || step(&*peers)).ok();
    let threads = Vec::from_iter(all.iter().cloned().filter_map(start));
    poll(timeout, || Ok(threads.iter().all(JoinHandle::is_finished))) == Ok(true)
        && threads.into_iter().all(|thread| matches!(thread.join(), Ok(true)))
}

/// Waits for a communicator's calls. If they fail and the program has not seen the error, it prints
/// the diagnosis and ends the process.
fn finish_calls(peers: &dyn Peers, status: c_int) -> bool {
    let Some(report) = peers.finish_for_exit(status == 0) else { return true };
    peers.close_trace();
    ccl_net::exit_now(if status == 0 { UNSEEN_FAILURE } else { status }, report)
}
