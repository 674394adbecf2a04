//! Windows: memory from the library's allocator, registered so that the library's fastest kernels
//! can use it.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, mpsc};

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, Result, Span};

use crate::api::nccl::{NCCL_WIN_COLL_SYMMETRIC, ncclWindow_t};
use crate::api::vendor::Vendor;
use crate::comm::handle::{Handle, Owner};
use crate::runtime::{exit, log_failure};

/// The size of a window is a multiple of this.
const PAGE: usize = 4096;

/// A window's memory, which is freed when both its buffer and its communicator are gone.
struct Memory {
    address: usize,
    free: Box<dyn Fn() + Send + Sync>,
}

/// The registration of memory with one communicator.
pub(crate) struct Window {
    /// The library's `ncclWindow_t`, which is null if the library has no use for the memory.
    raw: usize,
    bytes: usize,
    memory: Arc<Memory>,
}

/// Allocates zeroed memory, and registers it together with the other ranks. Returns `None` if the
/// library is too old for that.
pub(crate) fn alloc<V: Vendor>(owner: &Owner<V>, bytes: usize) -> Result<Option<NonNull<u8>>> {
    let (gpu, handle) = (owner.gpu, &owner.handle);
    let (library, api) = (handle.library, &handle.library.api);
    let (Some(alloc), Some(free), Some(register)) =
        (api.ncclMemAlloc, api.ncclMemFree, api.ncclCommWindowRegister)
    else {
        return Ok(None);
    };
    let (bytes, theirs) = (bytes.next_multiple_of(PAGE), handle.clone());
    let work = move || {
        let mut start = null_mut();
        // SAFETY: the function writes one pointer.
        library.check("ncclMemAlloc", unsafe { alloc(&mut start, bytes) })?;
        let address = start.expose_provenance();
        // Freeing may wait for the whole device.
        let release = move || {
            // SAFETY: the library allocated the memory, and its last holder is gone.
            log_failure(library.check("ncclMemFree", unsafe { free(pointer(address)) }));
        };
        let free = Box::new(move || log_failure(gpu.spawn("ccl-gpu-free", release)));
        let memory = Arc::new(Memory { address, free });
        // SAFETY: the memory has that size, and nobody else has seen it.
        unsafe { gpu.fill_sync(start.cast(), 0, bytes / 4) }?;
        // A non-blocking library writes the handle later, even after an error.
        let raw: *mut ncclWindow_t = Box::into_raw(Box::new(null_mut()));
        let registered = Handle::call(&[&theirs], || {
            // SAFETY: the handle is live within `call`, and the memory until the library's end.
            let status =
                unsafe { register(theirs.raw(), start, bytes, raw, NCCL_WIN_COLL_SYMMETRIC) };
            library.check("ncclCommWindowRegister", status)
        });
        // SAFETY: the library is done with the box.
        let raw =
            registered.clone().map_or(0, |()| unsafe { Box::from_raw(raw) }.expose_provenance());
        lock(&theirs.windows).push(Window { raw, bytes, memory: memory.clone() });
        registered.map(|()| memory)
    };
    let (sender, receiver) = mpsc::channel();
    gpu.spawn("ccl-gpu-window", move || drop(sender.send(work())))?;
    let timeout = handle.health.timeout();
    let memory = receiver.recv_timeout(timeout).unwrap_or_else(|_| {
        let message =
            format!("registering a window timed out after {timeout:?} inside {}", library.name);
        Err(handle.health.explain(Error::new(ErrorKind::Timeout, message)))
    });
    // An error fails the communicator, since the other ranks would wait for this one.
    let memory = memory.map_err(|error| handle.health.fail(error))?;
    let start = pointer(memory.address).cast();
    gpu.adopt(start, memory);
    Ok(NonNull::new(start))
}

/// Returns the number of the window that `span` starts in, and its offset there, if the library
/// uses that window.
pub(crate) fn find(windows: &[Window], span: Span) -> Option<(usize, usize)> {
    windows.iter().enumerate().find_map(|(number, window)| {
        let offset = span.ptr.addr().checked_sub(window.memory.address)?;
        (window.raw != 0 && offset < window.bytes).then_some((number, offset))
    })
}

impl Window {
    /// Deregisters the window. The caller is within [`Handle::call`].
    pub fn deregister(&self, handle: &Handle) -> Result<()> {
        let function = handle.library.api.ncclCommWindowDeregister;
        let Some(deregister) = function.filter(|_| self.raw != 0) else { return Ok(()) };
        // SAFETY: both handles are live, and no call is queued.
        let status = unsafe { deregister(handle.raw(), pointer(self.raw)) };
        handle.library.check("ncclCommWindowDeregister", status).map(drop)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if !exit::has_begun() {
            (self.free)();
        }
    }
}

fn pointer(address: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address)
}
