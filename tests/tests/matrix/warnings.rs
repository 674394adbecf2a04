//! A rank that keeps the others waiting is named long before the timeout.

use std::sync::Arc;
use std::time::Duration;

use ccl::Result;
use ccl_tests::runner::{Case, Session, Setting};
use ccl_tests::{case, eventually, sys};
use tempfile::NamedTempFile;

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(launcher a_straggler_is_named_through_tracing),
        case!(launcher a_straggler_is_named_on_stderr_if_nothing_subscribes),
        case!(launcher a_call_with_an_endless_timeout_warns),
    ];
    cases.map(|case| case.sessions(&[Session::Thread]).worlds(&[3])).into()
}

/// Rank 1 comes to a barrier only once `log` names it, and is still in time. Gives that line.
fn straggle(setting: &Setting, log: &NamedTempFile) -> Result<String> {
    let warning = || {
        let text = std::fs::read_to_string(log).expect("the log");
        text.lines().find(|line| line.contains("rank 1 has not arrived")).map(str::to_owned)
    };
    setting.launch()?.threads(|comm| {
        comm.set_timeout(Duration::from_secs(5));
        if comm.rank() == 1 {
            eventually("there is a warning", || warning().is_some());
        }
        comm.barrier()
    })?;
    let line = warning().unwrap_or_default();
    assert!(["barrier #", file!(), "of 5s"].iter().all(|words| line.contains(words)), "{line}");
    Ok(line)
}

fn a_straggler_is_named_through_tracing(setting: &Setting) -> Result<()> {
    let (log, stderr) = (NamedTempFile::new()?, NamedTempFile::new()?);
    tracing_subscriber::fmt().with_writer(Arc::new(log.reopen()?)).init();
    let line = sys::with_stderr(&stderr, || straggle(setting, &log))?;
    assert!(line.contains("WARN"), "{line}");
    assert_eq!(std::fs::read_to_string(stderr)?, "");
    Ok(())
}

fn a_straggler_is_named_on_stderr_if_nothing_subscribes(setting: &Setting) -> Result<()> {
    let stderr = NamedTempFile::new()?;
    let line = sys::with_stderr(&stderr, || straggle(setting, &stderr))?;
    assert!(line.starts_with("ccl: rank "), "{line}");
    Ok(())
}

fn a_call_with_an_endless_timeout_warns(setting: &Setting) -> Result<()> {
    let stderr = NamedTempFile::new()?;
    let has_warning = || {
        let text = std::fs::read_to_string(&stderr).expect("the log");
        text.contains("s: rank 1 has not arrived") && !text.contains(" of ")
    };
    sys::with_stderr(&stderr, || {
        setting.launch()?.threads(|comm| {
            comm.set_timeout(Duration::from_secs(4));
            if comm.rank() == 1 {
                eventually("there is a warning", has_warning);
            }
            comm.with_timeout(Duration::MAX).barrier()
        })
    })
    .map(drop)
}
