//! The reductions whose arithmetic takes longer than their reads: pre-multiplied sums, and FP8.
//!
//! They share one loop, which pads the last block and chooses the operator for each block. That keeps
//! their code a fraction of the size that a kernel for each operator would have.

use ccl_core::scalar::Accumulator;
use ccl_core::{ReduceOp, Span};

use super::strip_copy::{STRIP, prefetch_ahead, prefetch_write};
use super::{Factors, Isa, Kernel, Refill, Vectorized};

/// Returns the kernel for `op` on the FP8 type `T`.
pub(super) fn select<I: Isa, T: Vectorized>(op: ReduceOp) -> Kernel {
    match op {
        ReduceOp::Sum => fp8::<I, T, { ReduceOp::Sum as usize }>,
        ReduceOp::Prod => fp8::<I, T, { ReduceOp::Prod as usize }>,
        ReduceOp::Min => fp8::<I, T, { ReduceOp::Min as usize }>,
        ReduceOp::Max => fp8::<I, T, { ReduceOp::Max as usize }>,
        ReduceOp::Avg => fp8::<I, T, { ReduceOp::Avg as usize }>,
        ReduceOp::PreMulSum => premul_sum::<I, T, 64>,
        _ => unreachable!("{op} on FP8 is refused before it gets here"),
    }
}

/// The kernel of a pre-multiplied sum, which also takes a single operand.
pub(super) unsafe fn premul_sum<I: Isa, T: Vectorized, const N: usize>(
    operands: &[*const u8],
    to: Span,
    refill: &Refill,
    factors: Factors,
) {
    // SAFETY: the caller's contract.
    unsafe { I::blocks::<T, N, true>(operands, to, refill, factors, ReduceOp::PreMulSum) }
}

unsafe fn fp8<I: Isa, T: Vectorized, const OP: usize>(
    operands: &[*const u8],
    to: Span,
    refill: &Refill,
    factors: Factors,
) {
    // SAFETY: the caller's contract.
    unsafe { I::blocks::<T, 64, false>(operands, to, refill, factors, ReduceOp::ALL[OP]) }
}

/// Reduces in blocks of `N` elements. It reads a block of every operand before it writes that block.
///
/// # Safety
///
/// As for [`Operands::reduce`](super::Operands::reduce), and the processor has the instruction set.
#[inline(always)]
pub(super) unsafe fn reduce<I: Isa, T: Vectorized, const N: usize, const IS_PREMUL: bool>(
    operands: &[*const u8],
    to: Span,
    refill: &Refill,
    factors: Factors,
    op: ReduceOp,
) {
    let (refill, block) = (*refill, size_of::<[T; N]>());
    const { assert!(STRIP.is_multiple_of(size_of::<[T; N]>())) };
    let op = if IS_PREMUL { ReduceOp::PreMulSum } else { op };
    // SAFETY: there is a factor for each operand.
    let factors = unsafe { std::slice::from_raw_parts(factors, operands.len()) };
    let mut padded = [T::default(); N];
    let padded = padded.as_mut_ptr().cast::<u8>();
    refill.prefetch_start();
    for at in (0..to.bytes).step_by(block) {
        let bytes = block.min(to.bytes - at);
        let factor = |rank: usize| IS_PREMUL.then(|| T::Wide::from_factor(factors[rank]));
        // SAFETY: the caller vouches for `bytes` at `at`, and `padded` has room for a block. A strip is
        // refilled once its last block has been written.
        unsafe {
            let mut total = term::<I, T, N>(operands[0].add(at), bytes, padded, factor(0));
            for (rank, operand) in operands.iter().enumerate().skip(1) {
                let next = term::<I, T, N>(operand.add(at), bytes, padded, factor(rank));
                match op {
                    ReduceOp::Prod => combine(&mut total, ReduceOp::Prod, &next),
                    ReduceOp::Min => combine(&mut total, ReduceOp::Min, &next),
                    ReduceOp::Max => combine(&mut total, ReduceOp::Max, &next),
                    _ => combine(&mut total, ReduceOp::Sum, &next),
                }
            }
            if op == ReduceOp::Avg {
                for value in &mut total {
                    *value = value.divide(operands.len());
                }
            }
            let place = if bytes == block { to.ptr.add(at) } else { padded };
            place.cast::<[T; N]>().write_unaligned(T::narrow_unordered::<I, N>(total));
            if bytes < block {
                to.ptr.add(at).copy_from_nonoverlapping(padded, bytes);
            } else if (at + block).is_multiple_of(STRIP) {
                prefetch_ahead(to, at + block, prefetch_write);
                refill.copy_strip(at + block - STRIP);
            }
        }
    }
    // SAFETY: every operand has been read.
    unsafe { refill.finish(to.bytes / STRIP * STRIP) };
}

/// Widens the block at `from`, and multiplies it by the `factor`, if any. If it has only so many `bytes`,
/// it is first copied to `padded`.
#[inline(always)]
unsafe fn term<I: Isa, T: Vectorized, const N: usize>(
    mut from: *const u8,
    bytes: usize,
    padded: *mut u8,
    factor: Option<T::Wide>,
) -> [T::Wide; N] {
    // SAFETY: the caller vouches for the instruction set, for `bytes` at `from`, and for a block at
    // `padded`.
    let mut wide = unsafe {
        if bytes < size_of::<[T; N]>() {
            padded.copy_from_nonoverlapping(from, bytes);
            from = padded;
        }
        T::widen_unordered::<I, N>(from.cast::<[T; N]>().read_unaligned())
    };
    if let Some(factor) = factor {
        combine(&mut wide, ReduceOp::Prod, &[factor; N]);
    }
    wide
}

#[inline(always)]
fn combine<A: Accumulator, const N: usize>(total: &mut [A; N], op: ReduceOp, next: &[A; N]) {
    for i in 0..N {
        total[i] = total[i].combine(op, next[i]);
    }
}
