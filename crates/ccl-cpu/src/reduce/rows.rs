//! Vectorised work on one token's row: the FP8 cast, the cast back, and the weighted sum of
//! experts' rows.

use std::array::from_fn;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use ccl_core::fp8::{self, F8E4M3, GROUP};
use ccl_core::scalar::Reducible;

use super::{Isa, Vectorized};

/// The work to do on a row. Each pointer is to an aligned row, or to its scales, and none overlaps
/// an output.
#[derive(Clone, Copy)]
pub(crate) enum RowWork<'a> {
    Cast {
        row: *const u8,
        codes: *mut u8,
        scales: *mut f32,
    },
    CastBack {
        codes: *const u8,
        scales: *const f32,
        row: *mut u8,
    },
    /// Adds each term in order, starting from +0. Products and sums round to f32.
    Sum {
        terms: &'a [Term],
        row: *mut u8,
    },
}

/// A row, and what it is multiplied by.
pub(crate) type Term = (*const u8, f32);

/// How many values are summed at a time.
const BLOCK: usize = 64;

/// Does `work` on a row of `hidden` values.
///
/// # Safety
///
/// The processor has the instruction set, and the memory is as `work` describes and free for use.
#[inline(always)]
pub(super) unsafe fn work_on<I: Isa, T: Vectorized + Reducible<Wide = f32>>(
    hidden: usize,
    work: RowWork,
) {
    // SAFETY: the caller's contract.
    unsafe {
        match work {
            RowWork::Cast { row, codes, scales } => {
                let groups = from_raw_parts(row.cast::<T>(), hidden).chunks(GROUP);
                let destinations = from_raw_parts_mut(codes.cast(), hidden).chunks_mut(GROUP);
                for (index, (group, place)) in groups.zip(destinations).enumerate() {
                    let (codes, scale) = fp8::cast(&load::<I, T, GROUP>(group));
                    store(codes, place);
                    scales.add(index).write(scale);
                }
            }
            RowWork::CastBack { codes, scales, row } => {
                let groups = from_raw_parts(codes.cast::<F8E4M3>(), hidden).chunks(GROUP);
                let destinations = from_raw_parts_mut(row.cast(), hidden).chunks_mut(GROUP);
                for (index, (group, place)) in groups.zip(destinations).enumerate() {
                    let (codes, scale) = (padded::<_, GROUP>(group), scales.add(index).read());
                    let mut values = [0.0; GROUP];
                    for i in 0..GROUP {
                        values[i] = codes[i].to_f32() * scale;
                    }
                    store(T::narrow_block::<I, GROUP>(values), place);
                }
            }
            RowWork::Sum { terms, row } => {
                let destinations = from_raw_parts_mut(row.cast(), hidden).chunks_mut(BLOCK);
                for (index, place) in destinations.enumerate() {
                    let mut total = [0.0; BLOCK];
                    for &(row, weight) in terms {
                        let block = from_raw_parts(row.cast::<T>().add(index * BLOCK), place.len());
                        let values = load::<I, T, BLOCK>(block);
                        for i in 0..BLOCK {
                            total[i] += values[i] * weight;
                        }
                    }
                    store(T::narrow_block::<I, BLOCK>(total), place);
                }
            }
        }
    }
}

/// Widens up to a block, padded with zeros.
#[inline(always)]
pub(super) unsafe fn load<I: Isa, T: Vectorized + Reducible<Wide = f32>, const N: usize>(
    from: &[T],
) -> [f32; N] {
    // SAFETY: the caller has the instruction set.
    unsafe { T::widen_block::<I, N>(padded(from)) }
}

/// Writes as much of a block as there is room for.
#[inline(always)]
pub(super) fn store<T: Copy, const N: usize>(block: [T; N], to: &mut [T]) {
    match to.first_chunk_mut() {
        Some(whole) => *whole = block,
        None => to.copy_from_slice(&block[..to.len()]),
    }
}

#[inline(always)]
fn padded<T: Copy + Default, const N: usize>(from: &[T]) -> [T; N] {
    match from.first_chunk() {
        Some(block) => *block,
        None => from_fn(|i| from.get(i).copied().unwrap_or_default()),
    }
}
