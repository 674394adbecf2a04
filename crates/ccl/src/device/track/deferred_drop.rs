//! Frees memory and drops values once the queued work that needs them is done.
//!
//! Dropping a buffer or a graph never waits, since its work may depend on a peer that waits for this
//! rank's next call.

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccl_core::Span;
use ccl_core::sync::lock;
use smallvec::SmallVec;

use crate::device::PooledEvent;
use crate::fork::Creator;

/// A value that is only kept alive.
pub(crate) type KeepAlive = Box<dyn Send>;

/// The deferred drops of one device. The queue has a thread for as long as it holds anything, and
/// so outlives the last handle to its device.
pub(crate) struct DeferredDrop {
    device: Arc<dyn ccl_core::Device>,
    creator: Creator,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    memory: Vec<(Events, Span)>,
    /// A value is leaked unless its work is proved to be done.
    values: Vec<(Events, ManuallyDrop<KeepAlive>)>,
    has_thread: bool,
}

type Events = SmallVec<[PooledEvent; 2]>;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

impl DeferredDrop {
    pub fn new(device: Arc<dyn ccl_core::Device>) -> Arc<Self> {
        Arc::new(Self { device, creator: Creator::this_process(), state: Mutex::default() })
    }

    /// Drops `value` after `event`: now if that is complete, and never if the device cannot say.
    pub fn drop_after(self: &Arc<Self>, event: Option<&PooledEvent>, value: impl Send + 'static) {
        if let Some(event) = event.filter(|event| !event.is_done()) {
            let value = ManuallyDrop::<KeepAlive>::new(Box::new(value));
            self.defer(|state| state.values.push((Events::from_iter([event.clone()]), value)));
        }
    }

    /// Frees `memory` after `events`, as [`drop_after`](Self::drop_after) drops a value.
    ///
    /// # Safety
    ///
    /// `memory` is a whole allocation of the device, and only the work before `events` uses it.
    pub unsafe fn free_after(self: &Arc<Self>, mut events: Events, memory: Span) {
        events.retain(|event| !event.is_done());
        if events.is_empty() {
            // SAFETY: the caller's contract, and the work is done.
            unsafe { self.device.free(memory) };
        } else {
            self.defer(|state| state.memory.push((events, memory)));
        }
    }

    /// Frees the memory whose work is done.
    pub fn free_unused(&self) {
        if !self.creator.is_ancestor() {
            for memory in take_finished(&mut lock(&self.state).memory) {
                // SAFETY: the contract of `free_after`, and the work is done.
                unsafe { self.device.free(memory) };
            }
        }
    }

    fn defer(self: &Arc<Self>, add: impl FnOnce(&mut State)) {
        // In a forked child the work never ends.
        if self.creator.is_ancestor() {
            return;
        }
        let mut state = lock(&self.state);
        add(&mut state);
        if !state.has_thread {
            let this = self.clone();
            // If no thread can be had, the next call tries again.
            state.has_thread = ccl_core::spawn("ccl drop", move || this.run()).is_ok();
        }
    }

    fn run(&self) {
        let mut has_thread = true;
        while has_thread {
            std::thread::sleep(POLL_INTERVAL);
            self.free_unused();
            let mut state = lock(&self.state);
            let values = Vec::from_iter(take_finished(&mut state.values));
            has_thread = !state.memory.is_empty() || !state.values.is_empty();
            state.has_thread = has_thread;
            drop(state);
            // A value may be the program's, so it may call `ccl` or panic. The panic hook reports that.
            for value in values {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(ManuallyDrop::into_inner(value))));
            }
        }
    }
}

/// Removes the entries whose work is no longer running, and returns what those held whose work is
/// proved to be done. The others, whose events give errors, are leaked.
fn take_finished<T>(waiting: &mut Vec<(Events, T)>) -> impl Iterator<Item = T> {
    let is_running = |event: &PooledEvent| event.wait(Duration::ZERO) == Ok(false);
    let ended = waiting.extract_if(.., move |(events, _)| !events.iter().any(is_running));
    ended.filter(|(events, _)| events.iter().all(PooledEvent::is_done)).map(|(_, held)| held)
}
