//! A call that is running on a side stream.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use ccl::{AbortHandle, Communicator, Overlap, Stream};
use pyo3::prelude::*;

use crate::array::Owners;
use crate::error::{Result, invalid};
use crate::fork::ProcessOwned;
use crate::sys::lock;
use crate::{stream, wait};

pub const RESIZED: &str =
    "a tensor was resized, which freed the memory of a queued call; wait for the call first";

/// Python's handle of such a call. Dropping it joins nothing, and keeps the arrays alive until the
/// work is done.
#[pyclass(frozen)]
pub struct Pending(ProcessOwned<AsyncCall>);

pub struct AsyncCall {
    pub overlap: Overlap,
    /// The owners of the arrays and the streams, until the work no longer needs them to be kept.
    pub owners: Mutex<Option<Owners>>,
    /// See [`Arrays::uses_other_stream`](crate::array::Arrays::uses_other_stream).
    pub uses_other_stream: bool,
    /// Whether a stream has been made to wait for the call. It orders nothing.
    pub is_joined: AtomicBool,
    /// Whether the program has been told that the call is done. It orders nothing.
    pub is_seen_complete: AtomicBool,
    pub origin: Stream,
    pub side: Stream,
    pub comm: Weak<Communicator>,
    pub abort: AbortHandle,
}

impl From<AsyncCall> for Pending {
    fn from(call: AsyncCall) -> Self {
        Self(ProcessOwned::new("call", Arc::new(call)))
    }
}

impl Pending {
    pub fn origin(&self) -> Result<Stream> {
        Ok(self.0.get()?.origin.clone())
    }
}

#[pymethods]
impl Pending {
    /// Makes `stream` wait for the call, by default the stream on which it was made. On the CPU the
    /// caller waits.
    #[pyo3(signature = (stream = None))]
    fn join(&self, py: Python, stream: Option<&Bound<PyAny>>) -> Result<()> {
        let call = &*self.0.get()?;
        if call.origin.device().info().host_memory {
            return self.synchronize(py);
        }
        call.check_storages(py)?;
        // A communicator that is gone has finished its calls.
        let Some(comm) = call.comm.upgrade() else { return Ok(()) };
        // This is a wait, though another thread may have made the call.
        comm.check().or_else(|_| py.detach(|| comm.synchronize()))?;
        let stream = stream.map_or(Ok(call.origin.clone()), |it| stream::from_object(&comm, it))?;
        py.detach(|| call.overlap.join_into(&stream))?;
        call.is_joined.store(true, Ordering::Relaxed);
        // An allocator reuses memory in the order of the stream that the arrays were used on.
        if stream == call.origin && !call.uses_other_stream {
            call.release();
        }
        Ok(())
    }

    /// Blocks until the call is done.
    fn synchronize(&self, py: Python) -> Result<()> {
        let call = &*self.0.get()?;
        call.check_storages(py)?;
        wait::abortable(py, call.abort.clone(), || call.overlap.synchronize())?;
        call.check_storages(py)?;
        call.release();
        Ok(())
    }

    /// Returns whether the call ends within `seconds`. It does not give the program the call's
    /// error.
    #[pyo3(signature = (seconds, is_cancelled = None))]
    fn wait_ready(
        &self,
        py: Python,
        seconds: f64,
        is_cancelled: Option<Py<PyAny>>,
    ) -> Result<bool> {
        let call = &*self.0.get()?;
        wait::ready(py, call.abort.clone(), (seconds, is_cancelled), |time_left| {
            call.overlap.wait_ready(time_left)
        })
    }

    /// Raises if one of the call's tensors has been resized. It does not wait.
    fn check_storages(&self, py: Python) -> Result<()> {
        self.0.get()?.check_storages(py)
    }

    fn is_complete(&self, py: Python) -> Result<bool> {
        let call = &*self.0.get()?;
        call.check_storages(py)?;
        let is_complete = py.detach(|| call.overlap.is_complete())?;
        call.is_seen_complete.fetch_or(is_complete, Ordering::Relaxed);
        Ok(is_complete)
    }
}

impl AsyncCall {
    /// Fails the communicator if a tensor was resized before the program had waited for the call.
    /// An input may be resized once the call is done, since a reply from the peer can tell the
    /// program so.
    fn check_storages(&self, py: Python) -> Result<()> {
        if self.is_joined.load(Ordering::Relaxed) || self.is_seen_complete.load(Ordering::Relaxed) {
            return Ok(());
        }
        let moved =
            |outputs| lock(&self.owners).as_ref().is_some_and(|it| it.have_moved(py, outputs));
        let is_done = || py.detach(|| self.overlap.is_complete()).unwrap_or(false);
        if !moved(true) && (!moved(false) || is_done()) {
            return Ok(());
        }
        self.abort.abort(RESIZED);
        if let Some(comm) = self.comm.upgrade() {
            comm.check()?;
        }
        invalid(RESIZED)
    }

    fn release(&self) {
        // Dropping the owners may run Python code, so the lock is released first.
        let owners = lock(&self.owners).take();
        drop(owners);
    }
}

impl Drop for AsyncCall {
    fn drop(&mut self) {
        if !*self.is_joined.get_mut() {
            // Without a join, dropping the overlap would wait. The side stream has nothing to wait
            // for, and refuses only if a capture has ended without the join.
            let _ = self.overlap.join_into(&self.side);
        }
        if let Some(owners) = lock(&self.owners).take() {
            self.overlap.keep(owners);
        }
    }
}
