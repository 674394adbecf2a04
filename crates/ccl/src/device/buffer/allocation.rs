//! Device memory that we own, the queued work that uses it, and when it may be freed.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{Error, Result, Span};
use smallvec::SmallVec;

use super::gate::Gate;
use crate::Device;
use crate::device::stream::{Doubts, Mark, Queue};

/// How work uses memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// Replaces every byte.
    Write,
    Update,
}

/// One allocation.
pub(crate) struct Allocation {
    pub device: Device,
    pub span: Span,
    /// Whether `state` is anything but empty, so that inline calls can skip the lock. It is stored
    /// under the lock; the borrow of the buffer orders that before any use that conflicts.
    busy: AtomicBool,
    /// Whether any graph has claimed it. It is stored and ordered as `busy` is.
    claimed: AtomicBool,
    pub(super) gate: Gate,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    uses: Uses,
    /// Some work on it has no mark, so it is never freed.
    leaked: bool,
    /// Why work that was queued on it can no longer be waited for.
    lost: Option<Error>,
    /// How many claims of graphs only read it, and how many write it.
    claims: [usize; 2],
}

type Uses = SmallVec<[Use; 2]>;

/// The last reading, or writing, on one timeline.
#[derive(Clone)]
struct Use {
    addresses: Range<usize>,
    writes: bool,
    mark: Mark,
    doubts: Doubts,
}

/// With this many uses, those that are over are looked for and forgotten.
const CROWDED: usize = 8;

impl Allocation {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        device.graveyard().sweep();
        let ptr = match bytes {
            0 => std::ptr::without_provenance_mut(64),
            _ => device.raw().alloc(bytes)?.as_ptr(),
        };
        Ok(Self::of(device, Span { ptr, bytes }))
    }

    /// Takes over memory that the device is to free.
    pub fn of(device: &Device, span: Span) -> Self {
        let (busy, claimed, gate, state) = Default::default();
        Self { device: device.clone(), span, busy, claimed, gate, state }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.busy.load(Ordering::Acquire)
    }

    #[inline]
    pub fn has_claims(&self) -> bool {
        self.claimed.load(Ordering::Acquire)
    }

    /// Notes that the program is taking a pointer to `span`.
    pub fn expose(&self, span: Span) {
        self.device.expose();
        if self.is_busy() {
            let wanted = span.addresses();
            let writes = |it: &&Use| {
                it.writes && it.addresses.start < wanted.end && wanted.start < it.addresses.end
            };
            let mut doubts = Doubts::default();
            lock(&self.state).uses.iter().filter(writes).for_each(|it| doubts.merge(&it.doubts));
            doubts.forbid_reading_drained();
        }
    }

    pub fn count_claim(&self, access: Access, change: isize) {
        let claims = &mut lock(&self.state).claims;
        let count = &mut claims[usize::from(access != Access::Read)];
        *count = count.wrapping_add_signed(change);
        self.claimed.store(*claims != [0, 0], Ordering::Release);
    }

    /// Whether the launch of some graph would conflict with `access`.
    pub fn is_claimed(&self, access: Access) -> bool {
        let [readers, writers] = lock(&self.state).claims;
        writers > 0 || readers > 0 && access != Access::Read
    }

    /// Orders the coming work on `queue` after earlier work that it conflicts with, and adds to
    /// `doubts` what the bytes that it reads depend on.
    #[inline]
    pub fn acquire(
        &self,
        span: Span,
        access: Access,
        queue: Queue,
        doubts: &mut Doubts,
    ) -> Result<()> {
        if self.is_busy() { self.follow_uses(span, access, queue, doubts) } else { Ok(()) }
    }

    /// Remembers the work just given to `queue`, or that its mark could not be recorded.
    #[inline]
    pub fn release(
        &self,
        span: Span,
        access: Access,
        queue: Queue,
        mark: &Result<Option<Mark>>,
        doubts: &Doubts,
    ) {
        if !matches!(queue, Queue::Inline(_)) || self.is_busy() || !matches!(mark, Ok(None)) {
            self.note_use(span.addresses(), access != Access::Read, queue, mark, doubts);
        }
    }

    fn follow_uses(
        &self,
        span: Span,
        access: Access,
        queue: Queue,
        doubts: &mut Doubts,
    ) -> Result<()> {
        let wanted = span.addresses();
        let conflicts = |earlier: &&Use| {
            (earlier.writes || access != Access::Read)
                && earlier.addresses.start < wanted.end
                && wanted.start < earlier.addresses.end
        };
        let state = lock(&self.state);
        state.lost.clone().map_or(Ok(()), Err)?;
        let mut awaited = Uses::new();
        for earlier in state.uses.iter().filter(conflicts) {
            if queue.carries(&earlier.mark) {
                earlier.pass_on(access, queue, doubts)?;
            } else {
                // Copied out, because an inline wait must not hold up users of other parts.
                awaited.push(earlier.clone());
            }
        }
        drop(state);
        awaited.iter().try_for_each(|earlier| {
            queue.follow(&earlier.mark, &earlier.doubts)?;
            earlier.pass_on(access, queue, doubts)
        })
    }

    fn note_use(
        &self,
        addresses: Range<usize>,
        writes: bool,
        queue: Queue,
        mark: &Result<Option<Mark>>,
        doubts: &Doubts,
    ) {
        let state = &mut *lock(&self.state);
        let covered = |earlier: &Use| {
            writes
                && addresses.start <= earlier.addresses.start
                && earlier.addresses.end <= addresses.end
        };
        match (mark, queue) {
            (Err(error), _) => (state.leaked, state.lost) = (true, Some(error.clone())),
            (Ok(None), Queue::Inline(_)) => {
                state.uses.retain(|earlier| !covered(earlier) && !earlier.is_over())
            }
            (Ok(None), _) => state.leaked = true,
            (Ok(Some(mark)), _) => {
                let crowded = state.uses.len() >= CROWDED;
                state.uses.retain(|earlier| !(covered(earlier) || crowded && earlier.is_over()));
                let alike =
                    |u: &&mut Use| u.writes == writes && u.mark.timeline() == mark.timeline();
                match state.uses.iter_mut().find(alike) {
                    Some(earlier) => earlier.extend(addresses, mark, doubts),
                    None => state.uses.push(Use {
                        addresses,
                        writes,
                        mark: mark.clone(),
                        doubts: doubts.clone(),
                    }),
                }
            }
        }
        self.busy.store(state.lost.is_some() || !state.uses.is_empty(), Ordering::Release);
    }
}

impl Use {
    /// Gives the doubts on what it wrote to work that follows it on `queue`, and reads that.
    #[inline]
    fn pass_on(&self, access: Access, queue: Queue, doubts: &mut Doubts) -> Result<()> {
        match queue {
            _ if !self.writes || access == Access::Write => Ok(()),
            Queue::Inline(_) => self.doubts.settle(),
            _ => self.doubts.check().map(|()| doubts.merge(&self.doubts)),
        }
    }

    /// Whether it is complete, and left nothing wrong behind.
    fn is_over(&self) -> bool {
        self.mark.is_done() && (self.doubts.confirm() || !self.writes)
    }

    fn extend(&mut self, addresses: Range<usize>, mark: &Mark, doubts: &Doubts) {
        self.addresses =
            self.addresses.start.min(addresses.start)..self.addresses.end.max(addresses.end);
        self.doubts.merge(doubts);
        // Two threads on one stream may get here in either order.
        if mark.is_after(&self.mark) {
            self.mark = mark.clone();
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let state = std::mem::take(&mut *lock(&self.state));
        if self.span.bytes > 0 && !state.leaked {
            self.device.graveyard().bury(self.span, state.uses);
        }
    }
}

/// Dropped allocations that queued work may still use. Dropping a buffer never waits, since the
/// work may depend on a peer that waits for our next call.
pub(crate) struct Graveyard {
    device: Arc<dyn ccl_core::Device>,
    graves: Mutex<Vec<(Span, Uses)>>,
}

impl Graveyard {
    pub fn new(device: Arc<dyn ccl_core::Device>) -> Self {
        Self { device, graves: Mutex::default() }
    }

    /// Frees what is no longer in use.
    pub fn sweep(&self) {
        lock(&self.graves).retain(|(span, uses)| !self.try_free(*span, uses));
    }

    fn bury(&self, span: Span, uses: Uses) {
        if !self.try_free(span, &uses) {
            lock(&self.graves).push((span, uses));
        }
    }

    fn try_free(&self, span: Span, uses: &Uses) -> bool {
        let unused = uses.iter().all(|work| work.mark.is_done());
        if unused {
            // SAFETY: the span is a whole allocation, its owner is gone and its work is done.
            unsafe { self.device.free(span) };
        }
        unused
    }
}

/// What is still in use when the device goes is leaked.
impl Drop for Graveyard {
    fn drop(&mut self) {
        self.sweep();
    }
}
