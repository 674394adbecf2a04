//! What the ranks of a host share, and the protocols that they follow on it.
//!
//! Every structure here is valid when zeroed, and is used in place in a [`Segment`]. The protocols
//! know nothing of the segment, so that `tests/loom` can check them on loom's atomics.

mod arena;
mod bell;
mod board;
mod ring;
mod segment;
mod standing;

use std::sync::atomic;

pub(crate) use arena::{Arena, PeerArena};
pub(crate) use bell::Bell;
pub(crate) use board::{Board, Header};
pub(crate) use ring::Ring;
pub(crate) use segment::{INLINE_BYTES, SLOT_BYTES, Segment};
