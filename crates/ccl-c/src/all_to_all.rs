//! RCCL's `ncclAllToAllv`, as sends and receives. The variable-count all-to-all of `ccl` cannot
//! serve, since it has no displacements.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use ccl::{Error, OpKind, Result};

use crate::abi::{DataType, In};
use crate::call::{Arguments, Call};
use crate::handle::Handle;

/// A buffer, with the count and the displacement of its part for each rank.
pub struct Parts {
    pub start: *const c_void,
    pub counts: In<usize>,
    pub displacements: In<usize>,
}

/// Returns the sends and receives of an all-to-all.
///
/// # Safety
///
/// As for [`Call::new`].
pub unsafe fn calls(
    [sent, received]: [Parts; 2],
    dtype: DataType,
    comm: Handle,
    stream: *mut c_void,
) -> Result<Vec<Call>> {
    let (world, size) = (comm.get()?.ready()?.comm.world_size(), dtype.get()?.size());
    let inputs = sent.addresses(world, size, ["sendcounts", "sdispls"])?;
    let outputs = received.addresses(world, size, ["recvcounts", "rdispls"])?;
    if overlap(&inputs, &outputs) {
        return Err(Error::invalid("recvbuff overlaps sendbuff; only ncclAlltoAll works in place"));
    }
    let mut calls = Vec::with_capacity(2 * world);
    for (kind, buffer, parts) in [(OpKind::Send, sent, inputs), (OpKind::Recv, received, outputs)] {
        for (peer, part) in parts.into_iter().enumerate() {
            // A null buffer stays null, so that it is refused unless it is not used.
            let start = buffer.start.map_addr(|start| if start == 0 { 0 } else { part.start });
            let (send, recv, count, root) =
                (start, start.cast_mut(), part.len() / size, peer as c_int);
            let arguments = Arguments { send, recv, count, dtype, root, ..Arguments::UNUSED };
            // SAFETY: the caller's promise.
            calls.push(unsafe { Call::new(kind, arguments, comm, stream) }?);
        }
    }
    Ok(calls)
}

impl Parts {
    /// Returns the addresses of each rank's part, whose elements have `size` bytes. An error calls
    /// the two lists by `names`.
    fn addresses(&self, world: usize, size: usize, names: [&str; 2]) -> Result<Vec<Range<usize>>> {
        let (counts, displacements) =
            (self.counts.slice(world, names[0])?, self.displacements.slice(world, names[1])?);
        let part = |(&count, &displacement): (&usize, &usize)| {
            let start = self.start.addr().checked_add(displacement.checked_mul(size)?)?;
            Some(start..start.checked_add(count.checked_mul(size)?)?)
        };
        let parts: Option<_> = counts.iter().zip(displacements).map(part).collect();
        parts.ok_or_else(|| {
            Error::invalid(format!("{} and {} reach beyond memory", names[0], names[1]))
        })
    }
}

/// Returns whether a part of `inputs` overlaps a part of `outputs`.
fn overlap(inputs: &[Range<usize>], outputs: &[Range<usize>]) -> bool {
    let meet = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
    // Most calls have two separate buffers, which the hull shows without comparing every pair.
    let start = inputs.iter().map(|part| part.start).min().unwrap_or(0);
    let hull = start..inputs.iter().map(|part| part.end).max().unwrap_or(0);
    outputs.iter().any(|output| meet(output, &hull) && inputs.iter().any(|it| meet(output, it)))
}
