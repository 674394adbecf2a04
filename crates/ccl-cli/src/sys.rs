//! The system calls.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use serde::{Deserialize, Serialize};

/// What was this program's stdout. It stays open, here and in the processes started from here.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Stdout(RawFd);

impl Stdout {
    /// Takes stdout for results alone. What a vendor's library prints from now on goes to stderr.
    pub fn reserve() -> io::Result<Self> {
        let kept = rustix::io::dup(io::stdout())?;
        rustix::stdio::dup2_stdout(io::stderr())?;
        Ok(Self(kept.into_raw_fd()))
    }

    pub fn open(self) -> io::Result<File> {
        // SAFETY: the descriptor is never closed, and workers inherit it under the same number.
        unsafe { BorrowedFd::borrow_raw(self.0) }.try_clone_to_owned().map(File::from)
    }
}

/// The bytes of memory that the host has.
pub fn total_memory() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram * u64::from(info.mem_unit)
}
