//! Keeps our threads out of the vendor's libraries while the process exits.
//!
//! `exit` runs those libraries' destructors with all other threads still running, and a thread that
//! is inside one then crashes the process. So a handler of ours runs before theirs. It turns new
//! visitors away, and waits a while for those inside: an abort, a teardown or an abandoned set-up.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::time::Duration;

use ccl_core::{Error, ErrorKind, Result};

use crate::gpu::poll;
use crate::sys;

/// How long the exit waits. A teardown may be waiting for a graph that is never destroyed.
const PATIENCE: Duration = Duration::from_secs(5);

/// The thread that runs the exit handlers, or 0, and the count of visits. Each side writes its own
/// and then reads the other's, in one total order, so at least one sees the other.
static EXITING: AtomicU32 = AtomicU32::new(0);
static VISITS: AtomicUsize = AtomicUsize::new(0);
/// The process that has the visitors, which a forked child is not. It orders nothing.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// A stay in the vendor's libraries, which the exit waits for.
pub(crate) struct Visit(());

impl Visit {
    /// Fails as [`check`] does.
    pub fn begin() -> Result<Self> {
        VISITS.fetch_add(1, Ordering::SeqCst);
        let visit = Self(());
        check().map(|()| visit)
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        VISITS.fetch_sub(1, Ordering::Release);
    }
}

/// Fails if another thread is ending the process. That one's calls are the program's own.
#[inline(always)]
pub(crate) fn check() -> Result<()> {
    match EXITING.load(Ordering::SeqCst) {
        0 => Ok(()),
        exiting => refuse_unless(exiting),
    }
}

/// Puts our handler ahead of all that the libraries have registered so far. They register more as
/// they are first used. Each call costs a few bytes for good.
pub(crate) fn get_ahead() {
    extern "C" fn shut_out() {
        let is_ours = PROCESS.load(Ordering::Relaxed) == std::process::id();
        if is_ours && EXITING.swap(sys::thread_id(), Ordering::SeqCst) == 0 {
            let _ = poll(PATIENCE, || Ok(VISITS.load(Ordering::SeqCst) == 0));
        }
    }
    PROCESS.store(std::process::id(), Ordering::Relaxed);
    sys::at_exit(shut_out);
}

#[cold]
fn refuse_unless(exiting: u32) -> Result<()> {
    if exiting == sys::thread_id() {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Aborted, "the process is exiting"))
}
