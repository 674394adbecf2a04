//! A send or a receive on the CPU that runs on no stream, and so ends by itself.

use std::sync::{Arc, Mutex};

use ccl::{AbortHandle, Communicator, Error, ErrorKind};
use pyo3::prelude::*;

use crate::argument::{Seconds, non_negative};
use crate::array::{Array, Arrays, Owners};
use crate::comm::{Comm, with_timeout};
use crate::error::Result;
use crate::fork::ProcessOwned;
use crate::pending::RESIZED;
use crate::sys::lock;
use crate::torch::{Torch, refuse_tracers};
use crate::wait;

/// Python's handle of such a call. Dropping it cancels an unfinished receive, while an unfinished
/// send goes on from a copy.
#[pyclass(frozen)]
pub struct Request(ProcessOwned<Message>);

struct Message {
    /// It comes before `owners`, so that it is dropped before the memory is freed.
    request: ccl::Request,
    /// The owners of the array, until the program has been told that the call is done.
    owners: Mutex<Option<Owners>>,
    abort: AbortHandle,
}

#[pymethods]
impl Request {
    #[staticmethod]
    #[pyo3(signature = (comm, x, peer, tag, timeout = None))]
    fn send(
        comm: &Comm,
        x: &Bound<PyAny>,
        peer: &Bound<PyAny>,
        tag: &Bound<PyAny>,
        timeout: Option<Seconds>,
    ) -> Result<Self> {
        let (peer, tag) = (non_negative("a rank", peer)?, non_negative("a tag", tag)?);
        // SAFETY: the message keeps the array's owners for as long as the request may use it.
        let start =
            |comm: &Communicator, x: &Array| unsafe { comm.isend_raw(x.read()?, peer, tag) };
        Self::start(comm, x, false, timeout, start)
    }

    /// Receives from `peer`, or without one from any rank.
    #[staticmethod]
    #[pyo3(signature = (comm, out, peer, tag, timeout = None))]
    fn recv(
        comm: &Comm,
        out: &Bound<PyAny>,
        peer: Option<&Bound<PyAny>>,
        tag: &Bound<PyAny>,
        timeout: Option<Seconds>,
    ) -> Result<Self> {
        let peer = peer.map(|peer| non_negative("a rank", peer)).transpose()?;
        let tag = non_negative("a tag", tag)?;
        // SAFETY: as in `send`.
        let start =
            |comm: &Communicator, out: &Array| unsafe { comm.irecv_raw(out.write()?, peer, tag) };
        Self::start(comm, out, true, timeout, start)
    }

    /// Waits for the call. The communicator's timeout runs only meanwhile.
    fn join(&self, py: Python) -> Result<()> {
        let message = &*self.0.get()?;
        message.check_storage(py)?;
        wait::abortable(py, message.abort.clone(), || message.request.wait())?;
        message.finish(py)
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
        let message = &*self.0.get()?;
        let wait = |time_left: &dyn Fn() -> _| message.request.wait_ready(time_left);
        wait::ready(py, message.abort.clone(), (seconds, is_cancelled), wait)
    }

    fn is_complete(&self, py: Python) -> Result<bool> {
        let message = &*self.0.get()?;
        message.check_storage(py)?;
        let is_complete = py.detach(|| message.request.is_complete())?;
        if is_complete {
            message.finish(py)?;
        }
        Ok(is_complete)
    }

    /// Returns whether the call is known to have succeeded. It never fails the communicator.
    fn has_succeeded(&self) -> Result<bool> {
        Ok(self.0.get()?.request.has_succeeded())
    }

    /// Returns the peer, which a receive from any rank knows once it is done.
    fn peer(&self) -> Result<Option<usize>> {
        Ok(self.0.get()?.request.peer())
    }
}

impl Request {
    fn start(
        comm: &Comm,
        object: &Bound<PyAny>,
        is_output: bool,
        timeout: Option<Seconds>,
        start: impl FnOnce(&Communicator, &Array) -> ccl::Result<ccl::Request> + Send,
    ) -> Result<Self> {
        let (py, comm) = (object.py(), comm.inner.get()?);
        refuse_tracers(py)?;
        let mut arrays = Arrays::new(comm.device(), Torch::get(py)?, None);
        let array = if is_output { arrays.output(object) } else { arrays.input(object) }?;
        let request = py.detach(|| start(&with_timeout(&comm, timeout), &array))?;
        let (owners, abort) = (Some(arrays.owners).into(), comm.abort_handle());
        Ok(Self(ProcessOwned::new("call", Arc::new(Message { request, owners, abort }))))
    }
}

impl Message {
    /// Fails the communicator if the tensor was resized before the program had waited for the call.
    /// An input may be resized once the call is done.
    fn check_storage(&self, py: Python) -> Result<()> {
        let moved =
            |outputs| lock(&self.owners).as_ref().is_some_and(|it| it.have_moved(py, outputs));
        let is_done = || py.detach(|| self.request.is_complete()).unwrap_or(false);
        if !moved(true) && (!moved(false) || is_done()) {
            return Ok(());
        }
        self.abort.abort(RESIZED);
        Err(Error::new(ErrorKind::Aborted, RESIZED).into())
    }

    /// Lets go of the array of a call that is done.
    fn finish(&self, py: Python) -> Result<()> {
        self.check_storage(py)?;
        // Dropping the owners may run Python code, so the lock is released first.
        let owners = lock(&self.owners).take();
        drop(owners);
        Ok(())
    }
}
