//! An opened device: where buffers and streams come from.

pub(crate) mod buffer;
pub(crate) mod stream;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{DeviceInfo, Element, Error, Result};

use crate::device::buffer::{Allocation, Graveyard};
use crate::device::stream::{MarkPool, Reaper};
use crate::trace::Tracer;
use crate::{Backend, Buffer, Stream, config};

/// The CPU or one GPU. Clones are cheap, and handles to the same device are equal.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    backend: Backend,
    ordinal: usize,
    raw: Arc<dyn ccl_core::Device>,
    is_host: bool,
    /// See [`Device::expose`]. All handles to the device share it, and it orders nothing.
    is_exposed: Arc<AtomicBool>,
    /// The limit of a wait that involves no communicator.
    timeout: Duration,
    marks: Arc<MarkPool>,
    timed_marks: Arc<MarkPool>,
    graveyard: Graveyard,
    reaper: Arc<Reaper>,
    /// Where spans go: the trace of the rank that last joined a job on it.
    tracer: Mutex<Weak<Tracer>>,
}

impl Backend {
    /// Opens the device with this ordinal.
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        Device::new(self.clone(), ordinal)
    }
}

impl Device {
    /// Opens a device by name, in any letter case, on the backend that serves it: `cpu` (also `mps`
    /// and `gloo`), `cuda` or `cuda:1`, `rocm` or `hip:1`.
    pub fn open(name: &str) -> Result<Self> {
        let (kind, ordinal) = name.split_once(':').unwrap_or((name, "0"));
        let ordinal = ordinal.trim().parse().map_err(|_| {
            Error::invalid(format!("{name:?} is not a device name such as cpu, cuda or cuda:1"))
        })?;
        Backend::named(kind)?.device(ordinal)
    }

    /// The backend that it was opened on.
    pub fn backend(&self) -> &Backend {
        &self.0.backend
    }

    /// Its index among the visible devices.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// Its model and identity.
    pub fn info(&self) -> &DeviceInfo {
        self.0.raw.info()
    }

    /// Allocates `len` zeros.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        Allocation::new(self, crate::device::buffer::byte_length(len, T::DTYPE)?).map(Buffer::new)
    }

    /// Allocates a copy of `values`.
    pub fn upload<T: Element>(&self, values: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.zeros(values.len())?;
        buffer.copy_from_slice(values)?;
        Ok(buffer)
    }

    /// Makes a stream whose work runs in the background, on the CPU too.
    pub fn new_stream(&self) -> Result<Stream> {
        Ok(Stream::new(self, self.raw().create_stream()?, None))
    }

    /// As [`new_stream`](Self::new_stream), with the device's highest priority: a GPU starts its work
    /// before that of other streams, without interrupting any. The CPU has no priorities.
    pub fn new_high_priority_stream(&self) -> Result<Stream> {
        Ok(Stream::new(self, self.raw().create_high_priority_stream()?, None))
    }

    pub(crate) fn new(backend: Backend, ordinal: usize) -> Result<Self> {
        static EXPOSED: Mutex<BTreeMap<(String, usize), Arc<AtomicBool>>> =
            Mutex::new(BTreeMap::new());
        let raw = backend.raw.open(ordinal)?;
        let is_exposed =
            lock(&EXPOSED).entry((backend.name().to_owned(), ordinal)).or_default().clone();
        Ok(Self(Arc::new(Shared {
            is_host: raw.info().host_memory,
            is_exposed,
            backend,
            ordinal,
            timeout: config::timeout()?,
            marks: MarkPool::new(raw.clone(), false),
            timed_marks: MarkPool::new(raw.clone(), true),
            graveyard: Graveyard::new(raw.clone()),
            reaper: Arc::default(),
            tracer: Mutex::default(),
            raw,
        })))
    }

    #[inline]
    pub(crate) fn raw(&self) -> &Arc<dyn ccl_core::Device> {
        &self.0.raw
    }

    /// Whether its pointers are ordinary host pointers.
    #[inline]
    pub(crate) fn is_host(&self) -> bool {
        self.0.is_host
    }

    /// Notes that the program works on this device's memory by its own means, and so may read a
    /// call's output without asking `ccl`.
    #[inline]
    pub(crate) fn expose(&self) {
        if !self.is_exposed() {
            self.0.is_exposed.store(true, Ordering::Relaxed);
            // With the fence of a hold that begins: one of the two sees the other's store.
            std::sync::atomic::fence(Ordering::SeqCst);
        }
    }

    #[inline]
    pub(crate) fn is_exposed(&self) -> bool {
        self.0.is_exposed.load(Ordering::Relaxed)
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.0.timeout
    }

    #[inline]
    pub(crate) fn marks(&self) -> &Arc<MarkPool> {
        &self.0.marks
    }

    pub(crate) fn timed_marks(&self) -> &Arc<MarkPool> {
        &self.0.timed_marks
    }

    pub(crate) fn reaper(&self) -> &Arc<Reaper> {
        &self.0.reaper
    }

    pub(crate) fn tracer(&self) -> Option<Arc<Tracer>> {
        lock(&self.0.tracer).upgrade()
    }

    pub(crate) fn set_tracer(&self, tracer: &Arc<Tracer>) {
        *lock(&self.0.tracer) = Arc::downgrade(tracer);
    }

    pub(crate) fn graveyard(&self) -> &Graveyard {
        &self.0.graveyard
    }

    /// Fails unless `other`, where the caller's `what` lives, is this device.
    #[inline]
    pub(crate) fn require(&self, other: &Self, what: &str) -> Result<()> {
        if Arc::ptr_eq(&self.0, &other.0) { Ok(()) } else { self.require_equal(other, what) }
    }

    fn require_equal(&self, other: &Self, what: &str) -> Result<()> {
        if self == other {
            return Ok(());
        }
        Err(Error::invalid(format!("the {what} is on {other}, but the call is on {self}")))
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.ordinal() == other.ordinal()
                && self.backend().name() == other.backend().name())
    }
}

impl Eq for Device {}

/// `cpu:0` or `nccl:1`, which [`Device::open`] accepts.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.backend().name(), self.ordinal())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({})", self.info().name)
    }
}
