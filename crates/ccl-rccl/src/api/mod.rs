//! The part of HIP's C interface that we use. None of it changed between ROCm 6 and 7.

#![allow(missing_docs, nonstandard_style, reason = "the names are those of hip_runtime_api.h")]

#[cfg(feature = "hip-sys")]
mod hip_sys_types;

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

pub use ccl_core::{RawEvent as hipEvent_t, RawStream as hipStream_t};
pub use ccl_gpu::vendor::{
    CaptureMode as hipStreamCaptureMode, Graph as hipGraphExec_t, GraphDefinition as hipGraph_t,
    HostFn as hipHostFn_t, Kernel as hipFunction_t, Module as hipModule_t, Node as hipGraphNode_t,
};

pub type hipDevice_t = c_int;

ccl_gpu::constants! {
    enum hipError_t {
        hipSuccess = 0, hipErrorNoDevice = 100, hipErrorInvalidHandle = 400, hipErrorNotReady = 600,
        hipErrorPeerAccessAlreadyEnabled = 704,
    }
    enum hipDeviceAttribute_t { hipDeviceAttributeMultiprocessorCount = 63 }
    enum hipMemcpyKind { hipMemcpyDefault = 4 }
    enum hipStreamCaptureStatus { hipStreamCaptureStatusNone = 0 }
    const hipStreamNonBlocking: c_uint = 1;
    const hipEventDefault: c_uint = 0;
    const hipIpcMemLazyEnablePeerAccess: c_uint = 1;
    const hipDeviceMallocUncached: c_uint = 3;
    const hipHostMallocPortable: c_uint = 1;
    const hipHostMallocMapped: c_uint = 2;
    const hipHostMallocCoherent: c_uint = 1 << 30;
    const hipHostRegisterPortable: c_uint = 1;
    const hipHostRegisterMapped: c_uint = 2;
    const hipStreamAddCaptureDependencies: c_uint = 0;
    const HSA_AMD_LINK_INFO_TYPE_PCIE: u32 = 2;
    const HSA_AMD_LINK_INFO_TYPE_XGMI: u32 = 4;
}

ccl_gpu::structs! {
    struct hipUUID { bytes: [u8; 16] }
    struct hipIpcMemHandle_t { reserved: [u8; 64] }
}

/// Declares the table and, with `hip-sys`, requires each function to have that crate's type.
macro_rules! checked_functions {
    ($(fn $name:ident($($type:ty),*) -> $result:ty;)*) => {
        ccl_gpu::functions! {
            /// The functions of the HIP runtime.
            pub struct Runtime;
            $(fn $name($($type),*) -> $result;)*
        }
        #[cfg(feature = "hip-sys")]
        const _: () = {
            use hip_sys_types::Theirs;
            $(let _: unsafe extern "C" fn($(Theirs<$type>),*) -> Theirs<$result> =
                hip_sys::hiprt::$name;)*
        };
    };
}

checked_functions! {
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

    fn hipMalloc(*mut *mut c_void, usize) -> hipError_t;
    fn hipExtMallocWithFlags(*mut *mut c_void, usize, c_uint) -> hipError_t;
    fn hipHostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
    fn hipHostRegister(*mut c_void, usize, c_uint) -> hipError_t;
    fn hipHostGetDevicePointer(*mut *mut c_void, *mut c_void, c_uint) -> hipError_t;
    fn hipHostUnregister(*mut c_void) -> hipError_t;
    fn hipFree(*mut c_void) -> hipError_t;
    fn hipMemsetAsync(*mut c_void, c_int, usize, hipStream_t) -> hipError_t;
    fn hipMemsetD32Async(*mut c_void, c_int, usize, hipStream_t) -> hipError_t;
    fn hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t) -> hipError_t;

    fn hipDeviceGetStreamPriorityRange(*mut c_int, *mut c_int) -> hipError_t;
    fn hipStreamCreateWithPriority(*mut hipStream_t, c_uint, c_int) -> hipError_t;
    fn hipStreamDestroy(hipStream_t) -> hipError_t;
    fn hipStreamSynchronize(hipStream_t) -> hipError_t;
    fn hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint) -> hipError_t;
    fn hipLaunchHostFunc(hipStream_t, hipHostFn_t, *mut c_void) -> hipError_t;

    fn hipEventCreateWithFlags(*mut hipEvent_t, c_uint) -> hipError_t;
    fn hipEventDestroy(hipEvent_t) -> hipError_t;
    fn hipEventRecord(hipEvent_t, hipStream_t) -> hipError_t;
    fn hipEventElapsedTime(*mut f32, hipEvent_t, hipEvent_t) -> hipError_t;

    fn hipThreadExchangeStreamCaptureMode(*mut hipStreamCaptureMode) -> hipError_t;
    fn hipStreamIsCapturing(hipStream_t, *mut hipStreamCaptureStatus) -> hipError_t;
    fn hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode) -> hipError_t;
    fn hipStreamEndCapture(hipStream_t, *mut hipGraph_t) -> hipError_t;
    fn hipStreamGetCaptureInfo_v2(
        hipStream_t, *mut hipStreamCaptureStatus, *mut c_ulonglong, *mut hipGraph_t,
        *mut *const hipGraphNode_t, *mut usize
    ) -> hipError_t;
    fn hipStreamUpdateCaptureDependencies(
        hipStream_t, *mut hipGraphNode_t, usize, c_uint
    ) -> hipError_t;
    fn hipGraphAddEventWaitNode(
        *mut hipGraphNode_t, hipGraph_t, *const hipGraphNode_t, usize, hipEvent_t
    ) -> hipError_t;
    fn hipGraphAddEventRecordNode(
        *mut hipGraphNode_t, hipGraph_t, *const hipGraphNode_t, usize, hipEvent_t
    ) -> hipError_t;
    fn hipGraphAddDependencies(
        hipGraph_t, *const hipGraphNode_t, *const hipGraphNode_t, usize
    ) -> hipError_t;
    fn hipGraphRemoveDependencies(
        hipGraph_t, *const hipGraphNode_t, *const hipGraphNode_t, usize
    ) -> hipError_t;
    fn hipGraphInstantiateWithFlags(*mut hipGraphExec_t, hipGraph_t, c_ulonglong) -> hipError_t;
    fn hipGraphDestroy(hipGraph_t) -> hipError_t;
    fn hipGraphLaunch(hipGraphExec_t, hipStream_t) -> hipError_t;
    fn hipGraphExecDestroy(hipGraphExec_t) -> hipError_t;

    fn hipIpcGetMemHandle(*mut hipIpcMemHandle_t, *mut c_void) -> hipError_t;
    fn hipIpcOpenMemHandle(*mut *mut c_void, hipIpcMemHandle_t, c_uint) -> hipError_t;
    fn hipIpcCloseMemHandle(*mut c_void) -> hipError_t;

    fn hipModuleLoadData(*mut hipModule_t, *const c_void) -> hipError_t;
    fn hipModuleUnload(hipModule_t) -> hipError_t;
    fn hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char) -> hipError_t;
    fn hipModuleLaunchKernel(
        hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
        *mut *mut c_void, *mut *mut c_void
    ) -> hipError_t;
}
