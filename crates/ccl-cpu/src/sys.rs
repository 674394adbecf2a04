//! This crate's system calls.

use std::fs::File;
use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use ccl_core::Span;
use memmap2::{MmapOptions, MmapRaw};
use rustix::buffer::spare_capacity;
use rustix::event::EventfdFlags;
pub(crate) use rustix::event::epoll::EventFlags as Interest;
use rustix::event::epoll::{self, EventData};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::retry_on_intr;
use rustix::net::SendFlags;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, futex};
use serde::{Deserialize, Serialize};

/// Zeroed memory that other processes can map. It has no name in any file system, so it goes with
/// its last user however that ends, and the size of `/dev/shm` does not limit it.
pub(crate) struct SharedFile {
    file: File,
    pub address: FileAddress,
}

/// Where a process of the same host and PID namespace finds a [`SharedFile`] while it is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileAddress {
    pid: u32,
    fd: i32,
    /// Random, and part of the file's label, so that no other file is mistaken for it.
    pub id: u64,
    pub bytes: usize,
}

impl SharedFile {
    pub fn create(bytes: usize) -> io::Result<Self> {
        // Past this limit the kernel sends a fatal signal.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < bytes as u64) {
            return Err(io::Error::other(format!(
                "{bytes} bytes are more than `ulimit -f` allows"
            )));
        }
        let id = getrandom::u64().map_err(io::Error::other)?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create(label(id), flags)?);
        file.set_len(bytes as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        let address = FileAddress { pid: std::process::id(), fd: file.as_raw_fd(), id, bytes };
        Ok(Self { file, address })
    }

    pub fn map(&self) -> io::Result<MmapRaw> {
        map(&self.file, self.address.bytes, true)
    }

    /// Gives these pages back to the kernel. They read as zeros afterwards.
    pub fn discard(&self, offset: usize, bytes: usize) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(&self.file, flags, offset as u64, bytes as u64)?)
    }
}

impl FileAddress {
    pub fn map(&self, writable: bool) -> io::Result<MmapRaw> {
        let path = format!("/proc/{}/fd/{}", self.pid, self.fd);
        if !std::fs::read_link(&path)?.to_string_lossy().contains(&label(self.id)) {
            return Err(io::Error::other("the process is in another PID namespace, or gone"));
        }
        map(&File::options().read(true).write(writable).open(path)?, self.bytes, writable)
    }
}

fn label(id: u64) -> String {
    format!("ccl-{id:016x}")
}

fn map(file: &File, bytes: usize, writable: bool) -> io::Result<MmapRaw> {
    let mut options = MmapOptions::new();
    let options = options.len(bytes).no_reserve_swap();
    let map = if writable { options.map_raw(file) } else { options.map_raw_read_only(file) }?;
    // A core dump would fill in every hole of these sparse files.
    map.advise(memmap2::Advice::DontDump)?;
    Ok(map)
}

/// The same for all processes under one running kernel, containers or not.
pub(crate) fn boot_id() -> io::Result<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
}

/// Under one kernel, the same for all processes that know each other by the same process ids.
pub(crate) fn pid_namespace() -> io::Result<String> {
    Ok(std::fs::read_link("/proc/self/ns/pid")?.display().to_string())
}

/// Sends without waiting, and without a signal if the peer is gone.
pub(crate) fn send(stream: &TcpStream, parts: &[IoSlice]) -> io::Result<usize> {
    Ok(rustix::net::sendmsg(stream, parts, &mut Default::default(), SendFlags::NOSIGNAL)?)
}

/// Reports a socket's token once when it is ready, and then not until it is renewed.
pub(crate) struct Poller {
    epoll: OwnedFd,
    stop: OwnedFd,
}

const STOP: u64 = u64::MAX;

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let stop = rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &stop, EventData::new_u64(STOP), Interest::IN)?;
        Ok(Self { epoll, stop })
    }

    pub fn add(&self, socket: &TcpStream, token: usize, interest: Interest) -> io::Result<()> {
        let token = EventData::new_u64(token as u64);
        Ok(epoll::add(&self.epoll, socket, token, interest | Interest::ONESHOT)?)
    }

    pub fn renew(&self, socket: &TcpStream, token: usize, interest: Interest) -> io::Result<()> {
        let token = EventData::new_u64(token as u64);
        Ok(epoll::modify(&self.epoll, socket, token, interest | Interest::ONESHOT)?)
    }

    /// Sleeps until some sockets are ready, and gives their tokens; or `None` once it is stopped.
    pub fn wait(&self) -> io::Result<Option<Vec<usize>>> {
        let mut events = Vec::with_capacity(64);
        retry_on_intr(|| epoll::wait(&self.epoll, spare_capacity(&mut events), None))?;
        let tokens = events.iter().map(|event| event.data.u64());
        Ok(tokens.map(|token| (token != STOP).then_some(token as usize)).collect())
    }

    pub fn stop(&self) {
        // It fails only if the counter is full.
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
    }
}

/// Copies from another process's memory, which the kernel or a sandbox may forbid.
///
/// # Safety
///
/// `to` may be written.
pub(crate) unsafe fn read_process(pid: u32, from: usize, to: Span) -> io::Result<()> {
    let local = libc::iovec { iov_base: to.ptr.cast(), iov_len: to.bytes };
    let remote = libc::iovec { iov_base: from as *mut _, iov_len: to.bytes };
    // SAFETY: the kernel writes only `to`, and checks the other range itself.
    match unsafe { libc::process_vm_readv(pid as libc::pid_t, &local, 1, &remote, 1, 0) } {
        read if read == to.bytes as isize => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

/// The CPUs that the calling thread may run on.
pub(crate) fn allowed_cpus() -> Vec<usize> {
    let set = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

pub(crate) fn physical_memory() -> usize {
    let info = rustix::system::sysinfo();
    info.totalram as usize * info.mem_unit as usize
}

pub(crate) fn page_size() -> usize {
    rustix::param::page_size()
}

/// Sleeps while `word`, which may be in shared memory, holds `expected`. It may return early.
#[cfg_attr(loom, expect(dead_code))]
pub(crate) fn futex_wait(word: &std::sync::atomic::AtomicU32, expected: u32, timeout: Duration) {
    let _ = futex::wait(word, futex::Flags::empty(), expected, timeout.try_into().ok().as_ref());
}

#[cfg_attr(loom, expect(dead_code))]
pub(crate) fn futex_wake_all(word: &std::sync::atomic::AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}
