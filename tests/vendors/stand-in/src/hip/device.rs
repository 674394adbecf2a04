//! Devices, versions and error texts.

use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use super::*;
use crate::entry::setting;

/// Gives the number of hardware queues, which the runtime reads once, in its first call.
pub fn queues() -> i32 {
    static QUEUES: LazyLock<i32> = LazyLock::new(|| setting("GPU_MAX_HW_QUEUES", 4));
    *QUEUES
}

pub fn count() -> i32 {
    static COUNT: LazyLock<i32> = LazyLock::new(|| setting("STAND_IN_DEVICES", 8));
    *COUNT
}

pub fn version() -> i32 {
    setting("STAND_IN_HIP_VERSION", 70_200_000)
}

#[unsafe(no_mangle)]
pub extern "C" fn hipRuntimeGetVersion(out: Out<i32>) -> Status {
    call("hipRuntimeGetVersion", || put(out, version()))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetErrorString(status: Status) -> *const c_char {
    let text: &CStr = match status {
        0 => c"no error",
        INVALID_VALUE => c"invalid argument",
        OUT_OF_MEMORY => c"out of memory",
        NO_DEVICE => c"no ROCm-capable device is detected",
        INVALID_DEVICE => c"invalid device ordinal",
        INVALID_HANDLE => c"invalid resource handle",
        NOT_READY => c"device not ready",
        NOT_SUPPORTED => c"operation not supported",
        CAPTURE_UNSUPPORTED..=CAPTURE_WRONG_THREAD => c"a rule of stream capture was broken",
        _ => c"unknown error",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDeviceCount(devices: Out<i32>) -> Status {
    call("hipGetDeviceCount", || put(devices, count()))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGetDevice(device: Out<i32>) -> Status {
    call("hipGetDevice", || put(device, DEVICE.get()))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipSetDevice(device: i32) -> Status {
    call("hipSetDevice", || check(device).map(|()| DEVICE.set(device)))
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    call("hipDeviceGet", || check(ordinal).and_then(|()| put(device, ordinal)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipDeviceGetName(name: *mut u8, room: i32, device: i32) -> Status {
    // SAFETY: the caller gives `room` bytes.
    call("hipDeviceGetName", || unsafe { put_text(name, room, device, "Stand-in GPU") })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipDeviceGetPCIBusId(id: *mut u8, room: i32, device: i32) -> Status {
    let text = format!("ffff:{device:02x}:00.0");
    // SAFETY: the caller gives `room` bytes.
    call("hipDeviceGetPCIBusId", || unsafe { put_text(id, room, device, &text) })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) -> Status {
    call("hipDeviceGetUuid", || {
        check(device)?;
        put(uuid, format!("stand-in{device:08x}").into_bytes().try_into().unwrap())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) -> Status {
    call("hipDeviceCanAccessPeer", || {
        check(device).and(check(peer)).and_then(|()| put(can, (device != peer).into()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceEnablePeerAccess(peer: i32, _flags: u32) -> Status {
    call("hipDeviceEnablePeerAccess", || {
        require(peer != DEVICE.get(), INVALID_DEVICE, "a device is not its own peer")
            .and(check(peer))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGetAttribute(value: Out<i32>, which: i32, device: i32) -> Status {
    const COMPUTE_UNITS: i32 = 63;
    call("hipDeviceGetAttribute", || {
        require(which == COMPUTE_UNITS, INVALID_VALUE, "unknown attribute")?;
        check(device).and_then(|()| put(value, 304))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn hipExtGetLinkTypeAndHopCount(
    from: i32,
    to: i32,
    kind: Out<u32>,
    hops: Out<u32>,
) -> Status {
    const PCIE: u32 = 2;
    const XGMI: u32 = 4;
    call("hipExtGetLinkTypeAndHopCount", || {
        check(from).and(check(to))?;
        require(from != to, INVALID_VALUE, "a device has no link to itself")?;
        let is_pcie = setting("STAND_IN_PCIE", 0) != 0;
        put(kind, if is_pcie { PCIE } else { XGMI }).and(put(hops, 1))
    })
}

/// No status is kept.
#[unsafe(no_mangle)]
pub extern "C" fn hipGetLastError() -> Status {
    0
}

pub(super) fn check(device: i32) -> Result {
    require((0..count()).contains(&device), INVALID_DEVICE, "no such device")
}

unsafe fn put_text(to: *mut u8, room: i32, device: i32, text: &str) -> Result {
    check(device)?;
    require(!to.is_null() && room > text.len() as i32, INVALID_VALUE, "no room for the text")?;
    // SAFETY: the caller gives `room` bytes, which hold the text and its terminator.
    unsafe { to.copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
    Ok(())
}
