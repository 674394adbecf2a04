//! CPU streams: a thread that does queued work in order. The null stream is the calling thread.
//!
//! Every unsafe function here takes streams that are null or point to a live [`Worker`].

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, RawStream, Result};

/// What a [`RawStream`] points to. Once it is dropped, the thread finishes the queue and ends.
pub(super) struct Worker(Sender<Box<dyn FnOnce() + Send>>);

impl Worker {
    pub fn start() -> std::io::Result<Self> {
        let (sender, queue) = channel::<Box<dyn FnOnce() + Send>>();
        let thread = std::thread::Builder::new().name("ccl stream".to_owned());
        thread.spawn(move || queue.into_iter().for_each(|work| work()))?;
        Ok(Self(sender))
    }
}

/// Opens once, when a stream reaches it.
#[derive(Default)]
pub(super) struct Latch {
    open: Mutex<bool>,
    opened: Condvar,
}

impl Latch {
    /// Whether it opens within `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        let waited = self.opened.wait_timeout_while(lock(&self.open), timeout, |open| !*open);
        *waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

/// Runs `work`, which does not unwind, in its turn.
pub(super) unsafe fn run_on(stream: RawStream, work: impl FnOnce() + Send + 'static) {
    // SAFETY: the module's contract.
    match unsafe { stream.0.cast::<Worker>().as_ref() } {
        Some(worker) => worker.0.send(Box::new(work)).expect("the thread outlives its queue"),
        None => work(),
    }
}

/// A latch that opens when the work now on `stream` is done.
pub(super) unsafe fn mark(stream: RawStream) -> Arc<Latch> {
    let latch = Arc::<Latch>::default();
    let shared = latch.clone();
    let open = move || {
        *lock(&shared.open) = true;
        shared.opened.notify_all();
    };
    // SAFETY: the module's contract.
    unsafe { run_on(stream, open) };
    latch
}

/// Makes `stream` wait for `latch`. That ends when the work before the latch does.
pub(super) unsafe fn hold_back(stream: RawStream, latch: Arc<Latch>) {
    // SAFETY: the module's contract.
    unsafe { run_on(stream, move || while !latch.wait(Duration::MAX) {}) };
}

/// Runs `work` once, in its turn on all of `streams`, of which only the first may be null. Its
/// result is returned only then; the calling thread waits up to `timeout` for the other streams.
pub(crate) unsafe fn run_on_all(
    streams: &[RawStream],
    timeout: Duration,
    work: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<()> {
    let (first, others) = (streams[0], &streams[1..]);
    // SAFETY: the module's contract.
    unsafe {
        if first == RawStream::NULL {
            if !others.iter().all(|&other| mark(other).wait(timeout)) {
                let message = format!("a stream of the batch was still busy after {timeout:?}");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            return work();
        }
        others.iter().for_each(|&other| hold_back(first, mark(other)));
        run_on(first, move || drop(work()));
        others.iter().for_each(|&other| hold_back(other, mark(first)));
    }
    Ok(())
}
