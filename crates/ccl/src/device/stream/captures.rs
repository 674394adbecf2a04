//! Which of the backends' streams are in a capture of ours.
//!
//! It is kept for the process, since any number of [`Stream`]s may wrap one handle, and work that
//! got into a graph unnoticed would use memory that the graph does not own. A call looks here only
//! if its stream is capturing, or some capture is open or has just ended.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::thread::ThreadId;

use ccl_core::sync::lock;
use ccl_core::{Error, RawStream, Result};
use smallvec::SmallVec;

use super::{CapturedUses, Recording, Shared, Stream};

/// A moment, as the number of times that a stream has left a capture.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) struct Era(u64);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Key {
    /// An inline stream has no handle of its own.
    Inline(u64),
    /// With the device's ordinal, and the thread if the handle is per thread.
    Handle(RawStream, usize, Option<ThreadId>),
}

#[derive(Default)]
struct Standing {
    recording: Weak<Recording>,
    /// The era that began when it last left a capture.
    left: Era,
    /// The threads that are giving it work which must not get into a graph.
    blocked_by: SmallVec<[ThreadId; 2]>,
}

static STREAMS: LazyLock<Mutex<HashMap<Key, Standing>>> = LazyLock::new(Mutex::default);
/// How many streams are in a capture, and the era. Both change under the lock, the era first, so
/// that one who reads them the other way round misses no capture.
static OPEN: AtomicU64 = AtomicU64::new(0);
static ERA: AtomicU64 = AtomicU64::new(0);

impl Era {
    #[inline]
    pub fn now() -> Self {
        Self(ERA.load(SeqCst))
    }
}

impl Stream {
    /// The capture of ours that it is in.
    pub(super) fn our_recording(&self) -> Option<Arc<Recording>> {
        lock(&STREAMS).get(&self.0.key())?.recording.upgrade()
    }

    pub(super) fn enter_capture(&self, recording: &Arc<Recording>) -> Result<()> {
        if self.is_lent_by_library() {
            return Err(Error::invalid(
                "a graph cannot keep alive the memory of the calls that another library makes on \
                 its stream; capture Stream::from_raw of that stream, and keep the memory yourself",
            ));
        }
        let mut streams = lock(&STREAMS);
        let standing = streams.entry(self.0.key()).or_default();
        if standing.is_open() || !standing.blocked_by.is_empty() {
            return Err(Error::invalid(
                "another thread is using the stream that is to be captured",
            ));
        }
        standing.recording = Arc::downgrade(recording);
        OPEN.fetch_add(1, SeqCst);
        Ok(())
    }

    pub(super) fn leave_capture(&self) {
        CapturedUses::end(self);
        let mut streams = lock(&STREAMS);
        let standing = streams.entry(self.0.key()).or_default();
        (standing.recording, standing.left) = (Weak::new(), Era(ERA.fetch_add(1, SeqCst) + 1));
        OPEN.fetch_sub(1, SeqCst);
    }

    /// Whether it has been in a capture of ours since `era`, when work was given to it for running.
    #[inline]
    pub(super) fn was_captured_since(&self, era: Era) -> bool {
        (OPEN.load(SeqCst) > 0 || Era::now() != era) && self.look_back(era)
    }

    /// Calls `queue` while no capture of ours can begin, since a host function must run only once.
    pub(super) fn without_capture(&self, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        self.block_captures(self.0.raw)?;
        let result = queue();
        unblock_captures();
        result
    }

    /// Keeps captures of ours from beginning on `raw`, which is this stream or another of its device,
    /// until this thread calls [`unblock_captures`]. Fails if one has begun.
    pub(crate) fn block_captures(&self, raw: RawStream) -> Result<()> {
        let (device, thread) = (self.device(), std::thread::current().id());
        let key =
            Key::Handle(raw, device.ordinal(), device.raw().is_per_thread(raw).then_some(thread));
        let mut streams = lock(&STREAMS);
        let standing = streams.entry(key).or_default();
        if standing.is_open() {
            return Err(captured_elsewhere());
        }
        standing.blocked_by.push(thread);
        Ok(())
    }

    #[cold]
    fn look_back(&self, era: Era) -> bool {
        let streams = lock(&STREAMS);
        let open = Vec::from_iter(streams.values().filter_map(|it| it.recording.upgrade()));
        let captured = streams.get(&self.0.key()).is_some_and(|it| it.is_open() || it.left > era);
        drop(streams);
        open.iter().for_each(|recording| recording.note_eager_work());
        captured
    }
}

impl Shared {
    /// Forgets a stream that is going for good.
    pub(super) fn forget_captures(&self) {
        if Era::now() != Era::default() {
            lock(&STREAMS).remove(&self.key());
        }
    }

    pub(super) fn key(&self) -> Key {
        let thread = self.per_thread.then(|| std::thread::current().id());
        if self.inline {
            Key::Inline(self.id)
        } else {
            Key::Handle(self.raw, self.device.ordinal(), thread)
        }
    }
}

impl Standing {
    fn is_open(&self) -> bool {
        self.recording.strong_count() > 0
    }
}

/// Lets captures begin on all the streams on which this thread has blocked them.
pub(crate) fn unblock_captures() {
    let thread = std::thread::current().id();
    lock(&STREAMS).retain(|_, standing| {
        standing.blocked_by.retain(|it| *it != thread);
        standing.is_open() || !standing.blocked_by.is_empty() || standing.left != Era::default()
    });
}

pub(super) fn captured_elsewhere() -> Error {
    Error::invalid("another thread is capturing this stream; give each thread a stream of its own")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    #[test]
    fn a_stream_that_a_library_lends_is_captured_only_by_its_handle() {
        let device = Device::open("cpu").unwrap();
        let (owner, other) = (device.new_stream().unwrap(), device.new_stream().unwrap());
        let (from, mut to) = (device.upload(&[1]).unwrap(), device.upload(&[2]).unwrap());
        let lent = Stream::new(&device, owner.0.raw, Some(Box::new(owner.clone())));
        let as_origin = lent.capture(|| lent.copy(&from, &mut to));
        let as_side = other.capture(|| other.fork(&lent, || lent.copy(&from, &mut to))?.join());
        for result in [as_origin, as_side] {
            assert!(result.unwrap_err().to_string().contains("Stream::from_raw"));
        }
        // SAFETY: `owner` outlives it, and the graph uses only buffers.
        let borrowed = unsafe { Stream::from_raw(&device, owner.as_raw()) };
        borrowed.capture(|| borrowed.copy(&from, &mut to)).unwrap().launch().unwrap();
        assert_eq!(to.to_vec().unwrap(), [1]);
    }
}
