//! Decides when a process that has several ranks may tear a communicator down.
//!
//! The library frees the resources of all the process's ranks when the last of them leaves. Freeing
//! waits for every kernel on their GPUs and holds up new launches, which is a deadlock if one
//! rank's kernel is spinning until another's is launched. So teardown is deferred until no
//! communicator is in use, or until a bootstrap finds them all idle and can pause them.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use ccl_core::sync::lock;

use crate::comm::handle::{Handle, TEARDOWN_TIMEOUT};
use crate::runtime::poll;

/// The longest that calls are paused for an early teardown. The library frees all ranks in the last
/// rank's call, so no progress shows until it is over.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(60);

/// How long a bootstrap waits for the other communicators' calls to finish.
const IDLE_TIMEOUT: Duration = Duration::from_millis(100);

/// Registers a communicator as one whose teardown must not overlap another's calls.
pub(crate) struct TeardownGuard(u64);

/// The record of one guarded communicator.
struct Entry {
    state: State,
    /// The communicator's handle, which is empty until its bootstrap is over.
    handle: Weak<Handle>,
    /// Whether its teardown needs nothing of another process.
    is_local: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The communicator may launch kernels.
    Active,
    /// The communicator launches nothing more, and its teardown is deferred.
    Retired,
    /// The communicator's teardown may go ahead.
    Freeing,
}

struct Table {
    next_id: u64,
    entries: BTreeMap<u64, Entry>,
}

static TABLE: Mutex<Table> = Mutex::new(Table { next_id: 0, entries: BTreeMap::new() });
static CHANGED: Condvar = Condvar::new();

impl TeardownGuard {
    /// Registers a communicator that is about to be set up. First it runs the deferred teardowns
    /// that are safe now.
    pub fn begin(is_local: bool) -> Self {
        // No bootstrap may run kernels while another frees.
        static BEGINNING: Mutex<()> = Mutex::new(());
        let _beginning = lock(&BEGINNING);
        Self::wait_for_teardown(TEARDOWN_TIMEOUT);
        let _ = poll(IDLE_TIMEOUT, || Ok(free_while_idle()));
        let mut table = lock(&TABLE);
        let id = table.next_id;
        table.next_id += 1;
        table.entries.insert(id, Entry { state: State::Active, handle: Weak::new(), is_local });
        Self(id)
    }

    /// Returns whether any guarded communicator is in use.
    pub fn any_active() -> bool {
        lock(&TABLE).count(State::Active) > 0
    }

    /// Records that bootstrap is over, so that all the communicator's kernels now come from calls
    /// on `handle`.
    pub fn open(&self, handle: &Arc<Handle>) {
        if let Some(entry) = lock(&TABLE).entries.get_mut(&self.0) {
            entry.handle = Arc::downgrade(handle);
        }
    }

    /// Records that the communicator will launch nothing more.
    pub fn retire(&self) {
        let mut table = lock(&TABLE);
        if let Some(entry) = table.entries.get_mut(&self.0).filter(|it| it.state == State::Active) {
            entry.state = State::Retired;
        }
        table.free_if_unused();
    }

    /// Retires the communicator, and waits until its teardown is safe. That may take for ever, so
    /// only threads that nobody waits for call this.
    pub fn wait_until_safe(&self) {
        self.retire();
        let is_deferred = |table: &mut Table| {
            table.entries.get(&self.0).is_some_and(|it| it.state == State::Retired)
        };
        drop(CHANGED.wait_while(lock(&TABLE), is_deferred));
    }

    /// Records that the communicator has been freed.
    pub fn end(&self) {
        let mut table = lock(&TABLE);
        table.entries.remove(&self.0);
        table.free_if_unused();
    }

    /// If no communicator is in use, waits for the teardowns under way, for as long as one ends
    /// every `timeout`.
    pub fn wait_for_teardown(timeout: Duration) {
        wait_while_freeing(timeout, |table| match table.count(State::Active) {
            0 => table.count(State::Freeing),
            _ => 0,
        });
    }
}

impl Drop for TeardownGuard {
    fn drop(&mut self) {
        self.end();
    }
}

impl Table {
    fn count(&self, state: State) -> usize {
        self.entries.values().filter(|entry| entry.state == state).count()
    }

    fn free_if_unused(&mut self) {
        if self.count(State::Active) == 0 {
            self.entries.values_mut().for_each(|entry| entry.state = State::Freeing);
        }
        CHANGED.notify_all();
    }
}

impl Entry {
    /// Returns whether the communicator awaits a teardown that waits for neither another process
    /// nor a graph.
    fn can_be_freed_early(&self) -> bool {
        let is_captured = self.handle.upgrade().is_some_and(|handle| handle.is_captured());
        self.state == State::Retired && self.is_local && !is_captured
    }
}

/// Tears down the communicators that can be freed early, and pauses the active ones meanwhile.
/// Returns false if an active one is busy, so that the caller should try again.
fn free_while_idle() -> bool {
    let table = lock(&TABLE);
    let early = table.entries.iter().filter(|(_, entry)| entry.can_be_freed_early());
    let ids = Vec::from_iter(early.map(|(&id, _)| id));
    let active = table.entries.values().filter(|entry| entry.state == State::Active);
    let handles: Option<Vec<_>> = active.map(|entry| entry.handle.upgrade()).collect();
    drop(table);
    // Neither a bootstrap under way, which has made its own attempt, nor a captured communicator,
    // whose graph may be launched at any time, can be paused.
    let handles = handles.filter(|all| !ids.is_empty() && !all.iter().any(|it| it.is_captured()));
    let Some(handles) = handles else { return true };
    let paused: Option<Vec<_>> = handles.iter().map(|handle| handle.pause_if_idle()).collect();
    let Some(_paused) = paused else { return false };
    for (_, entry) in lock(&TABLE).entries.iter_mut().filter(|(id, _)| ids.contains(id)) {
        entry.state = State::Freeing;
    }
    CHANGED.notify_all();
    wait_while_freeing(PAUSE_TIMEOUT, |table| {
        ids.iter().filter(|id| table.entries.contains_key(id)).count()
    });
    true
}

/// Waits until `count` is zero, or has stayed the same for `timeout`.
fn wait_while_freeing(timeout: Duration, count: impl Fn(&Table) -> usize) {
    let mut table = lock(&TABLE);
    while let left @ 1.. = count(&table) {
        match CHANGED.wait_timeout_while(table, timeout, |now| count(now) == left) {
            Ok((changed, waited)) if !waited.timed_out() => table = changed,
            _ => return,
        }
    }
}
