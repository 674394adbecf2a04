//! The messages between monitors. A request names a lane as the receiving rank knows it.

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

/// A message that gets no response.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The sender's value for one step of a setup or of a shrink.
    Step { topic: u64, step: u64, value: Vec<u8> },
    /// The communicator has failed on the sender. It is `relayed` if the cause was the notice of a
    /// peer in the same process.
    Failed { comm: u64, error: Error, relayed: bool, records: Vec<Record> },
    /// The sender has issued call `seq` of `lane`.
    Digest { comm: u64, lane: LaneId, seq: u64, digest: u64 },
    /// The sender has dropped the communicator.
    Left { comm: u64, final_log: FinalLog },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Request {
    /// Asks for the digest of the first `count` calls, or of as many as there are.
    Digest { lane: LaneId, count: u64 },
    /// Asks for a description of call `seq`.
    Call { lane: LaneId, seq: u64 },
    /// Asks whether the rank has reached call `seq`, or what keeps it.
    Status { lane: LaneId, seq: u64 },
    /// Asks for the rank's last calls.
    History,
    /// Asks for the rank's stuck calls, on any communicator.
    WaitingCalls,
    /// Asks for the ranks of the job that the rank waits for in any way.
    NeededRanks,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Response {
    /// The rank has no such communicator, or has not made that call.
    Unknown,
    /// There is no digest if the calls are older than the log.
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

/// Where a rank is, relative to one call.
#[derive(Serialize, Deserialize)]
pub(super) struct OpStatus {
    /// Whether the rank has made the call.
    pub issued: bool,
    /// Whether the rank's backend has begun the call or is past it, if the backend can tell.
    pub begun: Option<bool>,
    /// Whether a graph is stuck in the call.
    pub replaying: bool,
    /// Another call that the rank is stuck in.
    pub waiting_in: Option<String>,
}

impl Notice {
    /// Returns the id of the communicator or topic that the notice is about.
    pub(super) fn comm(&self) -> u64 {
        let (Self::Step { topic: id, .. }
        | Self::Failed { comm: id, .. }
        | Self::Digest { comm: id, .. }
        | Self::Left { comm: id, .. }) = self;
        *id
    }
}
