//! A capture under way: what its graph must own, and the order of its calls across streams.
//!
//! Marks from outside a capture mean nothing inside it, and the reverse. So captured calls leave
//! the marks of buffers and lanes alone, and are ordered against each other here.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use ccl_core::sync::lock;
use ccl_core::{Error, RawGraph, Result, Span};

use super::captures::captured_elsewhere;
use super::{CurrentRun, Era, Keepsake, Mark, MarkPool, Queue, Stream};
use crate::Device;
use crate::comm::GraphLane;
use crate::device::buffer::{Access, Allocation, Claim};

/// A capture of ours, or as much of an engine's as has an overlap in it.
pub(crate) struct Recording {
    /// The thread that captures, if the capture is ours.
    thread: Option<ThreadId>,
    /// Of its own, so that nobody who polls marks ever meets a captured event.
    marks: Arc<MarkPool>,
    /// Every mark so far. HIP loses track of an event that is recorded twice in a capture.
    used: Mutex<Vec<Mark>>,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    /// The streams that were drawn in. Until there is one, the order is that of the calls.
    sides: Vec<Stream>,
    uses: Vec<Use>,
    holdings: Holdings,
    /// Whether any call or copy was captured.
    has_work: bool,
    /// Whether the capturing thread has given work to a stream outside the capture.
    has_strayed: bool,
}

/// The last reading or writing of some addresses by one stream. A call writes its lane's.
struct Use {
    addresses: Range<usize>,
    writes: bool,
    stream: u64,
    mark: Option<Mark>,
    /// Whether a later call than the mark's is being issued.
    open: bool,
}

/// What the launches of a graph need.
#[derive(Default)]
pub(crate) struct Holdings {
    /// By their start and length.
    pub claims: BTreeMap<(usize, usize), Claim>,
    /// By their addresses, which is the order in which they are locked.
    pub lanes: BTreeMap<usize, GraphLane>,
    pub extras: Vec<Keepsake>,
    /// Set if the graph has host functions.
    pub host_functions: Option<CurrentRun>,
}

/// A backend's graph, which is released when this is dropped.
pub(crate) struct Executable {
    device: Device,
    pub raw: RawGraph,
}

impl Recording {
    /// One for the part of an engine's capture that begins now on `stream`.
    pub(super) fn foreign(stream: &Stream) -> Arc<Self> {
        let recording = Self::new(stream.device(), None);
        lock(&stream.0.state).foreign = Arc::downgrade(&recording);
        recording
    }

    pub fn is_ours(&self) -> bool {
        self.thread.is_some()
    }

    /// Orders the coming work of `stream` after captured work that it conflicts with.
    pub fn acquire(&self, stream: &Stream, addresses: Range<usize>, writes: bool) -> Result<()> {
        let notes = &mut *lock(&self.notes);
        if notes.sides.is_empty() {
            return Ok(());
        }
        let id = stream.0.id;
        for earlier in &notes.uses {
            if let Some(mark) = &earlier.mark
                && (earlier.writes || writes)
                && earlier.stream != id
                && earlier.addresses.start < addresses.end
                && addresses.start < earlier.addresses.end
            {
                stream.follow_captured(mark)?;
            }
        }
        let same =
            |it: &&mut Use| (it.stream, it.writes, &it.addresses) == (id, writes, &addresses);
        match notes.uses.iter_mut().find(same) {
            Some(earlier) => earlier.open = true,
            None => notes.uses.push(Use { addresses, writes, stream: id, mark: None, open: true }),
        }
        Ok(())
    }

    /// Completes the uses that `stream` has acquired, now that their work is captured.
    pub(super) fn release(&self, stream: &Stream) -> Result<()> {
        let mut notes = lock(&self.notes);
        notes.has_work = true;
        for open in notes.uses.iter_mut().filter(|it| it.stream == stream.0.id && it.open) {
            (open.mark, open.open) = (Some(self.mark(stream)?), false);
        }
        Ok(())
    }

    /// Notes that the calling thread has queued work that is not being captured.
    pub(super) fn note_eager_work(&self) {
        if self.thread == Some(std::thread::current().id()) {
            lock(&self.notes).has_strayed = true;
        }
    }

    /// Makes the graph own `span`, which is part of `allocation`.
    pub fn claim(&self, allocation: &Arc<Allocation>, span: Span, access: Access) {
        self.hold(|holdings| {
            let claim = holdings.claims.entry((span.ptr.addr(), span.bytes));
            claim.or_insert_with(|| Claim::new(allocation, span, access)).extend(access);
        });
    }

    pub fn hold<T>(&self, add: impl FnOnce(&mut Holdings) -> T) -> T {
        add(&mut lock(&self.notes).holdings)
    }

    /// Draws `side` into the capture, after the work on `origin`.
    pub(super) fn fork(self: &Arc<Self>, origin: &Stream, side: &Stream) -> Result<()> {
        if !side.is_in(self) {
            if self.is_ours() {
                side.refuse_capture("a side stream that another capture uses")?;
                side.enter_capture(self)?;
            } else if side.our_recording().is_some() {
                return Err(captured_elsewhere());
            } else {
                lock(&side.0.state).foreign = Arc::downgrade(self);
            }
            lock(&self.notes).sides.push(side.clone());
        }
        side.follow_captured(&self.mark(origin)?)
    }

    /// Marks the captured work of `stream`.
    pub(super) fn mark(&self, stream: &Stream) -> Result<Mark> {
        // SAFETY: the stream is alive, and of the device that the pool was made for.
        let mark = unsafe { self.marks.record(Queue::Captured(stream).raw()) };
        mark.inspect(|mark| lock(&self.used).push(mark.clone()))
    }

    fn new(device: &Device, thread: Option<ThreadId>) -> Arc<Self> {
        let marks = MarkPool::new(device.raw().clone(), false);
        Arc::new(Self { thread, marks, used: Mutex::default(), notes: Mutex::default() })
    }
}

impl Stream {
    /// Captures what `work` gives this stream. The capture ends however `work` does.
    pub(crate) fn record_graph(
        &self,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<(Executable, Holdings)> {
        self.refuse_capture("another capture")?;
        let (device, thread) = (self.device(), std::thread::current().id());
        let recording = Recording::new(device, Some(thread));
        let carrier = self.0.inline.then(|| device.new_stream()).transpose()?;
        self.enter_capture(&recording)?;
        self.carry_on(carrier);
        let leave = || {
            self.carry_on(None);
            self.leave_capture();
        };
        let raw = Queue::Captured(self).raw();
        // SAFETY: the stream is alive, and was not being captured.
        unsafe { device.raw().begin_capture(raw) }.inspect_err(|_| leave())?;
        let outcome = catch_unwind(AssertUnwindSafe(work));

        let Notes { sides, holdings, has_work, has_strayed, .. } =
            std::mem::take(&mut *lock(&recording.notes));
        // A side whose handle was leaked, or is still held, has not been joined.
        let joined = sides.iter().try_for_each(|side| self.follow_captured(&recording.mark(side)?));
        // SAFETY: this thread began the capture on this stream, and has joined the others.
        let graph = unsafe { device.raw().end_capture(raw) };
        let graph = graph.map(|raw| Executable { device: device.clone(), raw });
        sides.iter().for_each(Self::leave_capture);
        leave();
        // The graph goes first, since a communicator's teardown waits for it.
        let made = graph.map(|graph| (graph, holdings));
        outcome.unwrap_or_else(|panic| resume_unwind(panic)).and(joined)?;
        // A GPU's graph may hold nothing but the program's own kernels.
        if !has_work && (has_strayed || device.info().host_memory) {
            return Err(Error::invalid(
                "no call went to the stream that was captured; use comm.capture, or comm.on(&stream)",
            ));
        }
        made
    }

    /// What is known of the capture that it is in.
    pub(crate) fn recording(&self) -> Option<Arc<Recording>> {
        self.our_recording().or_else(|| lock(&self.0.state).foreign.upgrade())
    }

    pub(super) fn is_in(&self, recording: &Arc<Recording>) -> bool {
        self.recording().is_some_and(|its| Arc::ptr_eq(&its, recording))
    }

    /// Makes its captured work wait for `mark`, which is of this device and was captured too.
    pub(super) fn follow_captured(&self, mark: &Mark) -> Result<()> {
        // SAFETY: the stream is alive and of the mark's device; an inline one has a carrier.
        unsafe { mark.hold_back(&**self.device().raw(), Queue::Captured(self).raw()) }
    }

    /// The queue of a stream that was found capturing in `era`.
    #[cold]
    pub(super) fn captured_queue(&self, era: Era) -> Result<Queue<'_>> {
        let may_add = match self.our_recording() {
            Some(recording) => recording.thread == Some(std::thread::current().id()),
            None => !self.0.inline && !self.was_captured_since(era),
        };
        if may_add { Ok(Queue::Captured(self)) } else { Err(captured_elsewhere()) }
    }

    fn carry_on(&self, carrier: Option<Self>) {
        self.0.carried.store(carrier.is_some(), Ordering::Relaxed);
        lock(&self.0.state).carrier = carrier;
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: it owns the graph, and whoever launches that keeps this until the launch is done.
        unsafe { self.device.raw().destroy_graph(self.raw) };
    }
}
