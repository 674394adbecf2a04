//! The vocabulary of `ccl` and the traits that a backend implements.
//!
//! Programs use the `ccl` crate. This one is for those who write a backend or a store: it does no
//! I/O and knows no vendor.

mod backend;
mod call;
mod call_site;
mod device;
mod dtype;
mod error;
mod health;
mod history;
mod lane;
mod rendezvous;
mod semaphore;
mod store;
mod tuning;

#[doc(hidden)]
pub mod codec;
#[doc(hidden)]
pub mod fp8;
pub mod scalar;
#[doc(hidden)]
pub mod steps;
#[doc(hidden)]
pub mod sync;

pub use backend::{Backend, Collectives, LibraryInfo, Mapping, MissingFeature, Setup};
pub use call::{Call, Norm, Op, OpKind, Signature, Span};
pub use call_site::CallSite;
pub use device::{Device, DeviceInfo, Link, LinkKind, RawEvent, RawGraph, RawStream};
pub use dtype::{DType, Element, ReduceOp};
pub use error::{Error, ErrorKind, Result};
pub use health::{Absence, FailureListener, Health};
pub use history::Record;
pub use lane::LaneId;
pub use rendezvous::Rendezvous;
pub use store::Store;
pub use tuning::{Path, Tuning};
#[doc(hidden)]
pub use {
    backend::Replay,
    call_site::at_site,
    device::LaunchOrder,
    error::Ranks,
    health::Peers,
    history::History,
    rendezvous::Overtime,
    semaphore::{SemaphoreWait, Semaphores},
};
