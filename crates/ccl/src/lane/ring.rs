//! A ring of the last entries of a log, which one thread writes while others read it without a lock.
//!
//! It is a sequence lock whose version is the number of entries. `tests/loom.rs` checks it.

use super::atomic::{AtomicU64, Ordering, fence};

/// The last entries, each `N` words long. One thread at a time may push.
pub(super) struct Ring<const N: usize> {
    /// Entry `seq` is at `seq` modulo the capacity.
    slots: Box<[[AtomicU64; N]]>,
    /// How many entries there have been. Release and acquire publish their slots.
    len: AtomicU64,
}

impl<const N: usize> Ring<N> {
    /// Makes an empty ring. `capacity` is a power of two.
    pub fn new(capacity: usize) -> Self {
        let slots = (0..capacity).map(|_| std::array::from_fn(|_| AtomicU64::new(0))).collect();
        Self { slots, len: AtomicU64::new(0) }
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    /// Returns how many entries there have been, which is the number of the next.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len.load(Ordering::Acquire)
    }

    /// Returns word `index` of the last entry, or 0 if there is none. Only the writer may call it.
    #[inline]
    pub fn last_word(&self, index: usize) -> u64 {
        self.slot(self.len.load(Ordering::Relaxed).wrapping_sub(1))[index].load(Ordering::Relaxed)
    }

    /// Adds an entry, and returns its number.
    #[inline(always)]
    pub fn push(&self, words: [u64; N]) -> u64 {
        let seq = self.len.load(Ordering::Relaxed);
        // With the fence in `get`: a reader that sees any of these stores sees that `len` is `seq`.
        fence(Ordering::Release);
        for (place, word) in self.slot(seq).iter().zip(words) {
            place.store(word, Ordering::Relaxed);
        }
        self.len.store(seq + 1, Ordering::Release);
        seq
    }

    /// Returns entry `seq`, unless it is yet to come or may have been overwritten.
    pub fn get(&self, seq: u64) -> Option<[u64; N]> {
        if seq >= self.len() {
            return None;
        }
        let words = self.slot(seq).each_ref().map(|word| word.load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        // The slot's next entry is written while `len` is that entry's number.
        (self.len.load(Ordering::Relaxed) < seq + self.capacity() as u64).then_some(words)
    }

    #[inline]
    fn slot(&self, seq: u64) -> &[AtomicU64; N] {
        &self.slots[seq as usize & (self.capacity() - 1)]
    }
}
