//! Widens FP8 by way of f16, whose lanes are half as wide as f32's and which processors convert in one
//! instruction.

use ccl_core::fp8::{F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz};
use half::f16;

use super::{Isa, Vectorized};

const NAN: u16 = 0x7e00;

/// Implements the widening of a type whose value is `$scale` times the f16 that has the bits `$half`.
macro_rules! widen_by_f16 {
    ($type:ty, $scale:literal, |$sign:ident, $magnitude:ident| $half:expr) => {
        impl Vectorized for $type {
            #[inline(always)]
            unsafe fn widen_block<I: Isa, const N: usize>(block: [Self; N]) -> [f32; N] {
                let mut halves = [f16::ZERO; N];
                for i in 0..N {
                    let code = u16::from(block[i].to_bits());
                    let ($sign, $magnitude) = ((code & 0x80) << 8, code & 0x7f);
                    halves[i] = f16::from_bits($half);
                }
                // SAFETY: the caller has the instruction set.
                let mut wide = unsafe { I::widen_f16(halves) };
                for value in &mut wide {
                    *value *= $scale;
                }
                wide
            }
        }
    };
}

widen_by_f16!(F8E4M3, 256.0, |sign, magnitude| match magnitude {
    0x7f => NAN,
    _ => sign | magnitude << 7,
});
widen_by_f16!(F8E5M2, 1.0, |sign, magnitude| sign | magnitude << 8);
widen_by_f16!(F8E4M3Fnuz, 128.0, |sign, magnitude| match sign | magnitude {
    0x8000 => NAN,
    _ => sign | magnitude << 7,
});
// Its highest exponent is finite, unlike f16's, so it is lowered by one rather than scaled.
widen_by_f16!(F8E5M2Fnuz, 1.0, |sign, magnitude| match sign | magnitude {
    0x8000 => NAN,
    _ => sign | if magnitude < 8 { magnitude << 7 } else { magnitude.wrapping_sub(4) << 8 },
});
