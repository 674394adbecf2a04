//! The all-reduce with a residual add and RMSNorm, as one call or as two.

use ccl::{AsBuffer, Communicator, DType, ReduceOp, Result, bf16, f16};
use ccl_core::scalar::{self, Reducible};

use super::collective::{Case, Collective};
use super::memory::Memory;
use super::method::Method;
use super::values::{Pattern, Values};

const EPSILON: f32 = 1e-5;

/// Returns the time of a call, and this rank's wrong elements before and after the timing.
pub fn measure(comm: &Communicator, case: &Case, method: Method) -> Result<(f64, u64)> {
    let Case { dtype, len, hidden, .. } = *case;
    // Among one rank, the call is the norm alone.
    let is_separate = case.collective == Collective::SeparateNorm;
    let alone = is_separate.then(|| comm.split(comm.rank())).transpose()?;
    let allocate = |len| Memory::new(method.memory, comm, dtype, len);
    let mut memory = [allocate(len)?, allocate(len)?, allocate(hidden)?];
    let call = |[x, residual, weight]: &mut [Memory; 3]| {
        let mut x = x.view()?;
        if alone.is_some() {
            comm.all_reduce(&mut x, ReduceOp::Sum)?;
        }
        let comm = alone.as_ref().unwrap_or(comm);
        comm.all_reduce_rms_norm(&mut x, &mut residual.view()?, &weight.view()?, EPSILON)
    };
    let check = |memory: &mut [Memory; 3], seed| {
        let values = Values { dtype, op: case.op, ranks: comm.world_size(), seed };
        let bytes_of = |rank, len| values.pattern(rank, len).bytes(0..len);
        let given =
            [bytes_of(Some(comm.rank()), len), bytes_of(Some(0), len), bytes_of(None, hidden)];
        for (to, from) in memory.iter_mut().zip(&given) {
            to.view()?.copy_from_bytes(from)?;
        }
        method.once(comm, || call(memory))?;
        let [_, residual, weight] = given;
        let given = [bytes_of(None, len), residual, weight];
        let expected = match dtype {
            DType::F16 => normed(given, f16::from_le_bytes, f16::to_le_bytes),
            DType::BF16 => normed(given, bf16::from_le_bytes, bf16::to_le_bytes),
            _ => normed(given, f32::from_le_bytes, f32::to_le_bytes),
        };
        memory.iter_mut().zip(expected).try_fold(0, |wrong, (found, expected)| {
            let found = found.view()?.as_raw().to_bytes()?;
            let pairs = found.chunks(dtype.size()).zip(expected.chunks(dtype.size()));
            Result::<_>::Ok(wrong + pairs.filter(|(a, b)| a != b).count() as u64)
        })
    };
    let wrong = check(&mut memory, 0)?;
    // Results become inputs. With no weight, the residual stops growing.
    memory[2].view()?.copy_from_bytes(&Pattern::zeros(dtype).bytes(0..hidden))?;
    let seconds = method.time(comm, || call(&mut memory))?;
    Ok((seconds, wrong + check(&mut memory, 1)?))
}

/// Returns the bytes of the output and the residual, given the bytes of the sums, the residual and
/// the weight.
fn normed<T: Reducible<Wide = f32>, const N: usize>(
    given: [Vec<u8>; 3],
    decode: fn([u8; N]) -> T,
    encode: fn(T) -> [u8; N],
) -> [Vec<u8>; 2] {
    let [mut rows, mut residual, weight] =
        given.map(|bytes| Vec::from_iter(bytes.as_chunks().0.iter().copied().map(decode)));
    for (row, residual) in rows.chunks_mut(weight.len()).zip(residual.chunks_mut(weight.len())) {
        scalar::rms_norm(row, residual, &weight, EPSILON);
    }
    [rows, residual].map(|values| values.into_iter().flat_map(encode).collect())
}
