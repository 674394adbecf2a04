//! Ends our threads in the vendor's libraries before the process exits.
//!
//! `exit` runs those libraries' destructors with all other threads still running. A thread that is
//! inside one may then crash the process, and HIP's own waits for every kernel. So a handler of ours
//! comes first. It lets no such thread start, and waits a while for those that have, among which
//! each communicator's watcher sees to its kernels.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::time::Duration;

use ccl_core::{Error, ErrorKind, Result};

use crate::gpu::poll;
use crate::sys;

/// How long the exit waits. A teardown may be waiting for a graph that is never destroyed.
const PATIENCE: Duration = Duration::from_secs(5);

/// The exit and a visitor each write their own and then read the other's, in one total order, so at
/// least one sees the other.
static BEGUN: AtomicBool = AtomicBool::new(false);
static VISITS: AtomicUsize = AtomicUsize::new(0);
/// The process that has the visitors, which a forked child is not. It orders nothing.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// A stay in the vendor's libraries or memory, which the exit waits for.
pub(crate) struct Visit(());

impl Visit {
    /// Fails once the exit has begun.
    pub fn begin() -> Result<Self> {
        VISITS.fetch_add(1, Ordering::SeqCst);
        let visit = Self(());
        if has_begun() {
            return Err(Error::new(ErrorKind::Aborted, "the process is exiting"));
        }
        Ok(visit)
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

/// Puts our handler ahead of all that the libraries have registered so far. They register more as
/// they are first used. Each call costs a few bytes for good.
pub(crate) fn get_ahead() {
    extern "C" fn wait_for_visitors() {
        let is_ours = PROCESS.load(Ordering::Relaxed) == std::process::id();
        if is_ours && !BEGUN.swap(true, Ordering::SeqCst) {
            let _ = poll(PATIENCE, || Ok(VISITS.load(Ordering::SeqCst) == 0));
        }
    }
    PROCESS.store(std::process::id(), Ordering::Relaxed);
    sys::at_exit(wait_for_visitors);
}
