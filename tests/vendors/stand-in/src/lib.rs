//! One shared library that stands in for both the HIP runtime and RCCL, on host memory.
//!
//! Point `CCL_HIP_LIBRARY` and `CCL_RCCL_LIBRARY` at [`path`]. The crate's README lists what
//! it imitates and the variables that steer it. The exported functions have the contracts of their
//! namesakes in `hip_runtime_api.h` and `rccl.h`.

mod entry;
mod hip;
mod rccl;
#[cfg(test)]
mod tests;
mod unloading;

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// The shared library, which Cargo builds beside the tests of any package that depends on this one.
pub fn path() -> io::Result<PathBuf> {
    env::current_exe()?.with_file_name("libccl_stand_in.so").canonicalize()
}

/// Writes a copy of the library that lacks `symbols`, as an older release would.
pub fn copy_without(symbols: &[&str], to: &Path) -> io::Result<()> {
    let mut image = fs::read(path()?)?;
    for symbol in symbols {
        // The dynamic string table comes first in the file.
        let name = format!("\0{symbol}\0");
        let at = image.windows(name.len()).position(|bytes| bytes == name.as_bytes());
        image[1 + at.ok_or_else(|| io::Error::other(format!("no symbol {symbol}")))?] = b'_';
    }
    fs::write(to, image)
}
