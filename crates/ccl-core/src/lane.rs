//! The sequences within which a communicator's calls keep their order.

use serde::{Deserialize, Serialize};

use crate::op::{OpKind, Signature};

/// One lane of a communicator. The calls of a lane run in order, and are numbered from 0. Calls of
/// different lanes may be issued and may run concurrently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum LaneId {
    /// All collectives.
    Collective,
    /// The sends to this peer.
    Send(usize),
    /// The receives from this peer.
    Recv(usize),
}

impl LaneId {
    /// Returns the lane of a call.
    #[inline]
    pub fn of(call: &Signature) -> Self {
        match call.kind {
            OpKind::Send => Self::Send(call.root),
            OpKind::Recv => Self::Recv(call.root),
            _ => Self::Collective,
        }
    }

    /// Returns how many lanes a rank has in a communicator of `world_size` ranks.
    pub fn count(world_size: usize) -> usize {
        1 + 2 * world_size
    }

    /// Returns the lane's place in a table of [`count`](Self::count) lanes.
    #[inline]
    pub fn index(self) -> usize {
        match self {
            Self::Collective => 0,
            Self::Send(peer) => 1 + 2 * peer,
            Self::Recv(peer) => 2 + 2 * peer,
        }
    }

    /// Returns the lane in which a peer makes the calls that match those of this lane on `rank`.
    pub fn mirrored(self, rank: usize) -> Self {
        match self {
            Self::Collective => self,
            Self::Send(_) => Self::Recv(rank),
            Self::Recv(_) => Self::Send(rank),
        }
    }

    /// Returns the peer of a point-to-point lane.
    #[inline]
    pub fn peer(self) -> Option<usize> {
        match self {
            Self::Collective => None,
            Self::Send(peer) | Self::Recv(peer) => Some(peer),
        }
    }
}
