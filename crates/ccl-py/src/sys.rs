//! What this crate needs of the system: locks, and noticing SIGINT without taking it from Python.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

/// Python's handler, which ours calls. `sigaction` orders the store before a delivery.
static NEXT: AtomicUsize = AtomicUsize::new(0);
/// The number of interrupts. It orders nothing.
static INTERRUPTS: AtomicUsize = AtomicUsize::new(0);

/// Locks `mutex` even if it is poisoned, so that one panic does not make every later call panic.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns how often SIGINT has come since [`forget_interrupts`].
pub fn interrupts() -> usize {
    INTERRUPTS.load(Ordering::Relaxed)
}

pub fn forget_interrupts() {
    INTERRUPTS.store(0, Ordering::Relaxed);
}

/// Installs a counter in front of Python's handler of SIGINT, unless it is installed already.
/// `signal.signal` removes the counter, and must not run during this call.
pub fn count_interrupts() {
    let ours = on_interrupt as extern "C" fn(c_int) as usize;
    // SAFETY: zeros are a valid `sigaction`, both calls get valid pointers, and `on_interrupt` is
    // async-signal-safe.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGINT, ptr::null(), &mut action);
        let handler = action.sa_sigaction;
        // Python has one handler in C, whatever it runs later. Another library's may call ours.
        let is_pythons = action.sa_flags & libc::SA_SIGINFO == 0
            && ![libc::SIG_DFL, libc::SIG_IGN, ours].contains(&handler)
            && [0, handler].contains(&NEXT.load(Ordering::Relaxed));
        if is_pythons {
            NEXT.store(handler, Ordering::Relaxed);
            action.sa_sigaction = ours;
            libc::sigaction(libc::SIGINT, &action, ptr::null_mut());
        }
    }
}

/// Returns whether this is the process's first thread, on which Python handles signals.
pub fn is_main_thread() -> bool {
    // SAFETY: the call takes no arguments and cannot fail.
    unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(std::process::id()) }
}

extern "C" fn on_interrupt(signal: c_int) {
    // SAFETY: it was installed as a handler without `SA_SIGINFO`, so this is its type.
    let next: extern "C" fn(c_int) = unsafe { mem::transmute(NEXT.load(Ordering::Relaxed)) };
    next(signal);
    INTERRUPTS.fetch_add(1, Ordering::Relaxed);
}
