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
    /// Which of the batch's communicators it is on.
    member: usize,
    turn: Turn,
}

impl<V: Vendor> Communicator<V> {
    /// Queues a batch, as `Collectives::enqueue` does. The thread is in the GPU's context.
    #[inline(never)]
    pub unsafe fn issue_batch(&self, calls: &[Call<'_>], handles: &[&Handle]) -> Result<()> {
        let ordered = self.in_order(calls)?;
        // Apart, so that no stream waits for a message on account of its collectives.
        let (collectives, messages) =
            ordered.split_at(ordered.partition_point(|it| it.turn < Turn::Messages));
        // SAFETY: the caller's promise.
        [collectives, messages]
            .iter()
            .try_for_each(|part| unsafe { self.issue_part(part, handles) })
    }

    /// Queues `part` step by step. Whatever their streams, a communicator's steps follow each other,
    /// since it has one workspace and one word for a graph's tickets. Its calls end together, since
    /// the end of one stands for those with lower numbers, and the library never sees an empty one.
    unsafe fn issue_part(&self, part: &[Placed<'_, V>], handles: &[&Handle]) -> Result<()> {
        // For each communicator, a stream that is behind all its steps so far.
        let mut tails =
            List::from_elem(None, part.iter().map(|it| it.member + 1).max().unwrap_or(0));
        // SAFETY: the caller vouches for the calls and their streams.
        unsafe {
            for step in part.chunk_by(|a, b| a.turn == b.turn && !a.is_alone() && !b.is_alone()) {
                let streams = one_for_each_stream(step);
                streams.iter().try_for_each(|it| it.follow(tails[it.member]))?;
                match step {
                    // The communicators of a batch may be on different GPUs.
                    [it @ Placed { comm, call, .. }] if it.is_alone() => {
                        comm.owner.gpu.enter(|_| comm.issue(call, handles))
                    }
                    _ => self
                        .issue_together(&List::from_iter(step.iter().map(|it| it.call)), handles),
                }?;
                for its in streams.chunk_by(|a, b| a.member == b.member) {
                    its.iter().try_for_each(|it| its[0].follow(Some(it.call.stream)))?;
                    tails[its[0].member] = Some(its[0].call.stream);
                }
            }
            one_for_each_stream(part).iter().try_for_each(|it| it.follow(tails[it.member]))
        }
    }

    fn in_order<'a>(&'a self, calls: &'a [Call<'a>]) -> Result<List<Placed<'a, V>>> {
        // Each communicator, and how many exchanges it has had.
        let (mut comms, mut placed) = (List::<(&Self, usize)>::new(), List::new());
        for (index, call) in calls.iter().enumerate() {
            let (comm, kind) = (self.sibling(call)?, call.op.signature.kind);
            let member =
                comms.iter().position(|it| std::ptr::eq(it.0, comm)).unwrap_or_else(|| {
                    comms.push((comm, 0));
                    comms.len() - 1
                });
            let turn = if kind.is_point_to_point() {
                Turn::Messages
            } else if is_native(kind) || kind == OpKind::ReduceScatterV {
                Turn::Native
            } else {
                comms[member].1 += 1;
                Turn::Exchange { nth: comms[member].1, comm_id: comm.id }
            };
            placed.push(Placed { comm, call, index, member, turn });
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

    /// Makes its stream wait for the work on `other`.
    ///
    /// # Safety
    ///
    /// Both streams are live, and on its GPU.
    unsafe fn follow(&self, other: Option<RawStream>) -> Result<()> {
        let (gpu, own) = (self.comm.owner.gpu, self.call.stream);
        // SAFETY: the caller's promise.
        other.filter(|&it| it != own).map_or(Ok(()), |other| unsafe { gpu.order(other, own) })
    }
}

/// One of `calls` for each stream of each communicator, by communicator.
fn one_for_each_stream<'a, V: Vendor>(calls: &'a [Placed<'a, V>]) -> List<&'a Placed<'a, V>> {
    let key = |it: &Placed<V>| (it.member, it.call.stream.0);
    let mut chosen = List::from_iter(calls);
    chosen.sort_unstable_by_key(|it| key(it));
    chosen.dedup_by_key(|it| key(it));
    chosen
}
