//! Gates: what keeps a launch, which borrows nothing, apart from other use of its buffers.
//!
//! Whoever uses memory that a graph has claimed stays inside its gate from ordering its work to
//! noting it, or until its copy is done. Gates are entered after lanes, in the order of addresses.

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use ccl_core::sync::lock;
use smallvec::SmallVec;

use super::raw::Owner;
use super::{Access, Allocation, RawBuffer};
use crate::device::stream::unblock_captures;

/// One allocation's. It admits together those who do not conflict, since ranks that are threads
/// may share a buffer, and wait for each other inside.
#[derive(Default)]
pub(super) struct Gate {
    state: Mutex<State>,
    left: Condvar,
}

/// The gates of one call, launch or copy.
#[derive(Default)]
pub(crate) struct Gates {
    claimed: SmallVec<[(Arc<Allocation>, Visit); 4]>,
    /// Whether an operand is a [`Loan`](super::Loan), which blocks captures until the gates are left.
    has_loans: bool,
}

/// Leaves the gates when it is dropped.
pub(crate) struct Inside<'a>(&'a Gates);

#[derive(Default)]
struct State {
    inside: SmallVec<[Visit; 2]>,
    waiting: usize,
}

#[derive(Clone, PartialEq)]
struct Visit {
    addresses: Range<usize>,
    writes: bool,
}

impl Gates {
    /// Those of the operands that some graph has claimed.
    #[inline]
    pub fn of<'a>(operands: impl Iterator<Item = (RawBuffer<'a>, Access)>) -> Self {
        let mut gates = Self::default();
        operands.for_each(|(buffer, access)| gates.include(&buffer, access));
        gates
    }

    /// Adds that of one more operand, if some graph has claimed it.
    #[inline]
    pub fn include(&mut self, buffer: &RawBuffer, access: Access) {
        match buffer.owner {
            Owner::Allocation(allocation) if allocation.has_claims() => {
                self.add(allocation, buffer.span.addresses(), access != Access::Read);
            }
            Owner::Library(_) => self.has_loans = true,
            _ => {}
        }
    }

    /// The wait ends when the calls of those inside do.
    #[inline]
    pub fn enter(&self) -> Inside<'_> {
        self.claimed.iter().for_each(|(allocation, visit)| allocation.gate.enter(visit));
        Inside(self)
    }

    #[inline(never)]
    fn add(&mut self, allocation: &Arc<Allocation>, addresses: Range<usize>, writes: bool) {
        match self.claimed.binary_search_by_key(&Arc::as_ptr(allocation), |it| Arc::as_ptr(&it.0)) {
            Ok(index) => {
                let Visit { addresses: all, writes: any } = &mut self.claimed[index].1;
                *all = all.start.min(addresses.start)..all.end.max(addresses.end);
                *any |= writes;
            }
            Err(index) => {
                self.claimed.insert(index, (allocation.clone(), Visit { addresses, writes }))
            }
        }
    }
}

impl Drop for Inside<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.claimed.iter().for_each(|(allocation, visit)| allocation.gate.leave(visit));
        if self.0.has_loans {
            unblock_captures();
        }
    }
}

impl Gate {
    fn enter(&self, visit: &Visit) {
        let conflicts = |other: &Visit| {
            (other.writes || visit.writes)
                && other.addresses.start < visit.addresses.end
                && visit.addresses.start < other.addresses.end
        };
        let mut state = lock(&self.state);
        state.waiting += 1;
        let waited = self.left.wait_while(state, |state| state.inside.iter().any(conflicts));
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.waiting -= 1;
        state.inside.push(visit.clone());
    }

    fn leave(&self, visit: &Visit) {
        let mut state = lock(&self.state);
        if let Some(index) = state.inside.iter().position(|other| other == visit) {
            state.inside.swap_remove(index);
        }
        if state.waiting > 0 {
            self.left.notify_all();
        }
    }
}
