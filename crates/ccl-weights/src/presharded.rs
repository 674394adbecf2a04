//! Files that each hold one rank's shards.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ccl::{Error, Result};
use ccl_core::{bail, ensure};

use crate::file::{self, File, in_file};
use crate::shard::Shard;
use crate::split::check_rank;
use crate::{index, sys};

const VERSION_KEY: &str = "ccl.version";
const RANK_KEY: &str = "ccl.rank";
const WORLD_SIZE_KEY: &str = "ccl.world_size";
/// The format's version. It changes when a reader of the previous version would misread a file.
const VERSION: &str = "1";

/// Writes `shards` as `rank-R-of-N.safetensors` in `folder`, which it makes, and returns the path.
///
/// The file is plain safetensors, with `ccl.version`, `ccl.rank` and `ccl.world_size` in its
/// metadata. It appears whole or not at all, and those who have the old one open keep that. An old
/// one whose tensors have other names or shapes is not replaced, since the other ranks' files would
/// no longer belong with it.
pub fn save_presharded(
    folder: impl AsRef<Path>,
    shards: &[Shard],
    rank: usize,
    world_size: usize,
) -> Result<PathBuf> {
    check_rank(rank, world_size)?;
    let metadata = [
        (VERSION_KEY.to_owned(), VERSION.to_owned()),
        (RANK_KEY.to_owned(), rank.to_string()),
        (WORLD_SIZE_KEY.to_owned(), world_size.to_string()),
    ];
    let path = folder.as_ref().join(file_name(rank, world_size));
    if File::open(&path).is_ok_and(|old| !has_same_shapes(&old, shards)) {
        return Err(in_file(&path)(Error::invalid(
            "it holds the shards of another plan or model; empty the folder, or choose another",
        )));
    }
    sys::replace(&path, |to| file::write(to, shards, metadata.into())).map_err(in_file(&path))?;
    Ok(path)
}

/// Returns the path of the file of `rank` in `folder`.
pub(crate) fn find(folder: &Path, rank: usize, world_size: usize) -> Result<PathBuf> {
    check_rank(rank, world_size)?;
    let (wanted, names) = (file_name(rank, world_size), index::list(folder));
    let names = names.map_err(in_file(folder))?;
    if names.contains(&wanted) {
        return Ok(folder.join(wanted));
    }
    let other = names.iter().find(|name| name.starts_with("rank-"));
    let hint = other.map(|name| format!(", but there is {name}")).unwrap_or_default();
    let folder = folder.display();
    bail!("{folder}: there is no {wanted}{hint}; save shards for rank {rank} of {world_size}")
}

/// Fails unless the file says that it is for this rank.
pub(crate) fn check(file: &File, rank: usize, world_size: usize) -> Result<()> {
    let field = |key: &str| {
        let missing =
            || Error::invalid(format!("it is not pre-sharded: its metadata has no {key}"));
        file.metadata.get(key).ok_or_else(missing)
    };
    let version = field(VERSION_KEY)?;
    if version != VERSION {
        bail!("it has {VERSION_KEY} {version}, and this release reads {VERSION}; shard it again");
    }
    let saved = format!("rank {} of {}", field(RANK_KEY)?, field(WORLD_SIZE_KEY)?);
    let wanted = format!("rank {rank} of {world_size}");
    ensure!(saved == wanted, "it was saved for {saved}, not for {wanted}");
    Ok(())
}

/// Keeps a plan from splitting what has been split already.
pub(crate) fn refuse(file: &File) -> Result<()> {
    let is_whole = !file.metadata.contains_key(VERSION_KEY);
    ensure!(is_whole, "it is pre-sharded; read its tensors whole, without a plan");
    Ok(())
}

fn has_same_shapes(old: &File, shards: &[Shard]) -> bool {
    let new: BTreeMap<_, _> = shards.iter().map(|it| (it.name(), Ok(it.shape()))).collect();
    old.names().map(|name| (name.as_str(), old.tensor(name).map(|tensor| tensor.shape))).eq(new)
}

fn file_name(rank: usize, world_size: usize) -> String {
    format!("rank-{rank}-of-{world_size}.safetensors")
}
