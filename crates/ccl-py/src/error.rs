//! Turns `ccl`'s errors into the exceptions of `ccl._errors`.

use pyo3::prelude::*;

pub type Result<T, E = Raised> = std::result::Result<T, E>;

/// An error of `ccl` or of Python, so that `?` takes both.
pub enum Raised {
    Ccl(ccl::Error),
    Python(PyErr),
}

/// The fields of `ccl.Record`, in their order.
pub type RecordFields = (usize, u64, String, f64, bool, String);

/// A function that returns the records of an error. The ranks' records may still be on their way
/// when the error is raised.
#[pyclass(frozen)]
struct History(ccl::Error);

#[pymethods]
impl History {
    fn __call__(&self, py: Python) -> Vec<RecordFields> {
        py.detach(|| record_fields(self.0.history()))
    }
}

pub fn record_fields(records: Vec<ccl::Record>) -> Vec<RecordFields> {
    let fields = |it: ccl::Record| {
        let text = it.to_string();
        (it.rank, it.seq, it.call, it.age.as_secs_f64(), it.finished, text)
    };
    records.into_iter().map(fields).collect()
}

/// Refuses an argument.
pub fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(ccl::Error::invalid(message).into())
}

impl From<ccl::Error> for Raised {
    fn from(error: ccl::Error) -> Self {
        Self::Ccl(error)
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        match raised {
            Raised::Python(error) => error,
            Raised::Ccl(error) => Python::attach(|py| {
                let kind = format!("{:?}", error.kind());
                let history = History(error.clone());
                let parts = (kind, error.to_string(), error.ranks(), error.code(), history);
                let make = || py.import("ccl._errors")?.call_method1("from_native", parts);
                make().map_or_else(|failure| failure, Self::from_value)
            }),
        }
    }
}
