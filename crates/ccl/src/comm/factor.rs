//! The factor of a pre-multiplied sum: what a program gives, and its check against the call.

use ccl_core::scalar::Accumulator;
use ccl_core::{DType, Error, RawFactor, ReduceOp, Result, Signature, Span};

use crate::device::{Device, RawBuffer};

/// What a rank multiplies its values by in a [pre-multiplied sum](ReduceOp::PreMulSum). Each rank has its
/// own, and the ranks do not compare them.
///
/// A number converts into a factor. For an integer dtype it must be a value of that dtype. For f64 it is
/// taken as it is, and for the other floats it is rounded to f32, whose range it must be within. NCCL and
/// RCCL round it again, to f16 or bf16; a number that would become 0 or infinite there is refused.
///
/// ```
/// use ccl::{AsBuffer, AsBufferMut, Factor, OpKind, Operation, ReduceOp};
///
/// let parts = ccl::launch().workers(2).threads(|comm| {
///     let factor = comm.device().upload(&[[0.5f32, 10.0][comm.rank()]])?;
///     let (input, mut output) = ([2.0f32, 4.0], [0.0f32]);
///     let operation = Operation::new(OpKind::ReduceScatter, input.as_raw(), output.as_raw_mut());
///     comm.issue(operation.reduce(ReduceOp::PreMulSum).factor(Factor::element(factor.as_raw())))?;
///     Ok(output)
/// })?;
/// assert_eq!(parts, [[21.0], [42.0]]);
/// # Ok::<(), ccl::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Factor<'a>(Source<'a>);

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    /// An element of this dtype, which has been read as [`RawFactor::Bits`].
    Bits(DType, u64),
    Element(RawBuffer<'a>),
}

/// A factor that fits its call.
#[derive(Clone, Copy)]
pub(super) enum CheckedFactor<'a> {
    Bits(u64),
    /// One element in the device's memory.
    Element(RawBuffer<'a>),
}

impl<'a> Factor<'a> {
    /// Takes the factor from `buffer`, which is one element of the call's dtype. Device memory is read
    /// when the call runs, and so at each launch of a graph. A host slice is read when the call is made.
    #[inline]
    pub fn element(buffer: RawBuffer<'a>) -> Self {
        Self(Source::Element(buffer))
    }

    /// Reads a factor from the `bytes` of one element of `dtype`, which must be the call's dtype.
    pub fn from_bytes(dtype: DType, bytes: &[u8]) -> Result<Self> {
        if bytes.len() != dtype.size() {
            return Err(Error::invalid(format!("{} bytes are not one {dtype}", bytes.len())));
        }
        // SAFETY: the slice holds one element.
        let bits = unsafe { RawFactor::Element(bytes.as_ptr()).read(dtype) };
        Ok(Self(Source::Bits(dtype, bits)))
    }
}

macro_rules! from_numbers {
    ($($type:ty: $variant:ident),*) => {$(
        impl From<$type> for Factor<'_> {
            #[inline]
            fn from(number: $type) -> Self {
                Self(Source::$variant(number.into()))
            }
        }
    )*};
}
from_numbers!(i8: Signed, i32: Signed, i64: Signed, u8: Unsigned, u32: Unsigned, u64: Unsigned);
from_numbers!(half::f16: Float, half::bf16: Float, f32: Float, f64: Float);

impl<'a> CheckedFactor<'a> {
    /// Checks `factor` against a reduction on `device` that writes `output`.
    #[inline(never)]
    pub fn new(
        factor: Option<Factor<'a>>,
        Signature { dtype, reduce, .. }: Signature,
        device: &Device,
        output: Span,
    ) -> Result<Self> {
        let Some(Factor(source)) = factor else {
            return Err(Error::invalid("premul_sum needs a factor; set one on the operation"));
        };
        if let Some(op) = reduce.filter(|&op| op != ReduceOp::PreMulSum) {
            return Err(Error::invalid(format!("{op} takes no factor; use premul_sum")));
        }
        let unfit = |what: &dyn std::fmt::Display| {
            Error::invalid(format!("the factor is {what}, which is not 1 × {dtype}"))
        };
        match source {
            Source::Signed(number) => integer_bits(number.into(), dtype).map(Self::Bits),
            Source::Unsigned(number) => integer_bits(number.into(), dtype).map(Self::Bits),
            Source::Float(number) => float_bits(number, dtype).map(Self::Bits),
            Source::Bits(given, bits) if given == dtype => Ok(Self::Bits(bits)),
            Source::Bits(given, _) => Err(unfit(&given)),
            Source::Element(buffer) if (buffer.len(), buffer.dtype()) != (1, dtype) => {
                Err(unfit(&buffer))
            }
            Source::Element(buffer) if buffer.is_host_slice() => {
                // SAFETY: the slice is borrowed, and holds one element.
                Ok(Self::Bits(unsafe { RawFactor::Element(buffer.span.ptr).read(dtype) }))
            }
            Source::Element(buffer) if buffer.span.overlaps(output) => {
                Err(Error::invalid("the factor overlaps the output"))
            }
            Source::Element(buffer) => {
                buffer.require_device(device, "factor").map(|()| Self::Element(buffer))
            }
        }
    }

    #[inline]
    pub fn raw(&self) -> RawFactor {
        match self {
            Self::Bits(bits) => RawFactor::Bits(*bits),
            Self::Element(buffer) => RawFactor::Element(buffer.span.ptr),
        }
    }
}

/// Converts an integer to [`RawFactor::Bits`].
fn integer_bits(number: i128, dtype: DType) -> Result<u64> {
    let fits = match dtype {
        DType::I8 => i8::try_from(number).is_ok(),
        DType::U8 => u8::try_from(number).is_ok(),
        DType::I32 => i32::try_from(number).is_ok(),
        DType::U32 => u32::try_from(number).is_ok(),
        DType::I64 => i64::try_from(number).is_ok(),
        DType::U64 => u64::try_from(number).is_ok(),
        _ => return float_bits(number as f64, dtype),
    };
    if fits { Ok(number as u64) } else { Err(out_of_range(number, dtype)) }
}

/// Converts a float to [`RawFactor::Bits`].
fn float_bits(number: f64, dtype: DType) -> Result<u64> {
    let narrow = number as f32;
    match dtype {
        DType::F64 => Ok(number.to_factor()),
        _ if !dtype.is_float() && number.fract() == 0.0 => integer_bits(number as i128, dtype),
        _ if !dtype.is_float() => Err(Error::invalid(format!(
            "the factor {number} is not a whole number, as {dtype} needs"
        ))),
        // The CPU's rounding to bf16 counts on a NaN with no low bits.
        _ if number.is_nan() => Ok(f32::NAN.to_factor()),
        _ if narrow.is_finite() != number.is_finite() || (narrow == 0.0) != (number == 0.0) => {
            Err(out_of_range(number, DType::F32))
        }
        _ => Ok(narrow.to_factor()),
    }
}

fn out_of_range(number: impl std::fmt::Debug, dtype: DType) -> Error {
    Error::invalid(format!("the factor {number:?} is outside the range of {dtype}"))
}
