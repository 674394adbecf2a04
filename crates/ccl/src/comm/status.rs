//! Learning how a communicator stands, for a program that seldom asks.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ccl_core::{Error, FailureListener};

use super::Communicator;

/// Keeps the function of [`Communicator::on_failure`] in place.
#[derive(Debug)]
#[must_use = "dropping it removes the function"]
pub struct FailureCallback {
    _listener: Arc<Listener>,
}

#[derive(Debug)]
struct Listener(fn(&Error));

impl Communicator {
    /// Calls `notify` once with the communicator's error, if it fails while the result lives. That
    /// happens on whichever thread finds the failure, so `notify` must not wait or call `ccl`.
    #[doc(hidden)]
    pub fn on_failure(&self, notify: fn(&Error)) -> FailureCallback {
        let listener = Arc::new(Listener(notify));
        self.shared.health.subscribe(&listener);
        FailureCallback { _listener: listener }
    }

    /// Whether some call has returned the communicator's error.
    #[doc(hidden)]
    pub fn has_returned_its_error(&self) -> bool {
        self.monitor().error_seen.load(Ordering::Relaxed)
    }

    /// Whether it has failed, and its queued calls wait for the program to be given the error.
    #[doc(hidden)]
    pub fn is_holding_streams(&self) -> bool {
        self.monitor().is_holding() && self.shared.health.has_unfinished_calls()
    }

    /// Whether none of its work can be on the device. It waits for a call that is being issued.
    #[doc(hidden)]
    pub fn is_idle(&self) -> bool {
        !self.monitor().has_foreign_graphs() && !self.shared.lanes.is_running()
    }
}

impl FailureListener for Listener {
    fn on_failure(&self, error: &Error) {
        self.0(error);
    }
}
