//! What travels down a worker's pipes: commands one way, and a reply to each the other way.
//!
//! A frame is the lengths of its two parts, then a serde head, then a payload of plain bytes.

use std::borrow::Cow;
use std::io::{self, BufRead, Read};

use ccl_core::{Error, Result, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::buffers::BufferCommand;
use super::rpc::RpcName;

/// The bytes of the two lengths that begin a frame.
const LENGTHS: usize = 16;

#[derive(Serialize, Deserialize)]
pub(super) enum Command {
    /// Runs a call. The fields are the call's id, its work, and the id of each remote that it
    /// borrows, mutably or not.
    Call(u64, Work, Vec<(u64, bool)>),
    /// Asks for the serialised result of the call with this id.
    Fetch(u64),
    /// Asks for the elements of the buffer that the call with this id made.
    Download(u64),
    /// Drops the result of the call with this id. This command has no reply.
    Free(u64),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Work {
    /// Runs a task. The payload is the task's argument.
    Task {
        name: Cow<'static, str>,
        /// The fingerprint distinguishes the task from another of the same name.
        fingerprint: u64,
        /// The task's address in the controller, by which thread workers find it.
        address: usize,
        /// Whether a task that takes one communicator gets its group's, rather than the world's.
        in_groups: bool,
    },
    Buffers(BufferCommand),
    /// Waits for what earlier calls have queued on the device.
    Sync,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// The RPC succeeded. The number is what a call added to the worker's
    /// [balance](crate::monitor::RankMonitor::balance), and 0 for a fetch.
    Done(u64),
    /// The call failed, and the worker waits to be resumed. The number is as in `Done`.
    Failed(Error, u64, CommState),
    /// A fetched value cannot be sent.
    Refused(Error),
}

/// The state in which a failed call has left its worker's communicators.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum CommState {
    /// The communicators work, and their counts show all that was issued.
    Counted,
    /// The communicators work, but some of their calls are in an engine's graphs, whose replays
    /// nobody counts.
    Uncounted,
    /// The world's or the group's communicator has failed.
    Failed,
}

/// A frame's head. The frequent heads are sent as a small tag and a number, since CBOR would be
/// much of their cost. No CBOR of an enum starts with such a byte.
pub(super) trait Head: Serialize + DeserializeOwned + 'static {
    /// The constructors of the short heads, indexed by tag.
    const SHORT: &[fn(u64) -> Self];

    fn short(&self) -> Option<(u8, u64)>;
}

impl Work {
    pub fn name(&self) -> RpcName {
        match self {
            Self::Task { name, .. } => RpcName::Task(name.clone()),
            Self::Buffers(operation) => RpcName::Other(operation.name()),
            Self::Sync => RpcName::Other("sync"),
        }
    }
}

impl Head for Command {
    const SHORT: &[fn(u64) -> Self] = &[Self::Fetch, Self::Free];

    fn short(&self) -> Option<(u8, u64)> {
        match *self {
            Self::Fetch(id) => Some((0, id)),
            Self::Free(id) => Some((1, id)),
            _ => None,
        }
    }
}

impl Head for Reply {
    const SHORT: &[fn(u64) -> Self] = &[Self::Done];

    fn short(&self) -> Option<(u8, u64)> {
        if let Self::Done(balance) = *self { Some((0, balance)) } else { None }
    }
}

pub(super) fn frame(head: &impl Head, payload: &[u8]) -> Result<Vec<u8>> {
    let join = |head: &[u8]| {
        let [first, second] = [head, payload].map(|part| (part.len() as u64).to_le_bytes());
        [&first, &second, head, payload].concat()
    };
    let Some((tag, number)) = head.short() else { return Ok(join(&codec::encode(head)?)) };
    let mut short = [tag; 9];
    short[1..].copy_from_slice(&number.to_le_bytes());
    Ok(join(&short))
}

/// Returns the length of the frame that `bytes` start with, once that is known.
pub(super) fn frame_length(bytes: &[u8]) -> Option<u64> {
    let [head, payload] = lengths(bytes.first_chunk()?);
    Some(head.saturating_add(payload).saturating_add(LENGTHS as u64))
}

/// Reads a frame, or `None` at the end of the stream.
pub(super) fn read<T: Head>(stream: &mut impl BufRead) -> Result<Option<(T, Vec<u8>)>> {
    let mut bytes = [0; LENGTHS];
    match stream.read_exact(&mut bytes) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        result => result?,
    }
    // Memory grows with what arrives, not with what is announced.
    let mut part = |length: u64| {
        let mut part = Vec::with_capacity(length.min(1 << 20) as usize);
        match stream.by_ref().take(length).read_to_end(&mut part)? as u64 == length {
            true => Ok(part),
            false => Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
        }
    };
    let [head, payload] = lengths(&bytes);
    let head = part(head)?;
    let short = |(&tag, number): (&u8, &[u8])| {
        Some(T::SHORT.get(usize::from(tag))?(u64::from_le_bytes(number.try_into().ok()?)))
    };
    let head = head.split_first().and_then(short).map_or_else(|| codec::decode(&head), Ok)?;
    Ok(Some((head, part(payload)?)))
}

fn lengths(bytes: &[u8; LENGTHS]) -> [u64; 2] {
    let both = u128::from_le_bytes(*bytes);
    [both as u64, (both >> 64) as u64]
}
