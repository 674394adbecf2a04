//! Collectives, and the choice between their algorithms.
//!
//! | Ranks | Message | Algorithm |
//! |---|---|---|
//! | one host | small | one round: the data travels in the slots, beside the header |
//! | one host | a large all-reduce in our own memory | [`joint`]: each rank folds a share into every output |
//! | one host | large, in peers' reach | [`direct`]: each rank reads what it needs where it lies |
//! | one host | large otherwise | [`staged`]: chunks travel through the slots |
//! | several hosts | any | [`pairwise`]: each rank has a pipe to every other |
//!
//! Each element is folded once, in rank order, so the choice never changes the result.

mod agreement;
mod direct;
mod frames;
mod joint;
mod opening;
mod pairwise;
mod reach;
mod rounds;
mod staged;

use std::cell::UnsafeCell;
use std::ops::Range;

use ccl_core::{Call, Op, OpKind, Result, Span};

use frames::{Frames, Mailboxes};
use opening::Access;
pub(crate) use reach::{Beacon, Reach};
use rounds::{Rounds, Sequence};
use staged::Staging;

use crate::comm::Comm;
use crate::wait::Waiter;

/// What a rank keeps from one collective to the next.
pub(crate) struct Engine(UnsafeCell<State>);

enum State {
    OneHost(Sequence),
    SeveralHosts(Mailboxes),
}

// SAFETY: only `run` looks inside, and its callers order one run after another.
unsafe impl Sync for Engine {}

impl Engine {
    pub fn new(rank: usize, world: usize, one_host: bool) -> Self {
        Self(UnsafeCell::new(match one_host {
            true => State::OneHost(Sequence::new(rank, world)),
            false => State::SeveralHosts(Mailboxes::new(world)),
        }))
    }
}

/// A reduction takes one round, in which each rank folds everything, until that is this many bytes.
const FOLD_ALL_UP_TO: usize = 16 << 10;
/// The same when a round is a turn of the scheduler.
const FOLD_ALL_UP_TO_CROWDED: usize = 32 << 10;

/// # Safety
///
/// The call is valid, the communicator's last collective has ended, and the call's memory may be
/// used until this one does. If it ends in an error, or is dropped, the caller fails the
/// communicator and calls [`take_back`] before that memory is used for anything else.
#[inline]
pub(crate) async unsafe fn run(comm: &Comm, waiter: &Waiter, call: &Call<'_>) -> Result<()> {
    // SAFETY: the caller's contract. Once the call has ended, no peer reads its output.
    unsafe {
        communicate(comm, waiter, call).await?;
        if let Some(norm) = &call.op.norm {
            crate::reduce::normalize(call.op.signature.dtype, call.op.output, norm);
        }
    }
    Ok(())
}

/// As [`run`], for a thread that has nothing else to do.
///
/// # Safety
///
/// As for [`run`].
#[inline]
pub(crate) unsafe fn run_alone(comm: &Comm, call: &Call) -> Result<()> {
    use OpKind::*;
    // SAFETY: the caller's contract.
    unsafe {
        // Each copy keeps only what its kind needs, which halves the time of a small call.
        match call.op.signature.kind {
            _ if call.op.norm.is_some() => run_to_end(comm, call),
            AllReduce => run_as(AllReduce, comm, call),
            AllGather => run_as(AllGather, comm, call),
            ReduceScatter => run_as(ReduceScatter, comm, call),
            Broadcast => run_as(Broadcast, comm, call),
            AllToAll => run_as(AllToAll, comm, call),
            Barrier => run_as(Barrier, comm, call),
            _ => run_to_end(comm, call),
        }
    }
}

/// Ends the peers' writes to the output of `call`, if it is the one in which `comm` has failed.
///
/// # Safety
///
/// The call was given to [`run`] or was about to be, and its memory may still be used.
pub(crate) unsafe fn take_back(comm: &Comm, call: &Call) {
    // SAFETY: the caller's contract, by which no other collective runs.
    unsafe {
        if call.op.signature.kind == OpKind::AllReduce
            && let State::OneHost(sequence) = &*comm.engine.0.get()
            && sequence.lender == Some(call.seq)
        {
            joint::take_back(comm, call.op.output);
        }
    }
}

/// Runs an even call of this `kind`, without a future if it takes one round.
#[inline(always)]
unsafe fn run_as(kind: OpKind, comm: &Comm, call: &Call) -> Result<()> {
    let mut op = Op::new(call.op.signature, call.op.input, call.op.output);
    op.signature.kind = kind;
    let bytes = op.signature.count * op.signature.dtype.size();
    let staging = Staging::new(comm, &op, bytes);
    let is_one_round = comm.world > 1
        && bytes <= staging.piece
        && bytes < direct_from(comm, &op)
        && !shares_the_fold(comm, &op, bytes);
    // SAFETY: the caller's contract, by which the communicator's collectives run one after another.
    unsafe {
        match &mut *comm.engine.0.get() {
            State::OneHost(sequence) if is_one_round => {
                comm.health.check()?;
                let waiter = Waiter::default();
                let mut rounds = Rounds::new(comm, &waiter, call, sequence);
                staging.fill(&rounds, 0);
                rounds.exchange_alone()?;
                staging.drain(&mut rounds, 0);
                Ok(())
            }
            _ => run_to_end(comm, call),
        }
    }
}

#[inline(never)]
unsafe fn run_to_end(comm: &Comm, call: &Call) -> Result<()> {
    let waiter = Waiter::default();
    // SAFETY: the caller's contract.
    waiter.block_on(comm, unsafe { run(comm, &waiter, call) })
}

#[inline]
async unsafe fn communicate(comm: &Comm, waiter: &Waiter, call: &Call<'_>) -> Result<()> {
    comm.health.check()?;
    let op = &call.op;
    if comm.world == 1 {
        // SAFETY: the caller's contract. With one rank every operation is a copy, even an average.
        unsafe { copy(op.input.ptr, op.output) };
        return Ok(());
    }
    // SAFETY: a communicator's collectives run one after another.
    let mut rounds = match unsafe { &mut *comm.engine.0.get() } {
        State::OneHost(sequence) => Rounds::new(comm, waiter, call, sequence),
        State::SeveralHosts(mailboxes) => {
            // SAFETY: the caller's contract.
            return unsafe { pairwise::run(&mut Frames::new(comm, waiter, call, mailboxes)).await };
        }
    };
    let direct_from = direct_from(comm, op);
    let mut largest = op.signature.count * op.signature.dtype.size();
    let mut access = Access::None;
    let may_join = op.signature.kind == OpKind::AllReduce && joint::suits(comm, largest);
    if op.signature.kind.is_uneven() || largest >= direct_from {
        rounds.set_lending(may_join);
        (largest, access) = opening::open(&mut rounds).await?;
    }
    // SAFETY: the caller's contract.
    unsafe {
        if may_join && access == Access::Write {
            joint::all_reduce(&mut rounds).await?;
            rounds.set_lending(false);
            return Ok(());
        }
        rounds.set_lending(false);
        // For a pair, reading the peer's operands and then its sums moves as many lines as swapping slots.
        let reads_pay =
            largest >= direct_from && (comm.world > 2 || op.signature.kind != OpKind::AllReduce);
        if access >= Access::Read && reads_pay {
            direct::run(&mut rounds).await
        } else if shares_the_fold(comm, op, largest) {
            staged::reduce_then_share(&mut rounds).await
        } else {
            if comm.world == 2 && largest >= direct_from {
                // The opening has swapped the pair's slots. This gives each rank back the one that
                // is in its cache.
                rounds.exchange().await?;
            }
            Staging::new(comm, op, largest).run(&mut rounds, largest).await
        }
    }
}

/// Whether a reduction of so many `bytes` is too large for each rank to fold all of it.
#[inline]
fn shares_the_fold(comm: &Comm, op: &Op, bytes: usize) -> bool {
    let most = if comm.crowded { FOLD_ALL_UP_TO_CROWDED } else { FOLD_ALL_UP_TO };
    matches!(op.signature.kind, OpKind::AllReduce | OpKind::Reduce)
        && comm.world > 2
        && bytes * comm.world > most
}

/// From how many bytes between two ranks a direct read pays for its two extra rounds. Measured with
/// `ccl bench` at 2 and 8 ranks.
#[inline]
fn direct_from(comm: &Comm, op: &Op) -> usize {
    match op.signature.kind {
        // Staging overlaps the root's copy with the others', and only the root has an output that
        // the work of a reduction could be shared through.
        OpKind::Broadcast | OpKind::Reduce => usize::MAX,
        OpKind::AllReduce => 64 << 10,
        _ if comm.crowded => 64 << 10,
        _ => 16 << 10,
    }
}

/// Whether a rank sends each peer a different part of its input.
#[inline]
fn is_personal(op: &Op) -> bool {
    use OpKind::*;
    matches!(op.signature.kind, ReduceScatter | ReduceScatterV | Scatter | AllToAll | AllToAllV)
}

/// The `bytes` of `part` that begin `offset` into it, as far as it goes.
#[inline]
fn window(part: Range<usize>, offset: usize, bytes: usize) -> Range<usize> {
    (part.start + offset).min(part.end)..(part.start + offset + bytes).min(part.end)
}

/// Fills `to`.
///
/// # Safety
///
/// `to` may be written, and as many bytes may be read at `from`: the same bytes, or none of them.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: Span) {
    // A call of `memcpy` costs more than two moves that meet or overlap in the middle.
    let ends = |size: usize| {
        for at in [0, to.bytes - size] {
            // SAFETY: the caller's contract, for at least `size` bytes.
            unsafe { to.ptr.add(at).copy_from_nonoverlapping(from.add(at), size) };
        }
    };
    match to.bytes {
        _ if from == to.ptr => {}
        0 => {}
        4..8 => ends(4),
        8..16 => ends(8),
        16..=32 => ends(16),
        // SAFETY: the caller's contract.
        _ => unsafe { to.ptr.copy_from_nonoverlapping(from, to.bytes) },
    }
}
