//! Collectives between hosts. Every rank talks to every other, and shards travel unreduced. So the
//! bits are those of one host, and in a large all-reduce a rank sends less than twice its input.

use ccl_core::{OpKind, Result, Span};

use super::pairwise_rounds::PairwiseRounds;
use super::{agreement, window};
use crate::span::{copy, span_of};

/// Up to this many bytes for a peer travel with the header, and are then copied out.
const WITH_HEADER_UP_TO: usize = 64 << 10;
/// A rank sends its whole input to every peer, in one round, while that makes at most this many
/// bytes.
const ONE_SHOT_UP_TO: usize = 4 << 10;

/// Chooses the algorithm for the collective, and runs it.
///
/// # Safety
///
/// The call's memory may be used.
pub(super) async unsafe fn run(rounds: &mut PairwiseRounds<'_>) -> Result<()> {
    let (comm, op) = (rounds.comm, rounds.op);
    let (me, kind) = (comm.rank, op.signature.kind);
    let mut largest = op.signature.count * op.signature.dtype.size();
    if kind.is_uneven() {
        largest = compare_counts(rounds).await?;
    }
    let is_two_shot = comm.world > 2 && largest * (comm.world - 1) > ONE_SHOT_UP_TO;
    let through_scratch =
        op.signature.reduce.is_some() || largest <= WITH_HEADER_UP_TO.min(rounds.capacity);
    let sent = |to| op.input.part(op.sent_to(me, to));
    let received = |from| op.output.part(op.received_from(me, from));
    // SAFETY: the caller's contract. In place, only a rank's own part is both input and output.
    unsafe {
        if is_two_shot && matches!(kind, OpKind::AllReduce | OpKind::Reduce) {
            return two_shot_reduce(rounds).await;
        } else if through_scratch || !kind.is_uneven() && any_overwrites(rounds).await? {
            return in_chunks(rounds, largest).await;
        }
        if is_two_shot && kind == OpKind::Broadcast {
            scatter_all_gather(rounds).await?;
        } else {
            rounds.stream(sent, received).await?;
        }
        copy(sent(me).ptr, received(me));
    }
    Ok(())
}

/// Runs the first round of a large, fixed-count call that does not reduce. Returns whether some
/// rank receives into the memory that it sends from.
async fn any_overwrites(rounds: &mut PairwiseRounds<'_>) -> Result<bool> {
    let op = rounds.op;
    let mut own = [u8::from(op.signature.kind == OpKind::AllToAll && op.input.overlaps(op.output))];
    let (overwrites, own) = (own[0] != 0, span_of(&mut own));
    // SAFETY: the byte outlives the round, in which every peer's byte lands in its scratch buffer.
    unsafe {
        rounds.exchange(|_| own).await?;
        Ok(overwrites || rounds.comm.peers().any(|peer| rounds.scratch(peer).ptr.read() != 0))
    }
}

/// Exchanges and compares the ranks' counts. Returns the most bytes that go from one rank to
/// another.
async fn compare_counts(rounds: &mut PairwiseRounds<'_>) -> Result<usize> {
    let (comm, op) = (rounds.comm, rounds.op);
    let (sends, length) = (op.send_counts.len(), op.send_counts.len() + op.recv_counts.len());
    // SAFETY: a scratch buffer is aligned and has room for both lists. A peer that made the same
    // kind of call has sent the same layout, and the buffers are not written again before the next
    // round.
    let largest = unsafe {
        let own = std::slice::from_raw_parts_mut(rounds.scratch(comm.rank).ptr.cast(), length);
        own[..sends].copy_from_slice(op.send_counts);
        own[sends..].copy_from_slice(op.recv_counts);
        let own = span_of(own);
        rounds.exchange(|_| own).await?;
        agreement::largest_part(comm, rounds.call, |rank| {
            std::slice::from_raw_parts(rounds.scratch(rank).ptr.cast(), length).split_at(sends)
        })
    };
    match largest? {
        Some(largest) => Ok(largest),
        None => Err(Box::pin(rounds.mismatch()).await),
    }
}

/// Each rank sends each peer a chunk of that peer's data, then copies or reduces what it has
/// received.
async unsafe fn in_chunks(rounds: &mut PairwiseRounds<'_>, largest: usize) -> Result<()> {
    let (comm, op, piece) = (rounds.comm, rounds.op, rounds.capacity);
    let me = comm.rank;
    for offset in (0..largest.max(1)).step_by(piece) {
        let sent = |to| op.input.part(window(op.sent_to(me, to), offset, piece));
        let received = |from| op.output.part(window(op.received_from(me, from), offset, piece));
        // SAFETY: the windows are within the call's buffers, and fit the scratch buffers. In place,
        // what is overwritten has been sent, or is this rank's own operand.
        unsafe {
            rounds.exchange(sent).await?;
            if op.signature.reduce.is_some() {
                rounds.reduce(sent(me), received(me));
            } else {
                comm.peers().for_each(|peer| copy(rounds.scratch(peer).ptr, received(peer)));
                copy(sent(me).ptr, received(me));
            }
        }
    }
    Ok(())
}

/// Each rank reduces one share of every chunk, and sends the result to the ranks that want it.
async unsafe fn two_shot_reduce(rounds: &mut PairwiseRounds<'_>) -> Result<()> {
    let (comm, op) = (rounds.comm, rounds.op);
    let (me, bytes) = (comm.rank, op.input.bytes);
    let share = bytes.div_ceil(comm.world).next_multiple_of(8).min(rounds.capacity);
    let wants = |rank| op.signature.kind == OpKind::AllReduce || op.signature.root == rank;
    for start in (0..bytes).step_by(share * comm.world) {
        let share_of = |rank| window(0..bytes, start + rank * share, share);
        let result = match wants(me) {
            true => op.output.part(share_of(me)),
            false => rounds.scratch(me).part(0..share_of(me).len()),
        };
        // SAFETY: the shares are within the call's buffers, and fit the scratch buffers. In place,
        // a share is overwritten only after it has been sent or reduced.
        unsafe {
            rounds.exchange(|peer| op.input.part(share_of(peer))).await?;
            rounds.reduce(op.input.part(share_of(me)), result);
            let sent = |peer| if wants(peer) { result } else { Span::EMPTY };
            let received =
                |peer| if wants(me) { op.output.part(share_of(peer)) } else { Span::EMPTY };
            rounds.stream(sent, received).await?;
        }
    }
    Ok(())
}

/// Runs a broadcast. The root sends each peer a share and the peers pass theirs on, so no rank
/// sends more than the size of the data.
async unsafe fn scatter_all_gather(rounds: &mut PairwiseRounds<'_>) -> Result<()> {
    let (comm, op) = (rounds.comm, rounds.op);
    let (me, root, bytes) = (comm.rank, op.signature.root, op.output.bytes);
    let share = bytes.div_ceil(comm.world - 1);
    let share_of = |rank| match rank == root {
        true => 0..0,
        false => window(0..bytes, (rank - usize::from(rank > root)) * share, share),
    };
    let (own, nothing) = (op.output.part(share_of(me)), |_| Span::EMPTY);
    // SAFETY: the shares are within the call's buffers, and do not overlap.
    unsafe {
        if me == root {
            return rounds.stream(|peer| op.input.part(share_of(peer)), nothing).await;
        }
        rounds.stream(nothing, |peer| if peer == root { own } else { Span::EMPTY }).await?;
        let sent = |peer| if peer == root { Span::EMPTY } else { own };
        rounds.stream(sent, |peer| op.output.part(share_of(peer))).await
    }
}
