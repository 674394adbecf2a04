//! The rounds of one collective on one host. Each carries the call's description, and compares everyone's.

use ccl_core::{Call, Error, Op, Result, Span};

use super::agreement::{self, DESCRIPTION_BYTES};
use super::copy;
use super::reach::Source;
use crate::comm::Comm;
use crate::pipe;
use crate::reduce::{Operands, Refill};
use crate::shm::{Bell, Board, Header};
use crate::wait::Waiter;

/// Looks at the posts before the wait proper, which takes longer to notice one: a microsecond or two.
const EAGER_POLLS: u32 = 50;

/// What a rank keeps from one collective to the next.
pub(crate) struct Sequence {
    board: Board,
    operands: Operands,
    /// Room for where each rank's input and output are.
    sources: Box<[[Source; 2]]>,
    /// The number of the call whose output peers may be writing.
    pub lender: Option<u64>,
}

impl Sequence {
    pub fn new(rank: usize, world: usize) -> Self {
        let sources = vec![Default::default(); world].into();
        let (board, operands) = (Board::new(rank, world, 0), Operands::new(world));
        Self { board, operands, sources, lender: None }
    }
}

/// One collective in progress.
pub(super) struct Rounds<'a> {
    pub comm: &'a Comm,
    pub op: &'a Op<'a>,
    waiter: &'a Waiter,
    pub call: &'a Call<'a>,
    header: Header,
    sequence: &'a mut Sequence,
}

impl<'a> Rounds<'a> {
    #[inline(always)]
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
    #[inline(always)]
    pub fn outgoing(&self, bytes: usize) -> Span {
        self.comm.segment.payload(self.sequence.board.next_slot(), bytes)
    }

    /// A peer's payload of the last round.
    #[inline(always)]
    pub fn incoming(&self, peer: usize, bytes: usize) -> Span {
        self.comm.segment.payload(self.sequence.board.slot_of(peer), bytes)
    }

    /// Posts the outgoing payload, and waits until every rank has posted the same call.
    #[inline]
    pub async fn exchange(&mut self) -> Result<()> {
        match self.post() {
            Some(true) => Ok(()),
            found => self.conclude(found).await,
        }
    }

    /// As [`exchange`](Self::exchange), for a thread that has nothing else to do.
    #[inline(always)]
    pub fn exchange_alone(&mut self) -> Result<()> {
        match self.post() {
            Some(true) => Ok(()),
            found => Self::conclude_alone(self.comm, self.call, self.sequence, found),
        }
    }

    /// Has the ranks, which have all found a mismatch, tell each other what they called and where.
    pub async fn mismatch(&mut self) -> Error {
        let own = agreement::description(self.call);
        // SAFETY: the slot is this rank's until it is posted.
        unsafe { copy(own.as_ptr(), self.outgoing(DESCRIPTION_BYTES).part(0..own.len())) };
        if self.post().is_none()
            && let Err(error) = self.await_posts().await
        {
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
    #[inline(always)]
    pub unsafe fn fold(&mut self, to: Span, operand: impl Fn(&Self, usize) -> *const u8) {
        // SAFETY: the caller's contract.
        unsafe { self.fold_and_refill(to, operand, &Refill::NONE) }
    }

    /// # Safety
    ///
    /// As for [`Operands::fold`].
    #[inline(always)]
    pub unsafe fn fold_and_refill(
        &mut self,
        to: Span,
        operand: impl Fn(&Self, usize) -> *const u8,
        refill: &Refill,
    ) {
        for rank in 0..self.comm.world {
            let operand = operand(self, rank);
            self.sequence.operands.set(rank, operand);
        }
        // SAFETY: the caller's contract.
        unsafe { self.sequence.operands.fold(&self.op.signature, to, refill) };
    }

    /// As [`fold`](Self::fold), and copies the result to the `place` of each peer that has one.
    ///
    /// # Safety
    ///
    /// As for [`Operands::fold_and_share`].
    pub unsafe fn fold_and_share(
        &mut self,
        to: Span,
        operand: impl Fn(&Self, usize) -> *const u8,
        place: impl Fn(&Self, usize) -> Option<*mut u8>,
    ) {
        self.sequence.operands.places.clear();
        for rank in 0..self.comm.world {
            let (operand, place) = (operand(self, rank), place(self, rank));
            self.sequence.operands.set(rank, operand);
            self.sequence.operands.places.extend(place.filter(|_| rank != self.comm.rank));
        }
        // SAFETY: the caller's contract.
        unsafe { self.sequence.operands.fold_and_share(&self.op.signature, to) };
    }

    /// Where each rank's input and output are, once the opening has found that out.
    pub fn sources(&self) -> &[[Source; 2]] {
        &self.sequence.sources
    }

    pub fn sources_mut(&mut self) -> &mut [[Source; 2]] {
        &mut self.sequence.sources
    }

    /// Notes whether peers may write this call's output.
    pub fn set_lending(&mut self, is_lending: bool) {
        self.sequence.lender = is_lending.then_some(self.call.seq);
    }

    /// Says which call `error` ended.
    pub fn blame(&self, error: Error) -> Error {
        error.context(self.comm.describe(self.call))
    }

    /// Posts the round, and gives the peers a moment. Returns as [`Self::compare`] does.
    #[inline(always)]
    fn post(&mut self) -> Option<bool> {
        let board = &mut self.sequence.board;
        board.post(self.comm.segment.post(board.next_slot()), &self.header);
        self.compare(if self.comm.crowded { 0 } else { EAGER_POLLS })
    }

    /// Ends a round that was not `found` complete and alike at once.
    async fn conclude(&mut self, found: Option<bool>) -> Result<()> {
        let alike = match found {
            Some(alike) => alike,
            None => self.await_posts().await?,
        };
        if alike { Ok(()) } else { Err(Box::pin(self.mismatch()).await) }
    }

    /// It takes the parts, so that the caller's `Rounds` can stay in registers.
    #[inline(never)]
    fn conclude_alone(
        comm: &Comm,
        call: &Call,
        sequence: &mut Sequence,
        found: Option<bool>,
    ) -> Result<()> {
        let waiter = Waiter::default();
        waiter.block_on(comm, Rounds::new(comm, &waiter, call, sequence).conclude(found))
    }

    async fn await_posts(&self) -> Result<bool> {
        let (board, segment) = (self.sequence.board, &self.comm.segment);
        let awaited =
            |rank| rank != self.comm.rank && !board.has(segment.post(board.slot_of(rank)));
        self.comm.until(self.waiter, self.call, || self.compare(0), awaited).await
    }

    /// If all peers have posted, after at most `retries` more looks: whether all headers are the
    /// same, on which all ranks agree.
    #[inline(always)]
    fn compare(&self, mut retries: u32) -> Option<bool> {
        let (board, segment) = (self.sequence.board, &*self.comm.segment);
        let post = |peer| segment.post(board.slot_of(peer));
        let peers = || (0..self.comm.world).filter(|&rank| rank != self.comm.rank);
        // No look waits for another, so that the lines travel together.
        while !peers().fold(true, |all, peer| all & board.has(post(peer))) {
            retries = retries.checked_sub(1)?;
            std::hint::spin_loop();
        }
        let alike = peers().all(|peer| post(peer).says(&self.header));
        Bell::ring_all(self.comm.segment.bells());
        self.waiter.progress();
        Some(alike)
    }
}
