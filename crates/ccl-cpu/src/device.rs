//! The host as a device.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccl_core::steps::Kernels;
use ccl_core::sync::lock;
use ccl_core::{Device, DeviceInfo, Error, ErrorKind, RawEvent, RawGraph, RawStream, Result, Span};

use crate::shm::Arena;
use crate::span::copy;
use crate::stream::{self, Branch, Graph, StreamPoint, StreamThread};

/// The one device of the CPU backend.
pub(crate) struct HostDevice(DeviceInfo);

/// The smallest buffer that comes from the arena. A peer never reads a smaller one in place.
const SHARED_FROM: usize = 16 << 10;
const ALIGNMENT: usize = 64;

/// What a [`RawEvent`] points to: the point last recorded.
type Event = Mutex<Option<StreamPoint>>;

impl HostDevice {
    pub fn new() -> Self {
        Self(DeviceInfo::host(std::env::consts::ARCH))
    }
}

/// Returns the event that a handle points to.
///
/// # Safety
///
/// `event` came from `create_event`, and is alive.
unsafe fn event<'a>(event: RawEvent) -> &'a Event {
    // SAFETY: the caller's contract.
    unsafe { &*event.0.cast() }
}

/// Returns the stream's branch of a capture, if the stream is being captured.
///
/// # Safety
///
/// `stream` is null or came from `create_stream`, and is alive.
unsafe fn branch(stream: RawStream) -> Option<Branch> {
    // SAFETY: the caller's contract.
    unsafe { StreamThread::of(stream) }?.branch()
}

// SAFETY: memory comes zeroed from the arena or the allocator. A stream is one thread, which does
// its work in order, and an event is a latch that this thread opens in its turn.
unsafe impl Device for HostDevice {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn alloc(&self, bytes: usize) -> Result<NonNull<u8>> {
        let shared = (bytes >= SHARED_FROM).then(|| Arena::get()?.alloc(bytes)).flatten();
        let private = || {
            let layout = Layout::from_size_align(bytes, ALIGNMENT).ok()?;
            // SAFETY: `bytes` is not zero.
            NonNull::new(unsafe { std::alloc::alloc_zeroed(layout) })
        };
        shared.or_else(private).ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes on the host"))
        })
    }

    unsafe fn free(&self, memory: Span) {
        // SAFETY: the trait's contract.
        let takes = |arena: &Arena| unsafe { arena.free(memory) };
        if memory.bytes < SHARED_FROM || !Arena::get().is_some_and(takes) {
            let layout =
                Layout::from_size_align(memory.bytes, ALIGNMENT).expect("`alloc` made one");
            // SAFETY: `alloc` got the memory from the allocator, with this layout.
            unsafe { std::alloc::dealloc(memory.ptr, layout) };
        }
    }

    unsafe fn upload(&self, from: &[u8], to: *mut u8) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { copy(from.as_ptr(), Span { ptr: to, bytes: from.len() }) };
        Ok(())
    }

    unsafe fn download(&self, from: Span, to: *mut u8) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { self.copy(from, to, RawStream::NULL) }
    }

    unsafe fn copy(&self, from: Span, to: *mut u8, stream: RawStream) -> Result<()> {
        let to = Span { ptr: to, bytes: from.bytes };
        // SAFETY: the trait's contract keeps the stream and the memory alive.
        unsafe { stream::run_on(stream, move || copy({ from }.ptr, to)) }
    }

    fn kernels(&self) -> Option<&dyn Kernels> {
        Some(&crate::moe::HostKernels)
    }

    unsafe fn run_on_host(&self, work: Box<dyn FnOnce() + Send>, stream: RawStream) -> Result<()> {
        // SAFETY: the trait's contract.
        match unsafe { StreamThread::of(stream) } {
            Some(thread) if thread.branch().is_some() => {
                return Err(Error::invalid("a host function cannot be part of a graph"));
            }
            Some(thread) => thread.queue(work),
            None => work(),
        }
        Ok(())
    }

    unsafe fn capture_on_host(
        &self,
        work: Box<dyn Fn() + Send + Sync>,
        stream: RawStream,
    ) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { stream::run_on(stream, work) }
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream(Box::into_raw(Box::new(StreamThread::start()?)).cast()))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        // SAFETY: `create_stream` made the box.
        drop(unsafe { Box::from_raw(stream.0.cast::<StreamThread>()) });
    }

    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the trait's contract.
        Ok(unsafe { branch(stream) }.is_some())
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the trait's contract.
        let idle = unsafe { StreamThread::of(stream) }.filter(|thread| thread.branch().is_none());
        let begun = idle.map(|thread| thread.enter(Branch::begin()));
        begun.ok_or_else(|| Error::invalid("the stream is inline, or is being captured already"))
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        // SAFETY: the trait's contract.
        let branch = unsafe { branch(stream) };
        let graph =
            branch.ok_or_else(|| Error::invalid("the stream is not being captured"))?.end()?;
        Ok(RawGraph(Box::into_raw(Box::new(Arc::new(graph))).cast()))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        // SAFETY: `end_capture` made the box, and the trait's contract covers the stream.
        unsafe {
            let graph = Arc::clone(&*graph.0.cast::<Arc<Graph>>());
            stream::run_on(stream, move || graph.run())
        }
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) {
        // SAFETY: `end_capture` made the box.
        drop(unsafe { Box::from_raw(graph.0.cast::<Arc<Graph>>()) });
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(RawEvent(Box::into_raw(Box::<Event>::default()).cast()))
    }

    fn create_timed_event(&self) -> Result<RawEvent> {
        self.create_event()
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let time = |raw| {
            // SAFETY: the trait's contract.
            let point = lock(unsafe { event(raw) }).clone();
            let time = point.map(|point| point.wait(Duration::ZERO)).transpose()?.flatten();
            time.ok_or_else(|| Error::invalid("the event has not been reached"))
        };
        Ok(time(end)?.saturating_duration_since(time(start)?))
    }

    unsafe fn destroy_event(&self, event: RawEvent) {
        // SAFETY: `create_event` made the box.
        drop(unsafe { Box::from_raw(event.0.cast::<Event>()) });
    }

    unsafe fn record_event(&self, raw: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { *lock(event(raw)) = Some(stream::record(stream)?) };
        Ok(())
    }

    unsafe fn queue_wait(&self, raw: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe {
            lock(event(raw)).clone().map_or(Ok(()), |point| stream::stream_wait(stream, point))
        }
    }

    unsafe fn wait_event(&self, raw: RawEvent, timeout: Duration) -> Result<bool> {
        // SAFETY: the trait's contract.
        let point = lock(unsafe { event(raw) }).clone();
        point.map_or(Ok(true), |point| Ok(point.wait(timeout)?.is_some()))
    }
}
