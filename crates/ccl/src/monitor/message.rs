//! What monitors say to each other. A line is named as the one who is asked knows it.

use std::collections::BTreeSet;

use ccl_core::{Error, Record};
use serde::{Deserialize, Serialize};

use super::Line;
use super::farewell::Farewell;

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Notice(Notice),
    Question { id: u64, comm: u64, question: Question },
    Answer { id: u64, answer: Answer },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The sender's value for one step of a set-up or of a shrink.
    Step { topic: u64, step: u64, value: Vec<u8> },
    /// The communicator has failed on the sender. It is `relayed` if that came of the notice of a
    /// peer in the same process.
    Failed { comm: u64, error: Error, relayed: bool, records: Vec<Record> },
    /// The sender has issued call `seq` of `line`.
    Digest { comm: u64, line: Line, seq: u64, digest: u64 },
    /// The sender has dropped the communicator.
    Left { comm: u64, farewell: Farewell },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Question {
    /// The digest of the first `count` calls, or of as many as there are.
    Digest {
        line: Line,
        count: u64,
    },
    /// Call `seq`, in words.
    Call {
        line: Line,
        seq: u64,
    },
    /// Whether the rank has come to call `seq`, or what keeps it.
    Standing {
        line: Line,
        seq: u64,
    },
    History,
    /// Its stuck calls, on any communicator.
    Awaited,
    /// The ranks of the job that it waits for in any way.
    Needed,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    /// The rank has no such communicator, or has not made that call.
    Unknown,
    /// No digest if those calls are older than the ledger.
    Digest {
        count: u64,
        digest: Option<u64>,
    },
    Call(Description),
    Standing(Standing),
    History(Vec<Record>),
    Awaited(Vec<Wait>),
    Needed(BTreeSet<usize>),
}

/// A stuck call, and the ranks of the job that it needs.
#[derive(Serialize, Deserialize)]
pub(super) struct Wait {
    pub call: Meeting,
    pub ranks: Vec<usize>,
}

/// A call, as the ranks that it needs know it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Meeting {
    pub comm: u64,
    pub line: Line,
    pub seq: u64,
    pub replayed: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Description {
    pub call: String,
    pub site: String,
    /// Of an uneven all-to-all: its dtype, and the counts to and from the rank that asked.
    pub exchange: Option<(ccl_core::DType, [usize; 2])>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Standing {
    /// Whether it has made the call.
    pub issued: bool,
    /// Whether its backend has begun the call or is past it, where that can be told.
    pub begun: Option<bool>,
    /// Whether a graph is stuck in the call.
    pub replaying: bool,
    /// Another call that it is stuck in.
    pub waiting_in: Option<String>,
}

impl Notice {
    /// The communicator or topic that it is about.
    pub(super) fn comm(&self) -> u64 {
        let (Self::Step { topic: id, .. }
        | Self::Failed { comm: id, .. }
        | Self::Digest { comm: id, .. }
        | Self::Left { comm: id, .. }) = self;
        *id
    }
}
