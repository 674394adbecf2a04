//! One send or receive, as its owner shares it with whichever thread moves its bytes.

use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use bytemuck::{Pod, Zeroable};
use ccl_core::{Op, OpKind, Span};

/// The value of `matched` while no message has been chosen.
const UNMATCHED: usize = usize::MAX;
/// The value of `matched` once no message may be chosen.
const CLOSED: usize = usize::MAX - 1;

/// What precedes the bytes of a message.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Envelope {
    pub bytes: u64,
    pub tag: u32,
    pub dtype: u32,
}

/// A send or a receive that has been started.
pub(super) struct Transfer {
    pub is_send: bool,
    /// The peer, unless this is a receive from any rank.
    pub peer: Option<usize>,
    /// The envelope that is sent or expected.
    pub envelope: Envelope,
    /// The input or the output.
    pub data: Span,
    /// The rank whose message a receive takes. `outcome` orders it for the owner.
    matched: AtomicUsize,
    /// The envelope of a message that did not fit the receive.
    pub mismatch: OnceLock<Envelope>,
    /// 0, or an [`Outcome`]. Its release orders all use of the transfer and of its data.
    outcome: AtomicU8,
}

/// How a transfer has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Done = 1,
    Mismatch,
    Cancelled,
}

/// A queue's reference to a transfer. A receive from any rank has one in every inbox.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct TransferRef(NonNull<Transfer>);

// SAFETY: it is a shared reference, and a transfer is `Sync`.
unsafe impl Send for TransferRef {}

impl Transfer {
    #[inline]
    pub fn new(op: &Op, from_any: bool) -> Self {
        let is_send = op.signature.kind == OpKind::Send;
        let data = if is_send { op.input } else { op.output };
        let dtype = op.signature.dtype as u32;
        Self {
            is_send,
            peer: (!from_any).then_some(op.signature.root),
            envelope: Envelope { bytes: data.bytes as u64, tag: op.tag, dtype },
            data,
            matched: AtomicUsize::new(UNMATCHED),
            mismatch: OnceLock::new(),
            outcome: AtomicU8::new(0),
        }
    }

    /// Returns how the transfer has ended, if it has.
    #[inline]
    pub fn outcome(&self) -> Option<Outcome> {
        let outcomes =
            [None, Some(Outcome::Done), Some(Outcome::Mismatch), Some(Outcome::Cancelled)];
        outcomes[usize::from(self.outcome.load(Ordering::Acquire))]
    }

    /// Returns the peer, which a receive from any rank has once it is matched.
    #[inline]
    pub fn known_peer(&self) -> Option<usize> {
        self.peer.or_else(|| Some(self.matched.load(Ordering::Relaxed)).filter(|&it| it < CLOSED))
    }

    /// Returns whether a receive can still be given a message.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.matched.load(Ordering::Relaxed) == UNMATCHED
    }

    /// Gives a receive the message of `peer`, unless it has one or is closed. Whoever succeeds must
    /// finish the transfer.
    #[inline]
    pub fn claim(&self, peer: usize) -> bool {
        self.matched.compare_exchange(UNMATCHED, peer, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }
}

impl TransferRef {
    /// Makes a reference for a queue.
    ///
    /// # Safety
    ///
    /// `transfer` stays where it is while a queue holds the reference, and its data may be used
    /// until it has an outcome.
    #[inline]
    pub unsafe fn new(transfer: &Transfer) -> Self {
        Self(transfer.into())
    }

    #[inline]
    pub fn get(&self) -> &Transfer {
        // SAFETY: the contract of `new`.
        unsafe { self.0.as_ref() }
    }

    pub fn is(self, transfer: &Transfer) -> bool {
        self.0 == transfer.into()
    }

    /// Ends the transfer, which its owner may free at once.
    #[inline]
    pub fn finish(self, outcome: Outcome) {
        // SAFETY: the transfer lives until the store, and no reference to the whole of it is held.
        unsafe { &(*self.0.as_ptr()).outcome }.store(outcome as u8, Ordering::Release);
    }

    /// Cancels a receive, unless it has been given a message.
    pub fn cancel_if_open(self) {
        if self.get().claim(CLOSED) {
            self.finish(Outcome::Cancelled);
        }
    }
}
