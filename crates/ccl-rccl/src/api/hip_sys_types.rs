//! Maps our types to those of the `hip-sys` crate, so that our declarations can be checked against it.

use std::ffi::c_void;

use hip_sys::hiprt;

use crate::api;

/// The type that `hip-sys` uses where we use `T`.
pub(crate) type Theirs<T> = <T as Declared>::Theirs;

pub(crate) trait Declared {
    type Theirs;
}

impl<T: Declared> Declared for *mut T {
    type Theirs = *mut T::Theirs;
}

impl<T: Declared> Declared for *const T {
    type Theirs = *const T::Theirs;
}

macro_rules! declared {
    ($($plain:ty),*; $($name:ident),*) => {
        $(impl Declared for $plain {
            type Theirs = Self;
        })*
        $(
            impl Declared for api::$name {
                type Theirs = hiprt::$name;
            }
            const _: () = assert!(size_of::<api::$name>() == size_of::<hiprt::$name>());
            const _: () = assert!(align_of::<api::$name>() == align_of::<hiprt::$name>());
        )*
    };
}

declared! {
    c_void, i8, u8, i32, u32, u64, usize, f32;
    hipDeviceAttribute_t, hipError_t, hipEvent_t, hipFunction_t, hipGraph_t, hipGraphExec_t,
    hipGraphNode_t, hipHostFn_t, hipIpcMemHandle_t, hipMemcpyKind, hipModule_t, hipStream_t,
    hipStreamCaptureMode, hipStreamCaptureStatus, hipUUID
}
