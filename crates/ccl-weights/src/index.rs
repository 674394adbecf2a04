//! Finding a checkpoint in a folder, and the index of one that has several files.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use ccl::{Error, Result};
use ccl_core::{bail, ensure};
use serde::Deserialize;

use crate::{file, sys};

/// Returns the file or index that `path` stands for.
pub fn locate(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.to_owned());
    }
    let usual = ["model.safetensors", "model.safetensors.index.json"].map(|name| path.join(name));
    if let Some(found) = usual.into_iter().find(|path| path.exists()) {
        return Ok(found);
    }
    let names = list(path)?;
    for ending in [".safetensors.index.json", ".safetensors"] {
        match &names.iter().filter(|name| name.ends_with(ending)).collect::<Vec<_>>()[..] {
            [] => {}
            [only] => match part_count(only) {
                Some(count @ 2..) if ending == ".safetensors" => bail!(
                    "{only} is one of {count} files, and the others and their index are missing"
                ),
                _ => return Ok(path.join(only)),
            },
            [a, b, ..] => bail!("it has both {a} and {b}; name one file, or their index"),
        }
    }
    Err(Error::invalid("it has no .safetensors file"))
}

/// Returns the number of files of a checkpoint, if `name` is like
/// `model-00001-of-00002.safetensors`.
fn part_count(name: &str) -> Option<usize> {
    let (before, after) = name.rsplit_once("-of-")?;
    let count = after.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
    before.ends_with(|c: char| c.is_ascii_digit()).then_some(count)
}

/// Lists the names in a folder, in order.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    let names = folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into()));
    let mut names = names.collect::<Result<Vec<String>>>()?;
    names.sort_unstable();
    Ok(names)
}

/// Reads the file of each tensor from `index`. Links are followed later, since a hub's cache
/// consists of them.
pub fn read(index: &Path) -> Result<BTreeMap<String, PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, PathBuf>,
    }
    let mut text = Vec::new();
    sys::open(index)?.take(file::MAX_JSON_BYTES + 1).read_to_end(&mut text)?;
    file::check_json_length(text.len() as u64)?;
    let Index { weight_map } = file::parse_json(&text)?;
    let resolve = |(name, file): (String, PathBuf)| {
        let inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let is_inside = file.file_name().is_some() && file.components().all(inside);
        ensure!(is_inside, "tensor {name} is in {file:?}, which is outside the folder");
        Ok((name, index.with_file_name(file)))
    };
    weight_map.into_iter().map(resolve).collect()
}
