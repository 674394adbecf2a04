//! What monitors say to each other. A line is named as the one who is asked knows it.

use std::collections::BTreeSet;

use ccl_core::{Error, LaneId, Record};
use serde::{Deserialize, Serialize};

use super::final_log::FinalLog;
use crate::lane::CallDescription;

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Notice(Notice),
    Request { id: u64, comm: u64, request: Request },
    Response { id: u64, response: Response },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The sender's value for one step of a set-up or of a shrink.
    Step { topic: u64, step: u64, value: Vec<u8> },
    /// The communicator has failed on the sender. It is `relayed` if that came of the notice of a
    /// peer in the same process.
    Failed { comm: u64, error: Error, relayed: bool, records: Vec<Record> },
    /// The sender has issued call `seq` of `lane`.
    Digest { comm: u64, lane: LaneId, seq: u64, digest: u64 },
    /// The sender has dropped the communicator.
    Left { comm: u64, final_log: FinalLog },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Request {
    /// The digest of the first `count` calls, or of as many as there are.
    Digest {
        lane: LaneId,
        count: u64,
    },
    /// Call `seq`, in words.
    Call {
        lane: LaneId,
        seq: u64,
    },
    /// Whether the rank has come to call `seq`, or what keeps it.
    Status {
        lane: LaneId,
        seq: u64,
    },
    History,
    /// Its stuck calls, on any communicator.
    WaitingCalls,
    /// The ranks of the job that it waits for in any way.
    NeededRanks,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Response {
    /// The rank has no such communicator, or has not made that call.
    Unknown,
    /// No digest if those calls are older than the ledger.
    Digest {
        count: u64,
        digest: Option<u64>,
    },
    Call(CallDescription),
    Status(OpStatus),
    History(Vec<Record>),
    WaitingCalls(Vec<WaitingCall>),
    NeededRanks(BTreeSet<usize>),
}

/// A stuck call, and the ranks of the job that it needs.
#[derive(Serialize, Deserialize)]
pub(super) struct WaitingCall {
    pub call: OpId,
    pub ranks: Vec<usize>,
}

/// A call, as the ranks that it needs know it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct OpId {
    pub comm: u64,
    pub lane: LaneId,
    pub seq: u64,
    pub replayed: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct OpStatus {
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
