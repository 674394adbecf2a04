//! The part of HIP's C interface that we use and that `ccl_gpu::vendor::common` lacks. None of it
//! changed between ROCm 6 and 7.

#![allow(missing_docs, nonstandard_style, reason = "the names are those of hip_runtime_api.h")]

use std::ffi::{c_char, c_int, c_uint, c_void};

use ccl_gpu::vendor::common::{hipError_t, hipEvent_t, hipStream_t, hipUUID};

pub type hipDevice_t = c_int;

ccl_gpu::constants! {
    enum hipDeviceAttribute_t { hipDeviceAttributeMultiprocessorCount = 63 }
    enum hipMemcpyKind { hipMemcpyDefault = 4 }
    const hipEventDefault: c_uint = 0;
    const hipDeviceMallocUncached: c_uint = 3;
    const hipHostMallocPortable: c_uint = 1;
    const hipHostMallocMapped: c_uint = 2;
    const hipHostMallocCoherent: c_uint = 1 << 30;
    const HSA_AMD_LINK_INFO_TYPE_PCIE: u32 = 2;
    const HSA_AMD_LINK_INFO_TYPE_XGMI: u32 = 4;
}

ccl_gpu::functions! {
    /// The functions of the HIP runtime that only this crate calls.
    pub struct Runtime;
    fn hipRuntimeGetVersion(*mut c_int) -> hipError_t;
    fn hipGetErrorString(hipError_t) -> *const c_char;
    fn hipGetLastError() -> hipError_t;
    fn hipGetDeviceCount(*mut c_int) -> hipError_t;
    fn hipGetDevice(*mut c_int) -> hipError_t;
    fn hipSetDevice(c_int) -> hipError_t;
    fn hipDeviceGet(*mut hipDevice_t, c_int) -> hipError_t;
    fn hipDeviceGetName(*mut c_char, c_int, hipDevice_t) -> hipError_t;
    fn hipDeviceGetUuid(*mut hipUUID, hipDevice_t) -> hipError_t;
    fn hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> hipError_t;
    fn hipDeviceCanAccessPeer(*mut c_int, c_int, c_int) -> hipError_t;
    fn hipDeviceEnablePeerAccess(c_int, c_uint) -> hipError_t;
    fn hipDeviceGetAttribute(*mut c_int, hipDeviceAttribute_t, c_int) -> hipError_t;
    fn hipExtGetLinkTypeAndHopCount(c_int, c_int, *mut u32, *mut u32) -> hipError_t;
    fn hipExtMallocWithFlags(*mut *mut c_void, usize, c_uint) -> hipError_t;
    fn hipHostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
    fn hipMemsetAsync(*mut c_void, c_int, usize, hipStream_t) -> hipError_t;
    fn hipMemsetD32Async(*mut c_void, c_int, usize, hipStream_t) -> hipError_t;
    fn hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t) -> hipError_t;
    fn hipEventCreateWithFlags(*mut hipEvent_t, c_uint) -> hipError_t;
}
