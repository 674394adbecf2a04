//! The system calls.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

pub use rustix::process::Resource;
use rustix::process::{self, Signal};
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

/// This process's limit on `resource`, if it has one.
pub fn limit(resource: Resource) -> Option<u64> {
    process::getrlimit(resource).current
}

/// The bytes that this process may still put in `folder`.
pub fn room_in(folder: &str) -> io::Result<u64> {
    rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?;
    let stat = rustix::fs::statvfs(folder)?;
    // A tmpfs without a size counts no blocks.
    Ok(if stat.f_blocks == 0 { total_memory() } else { stat.f_bavail * stat.f_frsize })
}

/// Whether the kernel lets this process copy the byte at `address` out of process `pid`.
pub fn can_read_process(pid: u32, address: usize) -> bool {
    let mut byte = 0u8;
    let [local, remote] = [(&raw mut byte).cast(), std::ptr::without_provenance_mut(address)]
        .map(|iov_base| libc::iovec { iov_base, iov_len: 1 });
    // SAFETY: the kernel writes only `byte`, and checks the other address itself.
    unsafe { libc::process_vm_readv(pid as libc::pid_t, &local, 1, &remote, 1, 0) == 1 }
}

/// Ends this process without running exit handlers, in which a vendor's library may hang.
pub fn die() -> ! {
    let _ = process::kill_process(process::getpid(), Signal::KILL);
    std::process::abort()
}
