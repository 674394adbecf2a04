//! RCCL: statuses, error texts, and the way to the HIP runtime.

pub mod calls;
pub mod comm;
pub mod group;
mod kernels;
mod mail;
mod op;
mod premul;
mod reduce;
mod window;

use std::env;
use std::ffi::{CStr, CString, c_char};
use std::sync::{LazyLock, Mutex};

use crate::entry::{self, Failure, Fault, Handle, Out, Result, Status, require, setting};
use crate::hip::{self, Runtime};

pub const UNHANDLED_HIP_ERROR: Status = 1;
pub const SYSTEM_ERROR: Status = 2;
pub const INTERNAL_ERROR: Status = 3;
pub const INVALID_ARGUMENT: Status = 4;
pub const INVALID_USAGE: Status = 5;
pub const REMOTE_ERROR: Status = 6;
pub const IN_PROGRESS: Status = 7;

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetVersion(version: Out<i32>) -> Status {
    call("ncclGetVersion", None, |_| put(version, release()))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    let text: &CStr = match status {
        0 => c"no error",
        UNHANDLED_HIP_ERROR => c"unhandled cuda error",
        SYSTEM_ERROR => c"unhandled system error",
        INTERNAL_ERROR => c"internal error",
        INVALID_ARGUMENT => c"invalid argument",
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"remote process exited or there was a network error",
        IN_PROGRESS => c"NCCL operation in progress",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_comm: Handle) -> *const c_char {
    LAST_ERROR.lock().unwrap().as_ptr()
}

fn release() -> i32 {
    setting("STAND_IN_VERSION", 22707)
}

static LAST_ERROR: Mutex<&CStr> = Mutex::new(c"");

/// The runtime of the file that serves as HIP, which need not be this copy.
static HIP: LazyLock<&Runtime> = LazyLock::new(|| {
    let Some(path) = env::var_os("CCL_HIP_LIBRARY") else { return &hip::standInRuntime };
    // SAFETY: only a copy of this library has the symbol, and such a copy is never unloaded.
    unsafe {
        let library = libloading::Library::new(path).expect("CCL_HIP_LIBRARY");
        let runtime = library.get::<*const Runtime>(b"standInRuntime");
        &**runtime.expect("CCL_HIP_LIBRARY must be the stand-in too")
    }
});

/// Runs the body of an exported function, which is given any fault that is meant for its work.
fn call(function: &str, rank: Option<i32>, body: impl FnOnce(Option<Fault>) -> Result) -> Status {
    let result = match entry::fault(function, rank) {
        Some(Fault::Hang) => entry::hang(),
        fault => injected(function, fault).and_then(|()| body(fault)),
    };
    report(function, result)
}

fn injected(function: &str, fault: Option<Fault>) -> Result {
    let Some(Fault::Error(code)) = fault else { return Ok(()) };
    remember(format!("injected fault in {function}"));
    Err(Failure::Status(code.unwrap_or(SYSTEM_ERROR)))
}

fn report(function: &str, result: Result) -> Status {
    if let Err(Failure::Misuse(_, why)) = result {
        remember(format!("{function}: {why}"));
    }
    result.map_or_else(|failure| failure.report(function), |()| 0)
}

/// Sets the last error. The text is leaked, since any thread may still be reading the one before.
fn remember(message: String) {
    *LAST_ERROR.lock().unwrap() = Box::leak(CString::new(message).unwrap().into_boxed_c_str());
}

/// Gives a refusal of the HIP runtime a status of RCCL's.
fn from_hip<T>(result: Result<T>, status: Status) -> Result<T> {
    result.map_err(|failure| match failure {
        Failure::Status(_) => Failure::Status(status),
        Failure::Misuse(_, why) => Failure::Misuse(status, why),
    })
}

fn put<T>(out: Out<T>, value: T) -> Result {
    *out.ok_or(Failure::Misuse(INVALID_ARGUMENT, "a null pointer for the result"))? = value;
    Ok(())
}
