//! Memory from the library's allocator, and the windows and buffers that are registered with a
//! communicator so that the library's fastest kernels and transports can use them.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, mpsc};

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, RegistrationKind, Result, Span};

use crate::api::library::Library;
use crate::api::nccl::NCCL_WIN_COLL_SYMMETRIC;
use crate::api::vendor::Vendor;
use crate::comm::handle::{Handle, Owner};
use crate::runtime::gpu::Gpu;
use crate::runtime::{exit, log_failure};

/// The size of the library's memory is a multiple of this.
const PAGE: usize = 4096;

/// The registrations of one communicator.
#[derive(Default)]
pub(crate) struct Registrations {
    live: Vec<Registration>,
    /// How many registrations there have been, and how many of those were windows.
    count: u64,
    window_count: usize,
}

struct Registration {
    id: u64,
    /// The number of a window, which is the same on all ranks. A buffer has none.
    window: Option<usize>,
    /// The library's handle, which is null if the library has no use for the memory.
    raw: usize,
    addresses: Range<usize>,
    /// The memory, unless the program keeps it alive.
    _memory: Option<Arc<Memory>>,
}

/// Memory from the library's allocator, which is freed when it is dropped.
struct Memory {
    addresses: Range<usize>,
    free: Box<dyn Fn() + Send + Sync>,
}

/// Allocates zeroed memory that can be registered. Returns `None` if the library is too old for
/// that. Freeing the memory may wait for the whole device.
pub(crate) fn alloc_registrable<V: Vendor>(
    gpu: &'static Gpu<V>,
    library: &'static Library,
    bytes: usize,
) -> Result<Option<NonNull<u8>>> {
    // A program may reset the device as soon as it has freed its memory, so no thread does that.
    let free = move |address| log_failure(gpu.enter_relaxed(|_| release(library, address)));
    Ok(Memory::new(gpu, library, bytes, free)?.and_then(|memory| adopt(gpu, Arc::new(memory))))
}

/// Allocates zeroed memory, and registers it as a window together with the other ranks. The memory
/// is freed when both its buffer and its communicator are gone. Returns `None` if the library is too
/// old for that.
pub(crate) fn alloc<V: Vendor>(owner: &Owner<V>, bytes: usize) -> Result<Option<NonNull<u8>>> {
    let (gpu, library) = (owner.gpu, owner.handle.library);
    if library.api.ncclCommWindowRegister.is_none() {
        return Ok(None);
    }
    // Freeing may wait for the whole device.
    let free = move |address| {
        log_failure(gpu.spawn("ccl-gpu-free", move || log_failure(release(library, address))));
    };
    let memory = run_with_timeout(owner, move |handle| {
        let Some(memory) = Memory::new(gpu, library, bytes, free)?.map(Arc::new) else {
            return Ok(None);
        };
        add(handle, memory.addresses.clone(), RegistrationKind::Window, Some(memory.clone()))?;
        Ok(Some(memory))
    })?;
    Ok(memory.and_then(|memory| adopt(gpu, memory)))
}

/// Registers the program's memory, as `Collectives::register` does and with its contract.
pub(crate) unsafe fn register<V: Vendor>(
    owner: &Owner<V>,
    memory: Span,
    kind: RegistrationKind,
) -> Result<u64> {
    let start = memory.ptr.expose_provenance();
    let addresses = start..start + memory.bytes;
    run_with_timeout(owner, move |handle| add(handle, addresses, kind, None))
}

/// Ends a registration. That of a failed communicator ends with its abort.
pub(crate) fn deregister<V: Vendor>(owner: &Owner<V>, id: u64) -> Result<()> {
    let handle = &owner.handle;
    let found = lock(&handle.registrations).live.extract_if(.., |it| it.id == id).next();
    match found {
        Some(registration) if handle.health.check().is_ok() && !exit::has_begun() => {
            run_with_timeout(owner, move |handle| {
                Handle::call(&[handle], || registration.end(handle))
            })
        }
        _ => Ok(()),
    }
}

impl Registrations {
    /// Returns the number of the window that `span` starts in, and its offset there, if the library
    /// uses that window.
    pub fn find(&self, span: Span) -> Option<(usize, usize)> {
        let address = span.ptr.addr();
        // A program may free a window without deregistering it, so the latest comes first.
        let mut around =
            self.live.iter().rev().filter(|it| it.raw != 0 && it.addresses.contains(&address));
        around.find_map(|it| Some((it.window?, address - it.addresses.start)))
    }

    /// Deregisters everything from the library. The caller is within [`Handle::call`].
    pub fn end_all(&self, handle: &Handle) -> Result<()> {
        self.live.iter().try_for_each(|registration| registration.end(handle).map(drop))
    }

    /// Lets go of the memory, once the library's communicator is gone.
    pub fn clear(&mut self) {
        self.live.clear();
    }
}

impl Registration {
    /// Tells the library, and returns whether it is still busy. The caller is within
    /// [`Handle::call`].
    fn end(&self, handle: &Handle) -> Result<bool> {
        let api = &handle.library.api;
        let (name, function) = match self.window {
            Some(_) => ("ncclCommWindowDeregister", api.ncclCommWindowDeregister),
            None => ("ncclCommDeregister", api.ncclCommDeregister),
        };
        let Some(deregister) = function.filter(|_| self.raw != 0) else { return Ok(false) };
        // SAFETY: both handles are live, and no queued call uses the memory.
        handle.library.check(name, unsafe { deregister(handle.raw(), pointer(self.raw)) })
    }
}

impl Memory {
    /// Allocates zeros, which `free` is to release. Returns `None` if the library has no allocator.
    fn new<V: Vendor>(
        gpu: &Gpu<V>,
        library: &Library,
        bytes: usize,
        free: impl Fn(usize) + Send + Sync + 'static,
    ) -> Result<Option<Self>> {
        let Some(alloc) = library.api.ncclMemAlloc else { return Ok(None) };
        let (bytes, mut start) = (bytes.next_multiple_of(PAGE), null_mut());
        // SAFETY: the function writes one pointer.
        gpu.enter_relaxed(|_| library.check("ncclMemAlloc", unsafe { alloc(&mut start, bytes) }))?;
        let address = start.expose_provenance();
        let memory =
            Self { addresses: address..address + bytes, free: Box::new(move || free(address)) };
        // SAFETY: the memory has that size, and nobody else has seen it.
        unsafe { gpu.fill_sync(start.cast(), 0, bytes / 4) }?;
        Ok(Some(memory))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if !exit::has_begun() {
            (self.free)();
        }
    }
}

/// Frees the memory of a [`Memory`] that is being dropped.
fn release(library: &Library, address: usize) -> Result<bool> {
    let Some(free) = library.api.ncclMemFree else { return Ok(false) };
    // SAFETY: the library allocated the memory, and its last holder is gone.
    library.check("ncclMemFree", unsafe { free(pointer(address)) })
}

/// Makes the GPU keep `memory` until it is freed as a buffer, and returns its start.
fn adopt<V: Vendor>(gpu: &Gpu<V>, memory: Arc<Memory>) -> Option<NonNull<u8>> {
    let start = pointer(memory.addresses.start).cast();
    gpu.adopt(start, memory);
    NonNull::new(start)
}

/// Registers live memory with the library, and returns the registration's id. The
/// thread is in the GPU's context.
fn add(
    handle: &Handle,
    addresses: Range<usize>,
    kind: RegistrationKind,
    memory: Option<Arc<Memory>>,
) -> Result<u64> {
    let (library, is_window) = (handle.library, kind == RegistrationKind::Window);
    let (start, bytes) = (pointer(addresses.start), addresses.len());
    // A non-blocking library writes the handle later, even after an error.
    let out: *mut *mut c_void = Box::into_raw(Box::new(null_mut()));
    let registered = Handle::call(&[handle], || {
        match (is_window, library.api.ncclCommWindowRegister, library.api.ncclCommRegister) {
            (true, Some(register), _) => {
                // SAFETY: the handle is live within `call`, and the memory while it is registered.
                let status =
                    unsafe { register(handle.raw(), start, bytes, out, NCCL_WIN_COLL_SYMMETRIC) };
                library.check("ncclCommWindowRegister", status)
            }
            // SAFETY: as above.
            (false, _, Some(register)) => library
                .check("ncclCommRegister", unsafe { register(handle.raw(), start, bytes, out) }),
            _ => Ok(false),
        }
    });
    // SAFETY: the library is done with the box.
    let raw = registered.clone().map_or(0, |()| unsafe { Box::from_raw(out) }.expose_provenance());
    let mut all = lock(&handle.registrations);
    let (id, window) = (all.count, is_window.then_some(all.window_count));
    all.count += 1;
    all.window_count += usize::from(is_window);
    all.live.push(Registration { id, window, raw, addresses, _memory: memory });
    registered.map(|()| id)
}

/// Runs `work` on a thread, since the library may wait there for a rank that never comes. An error
/// fails the communicator, since the other ranks would wait for this one.
fn run_with_timeout<V: Vendor, T: Send + 'static>(
    owner: &Owner<V>,
    work: impl FnOnce(&Handle) -> Result<T> + Send + 'static,
) -> Result<T> {
    let handle = &owner.handle;
    let (theirs, (sender, receiver)) = (handle.clone(), mpsc::channel());
    owner.gpu.spawn("ccl-gpu-window", move || drop(sender.send(work(&theirs))))?;
    let (timeout, library) = (handle.health.timeout(), handle.library.name);
    let result = receiver.recv_timeout(timeout).unwrap_or_else(|_| {
        let message = format!("registering memory timed out after {timeout:?} inside {library}");
        Err(handle.health.explain(Error::new(ErrorKind::Timeout, message)))
    });
    result.map_err(|error| handle.health.fail(error))
}

fn pointer(address: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address)
}
