//! Queues a stream's wait for a semaphore, in the cheapest way that works on the GPU.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use ccl_core::{Error, RawStream, Result, SemaphoreWait, Semaphores};

use crate::Vendor;
use crate::gpu::{Gpu, poll};

/// How many looks a kernel takes in a self-test before it gives up, which is a few seconds.
const TEST_LOOKS: u64 = 1 << 22;

/// The ways of waiting that have passed their self-test. A host function is the last resort: it
/// delays the stream by tens of microseconds, and the others by two.
#[derive(Clone, Copy, Default)]
pub(crate) struct WaitMethods {
    /// The runtime's own wait, which is slow only in a graph.
    stream_wait: bool,
    pub kernel: bool,
    /// Whether that kernel has a clock, and so can judge a read time.
    clock: bool,
}

/// A communicator's semaphores, which must be kept until they are unregistered.
pub(crate) struct MappedSemaphores<V: Vendor> {
    gpu: &'static Gpu<V>,
    semaphores: Semaphores,
    /// Where the GPU reaches them, or 0.
    address: usize,
    methods: WaitMethods,
}

/// `Wait` of local.cu.
#[repr(C)]
struct Arguments {
    semaphore: usize,
    value: u64,
    released: u64,
    /// The kernel gives up after so many looks.
    looks: u64,
    /// A word to clear afterwards, or null.
    ticket: *mut u8,
    /// Where the read time is, or 0.
    read_time: usize,
    max_read_age: u64,
}

/// The memory of the self-test: a whole page on any host.
#[derive(Default)]
#[repr(C, align(65536))]
struct TestPage {
    semaphore: AtomicU64,
    read_time: AtomicU64,
    clock_lead: AtomicU64,
    ticket: AtomicU32,
}

impl Arguments {
    fn new(semaphore: usize, value: u64, ticket: *mut u8) -> Self {
        let (released, max_read_age) = (SemaphoreWait::RELEASED, SemaphoreWait::MAX_READ_AGE);
        Self { semaphore, value, released, looks: u64::MAX, ticket, read_time: 0, max_read_age }
    }
}

impl<V: Vendor> MappedSemaphores<V> {
    pub fn new(gpu: &'static Gpu<V>, semaphores: Semaphores) -> Self {
        let words = (*semaphores).as_ref();
        let (start, bytes) = (words.as_ptr().cast_mut().cast(), size_of_val(words));
        // SAFETY: these are whole pages, which we keep until they are unregistered.
        let address = gpu.relaxed(|vendor| unsafe { vendor.register_host(start, bytes) });
        let address = address.inspect_err(log_slow_waits).map_or(0, <*mut u8>::addr);
        let methods = if address == 0 { WaitMethods::default() } else { gpu.wait_methods() };
        Self { gpu, semaphores, address, methods }
    }

    /// Queues `wait`, on a stream that is not being captured.
    ///
    /// # Safety
    ///
    /// The stream is live, and the thread is in the GPU's context.
    #[inline]
    pub unsafe fn queue(&self, wait: SemaphoreWait, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise, and the semaphores stay registered while work is queued.
        unsafe {
            if self.methods.stream_wait && wait.read_time.is_none() {
                let semaphore = std::ptr::without_provenance_mut(self.address_of(wait.index));
                self.gpu.vendor.wait_value(semaphore, wait.value, stream)
            } else if self.has_kernel_for(wait) {
                self.launch(wait, std::ptr::null_mut(), stream)
            } else if wait.value == 1 && wait.read_time.is_none() {
                self.queue_host_wait_for_nonzero(wait.index, stream)
            } else {
                let semaphores = self.semaphores.clone();
                self.gpu.run_on_host(Box::new(move || wait_on_host(wait, &semaphores)), stream)
            }
        }
    }

    /// Captures `wait`, and then the clearing of `ticket`.
    ///
    /// # Safety
    ///
    /// As for [`queue`](Self::queue). Neither `ticket` nor this value is ever freed.
    pub unsafe fn capture(
        &self,
        wait: SemaphoreWait,
        ticket: *mut u8,
        stream: RawStream,
    ) -> Result<()> {
        unsafe extern "C" fn run(data: *mut c_void) {
            // SAFETY: it is the pair that is leaked below.
            let (wait, semaphores) = unsafe { &*data.cast::<(SemaphoreWait, Semaphores)>() };
            wait_on_host(*wait, semaphores);
        }
        // SAFETY: the caller's promise.
        unsafe {
            if self.has_kernel_for(wait) {
                return self.launch(wait, ticket, stream);
            } else if wait.value == 1 && wait.read_time.is_none() {
                self.queue_host_wait_for_nonzero(wait.index, stream)?;
            } else {
                let data = Box::into_raw(Box::new((wait, self.semaphores.clone())));
                self.gpu.vendor.call_host(run, data.cast(), stream)?;
            }
            self.gpu.mark(ticket, 0, stream)
        }
    }

    /// Waits for the whole device, and lets the memory be freed. Nothing is queued afterwards.
    pub fn unregister(&self) {
        let start = (*self.semaphores).as_ref().as_ptr().cast_mut().cast();
        // SAFETY: it was registered, and the call waits for the work that reads it.
        let unregister = || self.gpu.relaxed(|vendor| unsafe { vendor.unregister_host(start) });
        if self.address == 0 || unregister().is_err() {
            std::mem::forget(self.semaphores.clone());
        }
    }

    /// Queues the usual wait as a host function that needs no allocation.
    unsafe fn queue_host_wait_for_nonzero(&self, index: usize, stream: RawStream) -> Result<()> {
        unsafe extern "C" fn run(semaphore: *mut c_void) {
            // SAFETY: the semaphores are kept for as long as work may wait on them.
            let semaphore = unsafe { AtomicU64::from_ptr(semaphore.cast()) };
            let _ = poll(Duration::MAX, || Ok(semaphore.load(Relaxed) != 0));
        }
        let semaphore = (*self.semaphores).as_ref()[index].as_ptr();
        // SAFETY: the caller's promise.
        unsafe { self.gpu.vendor.call_host(run, semaphore.cast(), stream) }
    }

    unsafe fn launch(&self, wait: SemaphoreWait, ticket: *mut u8, stream: RawStream) -> Result<()> {
        let mut arguments = Arguments::new(self.address_of(wait.index), wait.value, ticket);
        arguments.read_time = wait.read_time.map_or(0, |index| self.address_of(index));
        // SAFETY: the caller's promise.
        unsafe { self.gpu.launch(self.gpu.local_kernels()?.wait, (1, 1), arguments, stream) }
    }

    #[inline]
    fn has_kernel_for(&self, wait: SemaphoreWait) -> bool {
        if wait.read_time.is_some() { self.methods.clock } else { self.methods.kernel }
    }

    #[inline]
    fn address_of(&self, index: usize) -> usize {
        self.address + index * size_of::<AtomicU64>()
    }
}

impl<V: Vendor> Gpu<V> {
    /// Finds out how streams can wait. The first call compiles kernels, and may wait for the device.
    pub fn wait_methods(&self) -> WaitMethods {
        *self.loaded.wait_methods.get_or_init(|| {
            let page: &TestPage = Box::leak(Box::default());
            let start = std::ptr::from_ref(page).cast_mut().cast();
            // SAFETY: the page is never freed.
            let address = self.relaxed(|it| unsafe { it.register_host(start, size_of_val(page)) });
            let Ok(address) = address else { return WaitMethods::default() };
            let kernel = self.test_wait_kernel(page, address).inspect_err(log_slow_waits);
            // SAFETY: the page stays registered, and the wait is over at once.
            let stream_wait =
                self.finish(|it, stream| unsafe { it.wait_value(address, 0, stream) });
            let clock = kernel.is_ok() && self.test_clock(page, address) == Ok(true);
            if kernel.is_ok() && !clock {
                tracing::info!("across hosts, host functions check the results of calls");
            }
            WaitMethods { stream_wait: stream_wait.is_ok(), kernel: kernel.is_ok(), clock }
        })
    }

    /// Checks that the kernel waits, and sees a write that the host makes while it runs.
    fn test_wait_kernel(&self, page: &TestPage, address: *mut u8) -> Result<()> {
        let ticket = address.wrapping_add(std::mem::offset_of!(TestPage, ticket));
        let arguments =
            Arguments { looks: TEST_LOOKS, ..Arguments::new(address.addr(), 1, ticket) };
        let (kernel, mut has_waited) = (self.local_kernels()?.wait, false);
        self.finish(|_, stream| {
            // SAFETY: the page stays registered.
            unsafe {
                self.mark(ticket, 1, stream)?;
                self.launch(kernel, (1, 1), arguments, stream)?;
            }
            poll(Duration::from_secs(2), || Ok(page.ticket.load(Relaxed) == 1))?;
            std::thread::sleep(Duration::from_millis(1));
            has_waited = page.ticket.load(Relaxed) == 1;
            page.semaphore.store(1, Relaxed);
            Ok(())
        })?;
        if has_waited && page.ticket.load(Relaxed) == 0 {
            return Ok(());
        }
        Err(Error::other("the kernel that waits has failed its self-test"))
    }

    /// Returns whether the kernel waits for a read time that is new or old, and not for a recent one.
    fn test_clock(&self, page: &TestPage, address: *mut u8) -> Result<bool> {
        let ticket = address.wrapping_add(std::mem::offset_of!(TestPage, ticket));
        let read_time = address.addr() + std::mem::offset_of!(TestPage, read_time);
        let kernel = self.local_kernels()?.wait;
        // Gives whether the wait ends within so many looks, in which the time may go on.
        let ends = |looks, advances: bool| {
            let arguments =
                Arguments { looks, read_time, ..Arguments::new(address.addr(), 1, ticket) };
            page.ticket.store(1, Relaxed);
            let advance = || {
                page.read_time.fetch_add(1, Relaxed);
                Ok(page.ticket.load(Relaxed) == 0)
            };
            self.finish(|_, stream| {
                // SAFETY: the page stays registered.
                unsafe { self.launch(kernel, (1, 1), arguments, stream) }?;
                if advances { poll(Duration::from_secs(2), advance).map(drop) } else { Ok(()) }
            })?;
            Ok::<_, Error>(page.ticket.load(Relaxed) == 0)
        };
        const HOUR: u64 = 3_600_000;
        page.read_time.store(HOUR, Relaxed);
        let calibrates = !ends(8, false)? && ends(TEST_LOOKS, true)?;
        // Without a clock, the lead is just the opposite of a time that the kernel has seen.
        let seen = u64::from((page.clock_lead.load(Relaxed) as u32).wrapping_neg());
        let has_clock = !(HOUR..=page.read_time.fetch_add(HOUR, Relaxed)).contains(&seen);
        let passes_recent = ends(8, false)?;
        page.read_time.store(0, Relaxed);
        Ok(calibrates && has_clock && passes_recent && !ends(8, false)?)
    }
}

fn wait_on_host(wait: SemaphoreWait, semaphores: &Semaphores) {
    let began = SemaphoreWait::now();
    let _ = poll(Duration::MAX, || Ok(wait.is_over(semaphores, began)));
}

fn log_slow_waits(why: &Error) {
    tracing::info!("host functions, which are slow, check the results of calls: {why}");
}
