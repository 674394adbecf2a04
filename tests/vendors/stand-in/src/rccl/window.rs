//! The library's allocator, and windows.

use super::comm::call_on;
use super::*;

#[unsafe(no_mangle)]
pub extern "C" fn ncclMemAlloc(address: Out<usize>, bytes: usize) -> Status {
    call("ncclMemAlloc", None, |_| succeeded((HIP.malloc)(address, bytes)))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclMemFree(address: usize) -> Status {
    call("ncclMemFree", None, |_| succeeded((HIP.free)(address)))
}

/// A window's handle is its address.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommWindowRegister(
    comm: Handle,
    address: usize,
    bytes: usize,
    window: Out<Handle>,
    _flags: i32,
) -> Status {
    call_on("ncclCommWindowRegister", comm, |comm, _| {
        require(bytes.is_multiple_of(4096), INVALID_ARGUMENT, "not a whole number of pages")?;
        comm.state.update(|state| state.windows.push(address..address + bytes));
        is_live(address, bytes).and_then(|()| put(window, address))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommWindowDeregister(comm: Handle, window: Handle) -> Status {
    call_on("ncclCommWindowDeregister", comm, |_, _| is_live(window, 1))
}

fn is_live(address: usize, bytes: usize) -> Result {
    from_hip((HIP.region)(address, bytes, (HIP.current_device)()), INVALID_ARGUMENT).map(drop)
}

fn succeeded(status: Status) -> Result {
    if status == 0 { Ok(()) } else { Err(Failure::Status(UNHANDLED_HIP_ERROR)) }
}
