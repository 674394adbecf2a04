//! The timeout of a communicator, and handles whose calls have another or none.

use std::time::Duration;

use ccl_core::{CallSite, Op};

use super::Communicator;
use crate::lane::{CallTimeout, LogEntry};

impl Communicator {
    /// Returns how long a call may take, counted from when the calls before it are done, unless its
    /// handle is from [`with_timeout`](Self::with_timeout).
    pub fn timeout(&self) -> Duration {
        self.shared.health.timeout()
    }

    /// Changes the timeout, on this rank only. It applies at once, also to calls that are under
    /// way.
    ///
    /// Time during which this rank's own process is suspended does not count against its calls or a
    /// shrink. The watchdog that keeps the deadline never touches the program's streams; it polls
    /// events, in a mode that a capture allows.
    ///
    /// The diagnosis of a timeout follows a chain of waits through all communicators that descend
    /// from one bootstrap. It cannot see a wait under [`without_timeout`](Self::without_timeout),
    /// or in a separate bootstrap such as a second `ncclCommInitRank` or another PyTorch process
    /// group, and reports a rank that waits there as not having arrived.
    pub fn set_timeout(&self, timeout: Duration) {
        self.shared.health.set_timeout(timeout);
    }

    /// Returns a handle whose calls have `timeout` in place of the communicator's, which may be
    /// shorter or longer. A call that exceeds it fails the communicator, and the error names the
    /// late rank. With [`Duration::MAX`] a call never times out, but its wait is still reported in
    /// warnings.
    ///
    /// It applies to calls, [requests](crate::Request) and the launches of a graph that has
    /// captured such a call, but not to a split, a shrink or closing. Ranks need not agree on it.
    /// Calls of one batch can end together, so the shortest timeout among them may apply to all.
    /// A CPU batch with calls on both the default stream and others first waits for the earlier
    /// work of those others, and that wait has the communicator's timeout.
    ///
    /// ```
    /// # ccl::launch().workers(2).threads(|comm| {
    /// comm.with_timeout(std::time::Duration::from_secs(3600)).barrier()
    /// # })?; Ok::<(), ccl::Error>(())
    /// ```
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { untimed: false, call_timeout: CallTimeout::new(timeout), ..self.clone() }
    }

    /// Returns a handle whose calls may wait for ever, as a worker does for its next job:
    /// `comm.without_timeout().recv(&mut job, 0)`. So may the calls queued behind them on their
    /// stream. They still end when the communicator fails, or a rank that they need goes.
    #[must_use]
    pub fn without_timeout(&self) -> Self {
        Self { untimed: true, call_timeout: CallTimeout::default(), ..self.clone() }
    }

    /// Makes the log's entry for a call of this handle.
    #[inline(always)]
    pub(super) fn log_entry(&self, op: &Op, site: CallSite, flags: u8) -> LogEntry {
        let untimed = if self.untimed { LogEntry::UNTIMED } else { 0 };
        let mut entry = LogEntry::new(op, site, flags | untimed);
        entry.timeout = self.call_timeout;
        entry
    }

    /// Gives this handle's calls as long as those of `other`, a handle on the same communicator, if
    /// that is longer.
    pub(super) fn extend_timeout_to(&mut self, other: &Self) {
        let limit = |it: &Self| it.call_timeout.get().unwrap_or_else(|| it.timeout());
        if limit(other) > limit(self) {
            self.call_timeout = other.call_timeout;
        }
        self.untimed |= other.untimed;
    }
}
