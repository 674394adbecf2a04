//! The numeric contract, one element at a time, and the values that ranks start with. It shares no
//! code with `ccl`. An element is its bits, in the low end of a `u64`.

use ccl::DType::{self, *};
use ccl::ReduceOp::{self, *};
use ccl::{bf16, f16};

use super::fp8::Fp8;

/// Whether the contract defines `op` for `dtype`.
pub fn is_defined(dtype: DType, op: ReduceOp) -> bool {
    match op {
        BitAnd | BitOr | BitXor => !is_float(dtype),
        Avg | PreMulSum => dtype != Bool,
        _ => true,
    }
}

/// Element `index` of the input of `rank`. Integers and FP8 take any bits. Floats have either sign,
/// a magnitude from 0.5 to 2 and a full mantissa, so that the order of a sum shows.
#[inline]
pub fn sample(dtype: DType, seed: u64, rank: usize, index: usize) -> u64 {
    let mut x = (seed ^ (rank as u64) << 48).wrapping_add(index as u64 + 1);
    for _ in 0..2 {
        x = x.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        x ^= x >> 32;
    }
    match dtype {
        F16 => x & 0x87ff | 0x3800,
        BF16 => x & 0x80ff | 0x3f00,
        F32 => x & 0x80ff_ffff | 0x3f00_0000,
        F64 => x & 0x801f_ffff_ffff_ffff | 0x3fe0_0000_0000_0000,
        // Rarely and mostly true by turns, or many ranks' OR and AND would hardly vary.
        Bool => u64::from(x % 8 < [1, 4, 7][index % 3]),
        _ => x >> unused_bits(dtype),
    }
}

/// The ordered reduction of each rank's element, by an operator that has no factors.
#[inline]
pub fn reduce(dtype: DType, op: ReduceOp, elements: &[u64]) -> u64 {
    reduce_with(dtype, op, elements, &[])
}

/// The ordered reduction of each rank's element. A pre-multiplied sum has each rank's factor in
/// `factors`: an element for an integer dtype, and otherwise the bits of an f64.
#[inline]
pub fn reduce_with(dtype: DType, op: ReduceOp, elements: &[u64], factors: &[u64]) -> u64 {
    if is_float(dtype) {
        return encode(dtype, reduce_floats(dtype, op, elements, factors));
    }
    let (unused, signed) = (unused_bits(dtype), matches!(dtype, I8 | I32 | I64));
    let number = |bits: u64| match signed {
        true => i128::from((bits << unused) as i64 >> unused),
        false => i128::from(bits << unused >> unused),
    };
    let all = elements.iter().copied();
    let result = match (dtype, op) {
        (_, BitAnd) => all.fold(u64::MAX, |a, b| a & b),
        (_, BitOr) => all.fold(0, |a, b| a | b),
        (_, BitXor) => all.fold(0, |a, b| a ^ b),
        (_, PreMulSum) => {
            all.zip(factors).map(|(x, &factor)| x.wrapping_mul(factor)).fold(0, u64::wrapping_add)
        }
        (Bool, Sum | Max) => u64::from(elements.contains(&1)),
        (Bool, _) => u64::from(!elements.contains(&0)),
        (_, Sum) => all.fold(0, u64::wrapping_add),
        (_, Prod) => all.fold(1, u64::wrapping_mul),
        (_, Min) => all.map(number).fold(i128::MAX, i128::min) as u64,
        (_, Max) => all.map(number).fold(i128::MIN, i128::max) as u64,
        _ => (number(all.fold(0, u64::wrapping_add)) / elements.len() as i128) as u64,
    };
    result << unused >> unused
}

/// Whether a vendor may give `got` for the reduction of `elements`. Sums, averages and products of
/// floats other than FP8 may be off by (ranks + 1) × ε × the same reduction of the magnitudes; nothing
/// else may.
pub fn is_within_tolerance(
    dtype: DType,
    op: ReduceOp,
    elements: &[u64],
    factors: &[u64],
    got: u64,
) -> bool {
    if !matches!(dtype, F16 | BF16 | F32 | F64) || matches!(op, Min | Max) {
        return got == reduce_with(dtype, op, elements, factors);
    }
    let epsilon = decode(dtype, encode(dtype, 1.0) + 1) - 1.0;
    let magnitudes = |dtype, all: &[u64]| -> Vec<_> {
        all.iter().map(|&x| decode(dtype, x).abs().to_bits()).collect()
    };
    let size = reduce_floats(F64, op, &magnitudes(dtype, elements), &magnitudes(F64, factors));
    let bound = (elements.len() + 1) as f64 * epsilon * size;
    (decode(dtype, got) - reduce_floats(dtype, op, elements, factors)).abs() <= bound
}

/// Whether it is a float type, FP8 included.
#[inline]
pub fn is_float(dtype: DType) -> bool {
    matches!(dtype, F16 | BF16 | F32 | F64) || Fp8::of(dtype).is_some()
}

/// Whether `bits` are a NaN of `dtype`.
pub fn is_nan(dtype: DType, bits: u64) -> bool {
    is_float(dtype) && decode(dtype, bits).is_nan()
}

/// The value of a float's bits.
#[inline]
pub fn decode(dtype: DType, bits: u64) -> f64 {
    match dtype {
        F16 => f16::from_bits(bits as u16).to_f64_const(),
        BF16 => bf16::from_bits(bits as u16).to_f32().into(),
        F32 => f32::from_bits(bits as u32).into(),
        _ => Fp8::of(dtype).map_or(f64::from_bits(bits), |format| format.decode(bits)),
    }
}

/// The bits of a float, rounded by way of f32 unless it is an f64.
#[inline]
pub fn encode(dtype: DType, value: f64) -> u64 {
    match dtype {
        F16 => f16::from_f32_const(value as f32).to_bits().into(),
        BF16 => bf16::from_f32(value as f32).to_bits().into(),
        F32 => (value as f32).to_bits().into(),
        _ => Fp8::of(dtype).map_or(value.to_bits(), |format| format.encode((value as f32).into())),
    }
}

#[inline]
fn reduce_floats(dtype: DType, op: ReduceOp, elements: &[u64], factors: &[u64]) -> f64 {
    // An f64 has over twice the digits of an f32, so rounding its result gives f32 arithmetic.
    let round = |x: f64| if dtype == F64 { x } else { f64::from(x as f32) };
    let term = |rank: usize| match op {
        PreMulSum => round(decode(dtype, elements[rank]) * round(f64::from_bits(factors[rank]))),
        _ => decode(dtype, elements[rank]),
    };
    let mut total = term(0);
    for next in (1..elements.len()).map(term) {
        total = match op {
            Sum | Avg | PreMulSum => round(total + next),
            Prod => round(total * next),
            _ if total.is_nan() || next.is_nan() => f64::NAN,
            Min => std::cmp::min_by(total, next, f64::total_cmp),
            _ => std::cmp::max_by(total, next, f64::total_cmp),
        };
    }
    if op == Avg { round(total / elements.len() as f64) } else { total }
}

#[inline]
fn unused_bits(dtype: DType) -> usize {
    64 - 8 * dtype.size()
}
