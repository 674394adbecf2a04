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

/// When a call is queued, in the order of the library within a group.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    /// The library's own collectives.
    Native,
    /// Each communicator's nth collective that is made of messages. They go together because one
    /// thread may have several ranks, and then a group must hold all their ends.
    Exchange(usize),
    Messages,
}

impl Turn {
    fn may_share_group(self, next: Self) -> bool {
        self == next || (self, next) == (Self::Native, Self::Messages)
    }
}

type Placed<'a, V> = (Turn, &'a Communicator<V>, &'a Call<'a>);

impl<V: Vendor> Communicator<V> {
    /// Queues a batch, as `Collectives::enqueue` does. The thread is in the GPU's context.
    #[inline(never)]
    pub unsafe fn issue_batch(&self, calls: &[Call<'_>], handles: &[&Handle]) -> Result<()> {
        let ordered = self.in_order(calls)?;
        let (mut group, mut alone) = (List::new(), List::<(&Self, RawStream)>::new());
        let (mut last_turn, mut is_cut) = (None::<Turn>, false);
        // SAFETY: the caller vouches for the calls and their streams.
        unsafe {
            for &(turn, comm, call) in &ordered {
                let is_alone =
                    !matches!(comm.route_of(call), Route::Library) || call.op.norm.is_some();
                let before = last_turn.replace(turn);
                if is_alone || before.is_some_and(|before| !before.may_share_group(turn)) {
                    self.issue_together(&std::mem::take(&mut group), handles)?;
                    is_cut = true;
                }
                if !is_alone {
                    group.push(call);
                    continue;
                }
                // Two calls may not use one workspace at once.
                let last = alone.iter().rfind(|(other, _)| std::ptr::eq(*other, comm));
                if let Some(&(_, stream)) = last.filter(|(_, stream)| *stream != call.stream) {
                    comm.owner.gpu.order(stream, call.stream)?;
                }
                // The communicators of a batch may be on different GPUs.
                comm.owner.gpu.enter(|_| comm.issue(call, handles))?;
                alone.push((comm, call.stream));
            }
            self.issue_together(&group, handles)?;
            if is_cut { join_streams(&ordered) } else { Ok(()) }
        }
    }

    fn in_order<'a>(&'a self, calls: &'a [Call<'a>]) -> Result<List<Placed<'a, V>>> {
        let (mut placed, mut exchanges) = (List::new(), List::<(&Self, usize)>::new());
        for call in calls {
            let (comm, kind) = (self.sibling(call)?, call.op.signature.kind);
            let turn = if kind.is_point_to_point() {
                Turn::Messages
            } else if is_native(kind) || kind == OpKind::ReduceScatterV {
                Turn::Native
            } else if let Some((_, nth)) = exchanges.iter_mut().find(|it| std::ptr::eq(it.0, comm))
            {
                *nth += 1;
                Turn::Exchange(*nth)
            } else {
                exchanges.push((comm, 0));
                Turn::Exchange(0)
            };
            placed.push((placed.len(), (turn, comm, call)));
        }
        // A kernel of ours waits for its peers by itself, and ranks may name the communicators in
        // different orders.
        let by_communicator = placed.iter().any(|(_, (_, comm, call))| {
            matches!(comm.route_of(call), Route::Peer(_) | Route::Fold) || call.op.norm.is_some()
        });
        placed.sort_unstable_by_key(|&(index, (turn, comm, call))| {
            (turn, by_communicator.then_some((comm.id, call.seq)), index)
        });
        Ok(placed.into_iter().map(|(_, it)| it).collect())
    }
}

/// Makes the streams of each communicator's collectives wait for each other, as one group does. The
/// end of a call stands for those with lower numbers, and they were not queued in that order.
///
/// # Safety
///
/// The streams are live.
unsafe fn join_streams<V: Vendor>(calls: &[Placed<V>]) -> Result<()> {
    let (mut firsts, mut others) = (List::<(&Communicator<V>, RawStream)>::new(), List::new());
    for &(_, comm, call) in calls.iter().filter(|it| it.0 != Turn::Messages) {
        match firsts.iter().find(|it| std::ptr::eq(it.0, comm)) {
            Some(&(_, first)) if first == call.stream => {}
            Some(&(_, first)) => others.push((comm.owner.gpu, first, call.stream)),
            None => firsts.push((comm, call.stream)),
        }
    }
    others.sort_unstable_by_key(|&(gpu, first, other)| (&raw const *gpu, first.0, other.0));
    others.dedup_by_key(|&mut (gpu, first, other)| (&raw const *gpu, first.0, other.0));
    // SAFETY: the caller's promise.
    unsafe {
        others.iter().try_for_each(|&(gpu, first, other)| gpu.order(other, first))?;
        others.iter().try_for_each(|&(gpu, first, other)| gpu.order(first, other))
    }
}
