//! A call that is running on a side stream.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use ccl::{AbortHandle, Overlap, Stream};
use ccl_core::sync::lock;
use pyo3::prelude::*;

use crate::array::Owners;
use crate::comm::Core;
use crate::error::{Result, invalid};
use crate::fork::Owned;
use crate::wait;

const RESIZED: &str =
    "a tensor was resized, which freed the memory of a queued call; wait for the call first";

/// Dropping it joins nothing, and keeps the arrays until the work is done.
#[pyclass(frozen)]
pub struct Pending(Owned<Forked>);

pub struct Forked {
    pub overlap: RwLock<Overlap>,
    /// Of the arrays and the streams; `None` once the work no longer needs us to keep them.
    pub owners: Mutex<Option<Owners>>,
    /// See [`Arrays::is_astray`](crate::array::Arrays::is_astray).
    pub is_astray: bool,
    /// Whether a stream has been made to wait for it. It orders nothing.
    pub is_joined: AtomicBool,
    /// Whether the program has been told that it is done. It orders nothing.
    pub is_seen_complete: AtomicBool,
    pub origin: Stream,
    pub side: Stream,
    pub core: Weak<Core>,
    pub abort: AbortHandle,
}

impl From<Forked> for Pending {
    fn from(forked: Forked) -> Self {
        Self(Owned::new("call", Arc::new(forked)))
    }
}

impl Pending {
    pub fn origin(&self) -> Result<Stream> {
        Ok(self.0.get()?.origin.clone())
    }
}

#[pymethods]
impl Pending {
    /// Makes `stream`, or the one that it was forked from, wait for it. On the CPU the caller waits.
    #[pyo3(signature = (stream = None))]
    fn join(&self, py: Python, stream: Option<&Bound<PyAny>>) -> Result<()> {
        let forked = &*self.0.get()?;
        forked.check_storages(py)?;
        if forked.origin.device().info().host_memory {
            wait::abortable(py, forked.abort.clone(), || forked.ask(Overlap::synchronize))?;
            forked.check_storages(py)?;
            forked.release();
            return Ok(());
        }
        // A communicator that is gone has finished its calls.
        let Some(core) = forked.core.upgrade() else { return Ok(()) };
        // This is a wait, though another thread may have made the call.
        core.comm.check().or_else(|_| py.detach(|| core.comm.synchronize()))?;
        let stream = stream.map_or(Ok(forked.origin.clone()), |it| core.streams.named_by(it))?;
        let overlap = || forked.overlap.write().unwrap_or_else(PoisonError::into_inner);
        py.detach(|| overlap().join_into(&stream))?;
        forked.is_joined.store(true, Ordering::Relaxed);
        // An allocator reuses memory in the order of the stream that the arrays were used on.
        if stream == forked.origin && !forked.is_astray {
            forked.release();
        }
        Ok(())
    }

    /// Raises if one of its tensors has been resized. It does not wait.
    fn check_storages(&self, py: Python) -> Result<()> {
        self.0.get()?.check_storages(py)
    }

    fn is_complete(&self, py: Python) -> Result<bool> {
        let forked = &*self.0.get()?;
        forked.check_storages(py)?;
        let is_complete = py.detach(|| forked.ask(Overlap::is_complete))?;
        forked.is_seen_complete.fetch_or(is_complete, Ordering::Relaxed);
        Ok(is_complete)
    }
}

impl Forked {
    fn ask<T>(&self, question: impl FnOnce(&Overlap) -> T) -> T {
        question(&self.overlap.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Fails the communicator if a tensor was resized before the program had waited for the call.
    /// An input may have been, once the call is done: a reply from the peer can tell the program so.
    fn check_storages(&self, py: Python) -> Result<()> {
        if self.is_joined.load(Ordering::Relaxed) || self.is_seen_complete.load(Ordering::Relaxed) {
            return Ok(());
        }
        let moved =
            |outputs| lock(&self.owners).as_ref().is_some_and(|it| it.have_moved(py, outputs));
        let is_done = || py.detach(|| self.ask(Overlap::is_complete)).unwrap_or(false);
        if !moved(true) && (!moved(false) || is_done()) {
            return Ok(());
        }
        self.abort.abort(RESIZED);
        if let Some(core) = self.core.upgrade() {
            core.comm.check()?;
        }
        invalid(RESIZED)
    }

    fn release(&self) {
        // Python code may run as they go, so the lock goes first.
        let owners = lock(&self.owners).take();
        drop(owners);
    }
}

impl Drop for Forked {
    fn drop(&mut self) {
        let overlap = self.overlap.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !*self.is_joined.get_mut() {
            // Or dropping it would wait. Its own stream has nothing to wait for, and refuses only
            // if a capture has ended without the join.
            let _ = overlap.join_into(&self.side);
        }
        if let Some(owners) = lock(&self.owners).take() {
            overlap.keep(owners);
        }
    }
}
