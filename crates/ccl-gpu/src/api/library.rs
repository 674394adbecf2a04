//! One loaded copy of NCCL or RCCL: its functions, its version and its errors.

use std::ptr::null_mut;
use std::sync::Once;

use ccl_core::{Error, ErrorKind, LibraryInfo, Result};

use crate::api::nccl::{
    NCCL_UNIQUE_ID_BYTES, Nccl, ncclInProgress, ncclResult_t, ncclSuccess, ncclUniqueId,
};
use crate::api::shared_object::SharedObject;
use crate::api::{ffi, sys};

/// The oldest supported version, which is the first with bf16 and averages.
const MIN_VERSION: i32 = 21000;

/// A loaded collective library. A process has several if its ranks share a GPU.
pub(crate) struct Library {
    pub name: &'static str,
    pub api: Nccl,
    pub object: SharedObject,
    /// Runs after the first init, by when the library and its plugins have their exit handlers.
    pub after_first_init: Once,
    version: i32,
}

impl Library {
    /// Looks up the functions of `object`, and refuses a version that is too old.
    pub fn new(name: &'static str, object: SharedObject) -> Result<Self> {
        let needed = format!("{name} {}", format_version(MIN_VERSION));
        // SAFETY: the table follows nccl.h, and `object` is never unloaded.
        let api = unsafe { Nccl::load(|symbol| object.symbol(symbol)) }
            .map_err(|symbol| object.missing_symbol(symbol, &needed))?;
        let mut version = 0;
        // SAFETY: the function writes one integer.
        unsafe { (api.ncclGetVersion)(&mut version) };
        if version < MIN_VERSION {
            return Err(object.missing_symbol("bf16 or avg", &needed));
        }
        Ok(Self { name, api, object, version, after_first_init: Once::new() })
    }

    pub fn info(&self) -> LibraryInfo {
        self.object.info(self.name, format_version(self.version), Nccl::FUNCTIONS)
    }

    /// Returns whether an abort inside a group stops the communicator at once, but frees it only
    /// when the group ends.
    pub fn group_defers_free(&self) -> bool {
        self.version >= 22200
    }

    /// Makes an id at a port of its own. With `NCCL_COMM_ID` the library would put every
    /// communicator at that one address, where a store of ours may be listening.
    pub fn unique_id(&self) -> Result<ncclUniqueId> {
        let mut id = ncclUniqueId { internal: [0; NCCL_UNIQUE_ID_BYTES] };
        // SAFETY: the function writes one id.
        self.check("ncclGetUniqueId", unsafe { (self.api.ncclGetUniqueId)(&mut id) })?;
        // Only now has the library copied its configuration files into the environment.
        if sys::remove_variable("NCCL_COMM_ID") { self.unique_id() } else { Ok(id) }
    }

    /// Runs `calls` between `ncclGroupStart` and `ncclGroupEnd`, and ends the group even if they
    /// fail. Both `calls` and this function return whether the library is still queueing the work.
    #[inline]
    pub fn group(&self, calls: impl FnOnce() -> Result<bool>) -> Result<bool> {
        // SAFETY: the function only changes this thread's state.
        self.check("ncclGroupStart", unsafe { (self.api.ncclGroupStart)() })?;
        let result = calls();
        // SAFETY: the function runs what `calls` queued, for which `calls` is responsible.
        let status = unsafe { (self.api.ncclGroupEnd)() };
        Ok(result? | self.check("ncclGroupEnd", status)?)
    }

    /// Returns an error for a failed `status`, and otherwise whether the call is still in progress.
    #[inline]
    pub fn check(&self, call: &str, status: ncclResult_t) -> Result<bool> {
        if status == ncclSuccess || status == ncclInProgress {
            return Ok(status == ncclInProgress);
        }
        Err(self.error(call, status))
    }

    #[cold]
    fn error(&self, call: &str, status: ncclResult_t) -> Error {
        // SAFETY: the function returns a static string for any status.
        let text = unsafe { ffi::string((self.api.ncclGetErrorString)(status)) };
        let mut message = format!("{call} failed with {} error {}: {text}", self.name, status.0);
        // SAFETY: the function ignores the communicator, and returns a static buffer.
        let last = self.api.ncclGetLastError.map(|get| unsafe { ffi::string(get(null_mut())) });
        if let Some(last) = last.filter(|last| !last.trim().is_empty()) {
            message += &format!("; its last message was: {}", last.trim());
        }
        Error::new(ErrorKind::Vendor, message).with_code(status.0)
    }
}

fn format_version(version: i32) -> String {
    format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)
}
