//! The casts between tokens and FP8 with a scale for each group of values.

use ccl_core::fp8::GROUP;
use ccl_core::steps::{Kind, Shape};
use ccl_core::{DType, Result};

use super::arguments::{Argument, FLOATS, MAX_HIDDEN, check_range, run_step, step};
use crate::device::{AsBuffer, AsBufferMut, Stream};

/// Returns how many scales a token of `hidden` values has: one for each 128, and one for the rest.
pub const fn scales_per_token(hidden: usize) -> usize {
    hidden.div_ceil(GROUP)
}

/// Casts tokens of `hidden` f32, f16 or bf16 values to as many [`F8E4M3`](super::F8E4M3) codes, and
/// [`scales_per_token`] f32 scales each.
///
/// Let `m` be a group's largest finite magnitude, or 2⁻⁶⁴ if that is more. A code is the value
/// times `448 / m`, rounded to nearest even, and the scale is `m / 448`. An infinity saturates, and
/// any NaN becomes `0x7f`.
///
/// ```
/// use ccl::moe::{F8E4M3, from_fp8, to_fp8};
///
/// let stream = ccl::Device::open("cpu")?.new_stream()?;
/// let (mut codes, mut scales, mut back) = ([F8E4M3::default(); 2], [0.0f32], [0.0f32; 2]);
/// to_fp8(&stream, &[896.0f32, 2.1], 2, &mut codes, &mut scales)?;
/// from_fp8(&stream, &codes, &scales, 2, &mut back)?;
/// assert_eq!((scales, back), ([2.0], [896.0, 2.0]));
/// # Ok::<(), ccl::Error>(())
/// ```
pub fn to_fp8(
    stream: &Stream,
    tokens: &(impl AsBuffer + ?Sized),
    hidden: usize,
    codes: &mut (impl AsBufferMut + ?Sized),
    scales: &mut (impl AsBufferMut + ?Sized),
) -> Result<()> {
    let codes = Argument::output("buffer of codes", codes.as_raw_mut());
    let scales = Argument::output("buffer of scales", scales.as_raw_mut());
    convert(stream, Kind::Cast, hidden, [Argument::input("input", tokens.as_raw()), codes, scales])
        .map_err(|error| error.context("to_fp8"))
}

/// Undoes [`to_fp8`]: each value is its code times its scale, in f32, rounded to the output's dtype.
pub fn from_fp8(
    stream: &Stream,
    codes: &(impl AsBuffer + ?Sized),
    scales: &(impl AsBuffer + ?Sized),
    hidden: usize,
    tokens: &mut (impl AsBufferMut + ?Sized),
) -> Result<()> {
    let codes = Argument::input("buffer of codes", codes.as_raw());
    let scales = Argument::input("buffer of scales", scales.as_raw());
    let tokens = Argument::output("output", tokens.as_raw_mut());
    convert(stream, Kind::CastBack, hidden, [tokens, codes, scales])
        .map_err(|error| error.context("from_fp8"))
}

fn convert(stream: &Stream, kind: Kind, hidden: usize, arguments: [Argument; 3]) -> Result<()> {
    let ([rows, codes, scales], mut shape) = (arguments, Shape::default());
    shape.hidden = check_range("the hidden size", hidden, 1..=MAX_HIDDEN)?;
    let tokens = rows.tokens(hidden, FLOATS)?;
    codes.require(tokens, hidden, &[DType::F8E4M3])?;
    scales.require(tokens, scales_per_token(hidden), &[DType::F32])?;
    let step = step(kind, rows.buffer.dtype(), Shape { tokens: tokens as u32, ..shape });
    // SAFETY: the arguments were checked, and are in the step's order.
    unsafe {
        run_step(stream, step, if kind == Kind::Cast { arguments } else { [codes, scales, rows] })
    }
}
