//! What this crate needs of the system: locks and a fork handler.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even if it is poisoned, so that one panic does not make every later call panic.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has `handler` run in the child of every later fork. It must be async-signal-safe.
pub fn after_fork(handler: extern "C" fn()) -> ccl::Result<()> {
    // SAFETY: the library is never unloaded, so the handler stays.
    match unsafe { libc::pthread_atfork(None, None, Some(handler)) } {
        0 => Ok(()),
        code => Err(ccl::Error::io("pthread_atfork", std::io::Error::from_raw_os_error(code))),
    }
}
