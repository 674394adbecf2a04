//! With `STAND_IN_UNLOAD_MS`, the destructors that real libraries register on first use.
//!
//! Once `exit` has run them, a call of RCCL aborts the process. Freeing a communicator
//! takes that many milliseconds, so that the exit can fall into it.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{process, thread};

use crate::entry::setting;

/// It orders nothing.
static UNLOADED: AtomicBool = AtomicBool::new(false);

/// Follows the start of each exported function.
pub fn pass(function: &str) {
    static REGISTERED: Once = Once::new();
    let delay = || Duration::from_millis(setting("STAND_IN_UNLOAD_MS", 0) as u64);
    if function.starts_with("ncclCommInit") && !delay().is_zero() {
        // SAFETY: this library is never unloaded.
        REGISTERED.call_once(|| assert_eq!(unsafe { libc::atexit(unload) }, 0));
    } else if ["ncclCommAbort", "ncclCommDestroy"].contains(&function) {
        thread::sleep(delay());
    }
    if UNLOADED.load(Ordering::Relaxed) && function.starts_with("nccl") {
        eprintln!("stand-in: {function}: it ran after the library's destructors");
        process::abort();
    }
}

extern "C" fn unload() {
    UNLOADED.store(true, Ordering::Relaxed);
}
