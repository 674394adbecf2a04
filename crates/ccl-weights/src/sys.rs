//! The system calls: opening and mapping a file, and replacing one atomically.

use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use ccl::Result;
use ccl_core::ensure;
use memmap2::Mmap;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};

/// The mode of a new file, before the umask is applied.
const NEW_FILE_MODE: u32 = 0o666;

pub fn open(path: &Path) -> Result<File> {
    // Opening a pipe would wait for a writer.
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    Ok(File::open(path)?)
}

/// Maps the whole of `file` for reading.
///
/// # Safety
///
/// The file does not change while the mapping's bytes are borrowed.
pub unsafe fn map(file: &File) -> Result<Mmap> {
    // SAFETY: the caller's promise.
    Ok(unsafe { Mmap::map(file) }?)
}

/// What tells a file from one that has replaced it, and from itself once it has been written.
#[derive(PartialEq)]
pub struct Version {
    pub len: u64,
    inode: u64,
    modified: (i64, i64),
}

pub fn version(file: &File) -> Result<Version> {
    let file = file.metadata()?;
    Ok(Version { len: file.len(), inode: file.ino(), modified: (file.mtime(), file.mtime_nsec()) })
}

/// Puts what `write` writes at `path`, once it is all on disk.
///
/// Until then the file has no name, so a killed writer leaves nothing. On a file system that cannot
/// do that, such as NFS, it has a hidden one.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    fs::create_dir_all(folder)?;
    let fill = |file: &File| -> Result<()> {
        let mut buffered = BufWriter::new(file);
        write(&mut buffered)?;
        buffered.flush()?;
        Ok(file.sync_all()?)
    };
    let mut hidden = tempfile::Builder::new();
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let complete = match rustix::fs::open(folder, flags, Mode::from(NEW_FILE_MODE)).map(File::from)
    {
        Ok(file) => {
            fill(&file)?;
            let (own, follow) =
                (format!("/proc/self/fd/{}", file.as_raw_fd()), AtFlags::SYMLINK_FOLLOW);
            let link = |name: &Path| Ok(rustix::fs::linkat(CWD, &own, CWD, name, follow)?);
            hidden.make_in(folder, link)?.into_temp_path()
        }
        Err(_) => {
            let file =
                hidden.permissions(Permissions::from_mode(NEW_FILE_MODE)).tempfile_in(folder)?;
            fill(file.as_file())?;
            file.into_temp_path()
        }
    };
    complete.persist(&path).map_err(|failure| failure.error)?;
    Ok(File::open(folder)?.sync_all()?)
}
