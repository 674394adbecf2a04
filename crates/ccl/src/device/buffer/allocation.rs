//! Device memory that `ccl` owns, and the queued work and the graphs that use it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{Error, Result, Span};
use smallvec::SmallVec;

use crate::device::{
    Access, Device, Owner, PendingOps, PooledEvent, RangeLock, RawBuffer, Region, RegionSet,
    StreamMode, StreamWork,
};

/// The memory of one [`Buffer`](crate::Buffer).
pub(crate) struct Allocation {
    pub device: Device,
    pub span: Span,
    pub range_lock: RangeLock,
    /// Whether `state` has work or an error, so that inline calls can skip the lock. It is stored
    /// under the lock; the borrow of the buffer orders that store before any use that conflicts.
    is_busy: AtomicBool,
    /// Whether any graph refers to the memory. It is stored and ordered as `is_busy` is.
    has_graph_refs: AtomicBool,
    state: Mutex<State>,
}

/// A graph's reference to part of an allocation. It keeps the memory alive, and keeps it from being
/// borrowed as a slice that a launch would disturb.
pub(crate) struct GraphRef {
    allocation: Arc<Allocation>,
    span: Span,
    access: Access,
}

#[derive(Default)]
struct State {
    uses: RegionSet<Use>,
    /// How many uses were left when finished ones were last removed.
    kept: usize,
    /// What has been added since, other than regions: further readers, and the credit of inline calls.
    credit: usize,
    /// Whether some work on the memory has no event, so that the memory is never freed.
    is_leaked: bool,
    /// Why work that was queued on the memory can no longer be waited for.
    lost: Option<Error>,
    /// How many references of graphs only read the memory, and how many write it.
    graph_refs: [usize; 2],
}

/// Queued work that reads or writes some of the memory.
#[derive(Clone)]
struct Use {
    event: PooledEvent,
    pending: PendingOps,
}

/// A buffer remembers this many regions before finished uses are looked for. Calls that cycle over
/// fewer views therefore find their regions again, and allocate nothing.
const MIN_REGIONS: usize = 256;
/// How many uses an inline call pays for looking at. Such calls are faster once no use is left.
const INLINE_CREDIT: usize = 16;

impl Allocation {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        device.deferred_drop().free_unused();
        let ptr = match bytes {
            0 => std::ptr::without_provenance_mut(64),
            _ => device.raw().alloc(bytes)?.as_ptr(),
        };
        Ok(Self::of(device, Span { ptr, bytes }))
    }

    /// Takes over memory that the device is to free.
    pub fn of(device: &Device, span: Span) -> Self {
        Self {
            device: device.clone(),
            span,
            range_lock: RangeLock::default(),
            is_busy: AtomicBool::new(false),
            has_graph_refs: AtomicBool::new(false),
            state: Mutex::default(),
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.is_busy.load(Ordering::Acquire)
    }

    #[inline]
    pub fn has_graph_refs(&self) -> bool {
        self.has_graph_refs.load(Ordering::Acquire)
    }

    /// Notes that the program is taking a pointer to `span`.
    pub fn expose(&self, span: Span) {
        self.device.expose();
        if self.is_busy() {
            let mut pending = PendingOps::default();
            for (writer, _) in lock(&self.state).uses.conflicts(Region::of(span, Access::Read)) {
                pending.merge(&writer.pending);
            }
            pending.forbid_reading_drained();
        }
    }

    fn count_graph_ref(&self, access: Access, change: isize) {
        let counts = &mut lock(&self.state).graph_refs;
        let count = &mut counts[usize::from(access != Access::Read)];
        *count = count.wrapping_add_signed(change);
        self.has_graph_refs.store(*counts != [0, 0], Ordering::Release);
    }

    /// Returns whether the launch of some graph would conflict with `access`.
    pub fn conflicts_with_graph(&self, access: Access) -> bool {
        let [readers, writers] = lock(&self.state).graph_refs;
        writers > 0 || readers > 0 && access != Access::Read
    }

    /// Orders `work` after the earlier work that conflicts with its use of `span`, and adds to its
    /// pending operations those that the bytes it reads depend on.
    pub fn acquire(&self, span: Span, access: Access, work: &mut StreamWork) -> Result<()> {
        if !self.is_busy() {
            return Ok(());
        }
        let state = lock(&self.state);
        state.lost.clone().map_or(Ok(()), Err)?;
        let reads = access != Access::Write;
        // These are copied out, because an inline wait must not hold up users of other regions.
        let mut awaited = SmallVec::<[(Use, bool); 2]>::new();
        for (earlier, writes) in state.uses.conflicts(Region::of(span, access)) {
            if !work.mode.is_stream_of(&earlier.event) {
                if !awaited.iter_mut().any(|it| it.1 == writes && it.0.absorb(earlier)) {
                    awaited.push((earlier.clone(), writes));
                }
            } else if writes && reads {
                earlier.pass_pending_to(work)?;
            }
        }
        drop(state);
        awaited.iter().try_for_each(|(earlier, writes)| {
            work.mode.follow(&earlier.event, &earlier.pending)?;
            if *writes && reads { earlier.pass_pending_to(work) } else { Ok(()) }
        })
    }

    /// Remembers that `work` uses `span`, or that its event could not be recorded.
    pub fn release(&self, span: Span, access: Access, work: &StreamWork) {
        if matches!((work.mode, &work.event), (StreamMode::Inline(_), Ok(None))) && !self.is_busy()
        {
            return;
        }
        let (region, state) = (Region::of(span, access), &mut *lock(&self.state));
        match (&work.event, work.mode) {
            (Err(error), _) => (state.is_leaked, state.lost) = (true, Some(error.clone())),
            (Ok(None), StreamMode::Inline(_)) => {
                if region.writes {
                    state.uses.clear(region.start..region.end);
                }
                state.credit += INLINE_CREDIT;
                if state.credit >= state.uses.regions() {
                    state.remove_finished();
                }
            }
            (Ok(None), _) => state.is_leaked = true,
            (Ok(Some(event)), _) => {
                let new = Use { event: event.clone(), pending: work.pending.clone() };
                state.credit += state.uses.add(region, new, Use::absorb);
                if state.uses.regions() + state.credit >= MIN_REGIONS.max(2 * state.kept) {
                    state.remove_finished();
                }
            }
        }
        self.is_busy.store(state.lost.is_some() || !state.uses.is_empty(), Ordering::Release);
    }
}

impl State {
    /// Removes the finished uses. That asks the device about every use, so it is done only after as many
    /// calls, which keeps the cost for each call constant however many are in flight.
    fn remove_finished(&mut self) {
        // A failed write stays, so that reading those bytes returns its error.
        self.uses
            .retain(|it, writes| !it.event.is_done() || !it.pending.verify_locally() && writes);
        self.kept = self.uses.values().count();
        self.credit = 0;
    }
}

impl Use {
    /// Passes the pending operations of this write on to `work`, which follows it and reads the bytes.
    #[inline]
    fn pass_pending_to(&self, work: &mut StreamWork) -> Result<()> {
        match work.mode {
            StreamMode::Inline(_) => self.pending.wait_verified(),
            _ => self.pending.check().map(|()| work.pending.merge(&self.pending)),
        }
    }

    /// Makes this use stand for `other` too, if both are on one stream. Returns whether they are.
    fn absorb(&mut self, other: &Self) -> bool {
        // Two threads on one stream may get here in either order.
        if other.event.is_after(&self.event) {
            self.event = other.event.clone();
        } else if !self.event.is_after(&other.event) {
            return false;
        }
        self.pending.merge(&other.pending);
        true
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let state = std::mem::take(&mut *lock(&self.state));
        if self.span.bytes == 0 || state.is_leaked {
            return;
        }
        let mut last_uses = SmallVec::<[Use; 2]>::new();
        for work in state.uses.values() {
            if !last_uses.iter_mut().any(|last| last.absorb(work)) {
                last_uses.push(work.clone());
            }
        }
        let events = last_uses.into_iter().map(|work| work.event).collect();
        // SAFETY: the span is a whole allocation, its owner is gone, and each use has an event.
        unsafe { self.device.deferred_drop().free_after(events, self.span) };
    }
}

impl GraphRef {
    pub fn new(allocation: &Arc<Allocation>, span: Span, access: Access) -> Self {
        allocation.count_graph_ref(access, 1);
        Self { allocation: allocation.clone(), span, access }
    }

    /// Adds a later use of the same bytes.
    pub fn extend(&mut self, access: Access) {
        if self.access == Access::Read && access != Access::Read {
            *self = Self::new(&self.allocation, self.span, Access::Update);
        }
    }

    /// Returns the bytes, and how a launch as a whole uses them.
    pub fn operand(&self) -> (RawBuffer<'_>, Access) {
        let owner = Owner::Allocation(&self.allocation);
        (RawBuffer::of(self.span.ptr, self.span.bytes, owner), self.access)
    }
}

impl Drop for GraphRef {
    fn drop(&mut self) {
        self.allocation.count_graph_ref(self.access, -1);
    }
}
