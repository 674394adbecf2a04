//! Calls on a background stream of the CPU, with Python functions that run before and after them.

use ccl::Communicator;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::argument::Seconds;
use crate::call::Call;
use crate::comm::{Comm, run, with_timeout};
use crate::error::Result;
use crate::pending::Pending;

type Function = Option<Py<PyAny>>;

/// Queues `before`, `calls` and `after` on `side`, and returns at once. The functions run even if a
/// call has failed, and one that raises aborts the communicator.
#[pyfunction]
pub fn queue(
    comm: &Comm,
    side: &Bound<PyAny>,
    before: Function,
    calls: Vec<Bound<PyTuple>>,
    after: Function,
    timeout: Option<Seconds>,
) -> Result<Option<Pending>> {
    let read = |arrays: &mut _| calls.iter().map(|call| Call::new(call, arrays)).collect();
    run(&comm.inner.get()?, side.py(), (None, Some(side)), read, |comm, calls: &Vec<_>| {
        queue_function(comm, before)?;
        match calls.as_slice() {
            [] => {}
            [call] => call.issue(&with_timeout(comm, timeout))?,
            _ => Call::issue_together(calls, &with_timeout(comm, timeout))?,
        }
        queue_function(comm, after)
    })
}

fn queue_function(comm: &Communicator, mut function: Function) -> ccl::Result<()> {
    if function.is_none() {
        return Ok(());
    }
    // `Stream::run` would end the process if a call had failed and the program were slow to wait
    // for it. These functions only move the outputs, whose wait reports the failure.
    let (no_buffer, abort) = (comm.device().zeros::<u8>(0)?, comm.abort_handle());
    comm.stream().run_with(&no_buffer, move |_| {
        Python::try_attach(|py| {
            if let Some(Err(error)) = function.take().map(|function| function.call0(py)) {
                abort.abort(error);
            }
        });
    })
}
