//! Reading a rank's shards from safetensors files.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

use ccl::{Error, Result};

use crate::file::{self, File, Stored, in_file};
use crate::plan::Plan;
use crate::selection::Selection;
use crate::shard::{Shard, packing};
use crate::stored_type::StoredType;
use crate::{index, presharded};

/// The safetensors files of a model. Reading a file that has changed since it was opened is an
/// error.
///
/// A file of an index is opened when one of its tensors is first asked for, so a pipeline stage
/// needs only its own files.
pub struct Checkpoint {
    path: PathBuf,
    /// The file that holds each tensor.
    tensor_files: BTreeMap<String, PathBuf>,
    files: BTreeMap<PathBuf, OnceLock<Result<File>>>,
    /// The last plan that has passed [`Plan::check`], which is too slow to repeat for each tensor.
    checked: Mutex<Option<Plan>>,
}

impl Checkpoint {
    /// Opens a `.safetensors` file, a `.json` index, or a folder that has one of them.
    ///
    /// A folder that has only some parts of a checkpoint, such as
    /// `model-00001-of-00002.safetensors`, and no index is refused. A header or an index may be 100
    /// MB long, and an index may not name a path outside its folder. An unknown dtype fails only
    /// the tensors that have it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = index::locate(path.as_ref()).map_err(in_file(path.as_ref()))?;
        if !path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
            return Self::of_file(&path, |_| Ok(()));
        }
        let tensor_files = index::read(&path).map_err(in_file(&path))?;
        let files = tensor_files.values().map(|file| (file.clone(), OnceLock::new())).collect();
        Ok(Self { path, tensor_files, files, checked: Mutex::default() })
    }

    /// Opens the file that [`save_presharded`](crate::save_presharded) wrote for `rank`. Read it
    /// with [`tensor`](Self::tensor).
    pub fn open_presharded(
        folder: impl AsRef<Path>,
        rank: usize,
        world_size: usize,
    ) -> Result<Self> {
        let path = presharded::find(folder.as_ref(), rank, world_size)?;
        Self::of_file(&path, |file| presharded::check(file, rank, world_size))
    }

    /// Returns the names of all tensors, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensor_files.keys().map(String::as_str)
    }

    /// Returns the files that hold the tensors.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.keys().map(PathBuf::as_path)
    }

    /// Returns the type of a tensor's elements, without reading any of them.
    pub fn dtype(&self, name: &str) -> Result<StoredType> {
        Ok(self.stored(name)?.dtype)
    }

    /// Returns the shape of a whole tensor, without reading any of its elements.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(self.stored(name)?.shape)
    }

    /// Reads a whole tensor.
    pub fn tensor(&self, name: &str) -> Result<Shard<'static>> {
        let stored = self.stored(name)?;
        stored.read(&Selection::whole(stored.shape)?)
    }

    /// Reads the part of a tensor that `plan` gives `rank`, and no other bytes.
    ///
    /// The kernel reads whole pages, and may read ahead. Dtypes of 4 and 6 bits can be split only
    /// between bytes.
    pub fn shard(
        &self,
        name: &str,
        plan: &Plan,
        rank: usize,
        world_size: usize,
    ) -> Result<Shard<'static>> {
        let (stored, selection) = self.select(name, plan, rank, world_size)?;
        stored.read(&selection)
    }

    /// Returns what [`shard`](Self::shard) does, from a memory mapping of the file. A shard that
    /// lies there in one piece is not copied.
    ///
    /// # Safety
    ///
    /// Nobody writes or truncates the file during the call, or while the shard lives.
    pub unsafe fn mapped_shard(
        &self,
        name: &str,
        plan: &Plan,
        rank: usize,
        world_size: usize,
    ) -> Result<Shard<'_>> {
        let (stored, selection) = self.select(name, plan, rank, world_size)?;
        // SAFETY: the caller's promise.
        unsafe { stored.map(&selection) }
    }

    /// Reads all the shards that `plan` gives `rank`, in order of name.
    pub fn shards(
        &self,
        plan: &Plan,
        rank: usize,
        world_size: usize,
    ) -> Result<Vec<Shard<'static>>> {
        let names = self.names_held(plan, rank, world_size)?;
        names.into_iter().map(|name| self.shard(name, plan, rank, world_size)).collect()
    }

    pub(crate) fn names_held(
        &self,
        plan: &Plan,
        rank: usize,
        world_size: usize,
    ) -> Result<Vec<&str>> {
        self.check(plan)?;
        let held = |name| plan.holds(name, rank, world_size).map(|yes| yes.then_some(name));
        self.names().filter_map(|name| held(name).transpose()).collect()
    }

    /// Finds a tensor and the part of it that `plan` gives `rank`, and checks that the part is
    /// whole bytes.
    pub(crate) fn select(
        &self,
        name: &str,
        plan: &Plan,
        rank: usize,
        world_size: usize,
    ) -> Result<(Stored<'_>, Selection)> {
        self.check(plan)?;
        let (path, file) = self.file_of(name)?;
        let select = || {
            presharded::refuse(file)?;
            let stored = file.tensor(name)?;
            let selection =
                plan.select(name, stored.shape, rank, world_size)?.ok_or_else(|| {
                    Error::invalid(format!("tensor {name} is not on the stage of rank {rank}"))
                })?;
            let (elements, bytes) = packing(stored.dtype);
            let whole_bytes = selection.byte_ranges(elements, bytes).map(drop);
            whole_bytes.map_err(|error| error.context(format_args!("tensor {name}")))?;
            Ok((stored, selection))
        };
        select().map_err(in_file(path))
    }

    fn check(&self, plan: &Plan) -> Result<()> {
        let mut checked = self.checked.lock().unwrap_or_else(PoisonError::into_inner);
        if checked.as_ref() != Some(plan) {
            plan.check(self.names()).map_err(in_file(&self.path))?;
            *checked = Some(plan.clone());
        }
        Ok(())
    }

    fn stored(&self, name: &str) -> Result<Stored<'_>> {
        let (path, file) = self.file_of(name)?;
        file.tensor(name).map_err(in_file(path))
    }

    fn of_file(path: &Path, check: impl FnOnce(&File) -> Result<()>) -> Result<Self> {
        let file = File::open(path).map_err(in_file(path))?;
        check(&file).map_err(in_file(path))?;
        let tensor_files = file.names().map(|name| (name.clone(), path.to_owned())).collect();
        let files = BTreeMap::from([(path.to_owned(), OnceLock::from(Ok(file)))]);
        Ok(Self { path: path.to_owned(), tensor_files, files, checked: Mutex::default() })
    }

    fn file_of(&self, name: &str) -> Result<(&Path, &File)> {
        let path =
            self.tensor_files.get(name).ok_or_else(|| in_file(&self.path)(file::missing(name)))?;
        let open = || File::open(path).map(File::closed).map_err(in_file(path));
        match self.files[path].get_or_init(open) {
            Ok(file) => Ok((path, file)),
            Err(error) => Err(error.clone().context(format_args!("reading {name}"))),
        }
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} tensors)", self.path.display(), self.tensor_files.len())
    }
}
