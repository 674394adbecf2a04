//! Waiting without the GIL, until Ctrl-C at the latest.
//!
//! A call runs on the caller's thread, which may be stuck in a vendor's library where it cannot
//! check for signals. So a watcher thread checks, and aborts the communicator that the main thread
//! waits on.

use std::cell::Cell;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Condvar, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use ccl::{AbortHandle, Error};
use pyo3::prelude::*;

use crate::error::Result;
use crate::sys::{self, lock};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a wait may go on after it has been cancelled.
const CANCEL_INTERVAL: Duration = Duration::from_millis(200);

/// What the main thread is doing.
struct MainThread {
    waits_on: Option<AbortHandle>,
    calls: u64,
    is_watcher_asleep: bool,
}

static MAIN: Mutex<MainThread> =
    Mutex::new(MainThread { waits_on: None, calls: 0, is_watcher_asleep: true });
static CALLED: Condvar = Condvar::new();
thread_local!(static IS_MAIN: Cell<bool> = sys::is_main_thread().into());

/// Runs `work`, which `abort` can end, on this thread.
pub fn abortable<T: Send>(
    py: Python,
    abort: AbortHandle,
    work: impl FnOnce() -> ccl::Result<T> + Send,
) -> Result<T> {
    if !IS_MAIN.get() {
        return Ok(py.detach(work)?);
    }
    if sys::interrupts() > 0 {
        sys::forget_interrupts();
        py.check_signals()?;
    }
    let result = py.detach(|| {
        let _waiting = Waiting::on(abort);
        work()
    });
    result.or_else(|error| {
        py.check_signals()?;
        Err(error.into())
    })
}

/// Runs `work` on a thread of its own. If a signal's handler raises, this returns, and the thread
/// runs on until its deadline.
pub fn abandonable<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> ccl::Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, mut receiver) = channel();
    let thread = std::thread::Builder::new().name("ccl waiting".to_owned());
    thread.spawn(move || drop(sender.send(work()))).map_err(Error::from)?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(POLL_INTERVAL)) {
            Ok(result) => return Ok(result?),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::other("ccl panicked").into()),
        }
    }
}

/// Runs `wait`, a `wait_ready` of `ccl`, for `seconds` at most, or until the Python function
/// `is_cancelled` returns true.
pub fn ready(
    py: Python,
    abort: AbortHandle,
    (seconds, is_cancelled): (f64, Option<Py<PyAny>>),
    wait: impl FnOnce(&dyn Fn() -> Duration) -> bool + Send,
) -> Result<bool> {
    let began = Instant::now();
    let limit = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
    let goes_on = |is_cancelled: &Py<PyAny>| {
        let answer = Python::try_attach(|py| is_cancelled.call0(py)?.is_truthy(py));
        matches!(answer, Some(Ok(false)))
    };
    let time_left = || match is_cancelled.as_ref().is_none_or(goes_on) {
        true => limit.saturating_sub(began.elapsed()).min(CANCEL_INTERVAL),
        false => Duration::ZERO,
    };
    let is_ready = abortable(py, abort, || Ok(wait(&time_left)))?;
    // The wait returns no error, not even that of the abort for Ctrl-C.
    py.check_signals()?;
    Ok(is_ready)
}

/// Drops `value`, which may wait for calls that `abort` can end. Python raises for the signal later.
pub fn drop_abortably(abort: AbortHandle, value: impl Send) {
    if IS_MAIN.get() {
        sys::forget_interrupts();
    }
    Python::attach(|py| {
        py.detach(|| {
            let _waiting = IS_MAIN.get().then(|| Waiting::on(abort));
            drop(value);
        });
    });
}

struct Waiting;

impl Waiting {
    fn on(abort: AbortHandle) -> Self {
        static WATCHER: Once = Once::new();
        let mut main = lock(&MAIN);
        main.waits_on = Some(abort);
        main.calls += 1;
        if std::mem::take(&mut main.is_watcher_asleep) {
            sys::count_interrupts();
            // Without the thread, a wait still ends at its deadline.
            let thread = || std::thread::Builder::new().name("ccl interrupts".to_owned());
            WATCHER.call_once(|| drop(thread().spawn(watch_interrupts)));
            CALLED.notify_one();
        }
        Self
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        lock(&MAIN).waits_on = None;
    }
}

/// Runs the watcher thread. A call that ends by itself within one poll interval is left alone, so
/// that the communicator survives.
fn watch_interrupts() {
    let (mut calls, mut interrupts) = (0, 0);
    loop {
        std::thread::sleep(POLL_INTERVAL);
        let mut main = lock(&MAIN);
        let is_same_call = std::mem::replace(&mut calls, main.calls) == main.calls;
        // The main thread takes the lock only without the GIL, and cannot leave its call meanwhile.
        if let Some(abort) = &main.waits_on {
            sys::count_interrupts();
            if is_same_call && (interrupts > 1 || interrupts == 1 && raises_on_interrupt()) {
                abort.abort("interrupted by Ctrl-C");
            }
            interrupts = sys::interrupts();
        } else if is_same_call {
            main.is_watcher_asleep = true;
            let woken = CALLED.wait_while(main, |main| main.is_watcher_asleep);
            drop(woken.unwrap_or_else(PoisonError::into_inner));
        }
    }
}

/// Returns whether Ctrl-C raises `KeyboardInterrupt`. A program with a handler of its own may mean
/// to go on, so its wait ends only at the second Ctrl-C.
fn raises_on_interrupt() -> bool {
    let ask = |py: Python| -> PyResult<bool> {
        let signal = py.import("signal")?;
        let handler = signal.call_method1("getsignal", (libc::SIGINT,))?;
        Ok(handler.is(signal.getattr("default_int_handler")?))
    };
    !matches!(Python::try_attach(ask), Some(Ok(false)))
}
