//! The lock around an inbox or an outbox, under which any thread may move its bytes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, TryLockError};

use ccl_core::sync::lock;

use crate::transport::{Comm, Waiter};

/// The most reads or writes under one hold of the lock.
const MAX_STEPS: usize = 8;

/// The transfers with one peer in one direction.
pub(super) trait Transfers: Default {
    /// Reads or writes the pipe once, if a transfer needs that. Returns whether any byte moved.
    fn step(&mut self, comm: &Comm, waiter: &Waiter, peer: usize) -> bool;

    /// Returns whether no transfer is unfinished.
    fn is_idle(&self) -> bool;
}

/// An inbox or an outbox, with its lock. Each has its own cache lines.
#[repr(align(128))]
pub(super) struct Queue<T> {
    peer: usize,
    transfers: Mutex<T>,
    /// Whether a request has joined since the queue was last idle. Otherwise the queue serves one
    /// call at a time, whose own thread moves its bytes. It is stored under the lock; the wake-up
    /// that follows orders it for the progress thread.
    has_requests: AtomicBool,
}

/// What an attempt to help a queue's requests has found, from the least urgent to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Activity {
    /// There is no request.
    Idle,
    /// The requests wait for the peer.
    Waiting,
    /// Another thread is at work on the queue.
    Attended,
    /// Some bytes have moved.
    Moved,
}

impl<T: Transfers> Queue<T> {
    pub fn new(peer: usize) -> Self {
        Self { peer, transfers: Mutex::default(), has_requests: AtomicBool::new(false) }
    }

    /// Lets `add` add a transfer, and moves the bytes that can move now.
    #[inline]
    pub fn start(&self, comm: &Comm, waiter: &Waiter, is_request: bool, add: impl FnOnce(&mut T)) {
        let mut transfers = lock(&self.transfers);
        if is_request {
            self.has_requests.store(true, Ordering::Relaxed);
        }
        add(&mut transfers);
        self.steps(comm, waiter, &mut transfers);
        self.unlock_changed(comm, transfers);
    }

    /// Moves the bytes that can move now, and returns whether there were any.
    #[inline]
    pub fn advance(&self, comm: &Comm, waiter: &Waiter) -> bool {
        self.advance_locked(comm, waiter, lock(&self.transfers))
    }

    /// Does what [`advance`](Self::advance) does, if there are requests. The caller's own may have
    /// just finished, and a call that has the queue to itself is not woken by another thread.
    pub fn advance_requests(&self, comm: &Comm, waiter: &Waiter) -> bool {
        let transfers = lock(&self.transfers);
        self.has_requests.load(Ordering::Relaxed) && self.advance_locked(comm, waiter, transfers)
    }

    /// Does what [`advance_requests`](Self::advance_requests) does, if no other thread is at work
    /// on them.
    pub fn help(&self, comm: &Comm, waiter: &Waiter) -> Activity {
        if !self.has_requests.load(Ordering::Relaxed) {
            return Activity::Idle;
        }
        let transfers = match self.transfers.try_lock() {
            Ok(transfers) => transfers,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return Activity::Attended,
        };
        // The last request may have finished before the lock was taken.
        if !self.has_requests.load(Ordering::Relaxed) {
            Activity::Idle
        } else if self.advance_locked(comm, waiter, transfers) {
            Activity::Moved
        } else {
            Activity::Waiting
        }
    }

    /// Changes the queue in a way that moves no bytes.
    pub fn change<R>(&self, comm: &Comm, change: impl FnOnce(&mut T) -> R) -> R {
        let mut transfers = lock(&self.transfers);
        let result = change(&mut transfers);
        self.unlock_changed(comm, transfers);
        result
    }

    pub fn inspect<R>(&self, inspect: impl FnOnce(&T) -> R) -> R {
        inspect(&lock(&self.transfers))
    }

    #[inline]
    fn advance_locked(&self, comm: &Comm, waiter: &Waiter, mut transfers: MutexGuard<T>) -> bool {
        let has_moved = self.steps(comm, waiter, &mut transfers);
        if has_moved {
            self.unlock_changed(comm, transfers);
        }
        has_moved
    }

    #[inline]
    fn steps(&self, comm: &Comm, waiter: &Waiter, transfers: &mut T) -> bool {
        let mut steps = 0;
        while steps < MAX_STEPS && transfers.step(comm, waiter, self.peer) {
            waiter.progress();
            steps += 1;
        }
        steps > 0
    }

    /// Unlocks the queue, and wakes the threads that may share it. The change may have finished
    /// their transfers, or have taken from a socket the bytes that would have woken them.
    #[inline]
    fn unlock_changed(&self, comm: &Comm, transfers: MutexGuard<T>) {
        if self.has_requests.load(Ordering::Relaxed) {
            self.has_requests.store(!transfers.is_idle(), Ordering::Relaxed);
            drop(transfers);
            comm.wake();
        }
    }
}
