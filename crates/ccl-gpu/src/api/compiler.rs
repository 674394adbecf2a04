//! The run-time compiler. NVRTC and hiprtc differ only in the names of their functions.

#![allow(missing_docs, nonstandard_style, reason = "the names are those of nvrtc.h")]

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use ccl_core::{Error, ErrorKind, LibraryInfo, Result};

use crate::api::discovery::Search;
use crate::api::ffi;
use crate::api::shared_object::{self, SharedObject};

/// The location of a vendor's compiler, and the names of its functions.
#[derive(Clone, Copy, Debug)]
pub struct CompilerNames {
    /// Where to find the compiler's library.
    pub search: Search,
    /// Turns the name of an NVRTC function into the vendor's name for it.
    pub alias: fn(&str) -> String,
    /// The prefix of the file name of a helper library, which lies beside the compiler and which
    /// the compiler loads by soname.
    pub builtins: &'static str,
}

/// A vendor's run-time compiler, loaded into the process.
pub struct Compiler {
    name: &'static str,
    api: Rtc,
    object: SharedObject,
}

impl Compiler {
    /// Finds and loads the compiler.
    pub fn load(names: &CompilerNames) -> Result<Self> {
        let (name, alias, object) = (names.search.name, names.alias, names.search.load(None)?);
        // SAFETY: the table follows nvrtc.h and hiprtc.h, and `object` is never unloaded.
        let api = unsafe { Rtc::load(|symbol| object.symbol(&alias(symbol))) };
        let api =
            api.map_err(|it| object.missing_symbol(&alias(it), &format!("a current {name}")))?;
        // A wheel's folder is not on the loader's path, so the helper library is loaded first. If
        // that fails, compiling reports it.
        let beside = object.path().parent().and_then(|folder| folder.read_dir().ok());
        for file in beside.into_iter().flatten().flatten() {
            if file.file_name().to_string_lossy().starts_with(names.builtins) {
                let _ = shared_object::load(&file.path(), 0);
            }
        }
        Ok(Self { name, api, object })
    }

    /// Describes the compiler's library.
    pub fn info(&self) -> LibraryInfo {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the function writes two integers.
        unsafe { (self.api.nvrtcVersion)(&mut major, &mut minor) };
        self.object.info(self.name, format!("{major}.{minor}"), Rtc::FUNCTIONS)
    }

    /// Compiles `source` to an image for [`load_module`](crate::Vendor::load_module). An error
    /// carries the compiler's log.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>> {
        let c_string = |text: &str| {
            CString::new(text).map_err(|_| Error::invalid("a kernel's text has a zero byte"))
        };
        let (api, source) = (&self.api, c_string(source)?);
        let options = options.iter().map(|text| c_string(text)).collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (mut program, file) = (null_mut(), c"ccl.cu".as_ptr());
        // SAFETY: the strings outlive the call, and there are no headers.
        self.check(unsafe {
            (api.nvrtcCreateProgram)(&mut program, source.as_ptr(), file, 0, null(), null())
        })?;
        // SAFETY: the program is live, and the count is that of the options.
        let status =
            unsafe { (api.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr()) };
        let read = |size: GetSize, get: Get| {
            let mut length = 0;
            // SAFETY: the program is live.
            self.check(unsafe { size(program, &mut length) })?;
            let mut bytes = vec![0_u8; length + 1];
            // SAFETY: `bytes` has the room that was asked for, and a terminator's.
            self.check(unsafe { get(program, bytes.as_mut_ptr().cast()) })?;
            bytes.truncate(length);
            Ok(bytes)
        };
        let image = match self.check(status) {
            Ok(()) => read(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
            Err(error) => {
                let log = read(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
                let message = format!("{error}\n{}", ffi::text_in(&log.unwrap_or_default()));
                Err(Error::new(error.kind(), message.trim_end()).with_code(status.0))
            }
        };
        // SAFETY: the program is live, and not used again.
        unsafe { (api.nvrtcDestroyProgram)(&mut program) };
        image
    }

    fn check(&self, status: nvrtcResult) -> Result<()> {
        if status == NVRTC_SUCCESS {
            return Ok(());
        }
        // SAFETY: the function returns a static string for any status.
        let text = unsafe { ffi::string((self.api.nvrtcGetErrorString)(status)) };
        let message = format!("compiling failed with {} error {}: {text}", self.name, status.0);
        Err(Error::new(ErrorKind::Vendor, message).with_code(status.0))
    }
}

pub type nvrtcProgram = *mut c_void;
type GetSize = unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult;
type Get = unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult;

crate::constants! {
    enum nvrtcResult { NVRTC_SUCCESS = 0 }
}

crate::functions! {
    /// The functions of NVRTC or hiprtc.
    pub struct Rtc;
    fn nvrtcVersion(*mut c_int, *mut c_int) -> nvrtcResult;
    fn nvrtcGetErrorString(nvrtcResult) -> *const c_char;
    fn nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char,
        *const *const c_char
    ) -> nvrtcResult;
    fn nvrtcDestroyProgram(*mut nvrtcProgram) -> nvrtcResult;
    fn nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> nvrtcResult;
    fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> nvrtcResult;
    fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> nvrtcResult;
    fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> nvrtcResult;
    fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> nvrtcResult;
}
