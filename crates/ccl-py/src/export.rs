//! Exports the memory of `ccl` to other libraries, through DLPack.

use std::sync::Arc;

use ccl::{Buffer, DType, RawBuffer};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use crate::dlpack::{self, Device};
use crate::error::Result;
use crate::fork::ProcessOwned;

/// Memory of `ccl`, for `from_dlpack`. An array that is made from the view keeps the memory alive.
#[pyclass(frozen, module = "ccl")]
pub struct View {
    owner: ProcessOwned<ViewOwner>,
    address: usize,
    dtype: DType,
    #[pyo3(get)]
    shape: Vec<usize>,
}

/// The owner of a view's memory, and its device.
pub struct ViewOwner {
    pub exporter: Arc<dyn Exporter>,
    pub device: ccl::Device,
}

/// The owner of memory on a device.
pub trait Exporter: Send + Sync {
    /// Makes the stream with the handle `consumer` wait for the latest write. It may block, so the
    /// caller must not hold the GIL.
    fn order_before(&self, consumer: usize) -> Result<()>;
}

/// `ccl` queues no work on a window but the program's own calls, which the program orders.
impl Exporter for Buffer<u8> {
    fn order_before(&self, _consumer: usize) -> Result<()> {
        Ok(())
    }
}

impl View {
    /// Makes a view of `memory`, which has this shape and does not move while `owner` lives.
    pub fn new(owner: ViewOwner, memory: RawBuffer, shape: Vec<usize>) -> Self {
        let (address, dtype) = (memory.as_ptr().expose_provenance(), memory.dtype());
        Self { owner: ProcessOwned::new("array", Arc::new(owner)), address, dtype, shape }
    }
}

#[pymethods]
impl View {
    fn __dlpack_device__(&self) -> Result<(i32, i32)> {
        let Device { kind, ordinal } = Device::of(&self.owner.get()?.device);
        Ok((kind, ordinal))
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyAny>> {
        let (owner, own) = (self.owner.get()?, self.__dlpack_device__()?);
        if max_version < Some((1, 0)) || copy == Some(true) || dl_device.unwrap_or(own) != own {
            let message = "ccl lends its memory only where it is, and through DLPack 1.0 or later";
            return Err(PyBufferError::new_err(message).into());
        }
        let device = &owner.device;
        // DLPack's -1 asks for no ordering.
        if let Ok(consumer) = usize::try_from(stream.unwrap_or(0))
            && !device.info().host_memory
        {
            py.detach(|| owner.exporter.order_before(consumer))?;
        }
        let keep_alive = Box::new(ProcessOwned::new("array", owner.clone()));
        dlpack::export(py, (self.address, Device::of(device)), self.dtype, &self.shape, keep_alive)
    }
}
