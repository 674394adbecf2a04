//! `libccl_nccl.so`: the host functions of NCCL 2.28's `nccl.h`, on top of `ccl`.
//!
//! [`exports`] mirrors the header. Each function has the contract of its namesake there, and
//! `docs/reference/c.md` lists the differences.
//!
//! The library uses only the public API of `ccl`. Each module imports only those before it: `sys`,
//! `abi`, `status`, `handle`, `call`, `group`, `lifecycle`, `memory`, `exports`.

mod abi;
mod call;
mod exports;
mod group;
mod handle;
mod lifecycle;
mod memory;
mod status;
mod sys;
