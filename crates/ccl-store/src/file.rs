//! The store in a file.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, Result, bail, ensure};
use ccl_net::deadline::{Backoff, allow_round_trip};

use crate::file_lock::{Lock, find_lock, try_lock};
use crate::journal::{HEADER, MAGIC, Record};
use crate::limits::STORED;
use crate::table::{Table, impl_store};

/// The byte on which every user holds a shared lock. The kernel drops the lock of a user that is
/// killed.
const USERS: Range<libc::off_t> = 0..1;
/// The byte whose exclusive lock is held to read, write, open or close the store. A rank extends
/// the locked range by a length that tells others its [`UserId`]. The byte before it is left free,
/// since locks that touch would be merged.
const ACCESS: Range<libc::off_t> = 2..3;
/// How long a rank must be seen to keep the lock before a timeout names it.
const HOLDER_CONFIRM_DELAY: Duration = Duration::from_millis(100);
/// The longest sleep between looks at the file. Other hosts' writes raise no event to wait for.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long opening waits for the lock.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);

/// A store in a file, for processes that share a file system with working locks.
///
/// Its keys last as long as someone has it open: the last user removes the file, and the first
/// discards whatever a killed job left in it.
///
/// All changes that are written to the file may take 1 GiB. A record that a killed writer left
/// half-written is dropped. A new file has mode 0600. Waiters poll the file at least every 10 ms.
#[derive(derive_more::Debug)]
#[debug("FileStore {{ path: {path:?}, .. }}")]
pub struct FileStore {
    path: PathBuf,
    file: File,
    user: Option<UserId>,
    replica: Mutex<Replica>,
}

/// A user's rank, and the hash of its communicator's name, since several may share a file.
#[derive(Clone, Copy, PartialEq)]
struct UserId {
    name: u32,
    rank: u16,
}

/// The table that the first `length` bytes of records give.
#[derive(Default)]
struct Replica {
    table: Table,
    length: u64,
}

impl FileStore {
    /// Opens the store at `path`, which may be absent or empty. Any other file is left untouched.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_in(path.as_ref(), None)
    }

    /// Opens the store as [`open`](Self::open) does, for a `rank` of the communicator `name`. If
    /// that rank stops while it has the file locked, its peers' errors name it.
    #[doc(hidden)]
    pub fn open_as(path: &Path, name: &str, rank: usize) -> Result<Self> {
        let name = BuildHasherDefault::<DefaultHasher>::new().hash_one(name) as u32;
        Self::open_in(path, rank.try_into().ok().map(|rank| UserId { name, rank }))
    }

    fn open_in(path: &Path, user: Option<UserId>) -> Result<Self> {
        let opened = retry(Instant::now() + OPEN_TIMEOUT, || Self::try_open(path, user));
        opened.map_err(|error| in_file(path, error))?.ok_or_else(|| lock_timeout(path, user))
    }

    fn try_open(path: &Path, user: Option<UserId>) -> Result<Option<Self>> {
        let mut options = File::options();
        let file =
            options.read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        ensure!(file.metadata()?.is_file(), "it is not a regular file");
        ccl_net::keep_from_children(&file)?;
        let Some(access) = AccessLock::take(&file, user)? else { return Ok(None) };
        // The last user may have removed the file since we opened it.
        if !is_at(&file, path) {
            return Ok(None);
        }
        let mut header = Vec::new();
        (&file).take(HEADER.len() as u64).read_to_end(&mut header)?;
        if !header.is_empty() && header != HEADER {
            let is_store = header.starts_with(MAGIC);
            ensure!(is_store, "it holds something other than a store; choose another path");
            bail!("another version of ccl wrote it; remove it if no job is using it");
        }
        if try_lock(&file, USERS, Lock::Exclusive)? {
            file.write_all_at(HEADER, 0)?;
            file.set_len(HEADER.len() as u64)?;
        }
        let joined = try_lock(&file, USERS, Lock::Shared)?;
        let path = fs::canonicalize(path)?;
        drop(access);
        Ok(joined.then(|| Self { path, file, user, replica: Mutex::default() }))
    }

    /// Runs `f` while no other thread or process uses the file.
    fn exclusively<T>(
        &self,
        deadline: Instant,
        f: impl FnOnce(&mut Replica) -> Result<T>,
    ) -> Result<T> {
        let locks = retry(allow_round_trip(deadline), || {
            let replica = lock(&self.replica);
            Ok(AccessLock::take(&self.file, self.user)?.map(|access| (replica, access)))
        })?;
        // This process's threads share the file's lock, so it is released before the mutex.
        let (mut replica, _access) = locks.ok_or_else(|| lock_timeout(&self.path, self.user))?;
        f(&mut replica).map_err(|error| in_file(&self.path, error))
    }

    fn update<T>(&self, deadline: Instant, f: impl FnOnce(&mut Table) -> Result<T>) -> Result<T> {
        self.exclusively(deadline, |replica| {
            // After a failure the replica may differ from the file, and is read afresh.
            replica.catch_up(&self.file).inspect_err(|_| *replica = Replica::default())?;
            let result = f(&mut replica.table);
            replica.record(&self.file).inspect_err(|_| *replica = Replica::default())?;
            result
        })
    }

    fn watch<T>(
        &self,
        deadline: Instant,
        mut f: impl FnMut(&Table) -> Option<T>,
    ) -> Result<Option<T>> {
        retry(deadline, || self.update(deadline, |table| Ok(f(table))))
    }
}

impl_store!(FileStore);

impl Drop for FileStore {
    fn drop(&mut self) {
        // A file that cannot be removed does no harm: its next user empties it.
        let _ = self.exclusively(Instant::now(), |_| {
            if try_lock(&self.file, USERS, Lock::Exclusive)? && is_at(&self.file, &self.path) {
                fs::remove_file(&self.path)?;
            }
            // This happens under the lock, so that of two users who leave together the second knows
            // that it is the last.
            Ok(try_lock(&self.file, USERS, Lock::Released)?)
        });
    }
}

impl Replica {
    fn end(&self) -> u64 {
        HEADER.len() as u64 + self.length
    }

    /// Applies the records that others have written.
    fn catch_up(&mut self, file: &File) -> Result<()> {
        let damaged = |error: Error| Error::new(ErrorKind::Protocol, format!("damaged: {error}"));
        let Some(unread) = file.metadata()?.len().checked_sub(self.end()) else {
            bail!(Protocol, "damaged: it was cut short while in use");
        };
        let mut bytes = vec![0; STORED.check(unread).map_err(damaged)?];
        file.read_exact_at(&mut bytes, self.end())?;
        let mut rest = &bytes[..];
        while let Some(Record { key, value }) = Record::decode(&mut rest).map_err(damaged)? {
            match value {
                Some(value) => self.table.set(key, value)?,
                None => drop(self.table.delete(key)),
            }
            self.table.changed.clear();
        }
        self.length += (bytes.len() - rest.len()) as u64;
        if !rest.is_empty() {
            // We hold the lock, so the writer of this partial record died or failed.
            file.set_len(self.end())?;
        }
        Ok(())
    }

    /// Writes the changes made to the table.
    fn record(&mut self, file: &File) -> Result<()> {
        let mut bytes = Vec::new();
        for key in std::mem::take(&mut self.table.changed) {
            Record { key: &key, value: self.table.get(&key) }.encode(&mut bytes);
        }
        let length = STORED.check(self.length + bytes.len() as u64)?;
        file.write_all_at(&bytes, self.end())?;
        self.length = length as u64;
        Ok(())
    }
}

/// The lock on [`ACCESS`].
struct AccessLock<'a>(&'a File, Range<libc::off_t>);

impl<'a> AccessLock<'a> {
    fn take(file: &'a File, user: Option<UserId>) -> Result<Option<Self>> {
        let code =
            |UserId { name, rank }| (libc::off_t::from(name) << 16) + libc::off_t::from(rank);
        let bytes = ACCESS.start..ACCESS.end + user.map_or(0, |user| code(user) + 1);
        let taken = try_lock(file, bytes.clone(), Lock::Exclusive)
            .map_err(|error| Error::io("cannot lock a file there; use a TCP store", error))?;
        Ok(taken.then(|| Self(file, bytes)))
    }

    /// Returns the user that holds the lock on the file at `path`, if it has an id.
    fn holder(path: &Path) -> Option<UserId> {
        let code = find_lock(&File::open(path).ok()?, ACCESS)?.end - ACCESS.end - 1;
        Some(UserId { name: (code >> 16).try_into().ok()?, rank: code as u16 })
    }
}

impl Drop for AccessLock<'_> {
    fn drop(&mut self) {
        let _ = try_lock(self.0, self.1.clone(), Lock::Released);
    }
}

/// Repeats `f` until it gives a value or an error, or until `deadline`.
fn retry<T>(deadline: Instant, mut f: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let mut backoff = Backoff::up_to(MAX_POLL_INTERVAL);
    loop {
        let found = f()?;
        if found.is_some() || !backoff.sleep(deadline) {
            return Ok(found);
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let [ours, theirs] = [file.metadata(), fs::metadata(path)]
        .map(|metadata| metadata.ok().map(|metadata| (metadata.dev(), metadata.ino())));
    ours.is_some() && ours == theirs
}

fn in_file(path: &Path, error: Error) -> Error {
    error.context(format_args!("the store file {}", path.display()))
}

fn lock_timeout(path: &Path, ours: Option<UserId>) -> Error {
    let peer = AccessLock::holder(path).filter(|it| ours.is_some_and(|ours| ours.name == it.name));
    let still_holds = |&user: &UserId| {
        std::thread::sleep(HOLDER_CONFIRM_DELAY);
        AccessLock::holder(path) == Some(user)
    };
    let holder = peer.filter(still_holds).map(|user| usize::from(user.rank));
    let who = holder.map_or_else(|| "one of its users".to_owned(), |rank| format!("rank {rank}"));
    let error = Error::new(ErrorKind::Timeout, format!("it stays locked; is {who} stopped?"));
    in_file(path, error.with_ranks(holder))
}

#[cfg(test)]
mod tests {
    use ccl_core::Store;

    use super::*;

    #[test]
    fn a_timeout_names_the_rank_that_has_the_file_locked() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("store");
        let holder = FileStore::open_as(&path, "ours", 5)?;
        let peer = FileStore::open_as(&path, "ours", 0)?;
        let stranger = FileStore::open_as(&path, "theirs", 0)?;
        let access = AccessLock::take(&holder.file, holder.user)?;
        for (store, named) in [(&peer, &[5][..]), (&stranger, &[])] {
            let error = store.set("key", b"", Instant::now()).expect_err("the file is locked");
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, named));
        }
        drop(access);
        peer.set("key", b"", Instant::now())
    }
}
