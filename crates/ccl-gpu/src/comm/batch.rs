//! Queues a batch as several groups of the library: the native collectives, then one group for each
//! collective that is built from sends and receives, and then all point-to-point calls.
//!
//! One group would not do. Within a group, the library pairs a rank's nth send with its nth
//! receive, and runs one pair after another. So a later call's receive can hold up an earlier
//! call's send, for ever if the peer has ended its group between the two. A peer does end its group
//! around an in-place all-to-all, which the other ranks may be making out of place. Hence all ranks
//! end a group around every collective that is built from sends and receives.

use ccl_core::{Call, LaneId, OpKind, RawStream, Result};

use crate::api::vendor::Vendor;
use crate::comm::communicator::{Algorithm, Communicator, List};
use crate::comm::handle::Handle;
use crate::comm::library_calls::is_native;

/// Queues a batch, as `Collectives::enqueue` does. `first` is the communicator of the first call.
#[inline(never)]
pub(crate) unsafe fn enqueue<V: Vendor>(first: &Communicator<V>, calls: &[Call<'_>]) -> Result<()> {
    let handles = calls.iter().map(|call| first.handle_for(call));
    let mut handles = handles.collect::<Result<List<_>>>()?;
    handles.sort_unstable_by_key(|&handle| &raw const *handle);
    handles.dedup_by_key(|handle| &raw const **handle);
    let queued = first.owner.gpu.enter(|_| {
        let ordered = sort_calls(first, calls)?;
        // The collectives and the point-to-point calls are two parts, so that the other streams of
        // the collectives do not wait for a send or receive on their lane's stream.
        let mut parts =
            ordered.chunk_by(|a, b| a.group == b.group || b.group < GroupKey::PointToPoint);
        // SAFETY: the caller's promise.
        parts.try_for_each(|part| unsafe { issue_part(first, part, &handles) })
    });
    queued.map_err(|error| Handle::fail(&handles, error))
}

/// Queues each call of `part` on its lane's stream, and joins the call's own stream before and
/// after. The thread is in the context of `first`.
unsafe fn issue_part<V: Vendor>(
    first: &Communicator<V>,
    part: &[BatchedCall<'_, V>],
    handles: &[&Handle],
) -> Result<()> {
    let mut off_lane = List::from_iter(part.iter().filter(|it| it.call.stream != it.lane_stream));
    let stream_pair =
        |it: &BatchedCall<V>| (&raw const *it.comm, it.lane_stream.0, it.call.stream.0);
    off_lane.sort_unstable_by_key(|it| (stream_pair(it), it.index));
    off_lane.dedup_by_key(|it| stream_pair(it));
    // Waits add up, so their order must not depend on addresses.
    off_lane.sort_unstable_by_key(|it| it.index);
    // SAFETY: the caller vouches for the calls and their streams, and each call runs between
    // the earlier and the later work of its own stream.
    unsafe {
        let order = |it: &BatchedCall<V>, first, then| it.comm.owner.gpu.order_streams(first, then);
        off_lane.iter().try_for_each(|it| order(it, it.call.stream, it.lane_stream))?;
        let queued = part.chunk_by(BatchedCall::is_queued_with).try_for_each(|group| {
            let calls = List::from_iter(group.iter().map(BatchedCall::on_lane_stream));
            match group {
                // The communicators of a batch may be on different GPUs.
                [it] if it.is_ungroupable() => {
                    it.comm.owner.gpu.enter(|_| it.comm.issue(&calls[0], handles))
                }
                [it, ..] if it.is_ungroupable() => first.issue_ordered(&calls, handles),
                _ => first.issue_together(&calls, handles),
            }
        });
        let queued = queued.map_err(|error| Handle::fail_queueing(handles, error));
        // Also after an error, since memory is kept only until its own stream is done.
        let joined = off_lane.iter().map(|it| order(it, it.lane_stream, it.call.stream));
        joined.fold(queued, Result::and)
    }
}

/// Gives each call its group and its lane's stream, and sorts the calls into the order of queueing.
fn sort_calls<'a, V: Vendor>(
    first: &'a Communicator<V>,
    calls: &'a [Call<'a>],
) -> Result<List<BatchedCall<'a, V>>> {
    let mut batch = List::new();
    for (index, call) in calls.iter().enumerate() {
        let (comm, lane_stream) = (first.comm_of(call)?, call.stream);
        batch.push(BatchedCall { comm, call, index, group: GroupKey::PointToPoint, lane_stream });
    }
    batch.sort_unstable_by_key(|it| (it.lane(), it.index));
    for lane in batch.chunk_by_mut(|a, b| a.lane() == b.lane()) {
        let (lane_stream, mut nth) = (lane[0].lane_stream, 0);
        for it in lane {
            let kind = it.call.op.signature.kind;
            it.lane_stream = lane_stream;
            if is_native(kind) || kind == OpKind::ReduceScatterV {
                it.group = GroupKey::Native;
            } else if !kind.is_point_to_point() {
                it.group = GroupKey::SendRecv { nth, comm_id: it.comm.id };
                nth += 1;
            }
        }
    }
    // Ranks may list the communicators in different orders, which is safe only within one group.
    // Our kernels run outside groups, so with them all ranks sort by communicator.
    let by_communicator = batch.iter().any(BatchedCall::has_kernel);
    batch.sort_unstable_by_key(|it| {
        (it.group, by_communicator.then_some((it.comm.id, it.call.seq)), it.index)
    });
    Ok(batch)
}

/// The group that a call is queued in. Groups are queued in the order of their keys.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum GroupKey {
    /// The collectives that the library has itself.
    Native,
    /// The `nth` collective of a communicator that is built from sends and receives. One thread may
    /// drive several of that communicator's ranks, and then one group must hold the calls of them
    /// all.
    SendRecv { nth: usize, comm_id: u64 },
    /// All sends and receives.
    PointToPoint,
}

/// A call, with its position in the batch and the way it is queued.
struct BatchedCall<'a, V: Vendor> {
    comm: &'a Communicator<V>,
    call: &'a Call<'a>,
    index: usize,
    group: GroupKey,
    /// The stream that the call is queued on, which is that of its lane's first call. So a
    /// communicator's collectives use its workspace one at a time, and the end of a call implies
    /// the end of the lane's earlier calls, even if the call is empty and the library never sees
    /// it.
    lane_stream: RawStream,
}

impl<'a, V: Vendor> BatchedCall<'a, V> {
    fn lane(&self) -> (*const Communicator<V>, LaneId) {
        (self.comm, LaneId::of(&self.call.op.signature))
    }

    /// Returns whether the call runs one of our kernels, or work on the host in its place.
    fn has_kernel(&self) -> bool {
        matches!(self.comm.algorithm(&self.call.op), Algorithm::Peer(_) | Algorithm::OrderedReduce)
            || self.call.op.norm.is_some()
    }

    /// Returns whether the call needs more than calls of the library, and so cannot make progress
    /// together with others in a group.
    fn is_ungroupable(&self) -> bool {
        self.has_kernel()
            || matches!(self.comm.algorithm(&self.call.op), Algorithm::InPlaceAllToAll)
    }

    /// Returns whether the call is queued together with `next`: in one group of the library, or as two
    /// ranks' parts of one ordered reduction.
    fn is_queued_with(&self, next: &Self) -> bool {
        let is_ordered =
            |it: &Self| matches!(it.comm.algorithm(&it.call.op), Algorithm::OrderedReduce);
        let is_same_call = (self.comm.id, self.call.seq) == (next.comm.id, next.call.seq);
        self.group == next.group
            && (!self.is_ungroupable() && !next.is_ungroupable()
                || is_same_call && is_ordered(self) && is_ordered(next))
    }

    fn on_lane_stream(&self) -> Call<'a> {
        let mut call = *self.call;
        call.stream = self.lane_stream;
        call
    }
}
