//! Range locks keep a graph launch, which borrows nothing, apart from other use of its buffers.
//!
//! Whoever uses memory that a graph refers to holds the lock on those bytes from acquiring the
//! buffer to releasing it. Range locks are taken after lanes' locks, in the order of the
//! allocations' addresses.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use ccl_core::sync::lock;
use smallvec::SmallVec;

use crate::device::{Access, Allocation, Operand, Owner, RawBuffer, Region, unblock_captures};

/// The lock of one allocation. Holders that do not conflict get it together, since ranks that are
/// threads may share a buffer and wait for each other while they hold the lock.
#[derive(Default)]
pub(crate) struct RangeLock {
    state: Mutex<State>,
    unlocked: Condvar,
}

/// The range locks that one call, launch or copy needs.
#[derive(Default)]
pub(crate) struct RangeLocks {
    wanted: SmallVec<[(Arc<Allocation>, Regions); 4]>,
    /// Whether an operand is a [`ForeignBuffer`](crate::device::ForeignBuffer), which blocks captures
    /// until the guard is dropped.
    blocks_captures: bool,
}

type Regions = SmallVec<[Region; 2]>;

/// Unlocks the ranges when it is dropped.
pub(crate) struct RangeGuard<'a>(&'a RangeLocks);

#[derive(Default)]
struct State {
    /// Each region that is locked, with the address of the [`RangeLocks`] that holds it.
    held: SmallVec<[(Region, usize); 2]>,
    waiting: usize,
}

impl RangeLocks {
    /// Collects the locks of those operands that some graph refers to.
    #[inline]
    pub fn of<'a>(operands: impl Iterator<Item = Operand<'a>>) -> Self {
        let mut locks = Self::default();
        operands.for_each(|(buffer, access)| locks.include(&buffer, access));
        locks
    }

    /// Adds the lock of one more operand, if some graph refers to it.
    #[inline]
    pub fn include(&mut self, buffer: &RawBuffer, access: Access) {
        match buffer.owner {
            Owner::Allocation(allocation) if allocation.has_graph_refs() => {
                self.add(allocation, Region::of(buffer.span, access));
            }
            Owner::Foreign(_) => self.blocks_captures = true,
            _ => {}
        }
    }

    /// Takes the locks. One thread at a time may call it. The wait ends when the holders' calls do.
    #[inline]
    pub fn lock(&self) -> RangeGuard<'_> {
        for (allocation, regions) in &self.wanted {
            allocation.range_lock.lock(regions, self.holder());
        }
        RangeGuard(self)
    }

    fn holder(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline(never)]
    fn add(&mut self, allocation: &Arc<Allocation>, region: Region) {
        match self.wanted.binary_search_by_key(&Arc::as_ptr(allocation), |it| Arc::as_ptr(&it.0)) {
            Ok(index) => self.wanted[index].1.push(region),
            Err(index) => {
                self.wanted.insert(index, (allocation.clone(), SmallVec::from_slice(&[region])));
            }
        }
    }
}

impl Drop for RangeGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        for (allocation, _) in &self.0.wanted {
            allocation.range_lock.unlock(self.0.holder());
        }
        if self.0.blocks_captures {
            unblock_captures();
        }
    }
}

impl RangeLock {
    fn lock(&self, regions: &[Region], holder: usize) {
        let is_taken = |state: &mut State| {
            state.held.iter().any(|(held, _)| regions.iter().any(|it| it.conflicts_with(*held)))
        };
        let mut state = lock(&self.state);
        state.waiting += 1;
        let waited = self.unlocked.wait_while(state, is_taken);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.waiting -= 1;
        state.held.extend(regions.iter().map(|&region| (region, holder)));
    }

    fn unlock(&self, holder: usize) {
        let mut state = lock(&self.state);
        state.held.retain(|(_, other)| *other != holder);
        if state.waiting > 0 {
            self.unlocked.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{AsBuffer, Device, GraphRef};

    #[test]
    fn the_locks_of_four_buffers_need_no_allocation() {
        let device = Device::open("cpu").unwrap();
        let buffers = [(); 4].map(|()| device.zeros::<u8>(1).unwrap());
        let graph_refs = buffers.each_ref().map(|buffer| {
            let RawBuffer { span, owner: Owner::Allocation(allocation), .. } = buffer.as_raw()
            else {
                unreachable!()
            };
            GraphRef::new(allocation, span, Access::Read)
        });
        let locks = RangeLocks::of(graph_refs.iter().map(GraphRef::operand));
        assert_eq!((locks.wanted.len(), locks.wanted.spilled()), (4, false));
    }

    #[test]
    fn only_a_conflicting_range_waits() {
        let range_lock = RangeLock::default();
        range_lock.lock(&[Region::new(0..4, true), Region::new(8..12, false)], 1);
        // These would wait for ever if the ranges were joined.
        range_lock.lock(&[Region::new(4..8, true), Region::new(8..12, false)], 2);
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| range_lock.lock(&[Region::new(3..4, false)], 3));
            while lock(&range_lock.state).waiting == 0 {
                assert!(!reader.is_finished(), "the reader got in beside the writer");
                std::thread::yield_now();
            }
            range_lock.unlock(1);
        });
        let holders = Vec::from_iter(lock(&range_lock.state).held.iter().map(|it| it.1));
        assert_eq!(holders, [2, 2, 3]);
    }
}
