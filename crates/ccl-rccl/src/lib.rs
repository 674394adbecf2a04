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

#[doc(hidden)]
pub use hip::Hip;
#[cfg(feature = "hip-sys")]
pub use hip_sys;

/// Returns the backend `rccl`, which loads nothing until it is used.
///
/// RCCL is loaded from the file or folder `library`, or else from `CCL_RCCL_LIBRARY`, and the HIP
/// runtime from `CCL_HIP_LIBRARY`. A library whose place is not given is searched for.
pub fn backend(library: Option<PathBuf>) -> Arc<dyn Backend> {
    ccl_gpu::backend::<Hip>(library)
}
