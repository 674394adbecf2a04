//! The system calls that the standard library lacks.

mod fork;
mod poller;

use std::fs::File;
use std::io::{self, IoSlice};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

pub use fork::{keep_from_children, release_inherited};
pub use poller::{Interest, Poller};
use rustix::net::{SendFlags, sockopt};

pub(crate) fn random() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}

/// What names this running kernel, in every container on it.
pub fn boot_id() -> io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// Lets as many connections queue as the system allows: one that does not fit waits a second.
pub(crate) fn widen_backlog(listener: &TcpListener) -> io::Result<()> {
    Ok(rustix::net::listen(listener, i32::MAX)?)
}

/// Sends small messages at once, and notices within two minutes that the other host is gone.
pub(crate) fn tune(socket: impl AsFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(10))?;
    sockopt::set_tcp_keepcnt(&socket, 6)?;
    Ok(sockopt::set_socket_keepalive(&socket, true)?)
}

/// Makes the kernel probe the other host when nothing else is sent, and end the connection once
/// that host has been silent for `limit`.
pub fn heartbeat(socket: &TcpStream, limit: Duration) -> io::Result<()> {
    let period = Duration::from_secs((limit.as_secs() / 8).clamp(1, 60));
    sockopt::set_tcp_keepidle(socket, period)?;
    sockopt::set_tcp_keepintvl(socket, period)?;
    Ok(sockopt::set_tcp_user_timeout(socket, limit.as_millis().clamp(1, i32::MAX as u128) as u32)?)
}

/// Sends without a signal if the peer is gone.
pub fn send(stream: &TcpStream, parts: &[IoSlice]) -> io::Result<usize> {
    Ok(rustix::net::sendmsg(stream, parts, &mut Default::default(), SendFlags::NOSIGNAL)?)
}

/// Closes `stream` so that its port is free at once.
pub(crate) fn reset(stream: TcpStream) -> io::Result<()> {
    Ok(sockopt::set_socket_linger(stream, Some(Duration::ZERO))?)
}

#[derive(Clone, Copy)]
pub(crate) enum Lock {
    Shared,
    Exclusive,
    Released,
}

impl Lock {
    fn on(self, bytes: Range<libc::off_t>) -> libc::flock {
        let kind = match self {
            Self::Shared => libc::F_RDLCK,
            Self::Exclusive => libc::F_WRLCK,
            Self::Released => libc::F_UNLCK,
        };
        let (l_type, l_whence) = (kind as libc::c_short, libc::SEEK_SET as libc::c_short);
        libc::flock {
            l_type,
            l_whence,
            l_start: bytes.start,
            l_len: bytes.end - bytes.start,
            l_pid: 0,
        }
    }
}

/// The whole extent of another's lock on any of these `bytes` of `file`.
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
