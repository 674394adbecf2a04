//! Collectives whose data travels through the slots, a chunk in each round.

use ccl_core::{Op, OpKind, Result, Span};

use super::{Rounds, is_personalized, window};
use crate::reduce::{self, Refill, StripCopy};
use crate::shm::{INLINE_BYTES, SLOT_BYTES};
use crate::transport::Comm;

/// The piece size of two ranks. With its part of the input and of the output, such a piece stays in
/// the second-level cache.
const PAIR_PIECE: usize = SLOT_BYTES / 4;

/// The plan of a staged collective. In each round a rank posts a piece of what it sends, and copies
/// or reduces what it receives.
#[derive(Clone, Copy)]
pub(super) struct Staging<'a> {
    comm: &'a Comm,
    op: &'a Op<'a>,
    /// The most bytes that go from one rank to another in a round.
    pub piece: usize,
    /// How many pieces a slot holds: one that all peers read, or one for each peer.
    pieces: usize,
}

impl<'a> Staging<'a> {
    /// `largest` is the most bytes that go from one rank to another in all.
    #[inline(always)]
    pub fn new(comm: &'a Comm, op: &'a Op, largest: usize) -> Self {
        let pieces = if is_personalized(op) { comm.world - 1 } else { 1 };
        let piece = match pieces {
            _ if comm.world == 2 => largest.min(PAIR_PIECE),
            0 | 1 => largest.min(SLOT_BYTES),
            _ => piece_size(largest, pieces),
        };
        Self { comm, op, piece, pieces }
    }

    /// Runs all the rounds. There is at least one, even for no data.
    ///
    /// # Safety
    ///
    /// The call's memory may be used.
    pub async unsafe fn run(self, rounds: &mut Rounds<'_>, largest: usize) -> Result<()> {
        let (mut offset, mut is_filled) = (0, false);
        while offset < largest.max(1) {
            // SAFETY: the caller's contract. `fill` follows the last `drain`, and `drain` the
            // exchange.
            unsafe {
                if !is_filled {
                    self.fill(rounds, offset);
                }
                rounds.exchange().await?;
                is_filled = self.drain(rounds, offset);
            }
            offset += self.piece.max(1);
        }
        Ok(())
    }

    /// Puts the pieces at `offset` in the outgoing slot.
    ///
    /// # Safety
    ///
    /// The call's memory may be used, and the last round has been read.
    #[inline(always)]
    pub unsafe fn fill(self, rounds: &Rounds, offset: usize) {
        let Self { comm, op, piece, pieces } = self;
        let slot = rounds.outgoing(piece * pieces);
        // A rank that is not the root of a rooted call posts only what it sends to the root.
        let to_root = op.signature.kind.is_rooted() && op.signature.root != comm.rank;
        for index in 0..pieces {
            let to =
                if to_root { op.signature.root } else { index + usize::from(index >= comm.rank) };
            let sent = self.sent(to, offset);
            // SAFETY: the slot is this rank's until it is posted, and a window fits in a piece.
            unsafe {
                StripCopy::new(sent.ptr, Span { ptr: slot.ptr.add(index * piece), ..sent }).run()
            };
        }
    }

    /// Copies or reduces the pieces at `offset`. Returns whether it has also filled the next
    /// round's slot.
    ///
    /// # Safety
    ///
    /// The call's memory may be used, and all ranks have posted those pieces of this same call.
    #[inline(always)]
    pub unsafe fn drain(self, rounds: &mut Rounds, offset: usize) -> bool {
        let Self { comm, op, piece, .. } = self;
        let (me, reduces) = (comm.rank, op.signature.reduce.is_some());
        let own = self.sent(me, offset).ptr.cast_const();
        // A pair's next slot is the one that it reads.
        let refills = comm.world == 2 && piece > INLINE_BYTES;
        let (slot, mut refill) = ([rounds.outgoing(piece).ptr], Refill::NONE);
        if refills {
            let (read, next) =
                (self.received(1 - me, offset).bytes, self.sent(1 - me, offset + piece));
            refill = Refill { destinations: &slot, read, next };
        }
        let delivery =
            |from, rank| StripCopy::new(from, self.received(rank, offset)).within(op.output.bytes);
        // SAFETY: each rank has posted the bytes expected of it. In place, what is overwritten has
        // been posted or is this rank's own operand, and what is still to be sent lies elsewhere.
        unsafe {
            if reduces {
                rounds.reduce_and_refill(
                    self.received(me, offset),
                    #[inline(always)]
                    |rounds, rank| self.arrived(rounds, rank, own),
                    &refill,
                );
            } else if refills {
                reduce::copy_and_refill(delivery(slot[0], 1 - me), &refill, delivery(own, me));
            } else {
                for rank in 0..comm.world {
                    delivery(self.arrived(rounds, rank, own), rank).run();
                }
            }
        }
        refills
    }

    #[inline(always)]
    fn sent(self, to: usize, offset: usize) -> Span {
        self.op.input.part(window(self.op.sent_to(self.comm.rank, to), offset, self.piece))
    }

    #[inline(always)]
    fn received(self, from: usize, offset: usize) -> Span {
        self.op.output.part(window(self.op.received_from(self.comm.rank, from), offset, self.piece))
    }

    /// Returns where the last round's piece from `rank` is. This rank's own piece is at `own`.
    #[inline(always)]
    fn arrived(self, rounds: &Rounds, rank: usize, own: *const u8) -> *const u8 {
        let Self { comm, piece, pieces, .. } = self;
        let index = if pieces == 1 { 0 } else { comm.rank - usize::from(comm.rank > rank) };
        match rank == comm.rank {
            true => own,
            false => rounds.incoming(rank, piece * pieces).ptr.wrapping_add(index * piece),
        }
    }
}

/// Runs an all-reduce or a reduce in which each rank reduces one share of every chunk. A rank
/// writes its result over the operands in its peers' slots, where the peers find it a round later.
///
/// # Safety
///
/// The call's memory may be used, and there are more than two ranks.
pub(super) async unsafe fn two_shot_reduce(rounds: &mut Rounds<'_>) -> Result<()> {
    let (comm, op) = (rounds.comm, rounds.op);
    let (me, bytes) = (comm.rank, op.input.bytes);
    let share = piece_size(bytes.div_ceil(comm.world), comm.world);
    let (chunk, chunks) = (share * comm.world, bytes.div_ceil(share * comm.world));
    let share_of = |rank: usize, nth: usize| window(0..bytes, nth * chunk + rank * share, share);
    let place = |slot: Span, rank: usize| slot.ptr.wrapping_add(rank * share);
    let wants = |rank| op.signature.kind == OpKind::AllReduce || op.signature.root == rank;
    for nth in 0..chunks + 2 {
        // SAFETY: the outgoing slot is this rank's, and the peers finished with it before their
        // last post. Of their slots this rank uses only its own share. In place, a share of the
        // output is written only after that share of the input has been posted or reduced.
        unsafe {
            for peer in comm.peers() {
                let destinations = [place(rounds.outgoing(chunk), peer)];
                let done = nth.checked_sub(2).filter(|_| wants(me));
                let to = done.map_or(Span::EMPTY, |done| op.output.part(share_of(peer, done)));
                let refill = Refill {
                    destinations: &destinations,
                    read: to.bytes,
                    next: op.input.part(share_of(peer, nth)),
                };
                reduce::copy_and_refill(
                    StripCopy::new(destinations[0], to),
                    &refill,
                    StripCopy::NONE,
                );
            }
            if nth > chunks {
                break;
            }
            rounds.exchange().await?;
            let own = op.input.part(share_of(me, nth));
            let posted = |rounds: &Rounds, rank| place(rounds.incoming(rank, chunk), me);
            let to = match wants(me) {
                true => op.output.part(share_of(me, nth)),
                false => Span { ptr: posted(rounds, me), ..own },
            };
            rounds.reduce_and_copy(
                to,
                |rounds, rank| if rank == me { own.ptr } else { posted(rounds, rank) },
                |rounds, rank| wants(rank).then(|| posted(rounds, rank)),
            );
        }
    }
    Ok(())
}

/// Rounds `bytes` up to whole cache lines, but to no more than fits in a slot `pieces` times.
fn piece_size(bytes: usize, pieces: usize) -> usize {
    bytes.next_multiple_of(64).min(SLOT_BYTES / pieces / 64 * 64)
}
