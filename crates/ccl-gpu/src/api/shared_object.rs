//! Loads shared libraries, and private copies of them, through the dynamic loader.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::File;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ccl_core::{Error, ErrorKind, LibraryInfo, MissingFeature, Result};
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};
use rustix::fs::{MemfdFlags, memfd_create};
use tempfile::TempPath;

use crate::api::ffi::Function;

/// A symbol that only our C front end, `libccl_nccl.so`, exports. The front end has the same
/// functions as a vendor's library, and may be installed under the same file name.
const FRONT_END: &str = "cclIsNcclFrontEnd";

/// A shared library. It is never unloaded, since vendors' libraries leave threads running.
#[derive(Debug)]
pub struct SharedObject {
    library: ManuallyDrop<Library>,
    path: PathBuf,
}

impl SharedObject {
    /// Returns the address of the symbol `name`.
    pub fn symbol(&self, name: &str) -> Option<*mut c_void> {
        address(&self.library, name)
    }

    /// Returns the file that defines the symbol `name`: this library, or one that it depends on.
    pub(crate) fn file_with(&self, name: &str) -> Option<PathBuf> {
        self.symbol(name).and_then(file_at)
    }

    /// Returns the file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Describes the library, given the functions that we declare for it.
    pub fn info(&self, name: &str, version: String, functions: &[Function]) -> LibraryInfo {
        let absent = functions.iter().filter(|function| self.symbol(function.symbol).is_none());
        let mut info = LibraryInfo::default();
        (info.name, info.path, info.version) = (name.into(), self.path.clone(), version);
        for (feature, since) in absent.filter_map(|function| function.optional) {
            let mut lacked = MissingFeature::default();
            (lacked.feature, lacked.since) = (feature.into(), since.into());
            info.missing.push(lacked);
        }
        info.missing.dedup();
        info
    }

    /// Returns the error for a required function that the library lacks. `needed` names the release
    /// to install.
    pub fn missing_symbol(&self, symbol: &str, needed: &str) -> Error {
        let message = format!("{} has no {symbol}; install {needed} or newer", self.path.display());
        Error::new(ErrorKind::Unavailable, message)
    }

    /// Loads a file or a soname, which must export `marker`.
    pub(crate) fn open(name: &Path, marker: &str) -> Result<Self, String> {
        if let Some(loaded) = Self::already_loaded(name, marker) {
            return loaded.map_err(|error| error.to_string());
        }
        // Another library in global scope with the same exports would capture this one's calls to
        // itself. Deep binding prevents that, but upsets replaced allocators, so it is not the
        // rule.
        let shadowed = address(&Library::this(), marker).is_some();
        if shadowed && let Some(allocator) = other_allocator() {
            return Err(format!(
                "{}: {} replaces malloc, which this library would bypass when it frees memory; \
                 remove that allocator, or neither link nor preload libccl_nccl.so, and share no GPU",
                name.display(),
                allocator.display()
            ));
        }
        Self::open_with(name, marker, if shadowed { libc::RTLD_DEEPBIND } else { 0 })
    }

    /// Returns the library with that file name or soname, if the process has already loaded it. If
    /// our front end intercepts that library's calls to itself, as under `LD_PRELOAD`, the result
    /// is a private copy with deep binding.
    pub(crate) fn already_loaded(name: &Path, marker: &str) -> Option<Result<Self>> {
        let object = Self::open_with(name, marker, libc::RTLD_NOLOAD).ok()?;
        let front_end = address(&Library::this(), FRONT_END).and_then(file_at);
        if front_end.is_none() || front_end != address(&Library::this(), marker).and_then(file_at) {
            return Some(Ok(object));
        }
        Some(object.duplicate(marker).map(|copy| Self { path: object.path, ..copy }))
    }

    /// Loads the library again, with global variables of its own, from a file that has no name.
    pub(crate) fn duplicate(&self, marker: &str) -> Result<Self> {
        let action = format!("cannot load a private copy of {}", self.path.display());
        let (file, _link) = self.copy_file().map_err(|error| Error::io(&action, error))?;
        let object = Self::open(&path_of(&file), marker)
            .map_err(|why| Error::new(ErrorKind::Unavailable, why).context(action))?;
        // The loader knows a library by its name, so no later copy may get this descriptor.
        let _ = file.into_raw_fd();
        Ok(object)
    }

    /// Copies the library's file. If a symbolic link is returned too, it must exist until the copy
    /// has been loaded.
    fn copy_file(&self) -> std::io::Result<(File, Option<TempPath>)> {
        const NAME: &str = "ccl-private-library";
        let fill =
            |mut file: File| std::io::copy(&mut File::open(&self.path)?, &mut file).and(Ok(file));
        if !self.is_reopened_by_name() {
            return Ok((fill(memfd_create(NAME, MemfdFlags::CLOEXEC)?.into())?, None));
        }
        // A deleted file is still listed under its old name, so a link there is enough.
        let (file, name) = tempfile::Builder::new().prefix(NAME).tempfile()?.into_parts();
        std::fs::remove_file(&name)?;
        let file = fill(file)?;
        std::os::unix::fs::symlink(path_of(&file), &name)?;
        Ok((file, Some(name)))
    }

    /// Returns whether the library uses a HIP older than 6.4. While a library is being loaded, such
    /// a HIP opens it again under its name in `/proc/self/maps`, and has none of its kernels if
    /// that fails.
    fn is_reopened_by_name(&self) -> bool {
        // SAFETY: this is the function's type in every release.
        let get = unsafe {
            self.library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("hipRuntimeGetVersion")
        };
        let mut version = 0;
        // SAFETY: the function writes one integer.
        get.is_ok_and(|get| unsafe { get(&mut version) } == 0) && version < 60_400_000
    }

    fn open_with(name: &Path, marker: &str, flags: c_int) -> Result<Self, String> {
        let library = load(name, flags)?;
        if address(&library, FRONT_END).is_some() {
            return Err(format!("{}: it is libccl_nccl.so itself", name.display()));
        }
        let marker = address(&library, marker)
            .ok_or_else(|| format!("{}: it has no {marker}", name.display()))?;
        Ok(Self { path: file_at(marker).unwrap_or_else(|| name.into()), library })
    }
}

/// Loads a library and never unloads it, so that other libraries find it by its soname.
pub(crate) fn load(name: &Path, flags: c_int) -> Result<ManuallyDrop<Library>, String> {
    // SAFETY: this runs the initialisers of a vendor's library, or of one the user named as such.
    let library = unsafe { Library::open(Some(name), RTLD_LAZY | RTLD_LOCAL | flags) };
    library.map(ManuallyDrop::new).map_err(|error| {
        std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
    })
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn address(library: &Library, name: &str) -> Option<*mut c_void> {
    // SAFETY: the symbol is only taken as an address.
    let symbol = unsafe { library.get::<*mut c_void>(name) };
    symbol.ok().map(|symbol| symbol.into_raw()).filter(|address| !address.is_null())
}

/// Returns the file that replaces the C library's allocator, if there is one. The symbol that is
/// looked up is not `malloc`, since a program that takes a function's address may seem to define
/// it.
fn other_allocator() -> Option<PathBuf> {
    let file_of = |name| address(&Library::this(), name).and_then(file_at);
    file_of("posix_memalign").filter(|file| Some(file) != file_of("gnu_get_libc_version").as_ref())
}

/// Returns the file from which the code at `address` was loaded.
pub(super) fn file_at(address: *mut c_void) -> Option<PathBuf> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: on success `dladdr` fills `info`, with a name that lives as long as the library.
    let name = unsafe {
        (libc::dladdr(address, info.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(info.assume_init().dli_fname))
    };
    std::path::absolute(OsStr::from_bytes(name?.to_bytes())).ok()
}
