//! One call as a log keeps it, packed into words that other threads can read without a lock.

use std::panic::Location;

use ccl_core::{CallSite, DType, Op, OpKind, ReduceOp, Signature, Span};

use super::timeout::CallTimeout;

/// How many bits of a packed window position hold the offset.
const OFFSET_BITS: u32 = 48;
/// How many words a packed entry has.
pub(super) const WORDS: usize = 8;
/// The index of the word that holds the digest.
pub(super) const DIGEST_WORD: usize = 0;

/// The record of one call of a lane.
#[derive(Clone, Copy)]
pub(crate) struct LogEntry {
    /// In a variable-count call, the count is the number of elements written.
    pub signature: Signature,
    pub tag: u32,
    pub site: CallSite,
    /// A combination of the constants below.
    pub flags: u8,
    /// The call's approximate position among the calls of all the communicator's lanes.
    pub order: u32,
    /// When the call was made, by [`sys::coarse_clock`](crate::sys::coarse_clock).
    pub millis: u64,
    /// The call's own timeout. Ranks may differ in it.
    pub timeout: CallTimeout,
    /// Where the input and output lie in windows, if ranks must agree on that; otherwise zeros.
    windows: [u64; 2],
}

impl LogEntry {
    /// The call was captured into a graph, not run.
    pub const CAPTURED: u8 = 1;
    /// The call is the launch of a graph, and the count is the number of that graph's first call.
    pub const LAUNCH: u8 = 2;
    /// The call is fused with a norm, and the tag is the length of a row.
    pub const NORM: u8 = 4;
    /// The call has no deadline. Ranks may differ in this flag.
    pub const UNTIMED: u8 = 8;
    /// The call is a [request](crate::Request), and so in no lane.
    pub const REQUEST: u8 = 16;
    /// The call is a receive from any rank.
    pub const FROM_ANY: u8 = 32;

    #[inline]
    pub fn new(op: &Op, site: CallSite, mut flags: u8) -> Self {
        let (mut signature, mut tag) = (op.signature, op.tag);
        if signature.kind.is_uneven() {
            signature.count = op.output.bytes / signature.dtype.size();
        } else if let Some(norm) = &op.norm {
            (flags, tag) =
                (flags | Self::NORM, (norm.weight.bytes / signature.dtype.size()) as u32);
        }
        let timeout = CallTimeout::default();
        Self { signature, tag, site, flags, order: 0, millis: 0, timeout, windows: [0; 2] }
    }

    /// Sets the number of a window and the offset in it, for the input and for the output.
    pub fn set_windows(&mut self, places: [(usize, usize); 2]) {
        self.windows =
            places.map(|(number, offset)| (number as u64 + 1) << OFFSET_BITS | offset as u64);
    }

    pub fn is_launch(&self) -> bool {
        self.has(Self::LAUNCH)
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Adds to `digest` the arguments that must be the same on the lane's other ranks.
    #[inline]
    pub fn digest(&self, digest: u64) -> u64 {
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

    /// Returns the call's name, such as `all_reduce` or `graph launch`.
    pub fn name(&self) -> String {
        let kind = self.signature.kind;
        match () {
            () if self.is_launch() => "graph launch".into(),
            () if self.has(Self::REQUEST) => format!("i{kind}"),
            () => kind.to_string(),
        }
    }

    /// Describes the call for an error message. `counts` are those of a variable-count call, if
    /// they are still known.
    pub fn describe(&self, counts: Option<(&[usize], &[usize])>) -> String {
        let Signature { kind, dtype, count, .. } = self.signature;
        let mut op = Op::new(self.signature, Span::EMPTY, Span::EMPTY);
        (op.send_counts, op.recv_counts) = counts.unwrap_or_default();
        op.tag = if self.has(Self::NORM) { 0 } else { self.tag };
        let text = match () {
            () if self.is_launch() => format!("the launch of the graph captured from #{count}"),
            () if self.has(Self::NORM) => format!("{op} with a norm over rows of {}", self.tag),
            () if kind.is_uneven() && counts.is_none() => format!("{kind}(into {count} × {dtype})"),
            () if self.has(Self::FROM_ANY) => {
                format!("irecv({count} × {dtype}, from any rank, tag {})", self.tag)
            }
            () if self.has(Self::REQUEST) => format!("i{op}"),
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

    /// Packs the entry into words, with the `digest` of it and all entries before it.
    #[inline]
    pub(super) fn to_words(self, digest: u64) -> [u64; WORDS] {
        let tag_and_order = u64::from(self.tag) << 32 | u64::from(self.order);
        let (what, count) = (pack(&self.signature, self.flags), self.signature.count as u64);
        let site = self.site.0.map_or(0, |site| std::ptr::from_ref(site).expose_provenance());
        let [input, output] = self.windows;
        let times = self.millis << CallTimeout::BITS | self.timeout.to_bits();
        [digest, what, count, tag_and_order, times, input, output, site as u64]
    }

    /// Unpacks an entry.
    ///
    /// # Safety
    ///
    /// The words came from [`to_words`](Self::to_words).
    pub(super) unsafe fn from_words(words: [u64; WORDS]) -> Self {
        let [_, what, count, tag_and_order, times, windows @ .., site] = words;
        let [kind, dtype, reduce, flags, ..] = what.to_le_bytes();
        let mut signature = Signature::new(OpKind::ALL[kind as usize], DType::ALL[dtype as usize]);
        signature.reduce = ReduceOp::ALL.iter().copied().find(|&op| op as u8 + 1 == reduce);
        signature.root = (what >> 32) as usize;
        signature.count = count as usize;
        // SAFETY: the word is 0, or the address of a static location.
        let site = unsafe { std::ptr::with_exposed_provenance::<Location>(site as usize).as_ref() };
        let (tag, order) = ((tag_and_order >> 32) as u32, tag_and_order as u32);
        let (millis, timeout) = (times >> CallTimeout::BITS, CallTimeout::from_bits(times));
        Self { signature, tag, site: CallSite(site), flags, order, millis, timeout, windows }
    }
}

#[inline]
fn pack(signature: &Signature, flags: u8) -> u64 {
    let reduce = signature.reduce.map_or(0, |op| op as u8 + 1);
    let what = u32::from_le_bytes([signature.kind as u8, signature.dtype as u8, reduce, flags]);
    u64::from(what) | (signature.root as u64) << 32
}

/// Returns a digest of the counts that must be the same on all ranks in `op`.
#[inline]
pub(crate) fn common_counts(op: &Op) -> u64 {
    if op.signature.kind == OpKind::AllToAllV {
        return 0;
    }
    op.send_counts.iter().chain(op.recv_counts).fold(0, |digest, &count| mix(digest, count as u64))
}

/// Returns a digest of the counts between `rank` and `peer` in a variable-count all-to-all.
pub(crate) fn pair_counts(op: &Op, rank: usize, peer: usize) -> u64 {
    let (sent, received) = (op.send_counts[peer] as u64, op.recv_counts[peer] as u64);
    if rank < peer { mix(mix(0, sent), received) } else { mix(mix(0, received), sent) }
}

/// Adds one word to a digest. For a given word this is a bijection, so once two ranks' digests
/// differ, equal calls keep them different.
#[inline]
pub(crate) fn mix(digest: u64, word: u64) -> u64 {
    let product = (digest ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}
