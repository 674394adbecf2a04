//! One safetensors file: the length of its header, the header in JSON, then the tensors' bytes.
//!
//! The header is checked here because the safetensors crate does not say which tensor is at fault,
//! and refuses a whole file for one dtype that it does not know.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;

use ccl::{Error, Result};
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;
use serde_json::Value;

use crate::shard::check_length;
use crate::{Dtype, Shard, sys};

/// The format's own limit for a header, which serves for an index too.
pub const MAX_JSON_BYTES: usize = 100_000_000;
const METADATA_KEY: &str = "__metadata__";

/// A mapped file whose tensors all lie inside it, without overlap.
pub struct File {
    map: Mmap,
    data_start: usize,
    entries: BTreeMap<String, Entry>,
    pub metadata: HashMap<String, String>,
}

/// A whole tensor, of whose bytes none has been touched.
pub struct Stored<'a> {
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

#[derive(Deserialize)]
struct Entry {
    dtype: Value,
    shape: Vec<usize>,
    data_offsets: (usize, usize),
}

impl File {
    pub fn open(path: &Path) -> Result<Self> {
        let map = sys::map(path)?;
        let header = header(&map)?;
        let mut fields: BTreeMap<String, Value> = parse_json(header)?;
        let metadata = Option::deserialize(fields.remove(METADATA_KEY).unwrap_or_default())
            .map_err(|error| Error::invalid(format!("{METADATA_KEY}: {error}")))?;
        let entry = |(name, value): (String, Value)| match Entry::deserialize(value) {
            Ok(entry) => Ok((name, entry)),
            Err(error) => Err(Error::invalid(format!("tensor {name}: {error}"))),
        };
        let entries = fields.into_iter().map(entry).collect::<Result<_>>()?;
        let data_start = size_of::<u64>() + header.len();
        check_offsets(&entries, map.len() - data_start)?;
        Ok(Self { map, data_start, entries, metadata: metadata.unwrap_or_default() })
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.entries.keys()
    }

    pub fn tensor(&self, name: &str) -> Result<Stored<'_>> {
        let Entry { dtype, shape, data_offsets } =
            self.entries.get(name).ok_or_else(|| missing(name))?;
        let dtype = Dtype::deserialize(dtype)
            .map_err(|_| Error::invalid(format!("tensor {name} has the unknown dtype {dtype}")))?;
        let bytes = &self.map[self.data_start..][data_offsets.0..data_offsets.1];
        check_length(dtype, shape, bytes.len()).map_err(|e| e.context(format!("tensor {name}")))?;
        Ok(Stored { dtype, shape, bytes })
    }
}

/// Writes the widest dtypes first, so that every tensor is aligned.
pub fn write(
    to: &mut dyn Write,
    shards: &[Shard],
    metadata: HashMap<String, String>,
) -> Result<()> {
    let mut shards: Vec<_> = shards.iter().collect();
    shards.sort_by_key(|shard| shard.name());
    let repeated = shards.windows(2).find(|pair| pair[0].name() == pair[1].name());
    let reserved = shards.iter().find(|shard| shard.name() == METADATA_KEY);
    if let Some(shard) = repeated.map(|pair| &pair[0]).or(reserved) {
        return Err(Error::invalid(format!("the tensor name {} is taken", shard.name())));
    }
    shards.sort_by_key(|shard| std::cmp::Reverse(shard.dtype().bitsize()));
    let mut end = 0;
    let describe = |shard: &&Shard| {
        let data_offsets = (end, end + shard.bytes().len());
        end = data_offsets.1;
        let (dtype, shape) = (shard.dtype(), shard.shape().to_vec());
        (shard.name().to_owned(), TensorInfo { dtype, shape, data_offsets })
    };
    let header = Metadata::new(Some(metadata), shards.iter().map(describe).collect());
    let mut header = serde_json::to_vec(&header.map_err(Error::other)?).map_err(Error::other)?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    to.write_all(&(header.len() as u64).to_le_bytes())?;
    to.write_all(&header)?;
    shards.iter().try_for_each(|shard| Ok(to.write_all(shard.bytes())?))
}

pub fn missing(name: &str) -> Error {
    Error::invalid(format!("there is no tensor {name}"))
}

pub fn parse_json<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Result<T> {
    if text.len() > MAX_JSON_BYTES {
        return Err(Error::invalid(format!("its JSON is longer than {MAX_JSON_BYTES} bytes")));
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    serde_json::from_slice(text).map_err(|error| Error::invalid(format!("bad JSON: {error}")))
}

fn header(file: &[u8]) -> Result<&[u8]> {
    if file.starts_with(b"version https://git-lfs") {
        return Err(Error::invalid("it is a Git LFS pointer; run `git lfs pull`"));
    }
    let header = file
        .split_first_chunk()
        .and_then(|(len, rest)| rest.get(..usize::try_from(u64::from_le_bytes(*len)).ok()?));
    header.ok_or_else(|| {
        let len = file.len();
        Error::invalid(format!(
            "its {len} bytes hold no header: it is truncated, or not safetensors"
        ))
    })
}

fn check_offsets(entries: &BTreeMap<String, Entry>, data_len: usize) -> Result<()> {
    let mut order: Vec<_> = entries.iter().map(|(name, e)| (e.data_offsets, name)).collect();
    order.sort_unstable();
    let (mut covered, mut previous) = (0, "");
    for ((start, end), name) in order {
        let fault = match () {
            () if end < start => "ends before it starts".to_owned(),
            () if end > data_len => {
                format!("ends after the file's {data_len} bytes of data; is the file truncated?")
            }
            () if start < covered => format!("overlaps {previous}"),
            () if start > covered => format!("leaves a gap after byte {covered}"),
            () => {
                (covered, previous) = (end, name);
                continue;
            }
        };
        return Err(Error::invalid(format!("tensor {name} at bytes {start}..{end} {fault}")));
    }
    match data_len - covered {
        0 => Ok(()),
        extra => Err(Error::invalid(format!("{extra} bytes follow the last tensor"))),
    }
}
