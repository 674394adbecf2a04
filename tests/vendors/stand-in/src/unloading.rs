//! The destructors that real libraries register on first use.
//!
//! Once `exit` has run them, a call of RCCL aborts the process. With `STAND_IN_UNLOAD_MS`, freeing
//! a communicator takes that many milliseconds, so that the exit can fall into it. With
//! `STAND_IN_LOAD_MS`, making an id takes so long, and registers them after a tenth of that.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{process, thread};

use crate::entry::setting;

/// They order nothing.
static LOADING: AtomicBool = AtomicBool::new(false);
static UNLOADED: AtomicBool = AtomicBool::new(false);

/// Follows the start of each exported function.
pub fn pass(function: &str) {
    static REGISTERED: Once = Once::new();
    // SAFETY: this library is never unloaded.
    let register = || REGISTERED.call_once(|| assert_eq!(unsafe { libc::atexit(unload) }, 0));
    let time = |name| Duration::from_millis(setting(name, 0) as u64);
    let (load_time, delay) = (|| time("STAND_IN_LOAD_MS"), || time("STAND_IN_UNLOAD_MS"));
    if function == "ncclGetUniqueId" && !load_time().is_zero() {
        LOADING.store(true, Ordering::Relaxed);
        thread::sleep(load_time() / 10);
        register();
        thread::sleep(load_time() * 9 / 10);
        LOADING.store(false, Ordering::Relaxed);
    } else if function.starts_with("ncclCommInit") && !delay().is_zero() {
        register();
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
    if LOADING.load(Ordering::Relaxed) {
        eprintln!("stand-in: the library's destructors ran while it was loading");
        process::abort();
    }
}
