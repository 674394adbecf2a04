//! The AMD backend of `ccl`: RCCL and the HIP runtime, both loaded at run time.
//!
//! Programs use the `ccl` crate with its `rccl` feature.

use std::path::PathBuf;
use std::sync::Arc;

use ccl_core::Backend;

#[doc(hidden)]
pub mod api;
mod hip;
mod hive;
#[cfg(feature = "hip-sys")]
mod interop;

#[doc(hidden)]
pub use hip::Hip;
#[cfg(feature = "hip-sys")]
pub use {hip_sys, interop::raw_stream};

/// The backend `rccl`. It loads nothing until it is used.
///
/// RCCL is the file or folder `library`, else `CCL_RCCL_LIBRARY`, else it is searched for. The HIP
/// runtime is `CCL_HIP_LIBRARY`, else it is searched for.
pub fn backend(library: Option<PathBuf>) -> Arc<dyn Backend> {
    ccl_gpu::backend::<Hip>(library)
}
