//! What the kernel is asked for besides sockets: random bytes, the identity of the host, and an
//! immediate exit.

use std::io;

/// Returns the id of the running kernel, which is the same in every container of a host.
pub fn boot_id() -> io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// Returns this host's name.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Writes `message` to stderr, flushes the C library's files, and ends the process. No more exit
/// handlers run, since they would let failed work drain.
pub fn exit_now(status: i32, message: String) -> ! {
    let (done, wait) = std::sync::mpsc::channel::<()>();
    // Another thread writes, since a full pipe or a locked file would block it.
    let _ = std::thread::Builder::new().spawn(move || {
        let _done = done;
        let _ = rustix::io::write(io::stderr(), message.as_bytes());
        // SAFETY: null means every open file.
        unsafe { libc::fflush(std::ptr::null_mut()) };
    });
    let _ = wait.recv_timeout(std::time::Duration::from_secs(1));
    // SAFETY: the function only ends the process.
    unsafe { libc::_exit(status) }
}

pub(crate) fn random() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}
