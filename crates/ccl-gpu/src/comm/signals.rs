//! The words of pinned host memory through which the host and a communicator's kernels signal each
//! other.
//!
//! So that a stuck graph can be named, each captured call of the library has a small node before
//! and after it, which write and clear its op id. The peer path's kernels need no such nodes.

use std::num::NonZeroU32;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use ccl_core::steps::BadId;
use ccl_core::sync::lock;
use ccl_core::{Replay, Result};

use crate::api::vendor::Vendor;
use crate::runtime::gpu::Gpu;

/// The words of one communicator. `SignalWords` in peer.cu is the start of this struct. `abort` and
/// `op_ids` order nothing.
#[derive(Default)]
#[repr(C)]
struct SignalWords {
    /// The flag with which the host ends the kernels' spins.
    abort: AtomicU32,
    /// The op id of the captured collective that a graph is in, or 0; and the same for a
    /// point-to-point call, which may be on another branch of the graph.
    op_ids: [AtomicU32; 2],
    /// The error flag that plan.cu sets: this rank's number, and a [`BadId`] whose first word releases
    /// the other words.
    rank: AtomicU32,
    bad_id: [AtomicU32; 3],
}

/// The words that no communicator of a GPU is using. Pinned memory is never freed, since that waits
/// for the whole device.
#[derive(Default)]
struct SpareWords(Mutex<Vec<&'static SignalWords>>);

/// The number of communicators that one allocation of pinned memory serves.
const WORDS_PER_ALLOCATION: usize = 8192;
/// The bit that the host sets in an op id once it has seen it. The next replay writes the op id
/// without this bit.
const SEEN: u32 = 1 << 31;

/// The host's access to one communicator's [`SignalWords`].
pub(crate) struct Signals {
    words: &'static SignalWords,
    spares: &'static SpareWords,
    /// How many entries into a captured call the host has seen, for each of `op_ids`. They order
    /// nothing.
    entry_counts: [AtomicU64; 2],
    /// Whether the GPU is done with the words. It orders nothing.
    reusable: AtomicBool,
}

impl Signals {
    pub fn new<V: Vendor>(gpu: &'static Gpu<V>) -> Result<Self> {
        let spares = gpu.state(SpareWords::default);
        let mut unused = lock(&spares.0);
        if unused.is_empty() {
            let bytes = WORDS_PER_ALLOCATION * size_of::<SignalWords>();
            let memory = gpu.enter_relaxed(|vendor| vendor.malloc_host(bytes))?;
            // SAFETY: the memory has that size, is aligned to a page, and is never freed.
            unused.extend(unsafe {
                memory.write_bytes(0, bytes);
                std::slice::from_raw_parts(memory.cast::<SignalWords>(), WORDS_PER_ALLOCATION)
            });
        }
        let words = unused.pop().expect("the list was just filled");
        let (entry_counts, reusable) = Default::default();
        Ok(Self { words, spares, entry_counts, reusable })
    }

    /// Returns the address of the words, which is the same on the GPU.
    pub fn address(&self) -> usize {
        std::ptr::from_ref(self.words).addr()
    }

    /// Returns the word in which the GPU publishes the op id of a captured call.
    pub fn op_id_word(&self, is_point_to_point: bool) -> *mut u8 {
        self.words.op_ids[usize::from(is_point_to_point)].as_ptr().cast()
    }

    /// Ends every spin of the communicator's kernels, now and later.
    pub fn abort(&self) {
        self.words.abort.store(1, Relaxed);
    }

    /// Fails if a kernel has set the error flag.
    pub fn check(&self) -> Result<()> {
        let bad_id = BadId(self.words.bad_id.each_ref().map(|word| word.load(Acquire)));
        bad_id.check(self.words.rank.load(Relaxed) as usize)
    }

    /// Returns the captured call that a graph is in. Of two, it prefers one that was there the last
    /// time too.
    pub fn replay(&self) -> Option<Replay> {
        let set_seen = |word| (word != 0).then_some(word | SEEN);
        let sample = |(word, entry_counts): (&AtomicU32, &AtomicU64)| {
            let word = word.fetch_update(Relaxed, Relaxed, set_seen).ok()?;
            let is_new = u64::from(word & SEEN == 0);
            let execution = entry_counts.fetch_add(is_new, Relaxed) + is_new;
            Some((is_new, Replay { captured_op_id: NonZeroU32::new(word & !SEEN)?, execution }))
        };
        let running = self.words.op_ids.iter().zip(&self.entry_counts).filter_map(sample);
        running.min_by_key(|&(is_new, _)| is_new).map(|(_, replay)| replay)
    }

    /// Records that no work on the GPU will touch the words again, so that they can be reused.
    pub fn retire(&self) {
        self.words.abort.store(0, Relaxed);
        self.reusable.store(true, Relaxed);
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        if *self.reusable.get_mut() {
            lock(&self.spares.0).push(self.words);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_replays_of_one_call_are_told_apart() {
        static SPARES: SpareWords = SpareWords(Mutex::new(Vec::new()));
        let (words, (entry_counts, reusable)) = (Box::leak(Box::default()), Default::default());
        let signals = Signals { words, spares: &SPARES, entry_counts, reusable };
        assert_eq!(signals.replay(), None);
        signals.words.op_ids[0].store(7, Relaxed);
        let first = signals.replay().unwrap();
        assert_eq!((first.captured_op_id.get(), signals.replay()), (7, Some(first)));
        signals.words.op_ids[0].store(7, Relaxed);
        assert_ne!(signals.replay().unwrap().execution, first.execution);
        // A point-to-point call that is stuck is not hidden by collectives that come and go.
        signals.words.op_ids[1].store(9 | SEEN, Relaxed);
        signals.words.op_ids[0].store(7, Relaxed);
        assert_eq!(signals.replay().unwrap().captured_op_id.get(), 9);
        signals.words.op_ids[1].store(0, Relaxed);
        signals.words.op_ids[0].store(0, Relaxed);
        assert_eq!(signals.replay(), None);
    }
}
