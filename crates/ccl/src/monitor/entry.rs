//! One call as a ledger keeps it: a few words, which other threads can read while it is written.

use std::panic::Location;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed};

use ccl_core::{DType, Op, OpKind, ReduceOp, Signature, Span};
use serde::{Deserialize, Serialize};

/// The bits of an offset in a window.
const OFFSET_BITS: u32 = 48;

/// A sequence of a communicator's calls, which keep their order and are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Line {
    Collectives,
    SendsTo(usize),
    ReceivesFrom(usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// In the uneven forms, the count is the number of elements written.
    pub signature: Signature,
    pub tag: u32,
    pub site: &'static Location<'static>,
    /// Any of the constants below.
    pub flags: u8,
    /// Its place among the calls of all lines, roughly.
    pub order: u32,
    /// When it was made, by [`sys::coarse_clock`](crate::sys::coarse_clock).
    pub millis: u64,
    /// Where its input and output lie in windows, if ranks must agree on that; otherwise zeros.
    windows: [u64; 2],
}

/// An entry, and the digest of it and all before it. The ledger orders the accesses.
#[derive(Default)]
pub(super) struct Slot {
    words: [AtomicU64; 7],
    site: AtomicPtr<Location<'static>>,
}

impl Line {
    #[inline]
    pub fn of(call: &Signature) -> Self {
        match call.kind {
            OpKind::Send => Self::SendsTo(call.root),
            OpKind::Recv => Self::ReceivesFrom(call.root),
            _ => Self::Collectives,
        }
    }

    /// What its other end calls this line of `rank`.
    pub(super) fn mirrored(self, rank: usize) -> Self {
        match self {
            Self::Collectives => self,
            Self::SendsTo(_) => Self::ReceivesFrom(rank),
            Self::ReceivesFrom(_) => Self::SendsTo(rank),
        }
    }

    /// The one rank at its other end, unless that is all ranks.
    pub(super) fn peer(self) -> Option<usize> {
        match self {
            Self::Collectives => None,
            Self::SendsTo(peer) | Self::ReceivesFrom(peer) => Some(peer),
        }
    }
}

impl Entry {
    /// It was captured into a graph, not run.
    pub const CAPTURED: u8 = 1;
    /// It is the launch of a graph; the count is the number of that graph's first call.
    pub const LAUNCH: u8 = 2;
    /// It is fused with a norm; the tag is the length of a row.
    pub const NORM: u8 = 4;
    /// It has no deadline, which is this rank's own affair.
    pub const UNTIMED: u8 = 8;

    #[inline]
    pub fn new(op: &Op, site: &'static Location<'static>, mut flags: u8) -> Self {
        let (mut signature, mut tag) = (op.signature, op.tag);
        if signature.kind.is_uneven() {
            signature.count = op.output.bytes / signature.dtype.size();
        } else if let Some(norm) = &op.norm {
            (flags, tag) =
                (flags | Self::NORM, (norm.weight.bytes / signature.dtype.size()) as u32);
        }
        Self { signature, tag, site, flags, order: 0, millis: 0, windows: [0; 2] }
    }

    /// Notes the number of a window and the offset in it, for the input and for the output.
    pub fn set_windows(&mut self, places: [(usize, usize); 2]) {
        self.windows =
            places.map(|(number, offset)| (number as u64 + 1) << OFFSET_BITS | offset as u64);
    }

    pub(super) fn is_launch(&self) -> bool {
        self.has(Self::LAUNCH)
    }

    pub(super) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Adds to `digest` what the other end of the line must have called alike.
    #[inline]
    pub(super) fn digest(&self, digest: u64) -> u64 {
        let Self { mut signature, tag, flags, .. } = *self;
        if signature.kind.is_point_to_point() {
            (signature.kind, signature.root) = (OpKind::Send, 0);
        } else if signature.kind.is_uneven() {
            signature.count = 0;
        }
        let size = signature.count as u64 ^ u64::from(tag).rotate_right(24);
        let digest = mix(mix(digest, pack(&signature, flags & !Self::UNTIMED)), size);
        if self.windows == [0; 2] { digest } else { self.windows.into_iter().fold(digest, mix) }
    }

    /// `all_reduce`, or `graph launch`.
    pub(super) fn name(&self) -> String {
        if self.has(Self::LAUNCH) { "graph launch".into() } else { self.signature.kind.to_string() }
    }

    pub(super) fn site(&self) -> String {
        format!("{}:{}", self.site.file(), self.site.line())
    }

    /// The call in words, with the lists of an uneven form if they are known.
    pub(super) fn describe(&self, counts: Option<(&[usize], &[usize])>) -> String {
        let Signature { kind, dtype, count, .. } = self.signature;
        let mut op = Op::new(self.signature, Span::EMPTY, Span::EMPTY);
        (op.send_counts, op.recv_counts) = counts.unwrap_or_default();
        op.tag = if self.has(Self::NORM) { 0 } else { self.tag };
        let text = match () {
            () if self.has(Self::LAUNCH) => {
                format!("the launch of the graph captured from #{count}")
            }
            () if self.has(Self::NORM) => format!("{op} with a norm over rows of {}", self.tag),
            () if kind.is_uneven() && counts.is_none() => format!("{kind}(into {count} × {dtype})"),
            () => op.to_string(),
        };
        let place = |word: u64| {
            format!("byte {} of window {}", word % (1 << OFFSET_BITS), (word >> OFFSET_BITS) - 1)
        };
        let text = match self.windows {
            [0, 0] => text,
            [input, output] if input == output => format!("{text} at {}", place(input)),
            [input, output] => format!("{text} from {} to {}", place(input), place(output)),
        };
        if self.has(Self::CAPTURED) { text + " in a capture" } else { text }
    }
}

impl Slot {
    #[inline]
    pub fn store(&self, entry: &Entry, digest: u64) {
        let tag_and_order = u64::from(entry.tag) << 32 | u64::from(entry.order);
        let (what, count) = (pack(&entry.signature, entry.flags), entry.signature.count as u64);
        let [input, output] = entry.windows;
        let words = [what, count, tag_and_order, entry.millis, digest, input, output];
        self.words.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
        self.site.store(std::ptr::from_ref(entry.site).cast_mut(), Relaxed);
    }

    /// A slot that is being overwritten gives a mixture of two entries.
    pub fn load(&self) -> Option<(Entry, u64)> {
        let [what, count, tag_and_order, millis, digest, input, output] =
            self.words.each_ref().map(|w| w.load(Relaxed));
        let [kind, dtype, reduce, flags, ..] = what.to_le_bytes();
        let mut signature = Signature::new(OpKind::ALL[kind as usize], DType::ALL[dtype as usize]);
        signature.reduce = ReduceOp::ALL.iter().copied().find(|&op| op as u8 + 1 == reduce);
        (signature.root, signature.count) = ((what >> 32) as usize, count as usize);
        // SAFETY: it is null, or came from a `&'static`.
        let site = unsafe { self.site.load(Relaxed).as_ref()? };
        let (tag, order) = ((tag_and_order >> 32) as u32, tag_and_order as u32);
        Some((
            Entry { signature, tag, site, flags, order, millis, windows: [input, output] },
            digest,
        ))
    }

    #[inline]
    pub fn digest(&self) -> u64 {
        self.words[4].load(Relaxed)
    }
}

#[inline]
fn pack(signature: &Signature, flags: u8) -> u64 {
    let reduce = signature.reduce.map_or(0, |op| op as u8 + 1);
    let what = u32::from_le_bytes([signature.kind as u8, signature.dtype as u8, reduce, flags]);
    u64::from(what) | (signature.root as u64) << 32
}

/// Gives a digest of the counts that all ranks must have alike in `op`.
#[inline]
pub(super) fn common_counts(op: &Op) -> u64 {
    if op.signature.kind == OpKind::AllToAllV {
        return 0;
    }
    op.send_counts.iter().chain(op.recv_counts).fold(0, |digest, &count| mix(digest, count as u64))
}

/// Gives a digest of the counts between `rank` and `peer` in its uneven all-to-all.
pub(super) fn pair_counts(op: &Op, rank: usize, peer: usize) -> u64 {
    let (sent, received) = (op.send_counts[peer] as u64, op.recv_counts[peer] as u64);
    if rank < peer { mix(mix(0, sent), received) } else { mix(mix(0, received), sent) }
}

/// One step of a digest. For a given word it is a bijection, so a difference never cancels by
/// itself: once two ranks' digests differ, like calls keep them different.
#[inline]
pub(super) fn mix(digest: u64, word: u64) -> u64 {
    let product = (digest ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}
