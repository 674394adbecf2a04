//! Turns `ccl`'s errors into the exceptions of `ccl._errors`.

use pyo3::prelude::*;

pub type Result<T, E = Raised> = std::result::Result<T, E>;

/// An error of `ccl` or of Python, so that `?` takes both.
pub enum Raised {
    Ccl(ccl::Error),
    Python(PyErr),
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
                let parts = (kind, error.to_string(), error.ranks(), error.code());
                let make = || py.import("ccl._errors")?.call_method1("from_native", parts);
                make().map_or_else(|failure| failure, Self::from_value)
            }),
        }
    }
}
