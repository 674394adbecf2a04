//! The vendor's libraries: how each is found and loaded, and the functions that we call in it.

pub mod compiler;
pub mod discovery;
pub mod ffi;
pub(crate) mod library;
pub mod nccl;
pub(crate) mod shared_object;
pub(crate) mod sys;
pub mod vendor;
