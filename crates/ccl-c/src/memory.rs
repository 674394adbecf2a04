//! Allocation and registration.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use ccl::{AsBuffer, Buffer, DType, DeviceKind, Error, RawBuffer, RegistrationKind, Result};

use crate::abi::{Out, null};
use crate::group::{self, Task};
use crate::handle::{Handle, Open, Registered};
use crate::lifecycle;
use crate::status::Status;
use crate::sys::lock;

/// `NCCL_WIN_REQUIRED_ALIGNMENT`.
const ALIGNMENT: usize = 4096;
/// `NCCL_WIN_COLL_SYMMETRIC`.
const SYMMETRIC: c_int = 1;

/// The buffers from `ncclMemAlloc`, by the address that the program was given.
static ALLOCATIONS: Mutex<BTreeMap<usize, Buffer<u8>>> = Mutex::new(BTreeMap::new());
/// The handle of the next registration. It orders nothing.
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(0x100);

/// Allocates on this thread's device.
pub fn alloc(out: Out<*mut c_void>, size: usize) -> Result<()> {
    out.set(null_mut(), "ptr")?;
    if size == 0 {
        return Ok(());
    }
    let backend = lifecycle::backend()?;
    let device = backend.device(backend.current_ordinal()?)?;
    // On a GPU the vendor's allocator aligns as its windows need, and padding could double the size.
    let alignment = if backend.device_kind() == DeviceKind::Cpu { ALIGNMENT } else { 1 };
    let buffer = device.registrable_zeros::<u8>(size.saturating_add(alignment - 1))?;
    let start = buffer.as_raw().as_ptr().map_addr(|it| it.next_multiple_of(alignment));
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

/// Registers a buffer, at once even inside a group.
///
/// # Safety
///
/// The memory is as `nccl.h` demands, until it is deregistered.
pub unsafe fn register(
    comm: Handle,
    (start, size): (*mut c_void, usize),
    out: Out<*mut c_void>,
) -> Result<()> {
    let open = comm.get()?.open()?;
    if start.is_null() {
        return Err(null("buff"));
    }
    let handle = new_handle(out)?;
    // SAFETY: the caller's promise.
    unsafe { add(&open, handle, (start.expose_provenance(), size), RegistrationKind::Buffer) }
}

/// Registers a window. That waits for the other ranks, so in a group it is put off until the end.
///
/// # Safety
///
/// As for [`register`].
pub unsafe fn register_window(
    comm: Handle,
    (start, size): (*mut c_void, usize),
    out: Out<*mut c_void>,
    flags: c_int,
) -> Result<Status> {
    // Only the device API could tell any other window from a buffer.
    let is_symmetric = flags & SYMMETRIC != 0;
    let kind = if is_symmetric { RegistrationKind::Window } else { RegistrationKind::Buffer };
    let plan = || {
        let comm = comm.get()?;
        let (open, handle, memory) =
            (comm.ready()?, new_handle(out)?, (start.expose_provenance(), size));
        // As in NCCL, a null pointer registers nothing.
        let memory = if start.is_null() { (0, 0) } else { memory };
        // SAFETY: the caller's promise.
        Ok(Task::on(comm, move || unsafe { add(&open, handle, memory, kind) }).blocking())
    };
    group::add_task(plan())
}

/// Ends the registration of a buffer or a window. As in NCCL, a null handle needs nothing.
pub fn deregister(comm: Handle, handle: *mut c_void) -> Result<()> {
    let open = comm.get()?.open()?;
    let found = lock(&open.registered).remove(&handle.addr());
    match found {
        Some(Registered { registration, .. }) => open.comm.deregister(registration),
        None if handle.is_null() => Ok(()),
        None => Err(not_registered(handle)),
    }
}

/// Returns the address with which `window` was registered.
pub fn window_start(comm: Handle, window: *mut c_void) -> Result<*mut c_void> {
    let open = comm.get()?.open()?;
    let start = lock(&open.registered).get(&window.addr()).map(|it| it.start);
    start.map(std::ptr::with_exposed_provenance_mut).ok_or_else(|| not_registered(window))
}

/// Gives the program a handle that no other registration has had.
fn new_handle(out: Out<*mut c_void>) -> Result<usize> {
    let handle = NEXT_HANDLE.fetch_add(16, Ordering::Relaxed);
    out.set(without_provenance_mut(handle), "the pointer to the handle").map(|()| handle)
}

/// Registers memory under `handle`, with the contract of [`register`].
unsafe fn add(
    open: &Open,
    handle: usize,
    (start, size): (usize, usize),
    kind: RegistrationKind,
) -> Result<()> {
    let pointer = std::ptr::with_exposed_provenance(start);
    // SAFETY: the caller's promise.
    let registration = unsafe {
        open.comm.register(RawBuffer::new(open.comm.device(), pointer, size, DType::U8), kind)
    }?;
    lock(&open.registered).insert(handle, Registered { start, registration });
    Ok(())
}

fn not_registered(handle: *mut c_void) -> Error {
    Error::invalid(format!("{handle:p} is not registered with comm"))
}
