//! FP8 E4M3, and the scalar definition of the cast to it with one scale for each group of values.
//!
//! The conversions use selections rather than branches, so that loops over them vectorise.

use std::fmt;

use crate::dtype::{DType, Element};

/// How many neighbouring values of a token share a scale.
pub const GROUP: usize = 128;

/// An OCP FP8 number with 4 exponent bits: PyTorch's `float8_e4m3fn`. It has no infinity.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct F8E4M3(u8);

// SAFETY: it is one byte, and every byte is a code.
unsafe impl Element for F8E4M3 {
    const DTYPE: DType = DType::F8E4M3;
}

const LARGEST: f32 = 448.0;
const NAN: u32 = 0x7f;
/// The difference between the exponent biases of f32 and E4M3, in an f32's exponent field.
const REBIAS: u32 = (127 - 7) << 23;
/// The least magnitude that a group is scaled for: 2⁻⁶⁴.
const FLOOR: f32 = 1.0 / (1u128 << 64) as f32;

impl F8E4M3 {
    /// Makes the number that has this code.
    #[inline(always)]
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// Returns the number's code.
    #[inline(always)]
    pub const fn to_bits(self) -> u8 {
        self.0
    }

    /// Rounds to nearest even. Anything beyond ±448 saturates, and any NaN becomes `0x7f`.
    #[inline(always)]
    pub fn from_f32(value: f32) -> Self {
        // An f32 of this size has the subnormals' step, 2⁻⁹, so adding it rounds to one of them.
        const CARRIER: f32 = 16384.0;
        let bits = value.to_bits();
        let magnitude = (bits & 0x7fff_ffff).min(LARGEST.to_bits());
        let subnormal =
            (f32::from_bits(magnitude) + CARRIER).to_bits().wrapping_sub(CARRIER.to_bits());
        let normal = magnitude.wrapping_sub(REBIAS).wrapping_add(0x7ffff + (magnitude >> 20 & 1));
        let code = if magnitude < REBIAS + (1 << 23) { subnormal } else { normal >> 20 };
        Self(if value.is_nan() { NAN } else { code | bits >> 24 & 0x80 } as u8)
    }

    /// Converts exactly.
    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        let (sign, magnitude) = (u32::from(self.0 & 0x80), u32::from(self.0 & 0x7f));
        let subnormal = (magnitude as f32 / 512.0).to_bits();
        let wide = if magnitude < 8 { subnormal } else { (magnitude << 20).wrapping_add(REBIAS) };
        f32::from_bits(sign << 24 | if magnitude == NAN { f32::NAN.to_bits() } else { wide })
    }
}

/// As for other floats, a NaN equals nothing, and 0 equals −0.
impl PartialEq for F8E4M3 {
    fn eq(&self, other: &Self) -> bool {
        self.to_f32() == other.to_f32()
    }
}

impl fmt::Debug for F8E4M3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_f32().fmt(f)
    }
}

/// Returns the codes and the scale of a group, whose largest finite magnitude becomes 448. A value
/// is restored as its code times the scale.
#[inline(always)]
pub fn cast(values: &[f32; GROUP]) -> ([F8E4M3; GROUP], f32) {
    let mut largest = FLOOR.to_bits() as i32;
    for value in values {
        let magnitude = value.abs().to_bits() as i32;
        let is_finite = magnitude < f32::INFINITY.to_bits() as i32;
        largest = largest.max(if is_finite { magnitude } else { 0 });
    }
    let largest = f32::from_bits(largest as u32);
    let (mut codes, factor) = ([F8E4M3(0); GROUP], LARGEST / largest);
    for i in 0..GROUP {
        codes[i] = F8E4M3::from_f32(values[i] * factor);
    }
    (codes, largest / LARGEST)
}
