//! Finds and reads the ranks' files, and sorts them into jobs.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ccl::hidden::trace_format::{EXTENSION, FORMAT, Header, Line, Preamble, VERSION, What};
use ccl::{Error, Result};

use crate::sys::eprint_line;

/// The ranks of one job that have a file, in order. There is at least one rank.
pub type Job = Vec<Rank>;

pub struct Rank {
    pub header: Header,
    /// The slices, ordered by their start, with the longer first.
    pub slices: Vec<Slice>,
    pub dropped: u64,
}

pub struct Slice {
    pub start_ns: i64,
    pub duration_ns: i64,
    pub seq: Option<u64>,
    pub what: Rc<What>,
}

/// This limit is far above the longest line that a rank writes.
const LONGEST_LINE: u64 = 64 << 10;
const MOST_SLICES: usize = 50_000_000;
/// This time is in the year 2116. Sums and differences of two such times fit in an `i64`.
const LATEST_NS: u64 = 1 << 62;

/// Reads the jobs in these folders and files, oldest first.
pub fn jobs(inputs: &[PathBuf]) -> Result<Vec<Job>> {
    let (mut jobs, mut room) = (BTreeMap::<String, BTreeMap<usize, Rank>>::new(), MOST_SLICES);
    for input in inputs {
        let in_folder = fs::metadata(input).map_err(|error| unreadable(input, error))?.is_dir();
        for path in if in_folder { files_in(input)? } else { vec![input.clone()] } {
            let Some((header, lines)) = open(&path)? else {
                if !in_folder {
                    return Err(Error::invalid(format!("{path:?} is not a trace of ccl")));
                }
                note(&path, "is not a trace of ccl, and is left out");
                continue;
            };
            let ranks = jobs.entry(header.job.clone()).or_default();
            if ranks.contains_key(&header.rank) {
                note(&path, &format!("repeats rank {}, and is left out", header.rank));
                continue;
            }
            ranks.insert(header.rank, read(&path, header, lines, &mut room)?);
        }
    }
    if jobs.is_empty() {
        return Err(Error::invalid(format!(
            "there are no traces in {inputs:?}; run the program with CCL_TRACE set to a folder"
        )));
    }
    let mut jobs: Vec<Job> = jobs.into_values().map(|job| job.into_values().collect()).collect();
    jobs.sort_by_key(start_of);
    Ok(jobs)
}

/// Returns when the job's first slice begins.
pub fn start_of(job: &Job) -> Option<i64> {
    job.iter().filter_map(|rank| Some(rank.slices.first()?.start_ns)).min()
}

/// Returns whether `path` is a rank's trace file, of any version.
pub fn is_trace(path: &Path) -> bool {
    let first_line = || next_line(&mut BufReader::new(File::open(path)?));
    path.is_file() && first_line().is_ok_and(|line| version_of(&line).is_some())
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>();
    let mut paths: Vec<_> = list().map_err(|error| unreadable(folder, error))?;
    paths.retain(|path| path.extension().is_some_and(|it| it == EXTENSION) && path.is_file());
    paths.sort();
    Ok(paths)
}

fn version_of(first_line: &[u8]) -> Option<u32> {
    let preamble = serde_json::from_slice::<Preamble>(first_line).ok()?;
    (preamble.format == FORMAT).then_some(preamble.version)
}

/// Returns the file's header and the rest of the file, if it is a trace.
fn open(path: &Path) -> Result<Option<(Header, impl BufRead + use<>)>> {
    let mut lines = BufReader::new(File::open(path).map_err(|error| unreadable(path, error))?);
    let first = next_line(&mut lines).map_err(|error| unreadable(path, error))?;
    match version_of(&first) {
        None => Ok(None),
        Some(VERSION) => Ok(serde_json::from_slice(&first).ok().map(|header| (header, lines))),
        Some(version) => Err(Error::invalid(format!(
            "{path:?} is a trace of version {version}, and this ccl reads version {VERSION}; \
             use the ccl that wrote it"
        ))),
    }
}

fn read(path: &Path, header: Header, mut lines: impl BufRead, room: &mut usize) -> Result<Rank> {
    let (mut slices, mut dropped) = (Vec::new(), 0u64);
    let (mut known, mut damaged) = (HashMap::<What, Rc<What>>::new(), 0);
    loop {
        let line = next_line(&mut lines).map_err(|error| unreadable(path, error))?;
        match serde_json::from_slice(&line) {
            Ok(Line::Slice(slice)) if slice.start_ns.max(slice.duration_ns) < LATEST_NS => {
                *room = room.checked_sub(1).ok_or_else(|| {
                    Error::invalid(format!("over {MOST_SLICES} slices; merge fewer files at once"))
                })?;
                let what = known.entry(slice.what).or_insert_with_key(|it| Rc::new(it.clone()));
                let (start_ns, duration_ns) = (slice.start_ns as i64, slice.duration_ns as i64);
                slices.push(Slice { start_ns, duration_ns, seq: slice.seq, what: what.clone() });
            }
            Ok(Line::Dropped(count)) => dropped = dropped.saturating_add(count),
            _ if line.is_empty() => break,
            _ if line.trim_ascii().is_empty() => {}
            _ if !line.ends_with(b"\n") && (line.len() as u64) < LONGEST_LINE => {
                note(path, "ends in mid-line, as that of a killed rank may");
            }
            _ => damaged += 1,
        }
    }
    if damaged > 0 {
        note(path, &format!("has damaged lines, which are left out: {damaged}"));
    }
    slices.sort_by_key(|slice| (slice.start_ns, -slice.duration_ns));
    Ok(Rank { header, slices, dropped })
}

/// Reads a line with its end, or a piece of a line that is too long. The result is empty at the end
/// of the file.
fn next_line(lines: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    lines.take(LONGEST_LINE).read_until(b'\n', &mut line).map(|_| line)
}

fn note(path: &Path, text: &str) {
    eprint_line(format_args!("note: {path:?} {text}"));
}

fn unreadable(path: &Path, error: io::Error) -> Error {
    Error::invalid(format!("cannot read {path:?}: {error}"))
}
