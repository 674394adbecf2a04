//! The stores as their users see them.

mod conformance;
mod file;
mod tcp;

use std::time::{Duration, Instant};

/// A deadline that a working store never reaches.
fn later() -> Instant {
    after(30_000)
}

fn after(millis: u64) -> Instant {
    Instant::now() + Duration::from_millis(millis)
}

#[track_caller]
fn assert_fails<T>(result: ccl_core::Result<T>, text: &str) {
    let error = result.err().expect("an error");
    assert!(error.to_string().contains(text), "{error:?}");
}
