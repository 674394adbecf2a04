//! The HIP functions that `ccl-rccl` uses, on the CUDA driver. With `CCL_HIP_LIBRARY` set to this
//! library and `CCL_RCCL_LIBRARY` to NCCL, the `rccl` backend runs on an NVIDIA GPU.
//!
//! A thread's current device is that of its current CUDA context, which is what NCCL goes by.
//! Statuses pass through: HIP took its numbers from CUDA.

mod rtc;

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};
use std::sync::{LazyLock, OnceLock};

use ccl_core::Result;
use ccl_gpu::Vendor;
use ccl_gpu::vendor::common::*;
use ccl_gpu::vendor::{Context, device_error};
use ccl_nccl::Cuda;
use ccl_nccl::cudarc::driver::sys;
use ccl_rccl::api::*;

const INVALID_DEVICE: c_int = 101;
const NOT_SUPPORTED: c_int = 801;

macro_rules! forward {
    (
        $($hip:ident => $cuda:ident $parameters:tt;)*
        @common $($common:ident => $common_cuda:ident $common_parameters:tt;)*
    ) => {
        forward! { $($hip => $cuda $parameters;)* $($common => $common_cuda $common_parameters;)* }
        /// These compile only if every function is here, with the type that `ccl-rccl` gives it.
        const _: Runtime = Runtime {
            hipRuntimeGetVersion, hipGetErrorString, hipGetDeviceCount, hipGetDevice, hipSetDevice,
            hipExtGetLinkTypeAndHopCount, hipMemsetAsync, hipMemcpyAsync, hipGetLastError,
            hipDeviceEnablePeerAccess, hipDeviceGetAttribute, hipExtMallocWithFlags, hipHostMalloc,
            hipMemsetD32Async, $($hip),*
        };
        const _: CommonApi = CommonApi { hipEventElapsedTime, $($common),* };
    };
    ($($hip:ident => $cuda:ident($($argument:ident: $type:ty),*);)*) => {
        ccl_gpu::functions! {
            struct Driver;
            fn cuGetErrorString(hipError_t, *mut *const c_char) -> hipError_t;
            fn cuDriverGetVersion(*mut c_int) -> hipError_t;
            $(fn $cuda($($type),*) -> hipError_t;)*
        }
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $hip($($argument: $type),*) -> hipError_t {
                // SAFETY: the two functions have the same contract.
                in_context(|driver| unsafe { (driver.$cuda)($($argument),*) })
            }
        )*
    };
}

include!("table.rs");

/// The version of CUDA, in HIP's notation.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipRuntimeGetVersion(version: *mut c_int) -> hipError_t {
    let Some(driver) = &*DRIVER else { return hipErrorNoDevice };
    let mut cuda = 0;
    // SAFETY: each writes one integer.
    unsafe {
        let status = (driver.cuDriverGetVersion)(&mut cuda);
        version.write(cuda / 1000 * 10_000_000 + cuda % 1000 / 10 * 100_000);
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGetErrorString(status: hipError_t) -> *const c_char {
    let Some(driver) = &*DRIVER else { return c"there is no CUDA driver".as_ptr() };
    let mut text = std::ptr::null();
    // SAFETY: it writes one pointer, which is null for an unknown status.
    unsafe { (driver.cuGetErrorString)(status, &mut text) };
    if text.is_null() { c"unknown error".as_ptr() } else { text }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGetDeviceCount(count: *mut c_int) -> hipError_t {
    // SAFETY: the caller gives room for one integer.
    status(contexts().map(|all| unsafe { count.write(all.len() as c_int) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGetDevice(ordinal: *mut c_int) -> hipError_t {
    // SAFETY: the caller gives room for one integer, and a `CUdevice` is an ordinal.
    in_context(|_| hipError_t(unsafe { sys::cuCtxGetDevice(ordinal) } as c_int))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipSetDevice(ordinal: c_int) -> hipError_t {
    status(set_device(ordinal))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipExtGetLinkTypeAndHopCount(
    _: c_int,
    _: c_int,
    _: *mut u32,
    _: *mut u32,
) -> hipError_t {
    hipError_t(NOT_SUPPORTED)
}

/// The driver keeps no status.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipGetLastError() -> hipError_t {
    hipSuccess
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipDeviceEnablePeerAccess(peer: c_int, _: c_uint) -> hipError_t {
    through(|cuda| cuda.enable_access(peer))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipDeviceGetAttribute(
    value: *mut c_int,
    which: hipDeviceAttribute_t,
    device: c_int,
) -> hipError_t {
    if which != hipDeviceAttributeMultiprocessorCount {
        return hipError_t(NOT_SUPPORTED);
    }
    through(|cuda| {
        // SAFETY: the caller gives room for one integer.
        cuda.device_properties(device).map(|it| unsafe { value.write(it.processors as c_int) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipExtMallocWithFlags(
    memory: *mut *mut c_void,
    bytes: usize,
    _: c_uint,
) -> hipError_t {
    // SAFETY: as for the caller.
    unsafe { hipMalloc(memory, bytes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipHostMalloc(
    memory: *mut *mut c_void,
    bytes: usize,
    _: c_uint,
) -> hipError_t {
    // SAFETY: the caller gives room for one pointer.
    through(|cuda| cuda.malloc_host(bytes).map(|new| unsafe { memory.write(new.cast()) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemsetD32Async(
    to: *mut c_void,
    value: c_int,
    count: usize,
    stream: hipStream_t,
) -> hipError_t {
    // SAFETY: the two functions have the same contract.
    through(|cuda| unsafe { cuda.fill(to.cast(), value as u32, count, stream) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemsetAsync(
    to: *mut c_void,
    value: c_int,
    bytes: usize,
    stream: hipStream_t,
) -> hipError_t {
    in_context(|_| {
        // SAFETY: the two functions have the same contract.
        let status = unsafe { sys::cuMemsetD8Async(to as _, value as u8, bytes, stream.0.cast()) };
        hipError_t(status as c_int)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemcpyAsync(
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    _: hipMemcpyKind,
    stream: hipStream_t,
) -> hipError_t {
    in_context(|_| {
        // SAFETY: as for the caller; the driver tells the direction from the addresses.
        let status = unsafe { sys::cuMemcpyAsync(to as _, from as _, bytes, stream.0.cast()) };
        hipError_t(status as c_int)
    })
}

/// From an event to itself, HIP only asks whether it is complete.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipEventElapsedTime(
    ms: *mut f32,
    start: hipEvent_t,
    end: hipEvent_t,
) -> hipError_t {
    if start != end {
        // SAFETY: the two functions have the same contract.
        return through(|cuda| unsafe { cuda.elapsed_ms(start, end).map(|time| ms.write(time)) });
    }
    // SAFETY: the caller gives a live event, and room for one float.
    in_context(|_| unsafe {
        ms.write(0.0);
        hipError_t(sys::cuEventQuery(start.0.cast()) as c_int)
    })
}

static DRIVER: LazyLock<Option<Driver>> = LazyLock::new(|| {
    // SAFETY: the table follows cuda.h, and the library is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new("libcuda.so.1").ok()?));
        let table = Driver::load(|symbol| library.get(symbol).ok().map(|address| *address));
        table.inspect_err(|symbol| eprintln!("hip-over-cuda: the driver has no {symbol}")).ok()
    }
});

/// Starts the driver, and gives a place for each device's primary context.
fn contexts() -> Result<&'static [OnceLock<Result<Context>>]> {
    static ALL: LazyLock<Result<Vec<OnceLock<Result<Context>>>>> =
        LazyLock::new(|| Ok(vec![OnceLock::new(); Cuda::get()?.device_count()?]));
    ALL.as_deref().map_err(Clone::clone)
}

fn set_device(ordinal: c_int) -> Result<()> {
    let (cuda, place) = (Cuda::get()?, contexts()?.get(ordinal as usize));
    let place = place.ok_or_else(|| device_error("hipSetDevice", "HIP", INVALID_DEVICE, ""))?;
    let context = place.get_or_init(|| cuda.primary_context(ordinal)).clone()?;
    // SAFETY: a primary context is never released.
    unsafe { cuda.set_context(context) }
}

/// Runs `call`, first putting a thread that has no context on device 0, as HIP does.
fn in_context(call: impl FnOnce(&Driver) -> hipError_t) -> hipError_t {
    let current = contexts().and_then(|_| Cuda::get()?.current_context());
    let entered = current.and_then(|now| if now.0.is_null() { set_device(0) } else { Ok(()) });
    match (entered, &*DRIVER) {
        (Ok(()), Some(driver)) => call(driver),
        (Ok(()), None) => hipError_t(NOT_SUPPORTED),
        (failed, _) => status(failed),
    }
}

/// As [`in_context`], for what `ccl-nccl` has a method for.
fn through(call: impl FnOnce(&Cuda) -> Result<()>) -> hipError_t {
    in_context(|_| status(Cuda::get().and_then(call)))
}

/// The only errors without a code are those of a missing driver.
fn status(result: Result<()>) -> hipError_t {
    result.map_or_else(|error| error.code().map_or(hipErrorNoDevice, hipError_t), |()| hipSuccess)
}
