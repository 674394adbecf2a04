//! Streams: those that `ccl` makes, and other libraries' as arguments.

use std::sync::Arc;

use ccl::{Device, KnownStreams};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::call::whole;
use crate::error::{Result, invalid};
use crate::fork::Owned;

/// A stream from `Communicator.new_stream`.
#[pyclass(frozen, module = "ccl")]
pub struct Stream(Owned<ccl::Stream>);

/// The other libraries' streams that a communicator has met.
pub struct Streams(KnownStreams);

impl Stream {
    pub fn new(stream: ccl::Stream) -> Self {
        Self(Owned::new("stream", Arc::new(stream)))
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

impl Streams {
    pub fn new(device: &Device) -> Self {
        Self(KnownStreams::new(device))
    }

    /// The stream that an argument stands for.
    pub fn named_by(&self, object: &Bound<PyAny>) -> Result<ccl::Stream> {
        if let Ok(own) = object.cast::<Stream>() {
            return Ok((*own.get().0.get()?).clone());
        }
        let (handle, ordinal) = foreign_stream(object)?;
        let device = self.0.device();
        match ordinal {
            Some(ordinal) if ordinal != device.ordinal() => invalid(format!(
                "the stream is on device {ordinal}, but the communicator is on {device}"
            )),
            _ => self.with_handle(handle),
        }
    }

    pub fn with_handle(&self, handle: usize) -> Result<ccl::Stream> {
        if self.0.device().info().host_memory && handle != 0 {
            return invalid("the communicator is on the CPU, and takes no stream of a GPU");
        }
        // SAFETY: the program, or an array's library, has named it as a live stream of this device
        // for this call.
        Ok(unsafe { self.0.get(std::ptr::with_exposed_provenance_mut(handle)) })
    }
}

/// The handle of another library's stream, and its device if it tells that.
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
        // CuPy before version 14.
        (stream.getattr("ptr")?, attribute(intern!(py, "device_id"))?)
    } else {
        let class = stream.get_type().name()?;
        let forms = "PyTorch's or CuPy's, an object with __cuda_stream__, or an integer";
        return Err(PyTypeError::new_err(format!("{class} is no stream; pass {forms}")).into());
    };
    // CuPy's default streams are on device -1.
    Ok((whole("a stream", &handle)?, ordinal.and_then(|it| it.extract().ok())))
}
