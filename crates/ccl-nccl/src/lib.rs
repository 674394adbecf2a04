//! The NVIDIA backend of `ccl`: NCCL and the CUDA driver, both loaded at run time.
//!
//! Programs use the `ccl` crate with its `nccl` feature.

use std::path::PathBuf;
use std::sync::Arc;

use ccl_core::Backend;

mod cuda;
#[doc(hidden)]
pub mod nvml;

#[doc(hidden)]
pub use cuda::{Cuda, Driver};
pub use cudarc;

/// The backend `nccl`. It loads nothing until it is used.
///
/// NCCL is the file or folder `library`, else `CCL_NCCL_LIBRARY`, else it is searched for.
pub fn backend(library: Option<PathBuf>) -> Arc<dyn Backend> {
    ccl_gpu::backend::<Cuda>(library)
}
