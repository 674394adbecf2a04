//! The thread that moves the bytes of requests while the program does something else.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ccl_core::{Result, spawn};

use super::queue::Activity;
use super::queues::Queues;
use crate::transport::Waiter;

/// How long the thread keeps looking after bytes have moved, since the peer is likely to move more.
const YIELD_FOR: Duration = Duration::from_micros(200);
/// How long the thread pauses before it asks to be woken. Most requests are finished by a thread
/// that waits for them, and would otherwise each pay for a needless wake-up.
const PAUSE: Duration = Duration::from_micros(100);

/// A handle on the thread. Dropping it ends the thread.
pub(super) struct ProgressThread {
    queues: Arc<Queues>,
    /// Whether the thread is to end. The wake-up that follows orders it.
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl ProgressThread {
    pub fn start(queues: &Arc<Queues>) -> Result<Self> {
        let (queues, is_stopped) = (queues.clone(), Arc::new(AtomicBool::new(false)));
        let shared = (queues.clone(), is_stopped.clone());
        let thread = spawn("ccl requests", move || run(&shared.0, &shared.1))?;
        Ok(Self { queues, is_stopped, thread: Some(thread) })
    }

    /// Makes the thread look at the queues, if it had found no request in them.
    pub fn resume(&self) {
        if let Some(thread) = &self.thread {
            thread.thread().unpark();
        }
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.resume();
        self.queues.comm.wake();
        // It holds the connections, whose closing the peers wait for.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn run(queues: &Queues, is_stopped: &AtomicBool) {
    let notifier = queues.comm.progress_notifier();
    let goes_on = || !is_stopped.load(Ordering::Relaxed) && queues.comm.health.check().is_ok();
    while goes_on() {
        let mut moved_at = None::<Instant>;
        while goes_on() {
            match queues.help_requests(&Waiter::default()) {
                Activity::Moved => moved_at = Some(Instant::now()),
                Activity::Waiting if moved_at.is_some_and(|it| it.elapsed() < YIELD_FOR) => {
                    std::thread::yield_now();
                }
                _ => break,
            }
        }
        std::thread::sleep(PAUSE);
        let wait_key = notifier.prepare_wait();
        match goes_on().then(|| queues.help_requests(&Waiter::stalled())) {
            Some(Activity::Idle) => std::thread::park(),
            Some(Activity::Waiting) => notifier.wait(wait_key, Duration::MAX),
            _ => {}
        }
    }
}
