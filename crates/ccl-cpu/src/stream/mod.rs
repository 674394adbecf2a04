//! CPU streams: a thread that does queued work in order. The null stream is the calling thread.
//!
//! Every unsafe function here takes streams that are null or point to a live [`StreamThread`].

mod graph;

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{Error, RawStream, Result, bail, ensure, spawn};

pub(crate) use graph::{Branch, Graph};

/// What a [`RawStream`] points to. Once it is dropped, the thread finishes the queue and ends.
pub(crate) struct StreamThread {
    queue: Sender<Box<dyn FnOnce() + Send>>,
    /// The stream's branch of the last capture that it was in.
    branch: Mutex<Option<Branch>>,
}

impl StreamThread {
    pub fn start() -> Result<Self> {
        let (sender, queue) = channel::<Box<dyn FnOnce() + Send>>();
        spawn("ccl stream", move || queue.into_iter().for_each(|work| work()))?;
        Ok(Self { queue: sender, branch: Mutex::default() })
    }

    /// Returns the thread of `stream`, unless that is the null stream.
    pub unsafe fn of<'a>(stream: RawStream) -> Option<&'a Self> {
        // SAFETY: the module's contract.
        unsafe { stream.0.cast::<Self>().as_ref() }
    }

    /// Queues `work`, which does not unwind.
    pub fn queue(&self, work: Box<dyn FnOnce() + Send>) {
        self.queue.send(work).expect("the thread outlives its queue");
    }

    /// Returns the stream's branch of a capture, if it is being captured.
    pub fn branch(&self) -> Option<Branch> {
        let mut branch = lock(&self.branch);
        branch.take_if(|branch| !branch.is_open());
        branch.clone()
    }

    pub fn enter(&self, branch: Branch) {
        *lock(&self.branch) = Some(branch);
    }
}

/// A flag that opens once, when a stream reaches it, and that threads can wait for.
#[derive(Default)]
pub(crate) struct Latch {
    opened_at: Mutex<Option<Instant>>,
    opened: Condvar,
}

impl Latch {
    pub fn open(&self) {
        *lock(&self.opened_at) = Some(Instant::now());
        self.opened.notify_all();
    }

    /// Waits until the latch opens, which it does when the work before it ends.
    pub fn wait_forever(&self) {
        while self.wait(Duration::MAX).is_none() {}
    }

    fn wait(&self, timeout: Duration) -> Option<Instant> {
        let is_closed = |opened_at: &mut Option<Instant>| opened_at.is_none();
        let waited = self.opened.wait_timeout_while(lock(&self.opened_at), timeout, is_closed);
        *waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

/// A place in a stream's work.
#[derive(Clone)]
pub(crate) enum StreamPoint {
    Reached(Instant),
    Queued(Arc<Latch>),
    Captured(Branch, usize),
}

impl StreamPoint {
    /// Waits at most `timeout` for the point to be reached, and returns when it was.
    pub fn wait(&self, timeout: Duration) -> Result<Option<Instant>> {
        match self {
            Self::Reached(at) => Ok(Some(*at)),
            Self::Queued(latch) => Ok(latch.wait(timeout)),
            Self::Captured(..) => Err(Error::invalid("the host cannot wait for captured work")),
        }
    }
}

/// Runs `work`, which does not unwind, in stream order. In a capture it runs at every launch.
pub(crate) unsafe fn run_on(
    stream: RawStream,
    work: impl Fn() + Send + Sync + 'static,
) -> Result<()> {
    // SAFETY: the module's contract.
    match unsafe { StreamThread::of(stream) }.map(|thread| (thread, thread.branch())) {
        Some((_, Some(branch))) => branch.run(work)?,
        Some((thread, None)) => thread.queue(Box::new(work)),
        None => work(),
    }
    Ok(())
}

/// Returns the point at the end of the work that is now on `stream`.
pub(crate) unsafe fn record(stream: RawStream) -> Result<StreamPoint> {
    // SAFETY: the module's contract.
    let Some(thread) = (unsafe { StreamThread::of(stream) }) else {
        return Ok(StreamPoint::Reached(Instant::now()));
    };
    if let Some(branch) = thread.branch() {
        return branch.record().map(|latch| StreamPoint::Captured(branch, latch));
    }
    let latch = Arc::<Latch>::default();
    let shared = latch.clone();
    thread.queue(Box::new(move || shared.open()));
    Ok(StreamPoint::Queued(latch))
}

/// Makes `stream` wait for `point`. A captured point draws the stream into its capture.
pub(crate) unsafe fn stream_wait(stream: RawStream, point: StreamPoint) -> Result<()> {
    // SAFETY: the module's contract.
    let Some(thread) = (unsafe { StreamThread::of(stream) }) else {
        return point.wait(Duration::MAX).map(drop);
    };
    match (point, thread.branch()) {
        (StreamPoint::Reached(_), _) => Ok(()),
        (StreamPoint::Queued(latch), None) => {
            thread.queue(Box::new(move || latch.wait_forever()));
            Ok(())
        }
        (StreamPoint::Queued(_), Some(_)) => bail!("a capture waits for uncaptured work"),
        (StreamPoint::Captured(other, latch), own) => {
            let own = own.map_or_else(|| other.fork(), Ok)?;
            own.stream_wait(&other, latch).map(|()| thread.enter(own))
        }
    }
}

/// Runs `work` once, after the earlier work of all `streams` and before their later work. Only the
/// first may be the null stream. In that case the calling thread waits up to `timeout` for the
/// others, runs `work`, and returns its result; otherwise the result is dropped.
pub(crate) unsafe fn run_on_all(
    streams: &[RawStream],
    timeout: Duration,
    work: impl Fn() -> Result<()> + Send + Sync + 'static,
) -> Result<()> {
    let (first, others) = (streams[0], &streams[1..]);
    // SAFETY: the module's contract.
    unsafe {
        if first == RawStream::NULL {
            for &other in others {
                let is_idle = record(other)?.wait(timeout)?.is_some();
                ensure!(is_idle, Timeout, "a stream of the batch was still busy after {timeout:?}");
            }
            return work();
        }
        others.iter().try_for_each(|&other| stream_wait(first, record(other)?))?;
        run_on(first, move || drop(work()))?;
        others.iter().try_for_each(|&other| stream_wait(other, record(first)?))
    }
}
