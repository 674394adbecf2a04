//! Tells which [`Stream`](crate::Stream)s are the same stream of the backend.
//!
//! Any number of them may wrap one handle, as when two communicators of a C program are given the
//! same `cudaStream_t`. They share one [`StreamIdentity`], so their work is known to run in order.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::ThreadId;

use ccl_core::RawStream;
use ccl_core::sync::lock;

use crate::device::Device;

/// Names a queue of work that runs in order: a stream, or one thread's share of a per-thread stream.
/// Unlike a vendor's handle, it is never reused.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct StreamId(u64, Option<ThreadId>);

/// The state that all wrappers of one handle share.
pub(crate) struct StreamIdentity {
    number: u64,
    /// Whether the handle names a different stream on each thread.
    pub is_per_thread: bool,
    /// How many events have been recorded. The lock makes their indices follow the order of recording.
    pub events: Mutex<u64>,
}

/// The identities of the handles that are in use on one device.
#[derive(Default)]
pub(crate) struct StreamIdentities(Mutex<HashMap<RawStream, Weak<StreamIdentity>>>);

impl StreamIdentity {
    /// Makes an identity that no other stream has.
    pub fn new(is_per_thread: bool) -> Arc<Self> {
        // The counter orders nothing.
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        Arc::new(Self { number, is_per_thread, events: Mutex::new(0) })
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
        if let Some(identity) = known.get(&raw).and_then(Weak::upgrade).filter(|_| !is_new) {
            return identity;
        }
        if known.len() == known.capacity() {
            known.retain(|_, identity| identity.strong_count() > 0);
        }
        let identity = StreamIdentity::new(device.raw().is_per_thread(raw));
        known.insert(raw, Arc::downgrade(&identity));
        identity
    }
}
