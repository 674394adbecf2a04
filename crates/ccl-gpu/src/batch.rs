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
    /// The stream through which its communicator's collectives wait for each other. A message's own.
    hub: RawStream,
}

impl<V: Vendor> Communicator<V> {
    /// Queues a batch, as `Collectives::enqueue` does. The thread is in the GPU's context.
    #[inline(never)]
    pub unsafe fn issue_batch(&self, calls: &[Call<'_>], handles: &[&Handle]) -> Result<()> {
        let ordered = self.in_order(calls)?;
        let steps = ordered.chunk_by(|a, b| a.turn == b.turn && !a.is_alone() && !b.is_alone());
        // SAFETY: the caller vouches for the calls and their streams.
        unsafe {
            for step in steps {
                // A communicator has one workspace, and one word for a graph's tickets.
                step.iter().try_for_each(|it| it.order(it.hub, it.call.stream))?;
                match step {
                    // The communicators of a batch may be on different GPUs.
                    [it @ Placed { comm, call, .. }] if it.is_alone() => {
                        comm.owner.gpu.enter(|_| comm.issue(call, handles))
                    }
                    _ => self
                        .issue_together(&List::from_iter(step.iter().map(|it| it.call)), handles),
                }?;
                step.iter().try_for_each(|it| it.order(it.call.stream, it.hub))?;
            }
            // The end of a call stands for those with lower numbers, which may have come after it.
            ordered.iter().try_for_each(|it| it.order(it.hub, it.call.stream))
        }
    }

    fn in_order<'a>(&'a self, calls: &'a [Call<'a>]) -> Result<List<Placed<'a, V>>> {
        // Each communicator, its hub, and how many exchanges it has had.
        let (mut comms, mut placed) = (List::<(&Self, RawStream, usize)>::new(), List::new());
        for (index, call) in calls.iter().enumerate() {
            let (comm, kind) = (self.sibling(call)?, call.op.signature.kind);
            let mut it = Placed { comm, call, index, turn: Turn::Messages, hub: call.stream };
            if !kind.is_point_to_point() {
                let at =
                    comms.iter().position(|it| std::ptr::eq(it.0, comm)).unwrap_or_else(|| {
                        comms.push((comm, call.stream, 0));
                        comms.len() - 1
                    });
                let (_, hub, exchanges) = &mut comms[at];
                (it.turn, it.hub) = (Turn::Native, *hub);
                if !is_native(kind) && kind != OpKind::ReduceScatterV {
                    it.turn = Turn::Exchange { nth: *exchanges, comm_id: comm.id };
                    *exchanges += 1;
                }
            }
            placed.push(it);
        }
        // Ranks may name the communicators in different orders, which only a group forgives.
        let by_communicator = placed.iter().any(Placed::has_kernel);
        placed.sort_unstable_by_key(|it| {
            (it.turn, by_communicator.then_some((it.comm.id, it.call.seq)), it.index)
        });
        Ok(placed)
    }
}

impl<V: Vendor> Placed<'_, V> {
    fn has_kernel(&self) -> bool {
        matches!(self.comm.route_of(self.call), Route::Peer(_) | Route::Fold)
            || self.call.op.norm.is_some()
    }

    /// Whether it takes more than calls of the library, and so waits for its peers by itself.
    fn is_alone(&self) -> bool {
        self.has_kernel() || matches!(self.comm.route_of(self.call), Route::Swap)
    }

    /// # Safety
    ///
    /// Both streams are live, and on its GPU.
    unsafe fn order(&self, first: RawStream, then: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        if first == then { Ok(()) } else { unsafe { self.comm.owner.gpu.order(first, then) } }
    }
}
