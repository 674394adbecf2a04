//! The FP8 encodings, worked out from their definitions in f64 arithmetic.

use ccl::DType;

/// One of the four encodings.
#[derive(Clone, Copy)]
pub(super) struct Fp8 {
    mantissa: i32,
    bias: i32,
    /// The code of the largest finite number.
    largest: u64,
    infinity: Option<u64>,
    /// Whether the code of −0 is the NaN.
    is_fnuz: bool,
}

impl Fp8 {
    #[inline]
    pub fn of(dtype: DType) -> Option<Self> {
        let (mantissa, bias, largest, infinity, is_fnuz) = match dtype {
            DType::F8E4M3 => (3, 7, 0x7e, None, false),
            DType::F8E5M2 => (2, 15, 0x7b, Some(0x7c), false),
            DType::F8E4M3Fnuz => (3, 8, 0x7f, None, true),
            DType::F8E5M2Fnuz => (2, 16, 0x7f, None, true),
            _ => return None,
        };
        Some(Self { mantissa, bias, largest, infinity, is_fnuz })
    }

    pub fn decode(self, bits: u64) -> f64 {
        let (sign, code) = (if bits & 0x80 == 0 { 1.0 } else { -1.0 }, bits & 0x7f);
        if Some(code) == self.infinity {
            return sign * f64::INFINITY;
        } else if code > self.largest || self.is_fnuz && bits == 0x80 {
            return f64::NAN;
        }
        let (exponent, fraction) = (code as i32 >> self.mantissa, code % (1 << self.mantissa));
        let steps = fraction + if exponent == 0 { 0 } else { 1 << self.mantissa };
        sign * steps as f64 * self.step(exponent.max(1))
    }

    /// Rounds to nearest even, and saturates.
    pub fn encode(self, value: f64) -> u64 {
        if value.is_nan() {
            return if self.is_fnuz { 0x80 } else { 0x7f };
        }
        let size = value.abs().min(self.decode(self.largest));
        let exponent = ((size.to_bits() >> 52) as i32 - 1023 + self.bias).max(1);
        let steps = (size / self.step(exponent)).round_ties_even() as u64;
        let finite = ((exponent as u64 - 1) << self.mantissa) + steps;
        let code = self.infinity.filter(|_| value.is_infinite()).unwrap_or(finite);
        if value.is_sign_positive() || self.is_fnuz && code == 0 { code } else { code | 0x80 }
    }

    /// The distance between the numbers that have this exponent field.
    fn step(self, exponent: i32) -> f64 {
        2.0f64.powi(exponent - self.bias - self.mantissa)
    }
}
