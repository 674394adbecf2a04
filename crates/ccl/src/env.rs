//! Settings that come from environment variables.

use std::time::Duration;

use ccl_core::{Error, Health, Result};

/// The trimmed value of a variable, unless it is unset or blank.
pub(crate) fn var(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// `CCL_TIMEOUT`, or ten minutes.
pub fn timeout() -> Result<Duration> {
    parsed("CCL_TIMEOUT", parse_timeout, Health::DEFAULT_TIMEOUT)
}

/// For how long another host may be silent: `CCL_HEARTBEAT_TIMEOUT`, or 20 seconds.
pub(crate) fn heartbeat_timeout() -> Result<Duration> {
    parsed("CCL_HEARTBEAT_TIMEOUT", parse_timeout, Duration::from_secs(20))
}

pub(crate) fn checks() -> Result<crate::Checks> {
    parsed("CCL_CHECKS", str::parse, crate::Checks::default())
}

fn parsed<T>(name: &str, parse: fn(&str) -> Result<T>, default: T) -> Result<T> {
    var(name).map_or(Ok(default), |text| parse(&text).map_err(|error| error.context(name)))
}

/// A bare number is seconds. Case is dropped, so `2M` is minutes rather than months.
fn parse_timeout(text: &str) -> Result<Duration> {
    let timeout = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    };
    timeout.filter(|timeout| !timeout.is_zero()).ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a positive duration such as 90, 90s, 500ms or 2m"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_read_as_people_type_them() {
        for text in ["90", "90s", "90 S", "1.5m", "1M 30s", "90.0", "90000ms"] {
            assert_eq!(parse_timeout(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["0", "-1", "soon", "nan", "1,5"] {
            assert!(parse_timeout(text).unwrap_err().to_string().contains(text));
        }
    }
}
