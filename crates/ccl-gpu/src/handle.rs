//! The life of a vendor's communicator: init, calls under its lock, watching, abort and teardown.
//!
//! Calls block. The library's non-blocking mode starts a thread for each one, and before 2.22 keeps
//! pointers into the threads that made earlier calls. A call can therefore be stuck inside the
//! library, connecting to a peer. The watcher gets it out with an abort inside a group, which stops
//! everything at once and frees the handle only when the group ends: after the call has left. Older
//! libraries free at once, so there the abort waits for the call.
//!
//! `NCCL_COMM_BLOCKING=0` overrides our choice. A call then polls, and leaves by itself.
//!
//! Only the watcher frees the handle, and only once no call holds the lock or can start.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, FailureListener, Health, Result};
use smallvec::SmallVec;

use crate::Vendor;
use crate::gpu::{Gpu, log_failure, poll};
use crate::library::Library;
use crate::nccl::{ncclComm_t, ncclConfig_t, ncclSuccess, ncclUniqueId};
use crate::sharing::Tenancy;

/// How often the watcher asks the library for errors.
const TICK: Duration = Duration::from_millis(100);
/// How long dropping waits for teardown, which then goes on in the background. The library waits
/// for graphs that captured the communicator and for peers on this host, and either may be waiting
/// for the thread that drops.
pub(crate) const GRACE: Duration = Duration::from_secs(5);
/// The same after a failure, when there is no work left to finish.
const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Keeps a communicator open; dropping it tears the communicator down.
pub(crate) struct Owner<V: Vendor> {
    pub gpu: &'static Gpu<V>,
    pub handle: Arc<Handle>,
}

pub(crate) struct Handle {
    pub library: &'static Library,
    pub health: Arc<Health>,
    name: String,
    /// Release and acquire hand the watcher a handle whose init is still running.
    raw: AtomicPtr<c_void>,
    /// Set by init, before other threads have the communicator; orders nothing.
    non_blocking: AtomicBool,
    calls: Mutex<()>,
    /// Counts turns at `calls`, so that the watcher can tell one long call from many. It orders
    /// nothing.
    turns: AtomicU64,
    /// The health of every communicator in the current call, if there are several.
    batch: Mutex<Vec<Arc<Health>>>,
    phase: Mutex<Phase>,
    changed: Condvar,
    tenancy: Option<Tenancy>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Open,
    Finalized,
    Freed,
}

impl<V: Vendor> Owner<V> {
    /// Starts watching a communicator that [`Handle::init`] is yet to make.
    pub fn new(
        gpu: &'static Gpu<V>,
        library: &'static Library,
        health: Arc<Health>,
        name: &str,
        tenancy: Option<Tenancy>,
    ) -> Result<Self> {
        let handle = Arc::new(Handle {
            library,
            health,
            name: name.into(),
            raw: AtomicPtr::default(),
            non_blocking: AtomicBool::new(false),
            calls: Mutex::default(),
            turns: AtomicU64::new(0),
            batch: Mutex::default(),
            phase: Mutex::new(Phase::Open),
            changed: Condvar::new(),
            tenancy,
        });
        handle.health.subscribe(&handle);
        let watched = handle.clone();
        gpu.spawn("ccl-gpu-watch", move || watched.watch())?;
        Ok(Self { gpu, handle })
    }
}

impl<V: Vendor> Drop for Owner<V> {
    fn drop(&mut self) {
        let handle = &self.handle;
        let healthy = handle.health.check().is_ok();
        if let Some(tenancy) = &handle.tenancy {
            tenancy.retire();
        }
        if healthy {
            let closing = handle.clone();
            if let Err(error) = self.gpu.spawn("ccl-gpu-close", move || closing.finalize()) {
                handle.health.fail(error);
            }
        }
        let grace = handle.health.timeout().min(if healthy { GRACE } else { GRACE_AFTER_FAILURE });
        if handle.tenancy.is_some() {
            Tenancy::wait_for_teardown(grace);
        } else {
            let busy = |phase: &mut Phase| *phase != Phase::Freed;
            drop(handle.changed.wait_timeout_while(lock(&handle.phase), grace, busy));
        }
    }
}

impl Handle {
    /// Makes the vendor's communicator on the current device. It waits for the other ranks.
    pub fn init(&self, id: ncclUniqueId, rank: usize, world_size: usize) -> Result<()> {
        let (library, rank, size) = (self.library, rank as c_int, world_size as c_int);
        let mut config = ncclConfig_t::blocking();
        Self::call(&[self], || {
            // In a group, init yields the handle before it blocks, so the watcher can abort it.
            let mut raw: ncclComm_t = null_mut();
            let raw = &raw mut raw;
            // SAFETY: `raw` is a live local, which a library writes during init or as its group ends.
            let publish = || self.raw.store(unsafe { raw.read() }, Ordering::Release);
            let in_progress = library.group(|| {
                // SAFETY: the arguments outlive the group.
                let status = unsafe {
                    match library.api.ncclCommInitRankConfig {
                        Some(init) => init(raw, size, id, rank, &mut config),
                        None => (library.api.ncclCommInitRank)(raw, size, id, rank),
                    }
                };
                publish();
                library.check("ncclCommInitRank", status)
            });
            publish();
            self.non_blocking.store(in_progress == Ok(true), Ordering::Relaxed);
            in_progress
        })
    }

    /// Runs `calls` with the locks of `handles`, which are distinct and sorted by address, and waits
    /// until the library has queued the work. `calls` returns whether that is still in progress.
    /// An error fails every communicator.
    #[inline]
    pub fn call(handles: &[&Self], calls: impl FnOnce() -> Result<bool>) -> Result<()> {
        let mut turns = SmallVec::<[_; 4]>::new();
        for handle in handles {
            turns.push(handle.take_turn(handles));
        }
        let healthy = || handles.iter().try_for_each(|handle| handle.health.check());
        let result = healthy().and_then(|()| calls()).and_then(|in_progress| {
            if in_progress {
                // The watchers keep the deadline.
                poll(Duration::MAX, || {
                    healthy()?;
                    handles.iter().try_fold(true, |done, handle| Ok(done & !handle.in_progress()?))
                })?;
            }
            healthy()
        });
        result.map_err(|error| {
            // An abort makes the library fail too; the cause is what came first.
            let cause = healthy().err().unwrap_or(error);
            handles.iter().for_each(|handle| drop(handle.health.fail(cause.clone())));
            cause
        })
    }

    /// The vendor's handle, which is live within [`call`](Self::call).
    #[inline]
    pub fn raw(&self) -> ncclComm_t {
        self.raw.load(Ordering::Acquire)
    }

    /// Whether the library may launch work from a thread of its own.
    #[inline]
    pub fn is_non_blocking(&self) -> bool {
        self.non_blocking.load(Ordering::Relaxed)
    }

    #[inline]
    fn take_turn(&self, batch: &[&Self]) -> Turn<'_> {
        let guard = lock(&self.calls);
        self.turns.store(self.turns.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        let shared = (batch.len() > 1).then_some(&self.batch);
        if let Some(shared) = shared {
            lock(shared).extend(batch.iter().map(|handle| handle.health.clone()));
        }
        Turn { batch: shared, _guard: guard }
    }

    fn try_turn(&self) -> Option<MutexGuard<'_, ()>> {
        match self.calls.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Asks the library for the state of the communicator. The caller holds the lock.
    fn in_progress(&self) -> Result<bool> {
        let (library, raw, mut state) = (self.library, self.raw(), ncclSuccess);
        if raw.is_null() {
            return Ok(false);
        }
        // SAFETY: the handle is not freed while the lock is held.
        let status = unsafe { (library.api.ncclCommGetAsyncError)(raw, &mut state) };
        library.check("ncclCommGetAsyncError", status)?;
        library
            .check("communication", state)
            .map_err(|e| e.context(format_args!("{:?}", self.name)))
    }

    /// Waits for queued work as a call like any other, which the watcher can still abort.
    fn finalize(&self) {
        if let Some(tenancy) = &self.tenancy {
            tenancy.wait_until_quiet();
        }
        let finalized = Self::call(&[self], || match self.library.api.ncclCommFinalize {
            Some(finalize) => {
                // SAFETY: the handle is live within `call`.
                self.library.check("ncclCommFinalize", unsafe { finalize(self.raw()) })
            }
            None => Ok(false),
        });
        if finalized.is_ok() {
            self.advance(Phase::Finalized);
        }
    }

    fn advance(&self, to: Phase) {
        let mut phase = lock(&self.phase);
        *phase = to.max(*phase);
        self.changed.notify_all();
    }

    fn watch(&self) {
        let mut last_change = (0, Instant::now());
        loop {
            let quiet = |phase: &mut Phase| *phase == Phase::Open && self.health.check().is_ok();
            drop(self.changed.wait_timeout_while(lock(&self.phase), TICK, quiet));
            if *lock(&self.phase) == Phase::Finalized {
                // SAFETY: the owner is gone and its last call has returned.
                let status = unsafe { (self.library.api.ncclCommDestroy)(self.raw()) };
                log_failure(self.library.check("ncclCommDestroy", status));
                break;
            }
            if let Err(error) = self.health.check().and_then(|()| self.inspect(&mut last_change)) {
                log_failure(self.abort(&self.health.fail(error)));
                break;
            }
        }
        if let Some(tenancy) = &self.tenancy {
            tenancy.end();
        }
        self.advance(Phase::Freed);
    }

    /// Looks for an error in the library, or for a call that has been inside it for too long.
    fn inspect(&self, last_change: &mut (u64, Instant)) -> Result<()> {
        let (turns, timeout) = (self.turns.load(Ordering::Relaxed), self.health.timeout());
        let idle = self.try_turn().map(|_guard| self.in_progress()).transpose()?.is_some();
        if idle || turns != last_change.0 {
            *last_change = (turns, Instant::now());
        } else if last_change.1.elapsed() >= timeout {
            let message = format!(
                "a call on {:?} timed out after {timeout:?} inside {}; a first call waits there \
                 until its peers make theirs",
                self.name, self.library.name
            );
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        Ok(())
    }

    /// Stops and frees the communicator. Its health has failed, so no new call reaches the library.
    fn abort(&self, cause: &Error) -> Result<()> {
        // A call that spans communicators may be stuck on one of the others.
        let batch = lock(&self.batch).clone();
        batch.iter().for_each(|health| drop(health.fail(cause.clone())));

        // A call that polls leaves by itself, and must not be polling during the abort.
        let two_steps = self.library.aborts_in_two_steps();
        while !poll(TICK, || Ok(self.try_turn().is_some()))? {
            if two_steps && !self.is_non_blocking() && !self.raw().is_null() {
                break;
            }
        }
        let (library, raw) = (self.library, self.raw());
        if raw.is_null() {
            return Ok(());
        }
        // SAFETY: only this thread frees the handle, once; and either no call is using it, or the
        // group defers the freeing until none is.
        let abort = || library.check("ncclCommAbort", unsafe { (library.api.ncclCommAbort)(raw) });
        if !two_steps {
            return abort().map(drop);
        }
        let stop = || {
            let stopped = abort();
            drop(lock(&self.calls));
            if let Some(tenancy) = &self.tenancy {
                tenancy.wait_until_quiet();
            }
            stopped
        };
        library.group(stop).map(drop)
    }
}

impl FailureListener for Handle {
    fn on_failure(&self, _: &Error) {
        // Taking the lock keeps the wake-up from falling between the watcher's look and its wait.
        let _phase = lock(&self.phase);
        self.changed.notify_all();
    }
}

/// One call's hold on a communicator.
struct Turn<'a> {
    batch: Option<&'a Mutex<Vec<Arc<Health>>>>,
    _guard: MutexGuard<'a, ()>,
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(batch) = self.batch {
            lock(batch).clear();
        }
    }
}
