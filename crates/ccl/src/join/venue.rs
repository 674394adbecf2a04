//! Where a job's ranks meet, and how one rank gets there and leaves.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, FailureListener, Result, Store};
use ccl_store::link::Backoff;
use ccl_store::{HashStore, PrefixStore, Secret, TcpStore, TcpStoreServer};

use super::beacon::Beacon;
use super::host::{Host, listen_address};
use super::id::USED_KEY;
use super::network::authority;
use super::{UniqueId, attempt, echo_key};
use crate::launch::is_echo;

/// How long rank 0 tries a store that is where its own should be, and how long it waits for the
/// others to hear that set-up has failed.
const BRIEFLY: Duration = Duration::from_secs(1);

/// Where the ranks meet.
pub(crate) enum Venue {
    /// A store that the caller has.
    Store(Arc<dyn Store>),
    /// The store of torchrun's agent, which has no secret and outlives a restart. The count of
    /// restarts is given only if all ranks have the same.
    Agent { addr: String, run: String, restart: Option<String> },
    /// The store of `ccl run`.
    Run { addr: String },
    /// The store of the id's maker.
    Id(UniqueId),
    /// An address, at which rank 0 hosts the store unless one is there.
    Tcp { host: String, port: u16 },
    /// A store of rank 0, on this host, which its [`Beacon`] points to.
    Local { job: String },
}

/// A rank's use of a venue, which lasts as long as the communicators that came of it.
pub(crate) struct Stay {
    pub store: Arc<dyn Store>,
    pub connection: Option<Arc<TcpStore>>,
    /// The secret of the links between ranks.
    pub secret: Option<Secret>,
    host: Option<Arc<Host>>,
    /// Set on leaving, if this rank failed only because another did.
    echo_key: Option<String>,
    failure: OnceLock<Error>,
}

impl Venue {
    /// For a job of one rank.
    pub fn alone() -> Self {
        Self::Store(Arc::new(HashStore::new()))
    }

    /// Reaches the store, to set up `name`. `has_begun` says whether rank 0 has begun this set-up in a store.
    pub fn enter(
        &self,
        name: &str,
        (rank, world_size): (usize, usize),
        secret: Option<Secret>,
        deadline: Instant,
        has_begun: impl Fn(&Arc<dyn Store>) -> Result<bool>,
    ) -> Result<Stay> {
        match self {
            Self::Store(store) => Ok(Stay::new(store.clone(), secret)),
            Self::Agent { addr, run, restart } => {
                let mut stay = Stay::connected(TcpStore::connect(addr, None, deadline)?, secret);
                let keys = PrefixStore::new(stay.store.clone(), format!("ccl/{run}/{name}"));
                let agree =
                    || attempt::agree(&keys, rank, world_size, deadline).map(|n| n.to_string());
                let prefix = format!("ccl/{run}/{}", restart.clone().map_or_else(agree, Ok)?);
                stay.store = Arc::new(PrefixStore::new(stay.store.clone(), prefix));
                Ok(stay)
            }
            Self::Run { addr } => {
                let store = TcpStore::connect(addr, Secret::from_env()?.as_ref(), deadline)?;
                let mut stay = Stay::connected(store, secret);
                stay.echo_key = Some(echo_key(rank));
                Ok(stay)
            }
            Self::Id(id) => match Host::find(&id.name()) {
                Some(host) => Ok(Stay::hosted(host, Some(id.secret()?))),
                None => Ok(Stay::connected(id.dial(deadline)?, Some(id.secret()?))),
            },
            Self::Tcp { host, port } => {
                let key = authority(host, *port);
                let start = || {
                    let addr = listen_address(host, *port, deadline)?;
                    let bind = || Ok(Host::new(TcpStoreServer::bind(addr, secret.clone())?, None));
                    Ok(Stay::hosted(Host::find_or_start(&key, bind)?, secret.clone()))
                };
                let dial = |deadline| {
                    let store = TcpStore::connect(&key, secret.as_ref(), deadline)?;
                    Ok(Stay::reached(&key, store, secret.clone()))
                };
                meet(rank, deadline, start, dial, has_begun)
            }
            Self::Local { job } => {
                let start = || {
                    let host = Host::find_or_start(job, || {
                        let (id, server) = UniqueId::serve(Ipv4Addr::LOCALHOST.into())?;
                        Ok(Host::new(server, Some(Beacon::start(job, id)?)))
                    })?;
                    Ok(Stay::hosted(host, Some(Beacon::ask(job)?.secret()?)))
                };
                let dial = |_| {
                    // One attempt, since the next store of this job will have another port.
                    let id = Beacon::ask(job)?;
                    Ok(Stay::reached(job, id.dial(Instant::now())?, Some(id.secret()?)))
                };
                meet(rank, deadline, start, dial, has_begun)
            }
        }
    }

    /// Tells whoever hosts the store how set-up has ended for this rank.
    pub fn conclude(&self, stay: &Stay, rank: usize, world_size: usize, succeeded: bool) {
        let deadline = Instant::now() + BRIEFLY;
        // Nobody is left to tell if the store is gone.
        let _ = match (self, succeeded, &stay.host, &stay.connection) {
            (Self::Id(_), true, ..) if rank == 0 => stay.store.set(USED_KEY, b"", deadline),
            (Self::Store(_) | Self::Agent { .. } | Self::Run { .. }, ..) => Ok(()),
            // Those that have yet to connect would otherwise wait for a store that has come and gone.
            (_, false, Some(host), _) => host.server.wait_for_workers(world_size - 1, deadline),
            (_, false, _, Some(connection)) => connection.join(deadline),
            _ => Ok(()),
        };
    }
}

/// Rank 0 starts the store, and the others come to it.
fn meet(
    rank: usize,
    deadline: Instant,
    start: impl FnOnce() -> Result<Stay>,
    dial: impl Fn(Instant) -> Result<Stay>,
    has_begun: impl Fn(&Arc<dyn Store>) -> Result<bool>,
) -> Result<Stay> {
    if rank == 0 {
        // What is in the way may be `ccl store`, PyTorch's store, or that of a second rank 0.
        return start().or_else(|error| {
            let visit = dial(deadline.min(Instant::now() + BRIEFLY));
            visit.map_err(|other| if is_transient(&other) { error } else { other.context(error) })
        });
    }
    // The store that answers may be that of an earlier communicator, which rank 0 is about to
    // close. It lingers for its clients, so a rank stays only once rank 0 is there too.
    let mut backoff = Backoff::up_to(Duration::from_millis(50));
    loop {
        let last = match dial(deadline).and_then(|stay| Ok((has_begun(&stay.store)?, stay))) {
            Ok((true, stay)) => return Ok(stay),
            Ok((false, _)) => Error::other("it has not come to the store"),
            Err(error) if is_transient(&error) => error,
            Err(error) => return Err(error),
        };
        if !backoff.sleep(deadline) {
            let message = format!("set-up timed out waiting for rank 0: {last}");
            return Err(Error::new(ErrorKind::Timeout, message).with_ranks([0]));
        }
    }
}

fn is_transient(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout)
}

impl Stay {
    fn new(store: Arc<dyn Store>, secret: Option<Secret>) -> Self {
        let failure = OnceLock::new();
        Self { store, connection: None, secret, host: None, echo_key: None, failure }
    }

    fn connected(store: TcpStore, secret: Option<Secret>) -> Self {
        let store = Arc::new(store);
        let mut stay = Self::new(store.clone(), secret);
        stay.connection = Some(store);
        stay
    }

    fn hosted(host: Arc<Host>, secret: Option<Secret>) -> Self {
        let mut stay = Self::new(host.server.store(), secret);
        stay.host = Some(host);
        stay
    }

    /// A rank in the host's own process keeps no connection, which the host would linger for.
    fn reached(name: &str, store: TcpStore, secret: Option<Secret>) -> Self {
        match Host::find(name) {
            Some(host) => Self::hosted(host, secret),
            None => Self::connected(store, secret),
        }
    }
}

impl FailureListener for Stay {
    fn on_failure(&self, error: &Error) {
        let _ = self.failure.set(error.clone());
        if let Some(host) = &self.host {
            // Read only by the host's `drop`, which the `Arc` orders after this.
            host.failed.store(true, Ordering::Relaxed);
        }
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        if let (Some(key), true) = (&self.echo_key, self.failure.get().is_some_and(is_echo)) {
            let _ = self.store.set(key, b"", Instant::now());
        }
    }
}
