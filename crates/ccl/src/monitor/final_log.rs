//! The end of a rank's logs, which it sends to each peer when it drops a communicator. The peer
//! answers its own later requests from them.

use std::sync::atomic::Ordering;

use ccl_core::LaneId;
use serde::{Deserialize, Serialize};

use super::CommMonitor;
use super::message::{Request, Response};
use crate::lane::CallDescription;

/// The most calls of a lane that a peer gets, of those that it has yet to compare.
const MAX_CALLS: u64 = 64;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FinalLog(Vec<FinalLane>);

#[derive(Clone, Serialize, Deserialize)]
struct FinalLane {
    lane: LaneId,
    issued: u64,
    /// The last calls, latest first, each with the digest up to and including it. A rank may be
    /// done with a call before the peer has made its own, as with a short send.
    last: Vec<(Option<u64>, Option<CallDescription>)>,
}

impl FinalLog {
    pub(super) fn of(monitor: &CommMonitor, peer: usize) -> Self {
        let logs = monitor.logs().into_iter();
        let lanes = logs.filter_map(|log| {
            let (_, matched) = log.matched.iter().find(|(other, _)| *other == peer)?;
            let issued = log.issued();
            // One matched call is sent too, as the lower end of a search for the first difference.
            let from = matched
                .load(Ordering::Relaxed)
                .saturating_sub(1)
                .max(issued.saturating_sub(MAX_CALLS));
            let call = |seq| (log.digest(seq + 1, peer), log.description(seq, peer));
            let last =
                (from..issued).rev().filter(|_| monitor.needs_verification()).map(call).collect();
            Some(FinalLane { lane: log.lane, issued, last })
        });
        Self(lanes.collect())
    }

    /// Returns how many calls the rank had made on its `lane`.
    pub(super) fn issued(&self, lane: LaneId) -> u64 {
        self.0.iter().find(|it| it.lane == lane).map_or(0, |it| it.issued)
    }

    pub(super) fn respond(&self, request: Request) -> Response {
        let call = |lane, seq: u64| {
            let final_lane = self.0.iter().find(|it| it.lane == lane)?;
            final_lane.last.get(final_lane.issued.checked_sub(seq + 1)? as usize)
        };
        match request {
            Request::Digest { lane, count } => {
                let count = count.min(self.issued(lane));
                let digest = count.checked_sub(1).map_or(Some(0), |last| call(lane, last)?.0);
                Response::Digest { count, digest }
            }
            Request::Call { lane, seq } => call(lane, seq)
                .and_then(|it| it.1.clone())
                .map_or(Response::Unknown, Response::Call),
            _ => Response::Unknown,
        }
    }
}
