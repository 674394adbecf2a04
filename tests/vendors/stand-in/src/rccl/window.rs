//! The library's allocator, and registered windows and buffers.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering};

use super::comm::call_on;
use super::*;

/// `NCCL_WIN_REQUIRED_ALIGNMENT`.
const ALIGNMENT: usize = 4096;

/// The end of each allocation, and the address that HIP gave for it, by its aligned start.
static ALLOCATIONS: Mutex<BTreeMap<usize, (usize, usize)>> = Mutex::new(BTreeMap::new());
/// How many windows and buffers are registered. It orders nothing.
static REGISTERED: AtomicI32 = AtomicI32::new(0);

#[unsafe(no_mangle)]
pub extern "C" fn ncclMemAlloc(address: Out<usize>, bytes: usize) -> Status {
    call("ncclMemAlloc", None, |_| {
        let mut base = 0usize;
        succeeded((HIP.malloc)(Some(&mut base), bytes + ALIGNMENT))?;
        let start = base.next_multiple_of(ALIGNMENT);
        ALLOCATIONS.lock().unwrap().insert(start, (start + bytes, base));
        put(address, start)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclMemFree(address: usize) -> Status {
    call("ncclMemFree", None, |_| {
        let found = ALLOCATIONS.lock().unwrap().remove(&address);
        let (_, base) = found.ok_or(Failure::Misuse(INVALID_ARGUMENT, "not from ncclMemAlloc"))?;
        succeeded((HIP.free)(base))
    })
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
        let end = ALLOCATIONS.lock().unwrap().range(..=address).next_back().map(|(_, it)| it.0);
        require(Some(address + bytes) <= end, INVALID_ARGUMENT, "not from ncclMemAlloc")?;
        require(address.is_multiple_of(ALIGNMENT), INVALID_ARGUMENT, "the window is misaligned")?;
        comm.state.update(|state| state.windows.push(address..address + bytes));
        register(address, bytes, window)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommWindowDeregister(comm: Handle, window: Handle) -> Status {
    call_on("ncclCommWindowDeregister", comm, |comm, _| {
        comm.state.update(|state| state.windows.retain(|it| it.start != window));
        REGISTERED.fetch_sub(1, Ordering::Relaxed);
        is_live(window, 1)
    })
}

/// A buffer's handle is its address.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommRegister(
    comm: Handle,
    address: usize,
    bytes: usize,
    handle: Out<Handle>,
) -> Status {
    call_on("ncclCommRegister", comm, |_, _| register(address, bytes, handle))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDeregister(comm: Handle, handle: Handle) -> Status {
    call_on("ncclCommDeregister", comm, |_, _| {
        REGISTERED.fetch_sub(1, Ordering::Relaxed);
        is_live(handle, 1)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn standInRegistrations() -> i32 {
    REGISTERED.load(Ordering::Relaxed)
}

fn register(address: usize, bytes: usize, handle: Out<Handle>) -> Result {
    is_live(address, bytes)?;
    REGISTERED.fetch_add(1, Ordering::Relaxed);
    put(handle, address)
}

fn is_live(address: usize, bytes: usize) -> Result {
    from_hip((HIP.region)(address, bytes, (HIP.current_device)()), INVALID_ARGUMENT).map(drop)
}

fn succeeded(status: Status) -> Result {
    if status == 0 { Ok(()) } else { Err(Failure::Status(UNHANDLED_HIP_ERROR)) }
}
