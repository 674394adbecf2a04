//! One safetensors file: the length of its header, the header in JSON, then the tensors' bytes.
//!
//! The header is checked here because the safetensors crate does not say which tensor is at fault,
//! and refuses a whole file for one dtype that it does not know.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ccl::{Error, Result};
use ccl_core::{bail, ensure};
use memmap2::Mmap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::selection::Selection;
use crate::shard::{Shard, byte_length, check_length, packing, zeroed};
use crate::stored_type::StoredType;
use crate::sys;

/// The format's own limit for a header, which serves for an index too.
pub const MAX_JSON_BYTES: u64 = 100_000_000;
const METADATA_KEY: &str = "__metadata__";

/// A file whose tensors all lie inside it, without overlap.
///
/// It is mapped only on request, since whoever changed a mapped file would change memory that
/// safe code has borrowed.
pub struct File {
    path: PathBuf,
    /// The open file, or `None` if each read opens it again.
    handle: Option<fs::File>,
    map: OnceLock<Result<Mmap>>,
    version: sys::Version,
    data_start: u64,
    entries: BTreeMap<String, Entry>,
    pub metadata: HashMap<String, String>,
}

/// A whole tensor, of whose bytes none has been read.
pub struct Stored<'a> {
    pub dtype: StoredType,
    pub shape: &'a [usize],
    name: &'a str,
    file: &'a File,
    start: u64,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    dtype: Value,
    shape: Vec<usize>,
    data_offsets: (usize, usize),
}

impl File {
    pub fn open(path: &Path) -> Result<Self> {
        let handle = sys::open(path)?;
        let version = sys::version(&handle)?;
        let header = header(&handle, version.len)?;
        let mut fields: BTreeMap<String, Value> = parse_json(&header)?;
        let metadata = Option::deserialize(fields.remove(METADATA_KEY).unwrap_or_default())
            .map_err(|error| Error::invalid(format!("{METADATA_KEY}: {error}")))?;
        let entry = |(name, value): (String, Value)| match Entry::deserialize(value) {
            Ok(entry) => Ok((name, entry)),
            Err(error) => Err(Error::invalid(format!("tensor {name}: {error}"))),
        };
        let entries = fields.into_iter().map(entry).collect::<Result<_>>()?;
        let data_start = (size_of::<u64>() + header.len()) as u64;
        check_offsets(&entries, (version.len - data_start) as usize)?;
        let (path, metadata) = (path.to_owned(), metadata.unwrap_or_default());
        let (handle, map) = (Some(handle), OnceLock::new());
        Ok(Self { path, handle, map, version, data_start, entries, metadata })
    }

    /// Closes the file's descriptor: a model may have hundreds of files, and each thread its own
    /// model.
    pub fn closed(self) -> Self {
        Self { handle: None, ..self }
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.entries.keys()
    }

    pub fn tensor(&self, name: &str) -> Result<Stored<'_>> {
        let (name, Entry { dtype, shape, data_offsets: (start, end) }) =
            self.entries.get_key_value(name).ok_or_else(|| missing(name))?;
        let dtype = StoredType::deserialize(dtype)
            .map_err(|_| Error::invalid(format!("tensor {name} has the unknown dtype {dtype}")))?;
        check_length(dtype, shape, end - start).map_err(|e| e.context(format!("tensor {name}")))?;
        Ok(Stored { dtype, shape, name, file: self, start: self.data_start + *start as u64 })
    }

    fn unchanged(&self) -> Result<fs::File> {
        let handle = match &self.handle {
            Some(handle) => handle.try_clone()?,
            None => sys::open(&self.path)?,
        };
        let is_same = sys::version(&handle)? == self.version;
        ensure!(is_same, "the file has changed since it was opened; open it again");
        Ok(handle)
    }
}

impl<'a> Stored<'a> {
    /// Returns `part` from a mapping of the file, without a copy if it lies there in one piece.
    ///
    /// # Safety
    ///
    /// The file does not change during the call, or while the result lives.
    pub unsafe fn map(&self, part: &Selection) -> Result<Shard<'a>> {
        let handle = self.file.unchanged().map_err(|error| self.name(error))?;
        // SAFETY: the caller's promise, and nothing else looks at the mapping.
        let map = self.file.map.get_or_init(|| unsafe { sys::map(&handle) });
        let all = &map.as_ref().map_err(|error| self.name(error.clone()))?[self.start as usize..];
        let (len, (elements, bytes)) =
            (byte_length(self.dtype, part.shape())?, packing(self.dtype));
        let ranges = part.byte_ranges(elements, bytes).map_err(|error| self.name(error))?;
        let mut pieces = ranges.map(|range| &all[range]).peekable();
        let bytes = match pieces.next_if(|first| first.len() == len) {
            Some(whole) => Cow::Borrowed(whole),
            None => {
                let mut bytes = Vec::with_capacity(len);
                pieces.for_each(|piece| bytes.extend_from_slice(piece));
                Cow::Owned(bytes)
            }
        };
        Shard::new(self.name, self.dtype, part.shape(), bytes)
    }

    pub fn read(&self, part: &Selection) -> Result<Shard<'static>> {
        let mut bytes = zeroed(byte_length(self.dtype, part.shape())?).map_err(|e| self.name(e))?;
        self.reader(part)?(&mut bytes)?;
        Shard::new(self.name, self.dtype, part.shape(), bytes)
    }

    /// Returns a function that fills each buffer that it is given with the next bytes of `part`.
    pub fn reader(&self, part: &Selection) -> Result<impl FnMut(&mut [u8]) -> Result<()>> {
        let (elements, bytes) = packing(self.dtype);
        let mut ranges = part.byte_ranges(elements, bytes).map_err(|error| self.name(error))?;
        let handle = self.file.unchanged().map_err(|error| self.name(error))?;
        let mut range = 0..0;
        Ok(move |mut buffer: &mut [u8]| {
            while !buffer.is_empty() {
                if range.is_empty() {
                    range = ranges.next().expect("no more is read than the part has");
                }
                let (piece, rest) = buffer.split_at_mut(range.len().min(buffer.len()));
                let read = handle.read_exact_at(piece, self.start + range.start as u64);
                read.map_err(|error| self.name(error.into()))?;
                range.start += piece.len();
                buffer = rest;
            }
            Ok(())
        })
    }

    fn name(&self, error: Error) -> Error {
        in_file(&self.file.path)(error.context(format_args!("tensor {}", self.name)))
    }
}

/// Writes `shards` as one file, the widest dtypes first, so that every tensor is aligned.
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
        bail!("the tensor name {} is taken", shard.name());
    }
    shards.sort_by_key(|shard| std::cmp::Reverse(shard.dtype().bits()));
    let (mut header, mut end) = (BTreeMap::from([(METADATA_KEY, json!(metadata))]), 0);
    for shard in &shards {
        let data_offsets = (end, end + shard.bytes().len());
        end = data_offsets.1;
        let (dtype, shape) = (json!(shard.dtype()), shard.shape().to_vec());
        header.insert(shard.name(), json!(Entry { dtype, shape, data_offsets }));
    }
    let mut header = serde_json::to_vec(&header).map_err(Error::other)?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    to.write_all(&(header.len() as u64).to_le_bytes())?;
    to.write_all(&header)?;
    shards.iter().try_for_each(|shard| Ok(to.write_all(shard.bytes())?))
}

/// Returns a function that puts `path` before an error's message.
pub fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |error| error.context(path.display())
}

pub fn missing(name: &str) -> Error {
    Error::invalid(format!("there is no tensor {name}"))
}

pub fn check_json_length(len: u64) -> Result<()> {
    ensure!(len <= MAX_JSON_BYTES, "its JSON is longer than {MAX_JSON_BYTES} bytes");
    Ok(())
}

pub fn parse_json<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Result<T> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    serde_json::from_slice(text).map_err(|error| Error::invalid(format!("bad JSON: {error}")))
}

fn header(file: &fs::File, file_len: u64) -> Result<Vec<u8>> {
    const LFS: &[u8] = b"version https://git-lfs";
    const START: u64 = size_of::<u64>() as u64;
    let mut start = Vec::new();
    file.take(file_len.min(LFS.len() as u64)).read_to_end(&mut start)?;
    ensure!(start != LFS, "it is a Git LFS pointer; run `git lfs pull`");
    let len = start.first_chunk().map(|len| u64::from_le_bytes(*len));
    let Some(len) = len.filter(|&len| len <= file_len - START) else {
        bail!("its {file_len} bytes hold no header: it is truncated, or not safetensors");
    };
    check_json_length(len)?;
    let mut header = vec![0; len as usize];
    file.read_exact_at(&mut header, START)?;
    Ok(header)
}

fn check_offsets(entries: &BTreeMap<String, Entry>, data_len: usize) -> Result<()> {
    let mut order: Vec<_> = entries.iter().map(|(name, e)| (e.data_offsets, name)).collect();
    order.sort_unstable();
    let (mut covered, mut previous) = (0, "");
    for ((start, end), name) in order {
        let tensor = format_args!("tensor {name} at bytes {start}..{end}");
        ensure!(start <= end, "{tensor} ends before it starts");
        ensure!(
            end <= data_len,
            "{tensor} ends after the file's {data_len} bytes of data; is the file truncated?"
        );
        ensure!(start >= covered, "{tensor} overlaps {previous}");
        ensure!(start == covered, "{tensor} leaves a gap after byte {covered}");
        (covered, previous) = (end, name);
    }
    ensure!(covered == data_len, "{} bytes follow the last tensor", data_len - covered);
    Ok(())
}
