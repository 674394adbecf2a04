//! The operators that `ncclRedOpCreatePreMulSum` makes.

use super::comm::{Comm, call_on};
use super::*;
use crate::hip::memory::Region;

/// An operator of one communicator, for one data type.
#[derive(Clone)]
pub struct PreMulSum {
    dtype: i32,
    scalar: Scalar,
}

#[derive(Clone)]
enum Scalar {
    Immediate(Vec<u8>),
    Device(Region),
}

/// The number of the first such operator. Those below it are built in.
const FIRST: i32 = 5;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: Out<i32>,
    scalar: *const u8,
    dtype: i32,
    residence: i32,
    comm: Handle,
) -> Status {
    call_on("ncclRedOpCreatePreMulSum", comm, |comm, _| {
        comm.check_usable()?;
        let width = reduce::width(dtype)?;
        let scalar = match residence {
            0 => Scalar::Device(from_hip(
                (HIP.region)(scalar.addr(), width, comm.device),
                INVALID_ARGUMENT,
            )?),
            // SAFETY: the caller passes one element in the host's memory.
            1 => Scalar::Immediate(unsafe { std::slice::from_raw_parts(scalar, width) }.to_vec()),
            _ => return Err(Failure::Misuse(INVALID_ARGUMENT, "unknown residence of a scalar")),
        };
        let number = comm.state.update(|state| {
            let number = state.operators.last_key_value().map_or(FIRST, |(last, _)| last + 1);
            state.operators.insert(number, PreMulSum { dtype, scalar });
            number
        });
        // `ccl` makes an operator for each call, so this many are a leak.
        require(number < FIRST + 64, INVALID_USAGE, "operators are not being destroyed")?;
        put(op, number)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclRedOpDestroy(op: i32, comm: Handle) -> Status {
    call_on("ncclRedOpDestroy", comm, |comm, _| {
        let was_known = comm.state.update(|state| state.operators.remove(&op).is_some());
        require(was_known, INVALID_ARGUMENT, "not an operator of this communicator")
    })
}

impl PreMulSum {
    /// Looks up `reduction`, unless it is built in. A call keeps a copy, so the operator may be destroyed.
    pub fn find(comm: &Comm, reduction: i32, dtype: i32) -> Result<Option<Self>> {
        if reduction < FIRST {
            return Ok(None);
        }
        let found = comm.state.read(|state| state.operators.get(&reduction).cloned());
        let fits = found.as_ref().is_some_and(|operator| operator.dtype == dtype);
        require(fits, INVALID_ARGUMENT, "not an operator of this communicator and data type")?;
        Ok(found)
    }

    /// Multiplies `elements` by what the scalar is now, and rounds each product to the data type.
    pub fn apply(&self, elements: Vec<u8>) -> Vec<u8> {
        let scalar = match &self.scalar {
            Scalar::Immediate(bytes) => bytes.clone(),
            Scalar::Device(region) => region.read(),
        };
        let scalars = scalar.repeat(elements.len() / scalar.len());
        reduce::reduce(self.dtype, reduce::PROD, &[elements, scalars])
    }
}
