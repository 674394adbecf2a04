//! The rounds of one collective on one host. Each carries the call's description, and compares everyone's.

use ccl_core::{Call, Error, Op, Result, Span};

use super::agreement::{self, DESCRIPTION_BYTES};
use super::copy;
use super::reach::Source;
use crate::comm::Comm;
use crate::pipe;
use crate::reduce::Operands;
use crate::shm::{Bell, Board, Header};
use crate::wait::Waiter;

/// What a rank keeps from one collective to the next.
pub(crate) struct Sequence {
    board: Board,
    operands: Operands,
    /// Room for where each rank's input and output are.
    sources: Box<[[Source; 2]]>,
}

impl Sequence {
    pub fn new(rank: usize, world: usize) -> Self {
        let sources = vec![Default::default(); world].into();
        Self { board: Board::new(rank, world), operands: Operands::new(world), sources }
    }
}

/// One collective in progress.
pub(super) struct Rounds<'a> {
    pub comm: &'a Comm,
    pub op: &'a Op<'a>,
    waiter: &'a Waiter,
    call: &'a Call<'a>,
    header: Header,
    sequence: &'a mut Sequence,
}

impl<'a> Rounds<'a> {
    #[inline]
    pub fn new(
        comm: &'a Comm,
        waiter: &'a Waiter,
        call: &'a Call,
        sequence: &'a mut Sequence,
    ) -> Self {
        Self { comm, op: &call.op, waiter, call, header: agreement::header(call), sequence }
    }

    /// This rank's payload for the next round. It may be what a peer posted in the last, so read
    /// that first.
    #[inline]
    pub fn outgoing(&self, bytes: usize) -> Span {
        self.comm.segment.payload(self.sequence.board.next_slot(), bytes)
    }

    /// A peer's payload of the last round.
    #[inline]
    pub fn incoming(&self, peer: usize, bytes: usize) -> Span {
        self.comm.segment.payload(self.sequence.board.slot_of(peer), bytes)
    }

    /// Posts the outgoing payload, and waits until every rank has posted the same call.
    #[inline]
    pub async fn exchange(&mut self) -> Result<()> {
        if self.meet().await? { Ok(()) } else { Err(Box::pin(self.mismatch()).await) }
    }

    /// Has the ranks, which have all found a mismatch, tell each other what they called and where.
    pub async fn mismatch(&mut self) -> Error {
        let own = agreement::description(self.call);
        // SAFETY: the slot is this rank's until it is posted.
        unsafe { copy(own.as_ptr(), self.outgoing(DESCRIPTION_BYTES).part(0..own.len())) };
        if let Err(error) = self.meet().await {
            return error;
        }
        // SAFETY: the peer has posted the slot, and nobody writes it before our next post.
        let told_by = |peer| unsafe { pipe::bytes(self.incoming(peer, DESCRIPTION_BYTES)) };
        agreement::mismatch(self.comm, self.call, told_by)
    }

    /// Reduces into `to` the bytes that `operand` gives for each rank.
    ///
    /// # Safety
    ///
    /// As for [`Operands::fold`].
    #[inline]
    pub unsafe fn fold(&mut self, to: Span, operand: impl Fn(&Self, usize) -> *const u8) {
        for rank in 0..self.comm.world {
            let operand = operand(self, rank);
            self.sequence.operands.set(rank, operand);
        }
        // SAFETY: the caller's contract.
        unsafe { self.sequence.operands.fold(&self.op.signature, to) };
    }

    /// Where each rank's input and output are, once the opening has found that out.
    pub fn sources(&self) -> &[[Source; 2]] {
        &self.sequence.sources
    }

    pub fn sources_mut(&mut self) -> &mut [[Source; 2]] {
        &mut self.sequence.sources
    }

    /// Says which call `error` ended.
    pub fn blame(&self, error: Error) -> Error {
        error.context(self.comm.describe(self.call))
    }

    /// One round. Returns whether all headers were the same, on which all ranks agree.
    #[inline]
    async fn meet(&mut self) -> Result<bool> {
        let (comm, board, header) = (self.comm, &mut self.sequence.board, self.header);
        board.post(comm.segment.post(board.next_slot()), &header);
        let posted = |peer| board.read(comm.segment.post(board.slot_of(peer)));
        let (mut peers, mut alike) = (comm.peers(), true);
        let mut next = peers.next();
        let all_posted = || {
            while let Some(peer) = next {
                alike &= posted(peer)? == header;
                next = peers.next();
            }
            Some(alike)
        };
        let awaited = |rank| rank != comm.rank && posted(rank).is_none();
        let alike = comm.until(self.waiter, self.call, all_posted, awaited).await?;
        Bell::ring_all(comm.segment.bells());
        Ok(alike)
    }
}
