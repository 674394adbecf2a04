//! Data types and reductions. Floats are reduced from the last rank to the first and rounded at
//! every step, so a caller that counts on the vendor's order or precision gets other bits.

use half::{bf16, f16};

use super::*;

pub fn width(dtype: i32) -> Result<usize> {
    const WIDTHS: [usize; 12] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1];
    let width = WIDTHS.get(dtype as usize).copied();
    width.ok_or(Failure::Misuse(INVALID_ARGUMENT, "unknown data type"))
}

pub fn check(dtype: i32, reduction: i32) -> Result {
    require((SUM..=AVG).contains(&reduction), INVALID_ARGUMENT, "unknown reduction")?;
    require(dtype < 10, INVALID_ARGUMENT, "FP8 reductions differ from one GPU to the next")
}

/// Combines what each rank sent.
pub fn reduce(dtype: i32, reduction: i32, parts: &[Vec<u8>]) -> Vec<u8> {
    let ranks = parts.len();
    macro_rules! reduce_as {
        ($type:ty, $add:expr, $multiply:expr, $average:expr) => {{
            let combine: fn($type, $type) -> $type = match reduction {
                PROD => $multiply,
                MAX => <$type>::max,
                MIN => <$type>::min,
                _ => $add,
            };
            let finish = |total: $type| if reduction == AVG { $average(total) } else { total };
            reduce_in_reverse(parts, <$type>::from_ne_bytes, combine, |total| {
                finish(total).to_ne_bytes()
            })
        }};
    }
    macro_rules! integer {
        ($type:ty) => {
            reduce_as!($type, <$type>::wrapping_add, <$type>::wrapping_mul, |total| {
                (i128::from(total) / ranks as i128) as $type
            })
        };
    }
    macro_rules! float {
        ($type:ty, $from_f64:expr) => {
            reduce_as!($type, |a, b| a + b, |a, b| a * b, |total| total
                * $from_f64(1.0 / ranks as f64))
        };
    }
    match dtype {
        0 => integer!(i8),
        1 => integer!(u8),
        2 => integer!(i32),
        3 => integer!(u32),
        4 => integer!(i64),
        5 => integer!(u64),
        6 => float!(f16, f16::from_f64),
        7 => float!(f32, |x| x as f32),
        8 => float!(f64, f64::from),
        _ => float!(bf16, bf16::from_f64),
    }
}

pub const SUM: i32 = 0;
pub const PROD: i32 = 1;
const MAX: i32 = 2;
const MIN: i32 = 3;
const AVG: i32 = 4;

fn reduce_in_reverse<T, const WIDTH: usize>(
    parts: &[Vec<u8>],
    load: impl Fn([u8; WIDTH]) -> T,
    combine: fn(T, T) -> T,
    store: impl Fn(T) -> [u8; WIDTH],
) -> Vec<u8> {
    let element = |index: usize| {
        let terms = parts.iter().rev().map(|part| load(part.as_chunks().0[index]));
        store(terms.reduce(combine).unwrap())
    };
    (0..parts[0].len() / WIDTH).map(element).collect::<Vec<_>>().into_flattened()
}
