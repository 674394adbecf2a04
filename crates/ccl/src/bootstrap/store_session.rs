//! A rank's use of its job's store, from set-up until the rank's last communicator is dropped.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, FailureListener, Result, Store};
use ccl_store::{PrefixStore, Secret, TcpStore};

use super::hosted_store::HostedStore;
use super::{UniqueId, attempt};

/// This key counts the ranks that know that set-up has failed.
const NOTIFIED_KEY: &str = "ccl/told";
/// This key is set once all ranks know.
const ALL_NOTIFIED_KEY: &str = "ccl/told/all";

/// Returns whether `error` is *secondary*: it only reports that another rank has failed or gone.
pub(crate) fn is_secondary(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::PeerLeft | ErrorKind::PeerLost)
}

/// Returns the key by which `rank` tells `ccl run` that its failure is secondary.
pub fn secondary_key(rank: usize) -> String {
    format!("run/echo/{rank}")
}

/// A rank's use of its job's store, which lasts as long as the communicators that were set up
/// through that store.
pub(super) struct StoreSession {
    pub store: Arc<dyn Store>,
    /// The connection to the store, if the store is in another process.
    pub connection: Option<Arc<TcpStore>>,
    /// The secret of the ranks' id, if they have one, which replaces the program's.
    pub secret: Option<Secret>,
    /// The store's server, if this process hosts it.
    pub host: Option<Arc<HostedStore>>,
    /// The keys through which the attempt was agreed, and its number, in a store that outlives
    /// set-ups.
    pub attempt: Option<(PrefixStore, u64)>,
    /// The store of `ccl run` and this rank. On leaving, the rank says there if its failure was
    /// secondary.
    pub launcher: Option<(Arc<dyn Store>, usize)>,
    /// The first failure of any of the rank's communicators.
    failure: OnceLock<Error>,
}

impl StoreSession {
    pub fn new(store: Arc<dyn Store>) -> Self {
        let (connection, secret, host, attempt, launcher, failure) = Default::default();
        Self { store, connection, secret, host, attempt, launcher, failure }
    }

    pub fn connected(store: TcpStore) -> Self {
        let store = Arc::new(store);
        let mut session = Self::new(store.clone());
        session.connection = Some(store);
        session
    }

    pub fn hosted(host: Arc<HostedStore>) -> Self {
        let mut session = Self::new(host.server.store());
        session.host = Some(host);
        session
    }

    /// Uses the store directly if this process hosts it, since the server would linger for a
    /// connection.
    pub fn hosted_or_connected(name: &str, store: TcpStore) -> Self {
        HostedStore::find(name).map_or_else(|| Self::connected(store), Self::hosted)
    }

    pub fn with_secret_of(mut self, id: &UniqueId) -> Result<Self> {
        self.secret = Some(id.secret()?);
        Ok(self)
    }

    /// Returns the real cause of a set-up's `error`, if it timed out while the attempt was still
    /// being agreed.
    pub fn explain_timeout(&self, error: Error, world_size: usize) -> Error {
        let attempt = self.attempt.as_ref().filter(|_| error.kind() == ErrorKind::Timeout);
        let cause =
            attempt.and_then(|(keys, it)| attempt::late_ranks_error(keys, *it, world_size).ok()?);
        cause.unwrap_or(error)
    }

    /// Keeps this session's keys apart from the keys under any other `prefix`.
    pub fn with_prefix(mut self, prefix: &str) -> Self {
        self.store = Arc::new(PrefixStore::new(self.store.clone(), format!("ccl/{prefix}")));
        self
    }

    /// Counts this rank among the ranks that know of a failed set-up. A rank that hosts the store
    /// waits for the rest, which would otherwise wait for a store that has come and gone.
    pub fn acknowledge_failure(&self, world_size: usize, timeout: Duration) -> Result<()> {
        let deadline = Instant::now() + timeout;
        if self.store.add(NOTIFIED_KEY, 1, deadline)? >= world_size as i64 {
            self.store.set(ALL_NOTIFIED_KEY, b"", deadline)?;
        }
        self.host.as_ref().map_or(Ok(()), |_| self.store.wait(&[ALL_NOTIFIED_KEY], deadline))
    }
}

impl FailureListener for StoreSession {
    fn on_failure(&self, error: &Error) {
        // A rank that is leaving may still hear of the failure that its leaving has caused.
        let is_named = self.launcher.as_ref().is_some_and(|(_, it)| error.job_ranks().contains(it));
        if !(is_secondary(error) && is_named) {
            let _ = self.failure.set(error.clone());
        }
        if let Some(host) = &self.host {
            // Only the store's `drop` reads the flag, and the `Arc` orders that after this write.
            host.failed.store(true, Ordering::Relaxed);
        }
    }
}

impl Drop for StoreSession {
    fn drop(&mut self) {
        if let (Some((store, rank)), true) =
            (self.launcher.take(), self.failure.get().is_some_and(is_secondary))
        {
            let _ = store.set(&secondary_key(rank), b"", Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use ccl_core::Absence;
    use ccl_store::HashStore;

    use super::*;

    /// Returns whether `rank` of the job tells its launcher that these failures were secondary.
    fn says_secondary(rank: usize, failures: &[Error]) -> bool {
        let store: Arc<dyn Store> = Arc::new(HashStore::new());
        let mut session = StoreSession::new(store.clone());
        session.launcher = Some((store.clone(), rank));
        failures.iter().for_each(|failure| session.on_failure(failure));
        drop(session);
        store.check(&[&secondary_key(rank)], Instant::now()).unwrap()
    }

    #[test]
    fn a_failure_caused_by_a_ranks_own_leaving_is_not_secondary() {
        // The error is that of a communicator of the job's ranks 1 and 2.
        let left = |rank| Absence::Left.error("barrier", &[rank]).numbered_for(Some(&[1, 2]));
        assert!(says_secondary(1, &[left(1)]));
        assert!(!says_secondary(2, &[left(1)]));
        assert!(says_secondary(2, &[left(1), left(0)]));
    }
}
