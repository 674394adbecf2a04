//! All that the NCCL and RCCL backends of `ccl` share, generic over a [`Vendor`].
//!
//! Programs use the `ccl` crate with its `nccl` or `rccl` feature. This one serves the vendor
//! crates, `ccl-nccl` and `ccl-rccl`.

mod backend;
mod batch;
mod block_cache;
mod collectives;
mod connect;
mod device;
mod exit;
mod gpu;
mod handle;
mod launch_order;
mod library;
mod peer;
mod queue;
mod rehearsal;
mod semaphores;
mod sharing;
mod signals;
mod silence;
mod staged;
mod steps;
mod sys;
mod teardown;
mod window;
mod workspace;

#[doc(hidden)]
pub mod compiler;
#[cfg(feature = "conformance")]
#[doc(hidden)]
pub mod conformance;
#[doc(hidden)]
pub mod discovery;
#[doc(hidden)]
pub mod ffi;
#[doc(hidden)]
pub mod kernels;
#[doc(hidden)]
pub mod nccl;
#[doc(hidden)]
pub mod vendor;

#[doc(hidden)]
pub use {backend::backend, collectives::bare, sys::SharedObject, vendor::Vendor};
