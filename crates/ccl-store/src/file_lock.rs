//! Locks on byte ranges of a file, which the standard library lacks.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

/// The state that a range of a file is to have.
#[derive(Clone, Copy)]
pub(crate) enum Lock {
    Shared = libc::F_RDLCK as isize,
    Exclusive = libc::F_WRLCK as isize,
    Released = libc::F_UNLCK as isize,
}

impl Lock {
    fn on(self, bytes: Range<libc::off_t>) -> libc::flock {
        let (l_type, l_whence) = (self as libc::c_short, libc::SEEK_SET as libc::c_short);
        let (l_start, l_len) = (bytes.start, bytes.end - bytes.start);
        libc::flock { l_type, l_whence, l_start, l_len, l_pid: 0 }
    }
}

/// Returns the whole extent of another user's lock on any of these `bytes` of `file`.
pub(crate) fn find_lock(file: &File, bytes: Range<libc::off_t>) -> Option<Range<libc::off_t>> {
    let mut range = Lock::Exclusive.on(bytes);
    // SAFETY: `file` keeps the descriptor open, and the call writes only `range`, which outlives it.
    let asked = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &mut range) } == 0;
    let is_found = asked && range.l_type != libc::F_UNLCK as libc::c_short;
    is_found.then(|| range.l_start..range.l_start.saturating_add(range.l_len))
}

/// Changes the lock on these `bytes` of `file`, or returns false if another's lock is in the way.
/// The lock belongs to this opening of the file, not to the process, and ends with it.
pub(crate) fn try_lock(file: &File, bytes: Range<libc::off_t>, lock: Lock) -> io::Result<bool> {
    let range = lock.on(bytes);
    // SAFETY: `file` keeps the descriptor open, and the call only reads `range`, which outlives it.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &range) } == 0 {
        return Ok(true);
    }
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        Some(libc::EAGAIN | libc::EACCES) => Ok(false),
        _ => Err(error),
    }
}
