//! The descriptors that a forked child must not keep open, or its parent would seem to live on.
//!
//! The kernel holds the mark, so there is no list to go stale, nor a lock to inherit.

use std::ffi::c_int;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// Linux's `F_SETSIG` and `F_GETSIG`. The signal is never sent, since nothing asks for `O_ASYNC`.
const SET_MARK: c_int = 10;
const GET_MARK: c_int = 11;
/// A real-time signal that programs seldom choose. qemu-user refuses the highest few.
const MARK: c_int = 53;

/// Marks `file` for [`release_inherited`].
pub fn keep_from_children(file: impl AsFd) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the call takes no pointer.
    check(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), SET_MARK, MARK) })
}

/// In a forked child, closes the connections, listeners and store files of the parent's
/// communicators and stores. Otherwise the parent's peers do not see it die while the child lives.
///
/// # Safety
///
/// The process has just been forked, and will neither use nor drop what `ccl` made before that.
pub unsafe fn release_inherited() -> io::Result<()> {
    // The numbers stay taken, so that a forgotten owner can never reach another file.
    let null = File::open("/dev/null")?;
    for entry in fs::read_dir("/proc/self/fd")? {
        let Ok(fd) = entry?.file_name().to_string_lossy().parse() else { continue };
        // SAFETY: neither call takes a pointer, and a marked descriptor is not used again.
        unsafe {
            if libc::fcntl(fd, GET_MARK) == MARK {
                check(libc::dup3(null.as_raw_fd(), fd, libc::O_CLOEXEC))?;
            }
        }
    }
    Ok(())
}

fn check(status: c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
