//! In what order the calls of a batch are queued, and which of them share a group of the library.
//!
//! Within a group, the library pairs a rank's nth send with its nth receive, and runs one pair after
//! another. So a later call's receive can hold up an earlier call's send, for ever if the peer has
//! ended its group between the two. A peer does that around an all-to-all in place, which others may
//! make out of place. Hence all ranks end a group around every collective that is made of messages.

use ccl_core::{Call, OpKind, RawStream, Result};

use crate::Vendor;
use crate::collectives::{Communicator, List, Route};
use crate::handle::Handle;
use crate::queue::is_native;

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
    /// Where it is queued: on the stream of its communicator's first collective, or first message.
    hub: RawStream,
}

/// What a batch has had of one communicator so far.
struct Member<'a, V: Vendor> {
    comm: &'a Communicator<V>,
    exchanges: usize,
    /// For collectives, and for messages.
    hubs: [Option<RawStream>; 2],
}

impl<V: Vendor> Communicator<V> {
    /// Queues a batch, as `Collectives::enqueue` does. The thread is in the GPU's context.
    #[inline(never)]
    pub unsafe fn issue_batch(&self, calls: &[Call<'_>], handles: &[&Handle]) -> Result<()> {
        let ordered = self.in_order(calls)?;
        // Apart, so that the collectives' other streams do not wait for a message on their hub.
        let mut parts = ordered.chunk_by(|a, b| a.turn == b.turn || b.turn < Turn::Messages);
        // SAFETY: the caller's promise.
        parts.try_for_each(|part| unsafe { self.issue_part(part, handles) })
    }

    /// Queues `part` on its hubs. So a communicator's calls take turns with its workspace and with
    /// its word for a graph's tickets, and the end of each stands for those with lower numbers.
    unsafe fn issue_part(&self, part: &[Placed<'_, V>], handles: &[&Handle]) -> Result<()> {
        let mut sides = List::from_iter(part.iter().filter(|it| it.call.stream != it.hub));
        let link = |it: &Placed<V>| (&raw const *it.comm, it.call.stream.0);
        sides.sort_unstable_by_key(|it| link(it));
        sides.dedup_by_key(|it| link(it));
        // SAFETY: the caller vouches for the calls and their streams, and each call runs between
        // the earlier and the later work of its own stream.
        unsafe {
            sides.iter().try_for_each(|it| it.comm.owner.gpu.order(it.call.stream, it.hub))?;
            let mut steps =
                part.chunk_by(|a, b| a.turn == b.turn && !a.is_alone() && !b.is_alone());
            let queued = steps.try_for_each(|step| match step {
                // The communicators of a batch may be on different GPUs.
                [it] if it.is_alone() => {
                    it.comm.owner.gpu.enter(|_| it.comm.issue(&it.on_hub(), handles))
                }
                _ => {
                    self.issue_together(&List::from_iter(step.iter().map(Placed::on_hub)), handles)
                }
            });
            // Also after an error, since memory is kept only until its own stream is done.
            let joined = sides.iter().map(|it| it.comm.owner.gpu.order(it.hub, it.call.stream));
            joined.fold(queued, Result::and)
        }
    }

    fn in_order<'a>(&'a self, calls: &'a [Call<'a>]) -> Result<List<Placed<'a, V>>> {
        let (mut members, mut placed) = (List::<Member<V>>::new(), List::new());
        for (index, call) in calls.iter().enumerate() {
            let (comm, kind) = (self.sibling(call)?, call.op.signature.kind);
            let at = members.iter().position(|it| std::ptr::eq(it.comm, comm));
            let at = at.unwrap_or_else(|| {
                members.push(Member { comm, exchanges: 0, hubs: [None; 2] });
                members.len() - 1
            });
            let Member { exchanges, hubs, .. } = &mut members[at];
            let turn = if kind.is_point_to_point() {
                Turn::Messages
            } else if is_native(kind) || kind == OpKind::ReduceScatterV {
                Turn::Native
            } else {
                *exchanges += 1;
                Turn::Exchange { nth: *exchanges, comm_id: comm.id }
            };
            let hub = *hubs[usize::from(turn == Turn::Messages)].get_or_insert(call.stream);
            placed.push(Placed { comm, call, index, turn, hub });
        }
        // Ranks may name the communicators in different orders, which only a group forgives.
        let by_communicator = placed.iter().any(Placed::has_kernel);
        placed.sort_unstable_by_key(|it| {
            (it.turn, by_communicator.then_some((it.comm.id, it.call.seq)), it.index)
        });
        Ok(placed)
    }
}

impl<'a, V: Vendor> Placed<'a, V> {
    fn has_kernel(&self) -> bool {
        matches!(self.comm.route_of(self.call), Route::Peer(_) | Route::Fold)
            || self.call.op.norm.is_some()
    }

    /// Whether it takes more than calls of the library, and so waits for its peers by itself.
    fn is_alone(&self) -> bool {
        self.has_kernel() || matches!(self.comm.route_of(self.call), Route::Swap)
    }

    fn on_hub(&self) -> Call<'a> {
        let mut call = *self.call;
        call.stream = self.hub;
        call
    }
}
