//! In what order the calls of a batch are queued, and which of them share a group of the library.
//!
//! Within a group, the library pairs a rank's nth send with its nth receive, and runs one pair after
//! another. So a later call's receive can hold up an earlier call's send, for ever if the peer has
//! ended its group between the two. A peer does that around an all-to-all in place, which others may
//! make out of place. Hence all ranks end a group around every collective that is made of messages.

use ccl_core::{Call, OpKind, RawStream, Result, Signature};

use crate::api::vendor::Vendor;
use crate::comm::communicator::{Communicator, List, Route};
use crate::comm::handle::Handle;
use crate::comm::library_calls::is_native;

/// Queues a batch, as `Collectives::enqueue` does. The thread is in the GPU's context.
#[inline(never)]
pub(crate) unsafe fn enqueue<V: Vendor>(
    first: &Communicator<V>,
    calls: &[Call<'_>],
    handles: &[&Handle],
) -> Result<()> {
    let ordered = in_order(first, calls)?;
    // Apart, so that the collectives' other streams do not wait for a message on their hub.
    let mut parts = ordered.chunk_by(|a, b| a.turn == b.turn || b.turn < Turn::Messages);
    // SAFETY: the caller's promise.
    parts.try_for_each(|part| unsafe { issue_part(first, part, handles) })
}

/// Queues `part` on its hubs.
unsafe fn issue_part<V: Vendor>(
    first: &Communicator<V>,
    part: &[Placed<'_, V>],
    handles: &[&Handle],
) -> Result<()> {
    let mut sides = List::from_iter(part.iter().filter(|it| it.call.stream != it.hub));
    let link = |it: &Placed<V>| (&raw const *it.comm, it.hub.0, it.call.stream.0);
    sides.sort_unstable_by_key(|it| (link(it), it.index));
    sides.dedup_by_key(|it| link(it));
    // Waits add up, so their order must not depend on addresses.
    sides.sort_unstable_by_key(|it| it.index);
    // SAFETY: the caller vouches for the calls and their streams, and each call runs between
    // the earlier and the later work of its own stream.
    unsafe {
        sides.iter().try_for_each(|it| it.comm.owner.gpu.order(it.call.stream, it.hub))?;
        let mut steps = part.chunk_by(|a, b| a.turn == b.turn && !a.is_alone() && !b.is_alone());
        let queued = steps.try_for_each(|step| match step {
            // The communicators of a batch may be on different GPUs.
            [it] if it.is_alone() => {
                it.comm.owner.gpu.enter(|_| it.comm.issue(&it.on_hub(), handles))
            }
            _ => first.issue_together(&List::from_iter(step.iter().map(Placed::on_hub)), handles),
        });
        let queued = queued.map_err(|error| Handle::fail_queueing(handles, error));
        // Also after an error, since memory is kept only until its own stream is done.
        let joined = sides.iter().map(|it| it.comm.owner.gpu.order(it.hub, it.call.stream));
        joined.fold(queued, Result::and)
    }
}

fn in_order<'a, V: Vendor>(
    first: &'a Communicator<V>,
    calls: &'a [Call<'a>],
) -> Result<List<Placed<'a, V>>> {
    let mut placed = List::new();
    for (index, call) in calls.iter().enumerate() {
        let (comm, hub) = (first.sibling(call)?, call.stream);
        placed.push(Placed { comm, call, index, turn: Turn::Messages, hub });
    }
    placed.sort_unstable_by_key(|it| (it.lane(), it.index));
    for lane in placed.chunk_by_mut(|a, b| a.lane() == b.lane()) {
        let (hub, mut nth) = (lane[0].hub, 0);
        for it in lane {
            let kind = it.call.op.signature.kind;
            it.hub = hub;
            if is_native(kind) || kind == OpKind::ReduceScatterV {
                it.turn = Turn::Native;
            } else if !kind.is_point_to_point() {
                it.turn = Turn::Exchange { nth, comm_id: it.comm.id };
                nth += 1;
            }
        }
    }
    // Ranks may name the communicators in different orders, which only a group forgives.
    let by_communicator = placed.iter().any(Placed::has_kernel);
    placed.sort_unstable_by_key(|it| {
        (it.turn, by_communicator.then_some((it.comm.id, it.call.seq)), it.index)
    });
    Ok(placed)
}

/// When a call is queued. Only calls of one turn share a group.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    /// The library's own collectives.
    Native,
    /// A collective that is made of messages. One thread may have several of its ranks, and then a
    /// group must hold all their ends.
    Exchange {
        nth: usize,
        comm_id: u64,
    },
    Messages,
}

/// A call, and its place in the batch.
struct Placed<'a, V: Vendor> {
    comm: &'a Communicator<V>,
    call: &'a Call<'a>,
    index: usize,
    turn: Turn,
    /// Where it is queued: on the stream of the first call of its lane. So a communicator's collectives
    /// take turns with its workspace, and the end of a call, even of an empty one that the library
    /// never sees, stands for those with lower numbers.
    hub: RawStream,
}

impl<'a, V: Vendor> Placed<'a, V> {
    /// Tells apart each communicator's collectives, its sends to a peer and its receives from one.
    fn lane(&self) -> (*const Communicator<V>, Option<(bool, usize)>) {
        let Signature { kind, root, .. } = self.call.op.signature;
        (self.comm, kind.is_point_to_point().then_some((kind == OpKind::Send, root)))
    }

    fn has_kernel(&self) -> bool {
        matches!(self.comm.route(&self.call.op), Route::Peer(_) | Route::Fold)
            || self.call.op.norm.is_some()
    }

    /// Whether it takes more than calls of the library, and so waits for its peers by itself.
    fn is_alone(&self) -> bool {
        self.has_kernel() || matches!(self.comm.route(&self.call.op), Route::Swap)
    }

    fn on_hub(&self) -> Call<'a> {
        let mut call = *self.call;
        call.stream = self.hub;
        call
    }
}
