//! The facts about PyTorch that DLPack omits: its tracers, and how a tensor relates to its memory.

use std::ops::Range;

use ccl::{Error, ErrorKind};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString, PyType};

use crate::error::{Result, invalid};

pub const NO_MEMORY: &str = "the array has no memory of its own; pass the local, plain tensor";

/// The objects of PyTorch that every call consults.
pub struct Torch {
    tensor: Py<PyType>,
    is_jit_tracing: Py<PyAny>,
    count_dispatch_modes: Py<PyAny>,
    python_dispatch: Py<PyModule>,
}

/// A tensor's storage, which owns the memory. The tensor gives the storage up in `set_`, or when
/// its `data` is assigned.
pub struct Storage {
    object: Py<PyAny>,
    address: usize,
}

/// Returns the module of this name, if the program has imported it.
pub fn imported<'py>(name: &Bound<'py, PyString>) -> PyResult<Option<Bound<'py, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    Ok(MODULES.import(name.py(), "sys", "modules")?.get_item(name)?.filter(|it| !it.is_none()))
}

/// Raises if PyTorch is tracing on this thread.
#[pyfunction]
pub fn refuse_tracers(py: Python) -> Result<()> {
    Torch::get(py)?.map_or(Ok(()), |torch| torch.refuse_tracers(py))
}

impl Torch {
    /// Returns `None` until the program has imported PyTorch.
    pub fn get(py: Python) -> PyResult<Option<&'static Self>> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        if TORCH.get(py).is_none() && imported(intern!(py, "torch"))?.is_none() {
            return Ok(None);
        }
        let find = || {
            let torch = py.import("torch")?;
            let native = torch.getattr("_C")?;
            Ok(Self {
                tensor: torch.getattr("Tensor")?.cast_into::<PyType>()?.unbind(),
                is_jit_tracing: native.getattr("_is_tracing")?.unbind(),
                count_dispatch_modes: native.getattr("_len_torch_dispatch_stack")?.unbind(),
                python_dispatch: py.import("torch.utils._python_dispatch")?.unbind(),
            })
        };
        TORCH.get_or_try_init(py, find).map(Some)
    }

    /// Fails while PyTorch is tracing, since a tracer records only what goes through PyTorch's
    /// dispatcher. When a functional collective reaches us, the tracer has recorded it and is
    /// suspended.
    pub fn refuse_tracers(&self, py: Python) -> Result<()> {
        if !self.is_jit_tracing.bind(py).call0()?.is_truthy()? && !self.is_fx_tracing(py)? {
            return Ok(());
        }
        let message = "PyTorch is tracing, and would leave this call out of its graph, or the wait \
                       for it; use torch.compile or the functional collectives, or call outside \
                       the trace";
        Err(Error::new(ErrorKind::Unsupported, message).into())
    }

    /// Returns whether `object` is a tensor. It refuses a tensor whose values differ from its
    /// memory.
    pub fn check_tensor(&self, object: &Bound<PyAny>) -> Result<bool> {
        let (py, class) = (object.py(), object.get_type());
        let tensor = self.tensor.bind(py);
        if !class.is(tensor) {
            if !class.is_subclass(tensor)? {
                return Ok(false);
            }
            let hook = intern!(py, "__torch_dispatch__");
            if !class.getattr(hook)?.is(tensor.getattr(hook)?) {
                return invalid(format!(
                    "{} is a tensor subclass whose values need not be in its memory; pass the \
                     local, plain tensor",
                    class.name()?
                ));
            }
        }
        if object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return invalid("the tensor is a negated view; pass tensor.resolve_neg()");
        }
        Ok(true)
    }

    /// Returns whether `make_fx` is tracing on this thread, as it also does for `torch.export`.
    fn is_fx_tracing(&self, py: Python) -> PyResult<bool> {
        // The count leaves out the modes that come before dispatch. The flag is of all threads.
        let flag = intern!(py, "_is_in_torch_dispatch_mode");
        let has_modes = self.count_dispatch_modes.bind(py).call0()?.is_truthy()?;
        if !has_modes && !self.python_dispatch.bind(py).getattr(flag)?.is_truthy()? {
            return Ok(false);
        }
        let Some(fx) = imported(intern!(py, "torch.fx.experimental.proxy_tensor"))? else {
            return Ok(false);
        };
        let native = py.import("torch._C")?;
        let key = native.getattr("DispatchKey")?.getattr("PreDispatch")?;
        let is_early = native.call_method1("_dispatch_tls_is_dispatch_key_included", (key,))?;
        Ok((has_modes || is_early.is_truthy()?) && !fx.call_method0("get_proxy_mode")?.is_none())
    }
}

impl Storage {
    pub fn of(tensor: &Bound<PyAny>) -> Result<Self> {
        let py = tensor.py();
        let find = || -> PyResult<Self> {
            let object = tensor.call_method0(intern!(py, "untyped_storage"))?;
            Ok(Self { address: address_of(&object)?, object: object.unbind() })
        };
        match find() {
            Err(error) if error.is_instance_of::<PyRuntimeError>(py) => invalid(NO_MEMORY),
            found => Ok(found?),
        }
    }

    /// Refuses a tensor's `memory` unless the storage has all of it.
    pub fn require(&self, py: Python, memory: Range<usize>) -> Result<()> {
        let bytes: usize = self.object.bind(py).call_method0(intern!(py, "nbytes"))?.extract()?;
        if memory.is_empty() {
            Ok(())
        } else if self.address == 0 {
            invalid(NO_MEMORY)
        } else if memory.end > self.address + bytes {
            invalid("the tensor's storage is smaller than the tensor; resize it first")
        } else {
            Ok(())
        }
    }

    /// Returns whether the storage has freed its memory, as in `resize_`, which nothing can
    /// prevent.
    pub fn has_moved(&self, py: Python) -> bool {
        self.address != 0 && address_of(self.object.bind(py)).ok() != Some(self.address)
    }
}

fn address_of(storage: &Bound<PyAny>) -> PyResult<usize> {
    storage.call_method0(intern!(storage.py(), "data_ptr"))?.extract()
}
