//! Allocation and registration.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use ccl::{AsBuffer, Buffer, Error, Result};

use crate::abi::{Out, null};
use crate::handle::Handle;
use crate::lifecycle;
use crate::sys::lock;

/// `NCCL_WIN_REQUIRED_ALIGNMENT`.
const ALIGNMENT: usize = 4096;

/// The buffers from `ncclMemAlloc`, by the address that the program was given.
static ALLOCATIONS: Mutex<BTreeMap<usize, Buffer<u8>>> = Mutex::new(BTreeMap::new());

/// Allocates on this thread's device.
pub fn alloc(out: Out<*mut c_void>, size: usize) -> Result<()> {
    out.set(std::ptr::null_mut(), "ptr")?;
    if size == 0 {
        return Ok(());
    }
    let backend = lifecycle::backend()?;
    let device = backend.device(backend.current_ordinal()?)?;
    let buffer = device.zeros::<u8>(size.saturating_add(ALIGNMENT - 1))?;
    let start = buffer.as_raw().as_ptr().map_addr(|it| it.next_multiple_of(ALIGNMENT));
    lock(&ALLOCATIONS).insert(start.addr(), buffer);
    out.set(start.cast_mut(), "ptr")
}

pub fn free(start: *mut c_void) -> Result<()> {
    let buffer = lock(&ALLOCATIONS).remove(&start.addr());
    if buffer.is_none() && !start.is_null() {
        return Err(Error::invalid(format!("{start:p} is not from ncclMemAlloc, or was freed")));
    }
    Ok(())
}

/// Only records the registration, since `ccl` takes any memory. The handle is the buffer's address.
pub fn register(comm: Handle, buffer: *mut c_void, out: Out<*mut c_void>) -> Result<()> {
    let open = comm.get()?.open()?;
    if buffer.is_null() {
        return Err(null("buff"));
    }
    out.set(buffer, "the pointer to the handle")?;
    lock(&open.registered).push(buffer.addr());
    Ok(())
}

pub fn deregister(comm: Handle, handle: *mut c_void) -> Result<()> {
    let open = comm.get()?.open()?;
    let mut registered = lock(&open.registered);
    match registered.iter().rposition(|&known| known == handle.addr()) {
        Some(index) => _ = registered.swap_remove(index),
        None if handle.is_null() => {}
        None => return Err(Error::invalid(format!("{handle:p} is not registered with comm"))),
    }
    Ok(())
}
