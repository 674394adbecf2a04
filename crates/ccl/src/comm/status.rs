//! Questions about a communicator's state, for a binding that must report failures on its program's behalf.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ccl_core::{Error, FailureListener, Result};

use super::Communicator;
use crate::device::polling;

/// Keeps a function of [`Communicator::on_failure`] registered.
#[derive(derive_more::Debug)]
#[must_use = "dropping it removes the function"]
#[debug("FailureCallback")]
pub struct FailureCallback {
    _listener: Arc<dyn FailureListener>,
}

struct Listener<F>(F);

impl Communicator {
    /// Calls `notify` once with the communicator's error, if it has failed or fails while the returned
    /// value lives. A binding can so log a failure that its program may never ask for.
    ///
    /// `notify` runs on whichever thread finds the failure, so it must not wait, panic or call `ccl`.
    /// It does not count as giving the program the error, and so releases no
    /// [held stream](Self::set_failure_hold).
    ///
    /// ```
    /// let launch = ccl::launch().backend(ccl::Backend::cpu()).workers(1).keep_going();
    /// let (sender, errors) = std::sync::mpsc::channel();
    /// launch.threads(|comm| {
    ///     let sender = sender.clone();
    ///     let _callback = comm.on_failure(move |error| _ = sender.send(error.kind()));
    ///     comm.abort_handle().abort("the request was cancelled");
    ///     Ok(())
    /// })?;
    /// assert_eq!(errors.try_recv(), Ok(ccl::ErrorKind::Aborted));
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn on_failure(&self, notify: impl Fn(&Error) + Send + Sync + 'static) -> FailureCallback {
        let listener = Arc::new(Listener(notify));
        if self.refuse_inherited().is_ok() {
            self.shared.health.subscribe(&listener);
        }
        FailureCallback { _listener: listener }
    }

    /// Returns whether a call or a wait has returned the communicator's error. Teardown can use this to
    /// report only a failure that the program has not seen.
    pub fn has_returned_error(&self) -> bool {
        self.monitor().error_seen.load(Ordering::Relaxed)
    }

    /// Returns whether the communicator has failed, and its queued calls
    /// [hold their streams](Self::set_failure_hold) until the program is given the error.
    ///
    /// Code that polls such a stream by its own means would otherwise never see it finish. When this is
    /// true, it should call [`synchronize`](Self::synchronize) and pass the error on.
    pub fn is_holding_streams(&self) -> bool {
        self.refuse_inherited().is_ok()
            && self.monitor().is_holding()
            && self.shared.health.has_unfinished_calls()
    }

    /// Returns whether none of the communicator's work can be on the device, so that dropping it waits
    /// for nothing and needs no abort.
    ///
    /// It is never true once the program has captured calls in a graph of its own, whose launches `ccl`
    /// does not see. It waits for a call that another thread is issuing.
    pub fn is_idle(&self) -> bool {
        self.refuse_inherited().is_err()
            || !self.monitor().has_engine_graphs() && !self.shared.lanes.is_running()
    }

    /// Waits as [`synchronize`](Self::synchronize) does, for a helper thread that keeps the result until
    /// the program polls for it. The program has not been given the error yet, so
    /// [held streams](Self::set_failure_hold) resume only as they would after [`check`](Self::check).
    pub fn synchronize_in_background(&self) -> Result<()> {
        polling(|| self.synchronize())
    }
}

impl<F: Fn(&Error) + Send + Sync> FailureListener for Listener<F> {
    fn on_failure(&self, error: &Error) {
        self.0(error);
    }
}
