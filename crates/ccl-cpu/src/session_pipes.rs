//! Byte pipes in shared memory between a session's controller and each of its workers.

use std::cell::UnsafeCell;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use memmap2::MmapRaw;
use serde::{Deserialize, Serialize};

use crate::shm::{ByteRing, Notifier};
use crate::sys::{FileAddress, SharedFile};

/// How long a waiter yields before it sleeps. Waking a sleeper costs tens of microseconds.
const YIELD_FOR: Duration = Duration::from_micros(200);
const PIPE_BYTES: usize = 256 << 10;

/// The pipes of one session.
pub struct SessionPipes {
    map: MmapRaw,
    address: Address,
    _file: Option<SharedFile>,
}

/// Where a process of this host finds the [`SessionPipes`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Address(FileAddress);

/// One end of one of a worker's pipes.
struct PipeEnd {
    session: Arc<SessionPipes>,
    worker: usize,
    /// Which pipe this is: 0 goes to the worker, and 1 comes from it.
    pipe: usize,
}

#[repr(C, align(128))]
struct Header {
    /// Notified whenever a worker has read or written.
    progress: Notifier,
    /// Notified when the controller must look, even if none of its threads waits for a worker.
    attention: Notifier,
    /// Whether the controller has closed the pipes. Its release orders the controller's last bytes.
    closed: AtomicBool,
}

/// One worker's two pipes, and what that worker sleeps on.
#[repr(C)]
struct WorkerPipes {
    notifier: Notifier,
    pipes: [Pipe; 2],
}

#[repr(C)]
struct Pipe {
    ring: ByteRing,
    /// Whether the writing end, and the reading end, has been handed out. They order nothing.
    taken: [AtomicBool; 2],
    bytes: UnsafeCell<[u8; PIPE_BYTES]>,
}

/// The end of a pipe that writes.
pub struct Sender(PipeEnd);

/// The end of a pipe that reads.
pub struct Receiver(PipeEnd);

impl SessionPipes {
    /// Makes the pipes for `workers`.
    pub fn create(workers: usize) -> io::Result<Arc<Self>> {
        let file = SharedFile::create(size_of::<Header>() + workers * size_of::<WorkerPipes>())?;
        Ok(Arc::new(Self { map: file.map()?, address: Address(file.address), _file: Some(file) }))
    }

    /// Maps the pipes that another process has made.
    pub fn open(address: Address) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { map: address.0.map()?, address, _file: None }))
    }

    /// Returns the address that [`open`](Self::open) takes.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Takes the controller's ends of the pipes of `worker`. They can be taken once.
    pub fn controller_ends(self: &Arc<Self>, worker: usize) -> (Sender, Receiver) {
        (Sender(self.take_end(worker, 0, 0)), Receiver(self.take_end(worker, 1, 1)))
    }

    /// Takes the worker's own ends, which are also blocking streams. They can be taken once.
    pub fn worker_ends(self: &Arc<Self>, worker: usize) -> (Sender, Receiver) {
        (Sender(self.take_end(worker, 1, 0)), Receiver(self.take_end(worker, 0, 1)))
    }

    /// Waits at most `limit` for `ready`, which is asked after every read or write of a worker. An
    /// `eager` wait yields for a moment before it sleeps. Returns whether `ready` came true.
    pub fn wait_for_progress(
        &self,
        eager: bool,
        limit: Duration,
        ready: impl FnMut() -> bool,
    ) -> bool {
        wait(&self.header().progress, eager, limit, ready)
    }

    /// Waits until `ready`, which is asked only after [`request_attention`](Self::request_attention)
    /// or a worker's flush.
    pub fn wait_for_attention_request(&self, ready: impl FnMut() -> bool) {
        wait(&self.header().attention, false, Duration::MAX, ready);
    }

    /// Wakes the threads in [`wait_for_progress`](Self::wait_for_progress).
    pub fn announce(&self) {
        Notifier::notify_all([&self.header().progress]);
    }

    /// Wakes the threads in [`wait_for_attention_request`](Self::wait_for_attention_request).
    pub fn request_attention(&self) {
        Notifier::notify_all([&self.header().attention]);
    }

    /// Ends the workers' streams, once they have read what is there.
    pub fn close(&self) {
        self.header().closed.store(true, Ordering::Release);
        Notifier::notify_all(self.workers().iter().map(|worker_pipes| &worker_pipes.notifier));
    }

    fn take_end(self: &Arc<Self>, worker: usize, pipe: usize, end: usize) -> PipeEnd {
        let taken = self.workers()[worker].pipes[pipe].taken[end].swap(true, Ordering::Relaxed);
        assert!(!taken, "a pipe has one writer and one reader");
        PipeEnd { session: self.clone(), worker, pipe }
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with the header, whose atomics began as zeros.
        unsafe { &*self.map.as_ptr().cast() }
    }

    fn workers(&self) -> &[WorkerPipes] {
        let count = (self.map.len() - size_of::<Header>()) / size_of::<WorkerPipes>();
        let first = self.map.as_ptr().wrapping_add(size_of::<Header>());
        // SAFETY: the workers' pipes fill the rest. They are atomics and cells, which began as
        // zeros.
        unsafe { std::slice::from_raw_parts(first.cast(), count) }
    }
}

impl Sender {
    /// Writes as much of `bytes` as fits, and returns how many that was.
    pub fn put(&mut self, bytes: &[u8]) -> usize {
        let pipe = self.0.pipe();
        let room = pipe.ring.writable(PIPE_BYTES);
        let count = room.len().min(bytes.len());
        if count > 0 {
            // SAFETY: the ring gives this range to its one writer.
            unsafe { pipe.at(room.start).copy_from_nonoverlapping(bytes.as_ptr(), count) };
            pipe.ring.produce(count);
            self.0.notify(self.0.pipe == 0);
        }
        count
    }
}

impl Receiver {
    /// Passes `consume` some of the bytes that have arrived, if any have. `consume` returns how
    /// many it took, and so does this.
    pub fn take_with(&mut self, consume: impl FnOnce(&[u8]) -> usize) -> usize {
        let pipe = self.0.pipe();
        let data = pipe.ring.readable(PIPE_BYTES);
        if data.is_empty() {
            return 0;
        }
        // SAFETY: the ring gives this range to its one reader.
        let bytes = unsafe { std::slice::from_raw_parts(pipe.at(data.start), data.len()) };
        let count = consume(bytes).min(data.len());
        pipe.ring.consume(count);
        self.0.notify(self.0.pipe == 1);
        count
    }
}

/// Flushing makes the controller read, even if it waits for nothing.
impl Write for Sender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut count = self.put(bytes);
        if count == 0 && !bytes.is_empty() {
            self.flush()?;
            self.0.wait(|pipe| !pipe.ring.writable(PIPE_BYTES).is_empty());
            count = self.put(bytes);
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.session.request_attention();
        Ok(())
    }
}

impl Read for Receiver {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.wait(|pipe| !pipe.ring.readable(PIPE_BYTES).is_empty());
        Ok(self.take_with(|mut bytes| bytes.read(buffer).unwrap_or(0)))
    }
}

impl PipeEnd {
    fn worker_pipes(&self) -> &WorkerPipes {
        &self.session.workers()[self.worker]
    }

    fn pipe(&self) -> &Pipe {
        &self.worker_pipes().pipes[self.pipe]
    }

    fn notify(&self, to_worker: bool) {
        let (worker, controller) = (&self.worker_pipes().notifier, &self.session.header().progress);
        Notifier::notify_all([if to_worker { worker } else { controller }]);
    }

    /// Makes a worker wait until its pipe is `ready`, or the exchange is closed.
    fn wait(&self, ready: impl Fn(&Pipe) -> bool) {
        let (pipe, closed) = (self.pipe(), &self.session.header().closed);
        let ready = || closed.load(Ordering::Acquire) || ready(pipe);
        wait(&self.worker_pipes().notifier, true, Duration::MAX, ready);
    }
}

impl Pipe {
    fn at(&self, offset: usize) -> *mut u8 {
        self.bytes.get().cast::<u8>().wrapping_add(offset)
    }
}

/// Waits at most `limit` for `ready`. An `eager` wait yields rather than spins, since a controller
/// and its workers often outnumber the cores.
fn wait(on: &Notifier, eager: bool, limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
    let (mut start, mut wait_key) = (None, None);
    while !ready() {
        let waited = start.get_or_insert_with(Instant::now).elapsed();
        if waited >= limit {
            return false;
        } else if eager && waited < YIELD_FOR {
            std::thread::yield_now();
        } else if let Some(wait_key) = wait_key.take() {
            on.wait(wait_key, limit - waited);
        } else {
            wait_key = Some(on.prepare_wait());
        }
    }
    true
}
