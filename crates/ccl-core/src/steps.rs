//! The local steps of expert parallelism, as a device receives them.
//!
//! `ccl` puts these between ordinary collectives. A rank plans where its tokens go, and the ranks
//! gather each other's *summaries*. Tokens then travel in *rounds* of a *chunk* of each rank's.
//!
//! In a round, a *slab* goes from each rank to each. It begins with a [`SlabHeader`]. On the way
//! out it has an *entry* for each token: its row, its scales, and a [`Label`] for each of its slots.
//! On the way back it has a row for each of those slots. A rank's slab for itself does not move, and
//! on the way back has the number of each row in place of the row.
//!
//! A *place* numbers the experts by rank, so that each rank's follow each other.
//!
//! Tables and slabs may hold anything, as they do after a failure. A step checks each index that it
//! reads from memory.

use std::sync::Arc;

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::handle::RawStream;
use crate::health::Health;
use crate::op::Span;

/// A device's own way to take [`Step`]s.
///
/// # Safety
///
/// An implementation touches only a step's operands and inboxes, and does so in stream order.
pub unsafe trait Kernels: Send + Sync {
    /// Queues `step`.
    ///
    /// # Safety
    ///
    /// Its operands are as [`Kind`] describes, aligned, and apart where one is written. They and
    /// the stream stay alive until it is done.
    unsafe fn run(&self, step: &Step, stream: RawStream) -> Result<()>;
}

/// Which step, with its operands in order. `T` is `tokens`, `K` is `top_k`, `W` is `world`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `T` rows; to codes, scales.
    Cast,
    /// Codes, scales; to `T` rows.
    CastBack,
    /// `T × experts` scores, a bias or nothing; to `T × K` ids and weights.
    Route,
    /// `T × K` ids and weights, each expert's [`Home`]; to `T × K` [`Slot`]s, `W` [`Traffic`]s for
    /// each round, this rank's summary.
    Plan,
    /// All summaries; to the first row for each rank and local expert, the local experts' counts,
    /// their offsets and the end, and the padding among the rows and among their scales.
    Arrange,
    /// The round's `T` rows, their slots, its traffic or nothing; to the slabs.
    Pack,
    /// The slabs, this rank's own, the first rows; to the rows, their scales, and the round's `W`
    /// [`Traffic`]s and `W × chunk × K` [`Origin`]s.
    Unpack,
    /// The experts' rows, the round's traffic and origins; to the slabs.
    Return,
    /// The slabs, this rank's own, the round's slots; to its `T` rows. Then the experts' rows.
    Sum,
}

/// The most operands of a step.
pub const OPERANDS: usize = 8;
/// The most experts of one token.
pub const MAX_TOP_K: usize = 32;
/// In place of an index.
pub const NONE: u32 = u32::MAX;
/// The bytes before a slab's entries, and what the size of an entry is a multiple of.
pub const LINE: usize = 128;
/// The words before the counts for each place in a summary: how many tokens the rank has, and then
/// a [`BadId`].
pub const SUMMARY_HEAD: usize = 4;

/// One step.
#[derive(Clone)]
pub struct Step {
    /// What is done.
    pub kind: Kind,
    /// The dtype of the rows or scores: f32, f16 or bf16.
    pub dtype: DType,
    /// Those that [`Kind`] lists, and then empty ones.
    pub operands: [Span; OPERANDS],
    /// The numbers.
    pub shape: Shape,
    /// What a bad id fails, if no host is going to read the summary.
    pub health: Option<Arc<Health>>,
}

/// The numbers of a step, of which each kind uses some. It ends `Step` of tokens.cu.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Shape {
    /// The tokens in this step.
    pub tokens: u32,
    /// The values in a row.
    pub hidden: u32,
    /// The slots of a token.
    pub top_k: u32,
    /// The experts of all ranks.
    pub experts: u32,
    /// The size of an id: 4 or 8.
    pub id_bytes: u32,
    /// Into how many groups routing divides the experts.
    pub groups: u32,
    /// How many of them it keeps.
    pub kept_groups: u32,
    /// How many of its best scores make up a group's: 1 or 2.
    pub group_top: u32,
    /// Whether a token's weights are divided by their sum.
    pub normalize: u32,
    /// What they are then multiplied by.
    pub scale: f32,
    /// The number of ranks.
    pub world: u32,
    /// This rank.
    pub rank: u32,
    /// The place of this rank's first expert.
    pub first: u32,
    /// How many it has.
    pub locals: u32,
    /// What the first row of each is a multiple of.
    pub alignment: u32,
    /// How many rows there is room for.
    pub rows: u32,
    /// The most tokens of a rank in a round.
    pub chunk: u32,
    /// How many entries or returning rows fit in a slab.
    pub room: u32,
    /// The bytes of a dispatched row, which is FP8 if it has scales.
    pub row_bytes: u32,
    /// The bytes of its scales.
    pub scale_bytes: u32,
    /// Where an entry's scales begin.
    pub scales_at: u32,
    /// Where its labels begin.
    pub labels_at: u32,
    /// The distance between entries, or between returning rows.
    pub pitch: u64,
    /// The distance between slabs.
    pub stride: u64,
    /// Where the slabs go, unless they are an operand.
    pub inboxes: Inboxes,
    /// The communicator's [`alarm`](crate::Collectives::alarm), if the step has a `health`.
    pub alarm: u64,
}

/// GPU memory of each rank that the others write. It is a [`LINE`] and two halves, which rounds use
/// in turn: whoever writes a half has passed the barrier that its owner entered after reading it.
///
/// Returning rows need no slabs there, since each has a place of its own.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Inboxes {
    /// Each rank's address.
    pub ranks: [u64; 8],
    /// The bytes in a half; 0 if there are no inboxes.
    pub half: u64,
}

/// Where an expert lives.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Home {
    /// Its rank.
    pub rank: u32,
    /// Its place.
    pub place: u32,
}

/// What an expert's rank learns of one of a token's slots.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Label {
    /// The expert's place. [`NONE`] if it is not on that rank, or an earlier slot has it too.
    pub place: u32,
    /// How many earlier tokens of the sender go to the expert.
    pub position: u32,
    /// Where its row goes in the returning slab.
    pub back: u32,
}

/// One of a token's choices.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Slot {
    /// The expert's rank, or [`NONE`].
    pub rank: u32,
    /// The token's entry in the slab for that rank.
    pub entry: u32,
    /// What that rank is told.
    pub label: Label,
    /// What the expert's output is multiplied by.
    pub weight: f32,
}

/// What goes from one rank to one in a round.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Traffic {
    /// The entries.
    pub tokens: u32,
    /// The rows that they become, and that return.
    pub rows: u32,
}

/// Where a received slot's row is, and where it returns to.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Origin {
    /// The row, or [`NONE`].
    pub row: u32,
    /// As in its [`Label`].
    pub back: u32,
}

/// The start of a slab.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SlabHeader {
    /// How much of the slab is used; see [`Op::slabs`](crate::Op::slabs).
    pub bytes: u64,
    /// What it holds.
    pub traffic: Traffic,
}

/// A rank's first id that is neither an expert's nor -1: one more than its token, or 0 if there is
/// none, and the low and the high half of the id.
#[derive(Clone, Copy, Default)]
pub struct BadId(pub [u32; 3]);

impl BadId {
    /// That of `token`.
    pub fn new(token: usize, id: i64) -> Self {
        Self([token as u32 + 1, id as u32, (id >> 32) as u32])
    }

    /// Fails if `rank`, whose it is, has one.
    pub fn check(self, rank: usize) -> Result<()> {
        if self.0[0] == 0 { Ok(()) } else { Err(self.error(rank)) }
    }

    /// The error for one that `rank` has.
    pub fn error(self, rank: usize) -> Error {
        let Self([token, low, high]) = self;
        let (token, id) = (token - 1, (u64::from(high) << 32 | u64::from(low)) as i64);
        let message = format!(
            "token {token} of rank {rank} names expert {id}, which does not exist; experts count \
             from 0, and -1 is none"
        );
        Error::invalid(message).with_ranks([rank])
    }
}
