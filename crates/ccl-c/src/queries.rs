//! What later releases of NCCL tell of a communicator: its properties and its memory.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use ccl::{Error, Result};

use crate::abi::{Out, Properties};
use crate::handle::Handle;

/// Describes a communicator that has neither the device API nor one-sided calls. Clients ask for
/// this before they choose such a path.
pub fn properties(comm: Handle, out: Out<Properties>) -> Result<()> {
    let comm = comm.get()?;
    let open = comm.open()?;
    out.describe(open.comm.rank() as c_int, open.comm.world_size() as c_int, comm.ordinal as c_int)
}

/// Records a suspension or its end. Nothing is released, since graphs may refer to all the memory
/// that a communicator has.
pub fn set_suspended(comm: Handle, is_suspended: bool) -> Result<()> {
    comm.get()?.ready()?.is_suspended.store(is_suspended, Ordering::Relaxed);
    Ok(())
}

/// Returns the value of an `ncclCommMemStat_t`.
pub fn memory_statistic(comm: Handle, statistic: c_int) -> Result<u64> {
    const SUSPENDABLE_BYTES: c_int = 0;
    const IS_SUSPENDED: c_int = 1;
    const PERSISTENT_BYTES: c_int = 2;
    const TOTAL_BYTES: c_int = 3;
    let open = comm.get()?.open()?;
    match statistic {
        SUSPENDABLE_BYTES => Ok(0),
        IS_SUSPENDED => Ok(open.is_suspended.load(Ordering::Relaxed).into()),
        PERSISTENT_BYTES | TOTAL_BYTES => Ok(open.comm.workspace_bytes() as u64),
        _ => Err(Error::invalid(format!("{statistic} is no ncclCommMemStat_t; those are 0 to 3"))),
    }
}
