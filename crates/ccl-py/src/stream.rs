//! Streams: those that `ccl` makes, and other libraries' as arguments.

use std::sync::Arc;

use ccl::Communicator;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::argument::non_negative;
use crate::error::{Result, invalid};
use crate::fork::ProcessOwned;

/// A stream from `Communicator.new_stream`.
#[pyclass(frozen, module = "ccl")]
pub struct Stream(ProcessOwned<ccl::Stream>);

impl Stream {
    pub fn new(stream: ccl::Stream) -> Self {
        Self(ProcessOwned::new("stream", Arc::new(stream)))
    }
}

#[pymethods]
impl Stream {
    fn __cuda_stream__(&self) -> Result<(u32, usize)> {
        let stream = self.0.get()?;
        if stream.device().info().host_memory {
            return invalid("a stream of the CPU has no handle for a GPU");
        }
        Ok((0, stream.as_raw().expose_provenance()))
    }
}

/// Returns the stream that a Python argument names, for calls on `comm`.
pub fn from_object(comm: &Communicator, object: &Bound<PyAny>) -> Result<ccl::Stream> {
    if let Ok(own) = object.cast::<Stream>() {
        return Ok((*own.get().0.get()?).clone());
    }
    let (handle, ordinal) = foreign_stream(object)?;
    let device = comm.device();
    match ordinal {
        Some(ordinal) if ordinal != device.ordinal() => invalid(format!(
            "the stream is on device {ordinal}, but the communicator is on {device}"
        )),
        _ => from_handle(comm, handle),
    }
}

/// Returns the stream with a vendor's `handle`, for calls on `comm`.
pub fn from_handle(comm: &Communicator, handle: usize) -> Result<ccl::Stream> {
    if comm.device().info().host_memory && handle != 0 {
        return invalid("the communicator is on the CPU, and takes no stream of a GPU");
    }
    // SAFETY: the program, or an array's library, has named it as a live stream of this device for
    // this call.
    Ok(unsafe { comm.borrow_stream(std::ptr::with_exposed_provenance_mut(handle)) })
}

/// Returns the handle of another library's stream, and its device if the object reports one.
#[pyfunction]
pub fn foreign_stream(stream: &Bound<PyAny>) -> Result<(usize, Option<usize>)> {
    let py = stream.py();
    let attribute = |name| stream.getattr_opt(name);
    let (handle, ordinal) = if let Some(handle) = attribute(intern!(py, "cuda_stream"))? {
        (handle, attribute(intern!(py, "device_index"))?)
    } else if let Some(protocol) = attribute(intern!(py, "__cuda_stream__"))? {
        let pair = if protocol.is_callable() { protocol.call0()? } else { protocol };
        (pair.get_item(1)?, attribute(intern!(py, "device_id"))?)
    } else if stream.is_instance_of::<PyInt>() {
        (stream.clone(), None)
    } else if stream.hasattr("wait_event")? && stream.hasattr("ptr")? {
        // This is CuPy before version 14.
        (stream.getattr("ptr")?, attribute(intern!(py, "device_id"))?)
    } else {
        let class = stream.get_type().name()?;
        let forms = "PyTorch's or CuPy's, an object with __cuda_stream__, or an integer";
        return Err(PyTypeError::new_err(format!("{class} is no stream; pass {forms}")).into());
    };
    // CuPy's default streams are on device -1.
    Ok((non_negative("a stream", &handle)?, ordinal.and_then(|it| it.extract().ok())))
}
