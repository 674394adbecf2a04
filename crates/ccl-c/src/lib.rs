//! `libccl_nccl.so`: the host functions of NCCL 2.28's `nccl.h`, on top of `ccl`.
//!
//! [`exports`] mirrors the header. Each function has the contract of its namesake there, and
//! `docs/reference/c.md` lists the differences.
//!
//! The library uses only the public API of `ccl`. Each module imports only those before it: `sys`,
//! `abi`, `status`, `operators`, `handle`, `call`, `all_to_all`, `group`, `lifecycle`, `memory`,
//! `queries`, `exports`. `dlopen` stands alone.

mod abi;
mod all_to_all;
mod call;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod dlopen;
mod exports;
mod group;
mod handle;
mod lifecycle;
mod memory;
mod operators;
mod queries;
mod status;
mod sys;
