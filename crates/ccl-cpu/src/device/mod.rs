//! The host as a device.

pub(crate) mod stream;

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{Device, DeviceInfo, Error, ErrorKind, RawEvent, RawStream, Result, Span};

use crate::collective::copy;
use crate::shm::Arena;
use stream::{Latch, Worker};

pub(crate) struct Host(DeviceInfo);

/// Smaller buffers are never read in place by a peer, so they need not be shared.
const SHARED_FROM: usize = 16 << 10;
const ALIGNMENT: usize = 64;

/// What a [`RawEvent`] points to: the point last recorded.
type Event = Mutex<Option<Arc<Latch>>>;

impl Host {
    pub fn new() -> Self {
        Self(DeviceInfo::host(std::env::consts::ARCH))
    }
}

/// # Safety
///
/// `event` came from `create_event`, and is alive.
unsafe fn event<'a>(event: RawEvent) -> &'a Event {
    // SAFETY: the caller's contract.
    unsafe { &*event.0.cast() }
}

// SAFETY: memory comes zeroed from the arena or the allocator. A stream is one thread, which does
// its work in order, and an event is a latch that this thread opens in its turn.
unsafe impl Device for Host {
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
        if memory.bytes < SHARED_FROM || !Arena::get().is_some_and(|arena| arena.free(memory)) {
            // SAFETY: `alloc` got it from the allocator, with this layout.
            unsafe {
                std::alloc::dealloc(
                    memory.ptr,
                    Layout::from_size_align_unchecked(memory.bytes, ALIGNMENT),
                )
            };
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
        let spans = [from, Span { ptr: to, bytes: from.bytes }];
        // SAFETY: the trait's contract keeps the stream and the memory alive.
        unsafe {
            stream::run_on(stream, move || {
                let [from, to] = { spans };
                copy(from.ptr, to);
            });
        }
        Ok(())
    }

    unsafe fn run_on_host(&self, work: Box<dyn FnOnce() + Send>, stream: RawStream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { stream::run_on(stream, work) };
        Ok(())
    }

    fn create_stream(&self) -> Result<RawStream> {
        let worker = Worker::start().map_err(|error| Error::io("starting a stream", error))?;
        Ok(RawStream(Box::into_raw(Box::new(worker)).cast()))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        // SAFETY: `create_stream` made the box.
        drop(unsafe { Box::from_raw(stream.0.cast::<Worker>()) });
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(RawEvent(Box::into_raw(Box::<Event>::default()).cast()))
    }

    unsafe fn destroy_event(&self, event: RawEvent) {
        // SAFETY: `create_event` made the box.
        drop(unsafe { Box::from_raw(event.0.cast::<Event>()) });
    }

    unsafe fn record_event(&self, raw: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe { *lock(event(raw)) = Some(stream::mark(stream)) };
        Ok(())
    }

    unsafe fn queue_wait(&self, raw: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: the trait's contract.
        unsafe {
            if let Some(latch) = lock(event(raw)).clone() {
                stream::hold_back(stream, latch);
            }
        }
        Ok(())
    }

    unsafe fn wait_event(&self, raw: RawEvent, timeout: Duration) -> Result<bool> {
        // SAFETY: the trait's contract.
        let latch = lock(unsafe { event(raw) }).clone();
        Ok(latch.is_none_or(|latch| latch.wait(timeout)))
    }
}
