//! The factor of a pre-multiplied sum, as a backend receives it.

use crate::dtype::DType;
use crate::scalar;

/// This rank's factor in a [pre-multiplied sum](crate::ReduceOp::PreMulSum).
#[derive(Clone, Copy, Debug)]
pub enum RawFactor {
    /// A number of the type in which the dtype is [accumulated](scalar::Reducible::Wide), so an f32 for f16, bf16
    /// and FP8. Its bits are the low bits of this word.
    Bits(u64),
    /// The address of one element of the dtype in the device's memory, which is read in stream order. It
    /// is aligned, and outside the output.
    Element(*const u8),
}

// SAFETY: it is a number or an address; using the memory takes `unsafe`.
unsafe impl Send for RawFactor {}
// SAFETY: as above.
unsafe impl Sync for RawFactor {}

impl RawFactor {
    /// Returns the factor as [`Bits`](Self::Bits) holds it.
    ///
    /// # Safety
    ///
    /// If the factor is an element of `dtype`, the host may read it now. It need not be aligned.
    pub unsafe fn read(self, dtype: DType) -> u64 {
        match self {
            Self::Bits(bits) => bits,
            // SAFETY: the caller's contract.
            Self::Element(element) => unsafe { scalar::read_factor(dtype, element) },
        }
    }
}
