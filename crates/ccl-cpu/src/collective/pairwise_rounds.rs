//! Rounds over the byte streams between pairs of ranks, for a communicator that spans hosts.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable};
use ccl_core::{Call, Error, ErrorKind, Op, Result, Span};

use super::agreement;
use crate::reduce::{Operands, Refill};
use crate::shm::Header;
use crate::span::{self, span_of};
use crate::transport::pipe::{self, Channel};
use crate::transport::{Comm, Waiter};

const CHANNEL: Channel = Channel::Collectives;

/// What a rank keeps from one collective across hosts to the next.
pub(crate) struct PairwiseState {
    /// Room for a payload from each rank. It is made of words, since counts are read from it in
    /// place.
    scratch: Vec<usize>,
    capacity: usize,
    progress: Box<[Cell<PeerProgress>]>,
    prefixes: Box<[[Prefix; 2]]>,
    operands: Operands,
}

/// What precedes a payload.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Prefix {
    header: Header,
    bytes: u64,
}

/// What is left of one round with one peer.
#[derive(Clone, Copy)]
struct PeerProgress {
    sending: [Span; 2],
    receiving: Span,
    /// Whether `receiving` is a prefix, whose payload comes next.
    at_prefix: bool,
}

impl PeerProgress {
    const DONE: Self = Self { sending: [Span::EMPTY; 2], receiving: Span::EMPTY, at_prefix: false };

    fn is_sending(&self) -> bool {
        self.sending.iter().any(|part| part.bytes > 0)
    }

    fn is_done(&self) -> bool {
        !self.is_sending() && self.receiving.bytes == 0
    }
}

impl PairwiseState {
    pub fn new(world: usize) -> Self {
        // The buffers take 4 MiB in all, unless the counts of a variable-count all-to-all need
        // more.
        let least = (2 * world * size_of::<usize>()).max(agreement::DESCRIPTION_BYTES);
        let capacity = ((4 << 20) / world).clamp(least, 512 << 10).next_multiple_of(64);
        Self {
            scratch: vec![0; world * capacity / size_of::<usize>()],
            capacity,
            progress: vec![Cell::new(PeerProgress::DONE); world].into(),
            prefixes: vec![Zeroable::zeroed(); world].into(),
            operands: Operands::new(world),
        }
    }
}

/// One collective in progress across hosts.
pub(super) struct PairwiseRounds<'a> {
    pub comm: &'a Comm,
    pub op: &'a Op<'a>,
    /// The most bytes in a payload.
    pub capacity: usize,
    waiter: &'a Waiter,
    pub call: &'a Call<'a>,
    scratch: Span,
    progress: &'a [Cell<PeerProgress>],
    /// The outgoing and the incoming prefix of each peer.
    prefixes: Span,
    operands: &'a mut Operands,
}

impl<'a> PairwiseRounds<'a> {
    pub fn new(
        comm: &'a Comm,
        waiter: &'a Waiter,
        call: &'a Call,
        state: &'a mut PairwiseState,
    ) -> Self {
        let PairwiseState { scratch, capacity, progress, prefixes, operands } = state;
        let (scratch, prefixes) = (span_of(scratch), span_of(prefixes));
        Self {
            comm,
            op: &call.op,
            capacity: *capacity,
            waiter,
            call,
            scratch,
            progress,
            prefixes,
            operands,
        }
    }

    /// Returns the buffer in which the payload from `rank` lands. This rank's own is free for other
    /// use.
    pub fn scratch(&self, rank: usize) -> Span {
        self.scratch.part(rank * self.capacity..(rank + 1) * self.capacity)
    }

    /// Sends each peer a payload with the call's header, receives theirs into the scratch buffers,
    /// and checks that every rank made the same call.
    ///
    /// # Safety
    ///
    /// The payloads may be read.
    pub async unsafe fn exchange(&mut self, payload: impl Fn(usize) -> Span) -> Result<()> {
        // SAFETY: the caller's contract.
        if unsafe { self.exchange_unchecked(payload).await? } {
            Ok(())
        } else {
            Err(Box::pin(self.mismatch()).await)
        }
    }

    /// Runs a round in which the ranks exchange their factors, for the reductions that follow.
    pub async fn exchange_factors(&mut self, own: u64) -> Result<()> {
        let mut payload = [own];
        let payload = span_of(&mut payload);
        // SAFETY: the payload outlives the round.
        unsafe { self.exchange(|_| payload).await? };
        self.operands.factors[self.comm.rank] = own;
        for peer in self.comm.peers() {
            // SAFETY: the peer's factor has landed in its scratch buffer, which is aligned.
            self.operands.factors[peer] = unsafe { self.scratch(peer).ptr.cast::<u64>().read() };
        }
        Ok(())
    }

    /// Runs a round in which the ranks, which have all found a mismatch, tell each other what they
    /// called and where. Returns the error that says so.
    pub async fn mismatch(&mut self) -> Error {
        let mut own = agreement::description(self.call);
        let own = span_of(&mut own);
        // SAFETY: the description outlives the round, after which no scratch buffer is written.
        unsafe {
            match self.exchange_unchecked(|_| own).await {
                Ok(_) => agreement::mismatch(self.comm, self.call, |rank| {
                    span::bytes(self.scratch(rank))
                }),
                Err(error) => error,
            }
        }
    }

    /// Moves bytes straight between the ranks' buffers, once an exchange has shown that they agree.
    ///
    /// # Safety
    ///
    /// What is sent may be read, and what is received may be written and overlaps nothing else.
    pub async unsafe fn stream(
        &mut self,
        sent: impl Fn(usize) -> Span,
        received: impl Fn(usize) -> Span,
    ) -> Result<()> {
        for peer in self.comm.peers() {
            let (sending, receiving) = ([sent(peer), Span::EMPTY], received(peer));
            self.progress[peer].set(PeerProgress { sending, receiving, at_prefix: false });
        }
        // SAFETY: the caller's contract.
        unsafe { self.complete_round().await }
    }

    /// Reduces into `to` this rank's operand at `own`, and the peers' operands in the scratch
    /// buffers.
    ///
    /// # Safety
    ///
    /// As for [`Operands::reduce`].
    pub unsafe fn reduce(&mut self, own: Span, to: Span) {
        for rank in 0..self.comm.world {
            let operand = if rank == self.comm.rank { own } else { self.scratch(rank) };
            self.operands.set(rank, operand.ptr);
        }
        // SAFETY: the caller's contract.
        unsafe { self.operands.reduce(&self.op.signature, to, &Refill::NONE) };
    }

    /// Exchanges headers and payloads. Returns whether all headers were equal, on which all ranks
    /// agree.
    async unsafe fn exchange_unchecked(&mut self, payload: impl Fn(usize) -> Span) -> Result<bool> {
        let header = agreement::header(self.call);
        for peer in self.comm.peers() {
            let (payload, [outgoing, incoming]) = (payload(peer), self.prefixes(peer));
            assert!(payload.bytes <= self.capacity);
            // SAFETY: the prefix is this collective's to write.
            unsafe {
                outgoing.ptr.cast::<Prefix>().write(Prefix { header, bytes: payload.bytes as u64 })
            };
            self.progress[peer].set(PeerProgress {
                sending: [outgoing, payload],
                receiving: incoming,
                at_prefix: true,
            });
        }
        // SAFETY: the caller vouches for the payloads, and the rest is our own.
        unsafe { self.complete_round().await? };
        Ok(self.comm.peers().all(|peer| self.received_prefix(peer).header == header))
    }

    /// Sends and receives until nothing is left for any peer.
    async unsafe fn complete_round(&self) -> Result<()> {
        let (comm, waiter) = (self.comm, self.waiter);
        let awaited = |rank: usize| !self.progress[rank].get().is_done();
        while comm.peers().any(awaited) {
            let step = || {
                let mut moved = false;
                // Send to all peers first, so that none waits while this rank reads.
                for peer in comm.peers() {
                    // SAFETY: the caller vouches for the spans.
                    moved |= unsafe { self.send(peer) };
                }
                for peer in comm.peers() {
                    // SAFETY: as above.
                    match unsafe { self.receive(peer) } {
                        Ok(received) => moved |= received,
                        Err(error) => return Some(Err(error)),
                    }
                }
                moved.then_some(Ok(()))
            };
            comm.until(waiter, self.call, step, awaited).await??;
        }
        Ok(())
    }

    /// Sends what `peer` can take now, and returns whether any byte went.
    unsafe fn send(&self, peer: usize) -> bool {
        let (comm, waiter, mut progress) = (self.comm, self.waiter, self.progress[peer].get());
        // SAFETY: the caller vouches for the spans, and collectives run one at a time.
        let moved = progress.is_sending()
            && unsafe { pipe::write(comm, waiter, peer, CHANNEL, &mut progress.sending) };
        self.progress[peer].set(progress);
        moved
    }

    /// Receives what has arrived from `peer`, and returns whether any byte came.
    unsafe fn receive(&self, peer: usize) -> Result<bool> {
        let (comm, waiter, mut progress) = (self.comm, self.waiter, self.progress[peer].get());
        // SAFETY: the caller vouches for the span, and collectives run one at a time.
        let moved = progress.receiving.bytes > 0
            && unsafe { pipe::read(comm, waiter, peer, CHANNEL, &mut progress.receiving) };
        if progress.at_prefix && progress.receiving.bytes == 0 {
            let bytes = self.received_prefix(peer).bytes;
            if bytes > self.capacity as u64 {
                let message =
                    format!("rank {peer} announced {bytes} bytes, more than a round holds");
                return Err(Error::new(ErrorKind::Protocol, message).with_ranks([peer]));
            }
            progress.receiving = self.scratch(peer).part(0..bytes as usize);
            progress.at_prefix = false;
        }
        self.progress[peer].set(progress);
        Ok(moved)
    }

    fn prefixes(&self, peer: usize) -> [Span; 2] {
        [2 * peer, 2 * peer + 1]
            .map(|i| self.prefixes.part(i * size_of::<Prefix>()..(i + 1) * size_of::<Prefix>()))
    }

    fn received_prefix(&self, peer: usize) -> Prefix {
        // SAFETY: the prefixes are borrowed for this collective, and any bytes are a valid prefix.
        unsafe { self.prefixes(peer)[1].ptr.cast::<Prefix>().read() }
    }
}
