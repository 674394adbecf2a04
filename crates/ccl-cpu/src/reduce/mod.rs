//! Ordered reduction at the speed of the processor's vectors.
//!
//! The loops run the scalar definition on small arrays, which the compiler turns into vectors of
//! whatever instruction set it is given. Only the conversion of f16 needs intrinsics.

mod float_mode;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::array::from_fn;
use std::sync::LazyLock;

use ccl_core::scalar::{Accumulator, Reducible, bool_op};
use ccl_core::{DType, ReduceOp, Signature, Span};
use half::{bf16, f16};

/// Where each rank's operand of the next fold is. It is kept, so that a fold allocates nothing.
pub(crate) struct Operands(Box<[*const u8]>);

// SAFETY: they are only addresses, set anew for each fold.
unsafe impl Send for Operands {}

impl Operands {
    pub fn new(ranks: usize) -> Self {
        Self(vec![std::ptr::null(); ranks].into())
    }

    #[inline]
    pub fn set(&mut self, rank: usize, operand: *const u8) {
        self.0[rank] = operand;
    }

    /// Fills `to` with the reduction of the operands, in rank order.
    ///
    /// # Safety
    ///
    /// `to` holds whole elements and may be written; as many bytes may be read at each operand,
    /// which is `to` itself or does not overlap it.
    #[inline]
    pub unsafe fn fold(&self, signature: &Signature, to: Span) {
        if let Some(op) = signature.reduce.filter(|_| to.bytes > 0) {
            // SAFETY: the caller's contract.
            unsafe { fold(signature.dtype, op, &self.0, to) };
        }
    }
}

#[inline]
unsafe fn fold(dtype: DType, op: ReduceOp, operands: &[*const u8], to: Span) {
    static BEST: LazyLock<Select> = LazyLock::new(|| instruction_sets()[0]);
    let _mode = float_mode::Standard::enter();
    // SAFETY: the processor has the instructions, and the caller vouches for the memory.
    unsafe { BEST(dtype, op)(operands, to) }
}

type Kernel = unsafe fn(&[*const u8], Span);
type Select = fn(DType, ReduceOp) -> Kernel;

/// Those that this processor has, best first.
fn instruction_sets() -> Vec<Select> {
    let mut sets = Vec::<Select>::new();
    #[cfg(target_arch = "x86_64")]
    {
        sets.extend(x86::Avx512::is_present().then_some(select::<x86::Avx512> as Select));
        sets.extend(x86::Avx2::is_present().then_some(select::<x86::Avx2> as Select));
    }
    sets.push(select::<Portable>);
    sets
}

/// An instruction set. Its functions may be called only where the processor has it.
trait Isa: Sized {
    /// [`fold_all`], compiled for it.
    unsafe fn kernel<T: Lanes, const OP: usize, const N: usize>(operands: &[*const u8], to: Span);

    #[inline(always)]
    unsafe fn widen_f16<const N: usize>(block: [f16; N]) -> [f32; N] {
        from_fn(|i| block[i].widen())
    }

    #[inline(always)]
    unsafe fn narrow_f16<const N: usize>(block: [f32; N]) -> [f16; N] {
        from_fn(|i| f16::narrow(block[i]))
    }
}

/// The target's baseline: NEON on Arm, SSE2 on x86-64.
struct Portable;

impl Isa for Portable {
    unsafe fn kernel<T: Lanes, const OP: usize, const N: usize>(operands: &[*const u8], to: Span) {
        // SAFETY: the caller's contract.
        unsafe { fold_all::<Self, T, OP, N>(operands, to) }
    }
}

/// An element type, converted a block at a time.
trait Lanes: Reducible<Wide: Default> + Default {
    #[inline(always)]
    unsafe fn widen_block<I: Isa, const N: usize>(block: [Self; N]) -> [Self::Wide; N] {
        let mut wide = [Self::Wide::default(); N];
        for i in 0..N {
            wide[i] = block[i].widen();
        }
        wide
    }

    #[inline(always)]
    unsafe fn narrow_block<I: Isa, const N: usize>(wide: [Self::Wide; N]) -> [Self; N] {
        let mut block = [Self::default(); N];
        for i in 0..N {
            block[i] = Self::narrow(wide[i]);
        }
        block
    }
}

impl Lanes for i8 {}
impl Lanes for u8 {}
impl Lanes for i32 {}
impl Lanes for u32 {}
impl Lanes for i64 {}
impl Lanes for u64 {}
impl Lanes for bf16 {}
impl Lanes for f32 {}
impl Lanes for f64 {}

impl Lanes for f16 {
    #[inline(always)]
    unsafe fn widen_block<I: Isa, const N: usize>(block: [Self; N]) -> [f32; N] {
        // SAFETY: the caller has the instruction set.
        unsafe { I::widen_f16(block) }
    }

    #[inline(always)]
    unsafe fn narrow_block<I: Isa, const N: usize>(wide: [f32; N]) -> [Self; N] {
        // SAFETY: the caller has the instruction set.
        unsafe { I::narrow_f16(wide) }
    }
}

fn select<I: Isa>(dtype: DType, op: ReduceOp) -> Kernel {
    fn with<I: Isa, T: Lanes, const N: usize>(op: ReduceOp) -> Kernel {
        let kernels = [
            I::kernel::<T, 0, N>,
            I::kernel::<T, 1, N>,
            I::kernel::<T, 2, N>,
            I::kernel::<T, 3, N>,
            I::kernel::<T, 4, N>,
        ];
        kernels[op as usize]
    }
    // A block's accumulators take 128 bytes, which leaves registers to spare on every target.
    match dtype {
        DType::I8 => with::<I, i8, 128>(op),
        DType::U8 => with::<I, u8, 128>(op),
        DType::Bool => with::<I, u8, 128>(bool_op(op)),
        DType::I32 => with::<I, i32, 32>(op),
        DType::U32 => with::<I, u32, 32>(op),
        DType::I64 => with::<I, i64, 16>(op),
        DType::U64 => with::<I, u64, 16>(op),
        DType::F16 => with::<I, f16, 32>(op),
        DType::BF16 => with::<I, bf16, 32>(op),
        DType::F32 => with::<I, f32, 32>(op),
        DType::F64 => with::<I, f64, 16>(op),
        _ => unreachable!("{dtype} is refused before it gets here"),
    }
}

/// Folds with `ReduceOp::ALL[OP]`, in blocks of `N` and then one by one.
#[inline(always)]
unsafe fn fold_all<I: Isa, T: Lanes, const OP: usize, const N: usize>(
    operands: &[*const u8],
    to: Span,
) {
    let len = to.bytes / size_of::<T>();
    let blocks = len / N * N;
    // SAFETY: every block lies within the `len` elements that the caller vouches for.
    unsafe {
        // With its length known, the loop over a pair disappears.
        if let &[a, b] = operands {
            for at in (0..blocks).step_by(N) {
                fold_block::<I, T, OP, N>(&[a, b], to.ptr, at);
            }
        } else {
            for at in (0..blocks).step_by(N) {
                fold_block::<I, T, OP, N>(operands, to.ptr, at);
            }
        }
        for at in blocks..len {
            fold_block::<Portable, T, OP, 1>(operands, to.ptr, at);
        }
    }
}

/// Reads `N` elements of every operand before it writes any.
#[inline(always)]
unsafe fn fold_block<I: Isa, T: Lanes, const OP: usize, const N: usize>(
    operands: &[*const u8],
    to: *mut u8,
    at: usize,
) {
    let (op, offset) = (const { ReduceOp::ALL[OP] }, at * size_of::<T>());
    // SAFETY: the caller vouches for the instruction set and for `N` elements at `at`.
    unsafe {
        let mut total =
            T::widen_block::<I, N>(operands[0].add(offset).cast::<[T; N]>().read_unaligned());
        for operand in &operands[1..] {
            let next =
                T::widen_block::<I, N>(operand.add(offset).cast::<[T; N]>().read_unaligned());
            for i in 0..N {
                total[i] = total[i].combine(op, next[i]);
            }
        }
        if op == ReduceOp::Avg {
            for value in &mut total {
                *value = value.divide(operands.len());
            }
        }
        to.add(offset).cast::<[T; N]>().write_unaligned(T::narrow_block::<I, N>(total));
    }
}
