//! The reduction loops compiled for AVX2 and for AVX-512.

use std::arch::x86_64::*;

use ccl_core::scalar::Reducible;
use ccl_core::{Norm, ReduceOp, Span};
use half::f16;

use super::{
    Factors, Isa, Refill, RowWork, StripCopy, Vectorized, blocks, norm, reduce_all, rows,
    strip_copy,
};

macro_rules! instruction_set {
    ($name:ident: $($feature:tt),*; $width:literal wide, $widen:ident, $narrow:ident) => {
        pub(super) struct $name;

        impl $name {
            pub fn is_present() -> bool {
                $(is_x86_feature_detected!($feature))&&*
            }
        }

        impl Isa for $name {
            $(#[target_feature(enable = $feature)])*
            unsafe fn kernel<T: Vectorized, const OP: usize, const N: usize>(
                operands: &[*const u8],
                to: Span,
                refill: &Refill,
                _: Factors,
            ) {
                // SAFETY: the caller's contract.
                unsafe { reduce_all::<Self, T, OP, N>(operands, to, refill) }
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn blocks<T: Vectorized, const N: usize, const IS_PREMUL: bool>(
                operands: &[*const u8],
                to: Span,
                refill: &Refill,
                factors: Factors,
                op: ReduceOp,
            ) {
                // SAFETY: the caller's contract.
                unsafe { blocks::reduce::<Self, T, N, IS_PREMUL>(operands, to, refill, factors, op) }
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn copy_and_refill(first: StripCopy, refill: &Refill, own: StripCopy) {
                // SAFETY: the caller's contract.
                unsafe { strip_copy::copy_and_refill(first, *refill, own) }
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn normalize<T: Vectorized + Reducible<Wide = f32>>(sums: Span, norm: &Norm) {
                // SAFETY: the caller's contract.
                unsafe { norm::rows::<Self, T>(sums, norm) }
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn row<T: Vectorized + Reducible<Wide = f32>>(hidden: usize, work: RowWork) {
                // SAFETY: the caller's contract.
                unsafe { rows::work_on::<Self, T>(hidden, work) }
            }

            #[inline(always)]
            unsafe fn widen_f16<const N: usize>(block: [f16; N]) -> [f32; N] {
                let mut wide = [0.0; N];
                for i in 0..N / $width {
                    let from = bytemuck::cast(block.as_chunks::<$width>().0[i]);
                    // SAFETY: the caller has the instruction set.
                    wide.as_chunks_mut::<$width>().0[i] = bytemuck::cast(unsafe { $widen(from) });
                }
                wide
            }

            #[inline(always)]
            unsafe fn narrow_f16<const N: usize>(wide: [f32; N]) -> [f16; N] {
                let mut block = [f16::ZERO; N];
                for i in 0..N / $width {
                    let from = bytemuck::cast(wide.as_chunks::<$width>().0[i]);
                    // SAFETY: the caller has the instruction set.
                    let narrowed = unsafe { $narrow::<_MM_FROUND_TO_NEAREST_INT>(from) };
                    block.as_chunks_mut::<$width>().0[i] = bytemuck::cast(narrowed);
                }
                block
            }
        }
    };
}

instruction_set!(Avx2: "avx2", "f16c"; 8 wide, _mm256_cvtph_ps, _mm256_cvtps_ph);
instruction_set!(Avx512: "avx512f", "avx512bw", "avx512dq", "avx512vl"; 16 wide, _mm512_cvtph_ps, _mm512_cvtps_ph);
