//! `libccl_nccl.so`: the host functions of NCCL 2.28's `nccl.h`, on top of `ccl`.
//!
//! [`exports`] mirrors the header. Each function has the contract of its namesake there, and
//! `docs/reference/c.md` lists the differences.

mod abi;
mod call;
mod exports;
mod group;
mod handle;
mod life;
mod memory;
mod status;
mod sys;
