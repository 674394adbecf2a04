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
    waiting: Vec<(Events, Resource)>,
    has_thread: bool,
}

type Events = SmallVec<[PooledEvent; 2]>;

/// What is to be freed or dropped. It is leaked unless its work is proved to be done.
enum Resource {
    Memory(Span),
    Value(ManuallyDrop<KeepAlive>),
}

const POLL_INTERVAL: Duration = Duration::from_millis(10);

impl DeferredDrop {
    pub fn new(device: Arc<dyn ccl_core::Device>) -> Arc<Self> {
        Arc::new(Self { device, creator: Creator::this_process(), state: Mutex::default() })
    }

    /// Drops `value` after `event`: now if that is complete, and never if the device cannot say.
    pub fn drop_after(self: &Arc<Self>, event: Option<&PooledEvent>, value: impl Send + 'static) {
        if let Some(event) = event.filter(|event| !event.is_done()) {
            let value = Resource::Value(ManuallyDrop::new(Box::new(value)));
            self.defer(Events::from_iter([event.clone()]), value);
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
            self.defer(events, Resource::Memory(memory));
        }
    }

    /// Frees the memory whose work is done, without waiting for the thread.
    pub fn free_unused(&self) {
        if !self.creator.is_ancestor() {
            self.collect(&mut lock(&self.state), None);
        }
    }

    fn defer(self: &Arc<Self>, events: Events, resource: Resource) {
        // In a forked child the work never ends.
        if self.creator.is_ancestor() {
            return;
        }
        let mut state = lock(&self.state);
        state.waiting.push((events, resource));
        if !state.has_thread {
            let (this, thread) = (self.clone(), std::thread::Builder::new());
            // If no thread can be had, the next call tries again.
            state.has_thread = thread.name("ccl drop".to_owned()).spawn(move || this.run()).is_ok();
        }
    }

    fn run(&self) {
        let mut has_thread = true;
        while has_thread {
            std::thread::sleep(POLL_INTERVAL);
            let (mut state, mut values) = (lock(&self.state), Vec::new());
            self.collect(&mut state, Some(&mut values));
            has_thread = !state.waiting.is_empty();
            state.has_thread = has_thread;
            drop(state);
            // A value may be the program's, so it may call `ccl` or panic. The panic hook reports that.
            for value in values {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
            }
        }
    }

    /// Frees the memory whose work is done. If `values` is given, the values whose work is done
    /// move there.
    fn collect(&self, state: &mut State, mut values: Option<&mut Vec<KeepAlive>>) {
        state.waiting.retain_mut(|(events, resource)| {
            if matches!(resource, Resource::Value(_)) && values.is_none() {
                return true;
            }
            let mut outcomes = events.iter().map(|event| event.wait(Duration::ZERO));
            if let Some(unfinished) = outcomes.find(|outcome| *outcome != Ok(true)) {
                return unfinished.is_ok();
            }
            match (resource, &mut values) {
                // SAFETY: the contract of `free_after`, and the work is done.
                (Resource::Memory(memory), _) => unsafe { self.device.free(*memory) },
                (Resource::Value(value), Some(values)) => {
                    // SAFETY: the entry is removed, so the value is taken only once.
                    values.push(unsafe { ManuallyDrop::take(value) })
                }
                (Resource::Value(_), None) => {}
            }
            false
        });
    }
}
