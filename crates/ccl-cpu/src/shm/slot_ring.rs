//! The rounds of which every collective on one host is made. Each rank fills a slot, posts it,
//! waits until all have posted, and reads their slots. Until it posts again, it may write a result
//! into a peer's slot.
//!
//! Nothing is acknowledged. A rank posts a round only after reading the one before, so whoever has
//! seen all of round `k` posted knows that the slots of round `k - 1` are free.

use super::atomic::{AtomicU32, AtomicU64, Ordering};

/// The description of a rank's call. The headers of all ranks must be equal, in every round.
pub(crate) type Header = [u64; 3];

/// The start of a slot.
#[derive(Default)]
#[repr(C)]
pub(crate) struct SlotHead {
    /// The round that the slot holds. Its release orders the header and the payload.
    round: AtomicU32,
    header: [AtomicU64; 3],
}

/// One rank's position in the sequence of rounds, which decides the slots that it uses.
#[derive(Clone, Copy)]
pub(crate) struct SlotRing {
    rank: usize,
    ranks: usize,
    /// The round that the rank last posted. It wraps, and is only compared with its two
    /// predecessors.
    round: u32,
}

impl SlotHead {
    /// Returns whether the slot has this `header`. Ask only once the slot [is
    /// posted](SlotRing::is_posted).
    #[inline]
    pub fn matches(&self, header: &Header) -> bool {
        self.header.iter().zip(header).all(|(word, &value)| word.load(Ordering::Relaxed) == value)
    }
}

impl SlotRing {
    /// Starts on slots whose last round was `round`, which is 0 for zeroed slots.
    pub fn new(rank: usize, ranks: usize, round: u32) -> Self {
        Self { rank, ranks, round }
    }

    /// Returns the slot, of `2 × ranks`, that this rank may fill once it has read the last round.
    /// With two ranks that is the very slot that it read.
    #[inline]
    pub fn next_slot(&self) -> usize {
        self.slot(self.rank, self.round.wrapping_add(1))
    }

    /// Returns the slot that holds `rank`'s part of the round last posted.
    #[inline]
    pub fn slot_of(&self, rank: usize) -> usize {
        self.slot(rank, self.round)
    }

    /// Posts the next slot, which starts with `head`.
    #[inline]
    pub fn post(&mut self, head: &SlotHead, header: &Header) {
        self.round = self.round.wrapping_add(1);
        for (word, &value) in head.header.iter().zip(header) {
            word.store(value, Ordering::Relaxed);
        }
        head.round.store(self.round, Ordering::Release);
    }

    /// Returns whether a peer's `head` is of the round that this rank has posted.
    ///
    /// Posting notifies nobody, since that would stall on the store. Instead, whoever finds the
    /// round complete notifies all ranks; the last to post always finds it so.
    #[inline]
    pub fn is_posted(&self, head: &SlotHead) -> bool {
        head.round.load(Ordering::Acquire) == self.round
    }

    #[inline]
    fn slot(&self, rank: usize, round: u32) -> usize {
        let parity = round as usize & 1;
        // A pair swaps two slots, so that each writes into cache lines that it has just pulled in.
        if self.ranks == 2 { rank ^ parity } else { 2 * rank + parity }
    }
}
