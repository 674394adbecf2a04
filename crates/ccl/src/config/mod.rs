//! Settings that come from environment variables.

mod checks;

use std::time::Duration;

use ccl_core::{Error, Health, Path, Result, Tuning};

pub use checks::Checks;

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

/// `CCL_LOG` as `tracing-subscriber` parses it, or else warnings.
pub fn log_filter() -> String {
    var("CCL_LOG")
        .map_or_else(|| "warn".into(), |it| it.to_lowercase().split_whitespace().collect())
}

pub(crate) fn checks() -> Result<Checks> {
    parsed("CCL_CHECKS", str::parse, Checks::default())
}

/// `CCL_FAILURE_HOLD`, or 5 seconds.
pub(crate) fn failure_hold() -> Result<Option<Duration>> {
    parsed("CCL_FAILURE_HOLD", parse_hold, Some(Duration::from_secs(5)))
}

/// `0` is refused, since it could mean ending the process at once.
fn parse_hold(text: &str) -> Result<Option<Duration>> {
    if text.eq_ignore_ascii_case("none") || text != "0" && parse_switch(text) == Ok(false) {
        return Ok(None);
    }
    let refuse =
        |_| Error::invalid(format!("{text:?} is neither off nor a positive duration such as 30s"));
    parse_timeout(text).map(Some).map_err(refuse)
}

/// The program's choice, or else `CCL_SHARE_DEVICES`.
pub(crate) fn share_devices(chosen: Option<bool>) -> Result<bool> {
    chosen.map_or_else(|| parsed("CCL_SHARE_DEVICES", parse_switch, false), Ok)
}

fn parse_switch(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(Error::invalid(format!("{text:?} is neither 1 nor 0"))),
    }
}

fn parsed<T>(name: &str, parse: fn(&str) -> Result<T>, default: T) -> Result<T> {
    var(name).map_or(Ok(default), |text| parse(&text).map_err(|error| error.context(name)))
}

/// `tuning`, with the variables' choices where it has none.
pub(crate) fn tuning(tuning: Tuning) -> Result<Tuning> {
    tuning_from(tuning, var)
}

fn tuning_from(mut tuning: Tuning, var: impl Fn(&str) -> Option<String>) -> Result<Tuning> {
    let refuse = |name: &str, text: &str, wanted: &str| {
        Error::invalid(format!("{name}: {text:?} is not {wanted}"))
    };
    let size = |name| {
        let parse = |text: String| {
            let bytes = parse_size::Config::new().with_binary().parse_size(&text).ok();
            let bytes = bytes.and_then(|bytes| usize::try_from(bytes).ok());
            bytes.ok_or_else(|| refuse(name, &text, "a size such as 0, 262144, 256K or 4MiB"))
        };
        var(name).map(parse).transpose()
    };
    if let (None, Some(text)) = (tuning.forced_path(), var("CCL_GPU_PATH")) {
        tuning = match text.to_lowercase().as_str() {
            "auto" => tuning,
            "peer" => tuning.path(Path::Peer),
            "vendor" => tuning.path(Path::Vendor),
            _ => return Err(refuse("CCL_GPU_PATH", &text, "auto, peer or vendor")),
        };
    }
    if tuning.peer_limit_bytes().is_none() {
        tuning = size("CCL_PEER_LIMIT")?.map_or(tuning, |bytes| tuning.peer_limit(bytes));
    }
    if tuning.workspace_limit_bytes().is_none() {
        tuning = size("CCL_WORKSPACE_LIMIT")?.map_or(tuning, |bytes| tuning.workspace_limit(bytes));
    }
    match tuning.workspace_limit_bytes().filter(|&bytes| bytes < Tuning::LEAST_WORKSPACE) {
        Some(bytes) => {
            Err(Error::invalid(format!("a workspace limit is at least 1 MiB, not {bytes} bytes")))
        }
        None => Ok(tuning),
    }
}

/// A bare number is seconds. Case is dropped, so `2M` is minutes rather than months.
pub fn parse_duration(text: &str) -> Option<Duration> {
    match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.trim().to_lowercase()).ok(),
    }
}

fn parse_timeout(text: &str) -> Result<Duration> {
    parse_duration(text).filter(|timeout| !timeout.is_zero()).ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a positive duration such as 90, 90s, 500ms or 2m"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tuning_is_read_as_people_type_it_and_yields_to_the_program() {
        let read = |given, name: &str, text: &str| {
            tuning_from(given, |wanted| (wanted == name).then(|| text.into()))
        };
        let none = Tuning::default();
        for text in ["256K", "256 kib", "0.25MB", "262144"] {
            assert_eq!(read(none, "CCL_PEER_LIMIT", text), Ok(none.peer_limit(256 << 10)));
        }
        assert_eq!(read(none, "CCL_GPU_PATH", "Vendor"), Ok(none.path(Path::Vendor)));
        assert_eq!(read(none, "CCL_GPU_PATH", "AUTO"), Ok(none));
        assert_eq!(read(none.peer_limit(1), "CCL_PEER_LIMIT", "2"), Ok(none.peer_limit(1)));
        for (name, text) in
            [("CCL_GPU_PATH", "fast"), ("CCL_PEER_LIMIT", "-1"), ("CCL_WORKSPACE_LIMIT", "512")]
        {
            assert!(read(none, name, text).unwrap_err().to_string().contains(text));
        }
    }

    #[test]
    fn a_hold_is_a_duration_or_off() {
        assert_eq!(
            ["OFF", "None", "1M"].map(parse_hold),
            [Ok(None), Ok(None), Ok(Some(Duration::from_secs(60)))]
        );
        for text in ["0", "0s", "on"] {
            assert!(parse_hold(text).unwrap_err().to_string().contains(text));
        }
    }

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
