//! The library's operator for one call: a built-in one, or a pre-multiplied sum that is made for the call.

use std::ffi::c_void;

use ccl_core::scalar::{Accumulator, Reducible};
use ccl_core::{DType, Error, ErrorKind, Op, RawFactor, Result, with_reducible};

use crate::api::library::Library;
use crate::api::nccl::{
    self, ncclDataType_t, ncclRedOp_t, ncclScalarDevice, ncclScalarHostImmediate, ncclSum,
};
use crate::comm::handle::Handle;

/// The dtype and the operator of a call of the library. It is made and dropped within [`Handle::call`].
pub(crate) struct Operator<'a> {
    pub dtype: ncclDataType_t,
    pub raw: ncclRedOp_t,
    /// The communicator that the operator was made on, unless it is built in.
    made_on: Option<&'a Handle>,
}

impl<'a> Operator<'a> {
    /// Returns the operator of `op`, a reduction that the library [has](nccl::has_reduction).
    #[inline]
    pub fn of(op: &Op<'_>, handle: &'a Handle) -> Result<Self> {
        match op.signature.reduce.and_then(|reduce| nccl::reduction(op.signature.dtype, reduce)) {
            Some((dtype, raw)) => Ok(Self { dtype, raw, made_on: None }),
            None => Self::premul_sum(op, handle),
        }
    }

    #[inline(never)]
    fn premul_sum(op: &Op<'_>, handle: &'a Handle) -> Result<Self> {
        let (library, dtype) = (handle.library, op.signature.dtype);
        let (Some(factor), Some(vendor_dtype), Some(create)) =
            (op.factor, nccl::data_type(dtype), library.api.ncclRedOpCreatePreMulSum)
        else {
            return Err(Error::other(format!("{op} is not a reduction that the library has")));
        };
        let mut immediate;
        let mut raw = ncclSum;
        let (scalar, residence) = match factor {
            RawFactor::Bits(bits) => {
                immediate = to_element(dtype, bits);
                ((&raw mut immediate).cast::<c_void>(), ncclScalarHostImmediate)
            }
            RawFactor::Element(element) => (element.cast_mut().cast(), ncclScalarDevice),
        };
        // SAFETY: the communicator is live, and the library copies an immediate scalar at once.
        let status = unsafe { create(&mut raw, scalar, vendor_dtype, residence, handle.raw()) };
        library.check("ncclRedOpCreatePreMulSum", status)?;
        Ok(Self { dtype: vendor_dtype, raw, made_on: Some(handle) })
    }
}

/// A call copies its operator, also within a group, so the operator need not outlive it.
impl Drop for Operator<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(handle) = self.made_on
            && let Some(destroy) = handle.library.api.ncclRedOpDestroy
        {
            // SAFETY: the communicator is live. The function fails only for an unknown operator.
            unsafe { destroy(self.raw, handle.raw()) };
        }
    }
}

/// Refuses the pre-multiplied sum `op` if `library` has none, or would lose its `factor`.
pub(crate) fn admit_factor(op: &Op<'_>, factor: RawFactor, library: &Library) -> Result<()> {
    let (name, dtype) = (library.name, op.signature.dtype);
    if library.api.ncclRedOpCreatePreMulSum.is_none() {
        let message = format!("{op}: {name} has pre-multiplied sums only from version 2.11 on");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let (RawFactor::Bits(bits), DType::F16 | DType::BF16) = (factor, dtype) else { return Ok(()) };
    let element = to_element(dtype, bits);
    // SAFETY: the word begins with one element.
    let rounded = unsafe { RawFactor::Element((&raw const element).cast()).read(dtype) };
    let [given, rounded] = [bits, rounded].map(f32::from_factor);
    if (given == 0.0, given.is_finite()) == (rounded == 0.0, rounded.is_finite()) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{op}: {name} would round the factor {given:e} to {rounded}, as it is outside the range of \
         {dtype}; a `reproducible` communicator multiplies in f32"
    )))
}

/// Rounds the factor with these `bits` to `dtype`, and returns a word that begins with that element.
fn to_element(dtype: DType, bits: u64) -> u64 {
    let mut word = 0u64;
    with_reducible!(dtype, T => {
        let element = T::narrow(Accumulator::from_factor(bits));
        // SAFETY: no element is larger or more aligned than the word.
        unsafe { (&raw mut word).cast::<T>().write(element) }
    });
    word
}
