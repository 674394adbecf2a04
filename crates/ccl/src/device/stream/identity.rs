//! Tells which [`Stream`]s are the same stream of the backend.
//!
//! Any number of them may wrap one handle, as when two communicators of a C program are given the
//! same `cudaStream_t`. They share one [`StreamIdentity`], so their work is known to run in order.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::ThreadId;

use ccl_core::RawStream;
use ccl_core::sync::lock;

use crate::device::{Device, Stream};

/// Names a queue of work that runs in order: a stream, or one thread's share of a per-thread stream.
/// Unlike a vendor's handle, it is never reused.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StreamId(u64, Option<ThreadId>);

/// The state that all wrappers of one handle share.
#[derive(Default)]
pub(crate) struct StreamIdentity {
    number: u64,
    /// Whether the handle names a different stream on each thread.
    pub is_per_thread: bool,
    /// How many events have been recorded. The lock makes their indices follow the order of recording.
    pub events: Mutex<u64>,
    /// Whether the stream is known to be gone, so that its handle may now name another. It orders
    /// nothing: whoever passes the new stream's handle has got it after the store.
    is_destroyed: AtomicBool,
}

/// The identities of the handles that are in use on one device.
#[derive(Default)]
pub(crate) struct StreamIdentities(Mutex<HashMap<RawStream, Weak<StreamIdentity>>>);

/// The wrappers of the handles that a binding has passed recently, newest first.
#[derive(Default)]
pub(crate) struct BorrowedStreams(Mutex<Vec<Stream>>);

impl StreamIdentity {
    /// Makes an identity that no other stream has.
    pub fn new(is_per_thread: bool) -> Arc<Self> {
        // The counter orders nothing.
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { number, is_per_thread, ..Self::default() })
    }

    pub fn mark_destroyed(&self) {
        self.is_destroyed.store(true, Ordering::Relaxed);
    }

    fn is_destroyed(&self) -> bool {
        self.is_destroyed.load(Ordering::Relaxed)
    }

    /// Returns the id of the queue that the calling thread's work goes to.
    #[inline]
    pub fn id(&self) -> StreamId {
        StreamId(self.number, self.is_per_thread.then(|| std::thread::current().id()))
    }
}

impl StreamIdentities {
    /// Returns the identity of `raw`, a stream of `device`. A stream that `is_new` gets a new one, since
    /// its handle may have been that of a stream which has been destroyed.
    pub fn intern(&self, device: &Device, raw: RawStream, is_new: bool) -> Arc<StreamIdentity> {
        let mut known = lock(&self.0);
        match known.get(&raw).and_then(Weak::upgrade) {
            Some(identity) if is_new => identity.mark_destroyed(),
            Some(identity) if !identity.is_destroyed() => return identity,
            _ => {}
        }
        if known.len() == known.capacity() {
            known.retain(|_, identity| identity.strong_count() > 0);
        }
        let identity = StreamIdentity::new(device.raw().is_per_thread(raw));
        known.insert(raw, Arc::downgrade(&identity));
        identity
    }
}

impl BorrowedStreams {
    /// This is more than PyTorch's pools hold.
    const CAPACITY: usize = 256;

    /// Returns a wrapper of `raw`, which is a stream of `device`.
    ///
    /// # Safety
    ///
    /// As for [`Stream::from_raw`].
    pub unsafe fn get(&self, device: &Device, raw: RawStream) -> Stream {
        let mut streams = lock(&self.0);
        let is_current = |stream: &Stream| !stream.0.identity.is_destroyed();
        if let Some(known) = streams.iter().find(|it| it.0.raw == raw && is_current(it)) {
            return known.clone();
        }
        streams.retain(is_current);
        streams.truncate(Self::CAPACITY - 1);
        // SAFETY: the caller's contract.
        streams.insert(0, unsafe { Stream::from_raw(device, raw.0) });
        streams[0].clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remembered_wrapper_is_not_used_for_a_new_stream_with_its_handle() {
        let (device, borrowed) = (Device::open("cpu").unwrap(), BorrowedStreams::default());
        let raw = device.raw().create_stream().unwrap();
        // SAFETY: no work is queued.
        let id = || unsafe { borrowed.get(&device, raw) }.id();
        let old = id();
        assert!(id() == old);
        // This is what `new_stream` does if the backend reuses the handle.
        let new = Stream::new(&device, raw, None);
        assert!(new.id() != old && id() == new.id());
        let destroyed = new.id();
        drop(new);
        assert!(id() != destroyed);
    }

    #[test]
    fn another_librarys_stream_keeps_its_identity_between_calls() {
        let device = Device::open("cpu").unwrap();
        let (stream, library) =
            (device.new_stream().unwrap(), device.raw().create_stream().unwrap());
        let ids = [(); 2].map(|()| {
            stream.block_captures(library).unwrap();
            let id = device.streams().intern(&device, library, false).id();
            crate::device::unblock_captures();
            id
        });
        assert!(ids[0] == ids[1], "each new identity is an allocation");
    }
}
