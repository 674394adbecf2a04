//! Converts Python's simple arguments: numbers, timeouts and secrets.

use std::time::{Duration, Instant};

use ccl::store::Secret;
use pyo3::prelude::*;

use crate::error::{Result, invalid};

/// A timeout, from a number of seconds or a `timedelta`.
#[derive(Clone, Copy)]
pub struct Seconds(Duration);

/// Converts a rank, a count or the like, which an error calls `what`.
pub fn non_negative<T: TryFrom<i64>>(what: &str, number: &Bound<PyAny>) -> Result<T> {
    let number: i64 = number.extract()?;
    T::try_from(number).or_else(|_| invalid(format!("{what} cannot be {number}")))
}

pub fn secret(text: Option<String>) -> Result<Option<Secret>> {
    Ok(text.as_deref().map(Secret::new).transpose()?)
}

impl Seconds {
    /// Longer timeouts are cut to this one, which every clock can add.
    const LONGEST: f64 = 1e9;

    /// Returns whether the timeout stands for none, as `math.inf` does.
    pub fn is_endless(self) -> bool {
        self.0.as_secs_f64() >= Self::LONGEST
    }

    /// Returns the deadline of a wait that begins now, and has `timeout` or else `CCL_TIMEOUT`.
    pub fn deadline(timeout: Option<Self>) -> Result<Instant> {
        Ok(Instant::now() + timeout.map_or_else(ccl::default_timeout, |it| Ok(it.0))?)
    }
}

impl From<Seconds> for Duration {
    fn from(seconds: Seconds) -> Self {
        seconds.0
    }
}

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        let seconds: f64 = match object.getattr_opt("total_seconds")? {
            Some(total) => total.call0()?.extract()?,
            None => object.extract()?,
        };
        if seconds > 0.0 {
            return Ok(Self(Duration::from_secs_f64(seconds.min(Self::LONGEST))));
        }
        Ok(invalid(format!("a timeout is a positive number of seconds, not {seconds}"))?)
    }
}
