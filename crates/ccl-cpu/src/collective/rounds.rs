//! The rounds of one collective. Each carries the call's description, and compares everyone's.

use ccl_core::{Call, Error, Op, Result, Span, codec};

use super::copy;
use super::reach::Source;
use crate::comm::Comm;
use crate::reduce;
use crate::shm::{Bell, Board, Header, SLOT_BYTES};
use crate::wait::Waiter;

/// What a rank keeps from one collective to the next.
pub(crate) struct Sequence {
    board: Board,
    /// Room for where each rank's operand of a fold is.
    operands: Box<[Operand]>,
    /// Room for where each rank's input and output are.
    sources: Box<[[Source; 2]]>,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Operand(*const u8);

// SAFETY: an operand is only an address, set anew for each fold.
unsafe impl Send for Operand {}

impl Sequence {
    pub fn new(rank: usize, world: usize) -> Self {
        Self {
            board: Board::new(rank, world),
            operands: vec![Operand(std::ptr::null()); world].into(),
            sources: vec![Default::default(); world].into(),
        }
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
        let signature = &call.op.signature;
        let reduce = signature.reduce.map_or(0, |op| op as u64 + 1);
        let what = signature.kind as u64 | (signature.dtype as u64) << 8 | reduce << 16;
        let header = [call.seq, what | (signature.root as u64) << 32, signature.count as u64];
        Self { comm, op: &call.op, waiter, call, header, sequence }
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
        let Call { site, seq, op, .. } = *self.call;
        let own = (op.to_string(), format!("{}:{}", site.file(), site.line()));
        let text = codec::encode(&own).unwrap_or_default();
        let text = &text[..text.len().min(SLOT_BYTES)];
        // SAFETY: the slot is this rank's until it is posted.
        unsafe { copy(text.as_ptr(), self.outgoing(SLOT_BYTES).part(0..text.len())) };
        if let Err(error) = self.meet().await {
            return error;
        }
        let told_by = |rank| match self.incoming(rank, SLOT_BYTES) {
            _ if rank == self.comm.rank => Ok(own.clone()),
            // SAFETY: the peer has posted the slot, and nobody writes it before our next post.
            text => codec::decode(unsafe { std::slice::from_raw_parts(text.ptr, text.bytes) }),
        };
        match (0..self.comm.world).map(told_by).collect::<Result<Vec<_>>>() {
            Ok(calls) => op.signature.mismatch(seq, &self.comm.name, &calls),
            Err(error) => error,
        }
    }

    /// Reduces into `to` the bytes that `operand` gives for each rank.
    ///
    /// # Safety
    ///
    /// As for [`reduce::fold`].
    #[inline]
    pub unsafe fn fold(&mut self, to: Span, operand: impl Fn(&Self, usize) -> *const u8) {
        let Some(op) = self.op.signature.reduce.filter(|_| to.bytes > 0) else { return };
        for rank in 0..self.comm.world {
            self.sequence.operands[rank] = Operand(operand(self, rank));
        }
        let operands = &self.sequence.operands;
        // SAFETY: an operand is a transparent pointer, and the caller vouches for the memory.
        unsafe {
            let operands = std::slice::from_raw_parts(operands.as_ptr().cast(), operands.len());
            reduce::fold(self.op.signature.dtype, op, operands, to);
        }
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
