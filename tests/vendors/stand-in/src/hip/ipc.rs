//! Memory shared between processes: exporting moves it into an anonymous file.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process;

use rustix::fs::{MemfdFlags, memfd_create};

use super::memory::{Bytes, Origin, map};
use super::*;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle {
    process: u32,
    descriptor: i32,
    unused: [u8; 56],
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipIpcGetMemHandle(handle: *mut IpcHandle, address: usize) -> Status {
    call("hipIpcGetMemHandle", || {
        let block = state().blocks.get(&address).filter(|b| b.origin == Origin::Malloc).cloned();
        let block = block.ok_or(Failure::Misuse(INVALID_VALUE, "not what hipMalloc gave"))?;
        let mut bytes = block.bytes.lock().unwrap();
        if let Bytes::Private(private) = &*bytes {
            let mut file = File::from(memfd_create("stand-in", MemfdFlags::CLOEXEC).unwrap());
            file.write_all(private).unwrap();
            *bytes = Bytes::Shared(file);
        }
        let Bytes::Shared(file) = &*bytes else { unreachable!() };
        let (process, descriptor) = (process::id(), file.as_raw_fd());
        // SAFETY: the caller gives room for a handle, whose C type is an array of bytes.
        unsafe { handle.write_unaligned(IpcHandle { process, descriptor, unused: [0; 56] }) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipIpcOpenMemHandle(
    address: Out<usize>,
    handle: IpcHandle,
    flags: u32,
) -> Status {
    call("hipIpcOpenMemHandle", || {
        let IpcHandle { process, descriptor, .. } = handle;
        require(flags == 1, INVALID_VALUE, "flags must be hipIpcMemLazyEnablePeerAccess")?;
        require(process != process::id(), INVALID_HANDLE, "this process exported the memory")?;
        let path = format!("/proc/{process}/fd/{descriptor}");
        let file = File::options().read(true).write(true).open(path);
        let file = file.map_err(|_| Failure::Status(INVALID_HANDLE))?;
        let len = file.metadata().unwrap().len();
        put(address, map(len as usize, DEVICE.get(), Origin::Import, Bytes::Shared(file)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipIpcCloseMemHandle(address: usize) -> Status {
    call("hipIpcCloseMemHandle", || {
        let block = state().blocks.remove(&address).filter(|block| block.origin == Origin::Import);
        require(block.is_some(), INVALID_VALUE, "not what hipIpcOpenMemHandle gave")
    })
}
