//! Where a job's ranks meet, and how one rank gets there and leaves.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, FailureListener, Overtime, Result, Store};
use ccl_store::link::Backoff;
use ccl_store::{HashStore, PrefixStore, Secret, TcpStore, TcpStoreServer};

use super::beacon::Beacon;
use super::host::{Host, Site, dial_address};
use super::id::USED_KEY;
use super::network::authority;
use super::{UniqueId, attempt, echo_key};
use crate::launch::is_echo;

/// How long rank 0 tries a store that is where its own should be.
const BRIEFLY: Duration = Duration::from_secs(1);
/// How long a rank that has already failed waits for the others, in order to tell them.
pub(crate) const BAD_NEWS: Duration = Duration::from_secs(10);

/// Says whose a store at an address is: a rank's, or else one that outlives the jobs in it.
const OWNER_KEY: &str = "ccl/owner";
const A_RANK: &[u8] = b"a rank";
const NO_RANK: &[u8] = b"no rank";
/// How many ranks know that set-up has failed, and the key that is set once all do.
const TOLD_KEY: &str = "ccl/told";
const ALL_TOLD_KEY: &str = "ccl/told/all";

/// Where the ranks meet.
pub(crate) enum Venue {
    /// A store that the caller has.
    Store(Arc<dyn Store>),
    /// The store of torchrun's agent, which has no secret.
    Agent { addr: String, run: String },
    /// The store of `ccl run`.
    Run { addr: String },
    /// The store of the id's maker.
    Id(UniqueId),
    /// An address, at which rank 0 hosts the store unless one is there.
    /// `job` is the launcher's id for the job, or empty.
    Tcp { host: String, port: u16, job: String },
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
    /// Where the attempt was named, and its number, in a store that outlives set-ups.
    attempt: Option<(PrefixStore, u64)>,
    /// The store of `ccl run` and this rank, to say on leaving if it failed only because another did.
    launcher: Option<(Arc<dyn Store>, usize)>,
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
        // A store that outlives a set-up may hold the keys of one that failed.
        let afresh = |mut stay: Stay| {
            let keys = PrefixStore::new(stay.store.clone(), format!("ccl/attempts/{name}"));
            let attempt = attempt::agree(&keys, rank, world_size, deadline)?;
            stay.attempt = Some((keys, attempt));
            Ok(stay.under(&attempt.to_string()))
        };
        // Until rank 0 has begun, a store that goes may only have been an earlier communicator's.
        let if_begun = |stay: Stay| {
            let stay = has_begun(&stay.store)?.then_some(stay);
            stay.iter().flat_map(|stay| &stay.connection).for_each(|store| store.set_host(0));
            Ok(stay)
        };
        match self {
            Self::Store(store) => afresh(Stay::new(store.clone(), secret)),
            Self::Agent { addr, run } => {
                afresh(Stay::connected(TcpStore::connect(addr, None, deadline)?, secret).under(run))
            }
            Self::Run { addr } => {
                let store = TcpStore::connect(addr, Secret::from_env()?.as_ref(), deadline)?;
                let mut stay = Stay::connected(store, secret);
                stay.launcher = Some((stay.store.clone(), rank));
                afresh(stay)
            }
            Self::Id(id) => match Host::find(&id.name()) {
                Some(host) => Ok(Stay::hosted(host, Some(id.secret()?))),
                None => Ok(Stay::connected(id.dial(deadline)?, Some(id.secret()?))),
            },
            Self::Tcp { host, port, job } if rank == 0 => {
                let stay = host_or_visit(host, *port, secret, deadline)?.under(job);
                if stay.host.is_some() { Ok(stay) } else { afresh(stay) }
            }
            Self::Tcp { host, port, job } => {
                let (key, addr) = (authority(host, *port), dial_address(host, *port, deadline));
                follow(deadline, || {
                    let store = TcpStore::connect(&addr, secret.as_ref(), deadline)?;
                    if !store.check(&[OWNER_KEY], deadline)? {
                        return Ok(None);
                    }
                    let is_hosted = store.get(OWNER_KEY, deadline)? == A_RANK;
                    let stay = Stay::reached(&key, store, secret.clone()).under(job);
                    if is_hosted { if_begun(stay) } else { afresh(stay).map(Some) }
                })
            }
            Self::Local { job } => {
                let start = || {
                    let host = Host::find_or_start(job, || {
                        let (id, server) = UniqueId::serve(Ipv4Addr::LOCALHOST.into())?;
                        Ok(Host::new(server, Some(Beacon::start(job, id)?)))
                    })?;
                    Ok(Stay::hosted(host, Some(Beacon::ask(job)?.secret()?)))
                };
                let dial = || {
                    // One attempt, since the next store of this job will have another port.
                    let id = Beacon::ask(job)?;
                    Ok(Stay::reached(job, id.dial(Instant::now())?, Some(id.secret()?)))
                };
                match rank {
                    // What is in the way is a second rank 0 of this job, and set-up will say so.
                    0 => start().or_else(|error: Error| dial().map_err(|_: Error| error)),
                    _ => follow(deadline, || if_begun(dial()?)),
                }
            }
        }
    }

    /// Tells whoever hosts the store how set-up has ended for this rank.
    pub fn conclude(&self, stay: &Stay, rank: usize, world_size: usize, failure: Option<&Error>) {
        // Nobody is left to tell if the store is gone.
        let _ = match (self, failure) {
            (Self::Id(_), None) if rank == 0 => stay.store.set(USED_KEY, b"", Instant::now()),
            (Self::Store(_) | Self::Agent { .. } | Self::Run { .. }, _) | (_, None) => Ok(()),
            // Ranks that are lost, or were waited for in vain, are not about to come, and a rank
            // that aborts does not want to wait.
            (_, Some(error)) if is_transient(error) || error.kind() == ErrorKind::Aborted => {
                stay.see_off(world_size, BRIEFLY)
            }
            (_, Some(_)) => stay.see_off(world_size, BAD_NEWS),
        };
    }
}

/// Rank 0 hosts the store at an address, unless one such as `ccl store` or PyTorch's is there.
fn host_or_visit(host: &str, port: u16, secret: Option<Secret>, deadline: Instant) -> Result<Stay> {
    let key = authority(host, port);
    if let Some(host) = Host::find(&key) {
        return Ok(Stay::hosted(host, secret));
    }
    let own = |store: &dyn Store, owner| {
        if store.compare_set(OWNER_KEY, b"", owner, deadline)? != owner {
            return Err(Error::invalid("another rank 0 is there; give each job its own port"));
        }
        Ok(())
    };
    let addr = dial_address(host, port, deadline);
    let visit = |by| {
        let store = TcpStore::connect(&addr, secret.as_ref(), by)?;
        own(&store, NO_RANK).map(|()| Stay::connected(store, secret.clone()))
    };
    let site = Site::of(host, port, deadline)?;
    let is_elsewhere = matches!(site, Site::Elsewhere);
    if is_elsewhere {
        match visit(Instant::now()) {
            Err(error) if is_transient(&error) => {}
            settled => return settled,
        }
    }
    let start = || {
        let server = TcpStoreServer::bind(site.listen_address(host, port)?, secret.as_ref())?;
        own(&*server.store(), A_RANK).map(|()| Host::new(server, None))
    };
    match Host::find_or_start(&key, start) {
        Ok(host) => Ok(Stay::hosted(host, secret.clone())),
        Err(error) if is_elsewhere => visit(deadline).map_err(|other| other.context(error)),
        Err(error) => visit(deadline.min(Instant::now() + BRIEFLY))
            .map_err(|other| if is_transient(&other) { error } else { other.context(error) }),
    }
}

/// Comes to the store until `arrive` finds rank 0 there too. The store that answers may be that of
/// an earlier communicator, which lingers for its clients, so a rank does not stay in it to wait.
fn follow(deadline: Instant, arrive: impl Fn() -> Result<Option<Stay>>) -> Result<Stay> {
    let mut backoff = Backoff::up_to(Duration::from_millis(50));
    let mut overtime = Overtime::after(deadline);
    loop {
        let last = match arrive() {
            Ok(Some(stay)) => return Ok(stay),
            Ok(None) => Error::other("it has not come to the store"),
            Err(error) if is_transient(&error) && error.rank().is_none() => error,
            Err(error) => return Err(error),
        };
        let Some(end) = overtime.until() else {
            let message = format!("set-up timed out waiting for rank 0: {last}");
            return Err(Error::new(ErrorKind::Timeout, message).with_ranks([0]));
        };
        backoff.sleep(end);
    }
}

fn is_transient(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout)
}

impl Stay {
    fn new(store: Arc<dyn Store>, secret: Option<Secret>) -> Self {
        let failure = OnceLock::new();
        Self { store, connection: None, secret, host: None, attempt: None, launcher: None, failure }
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

    /// The cause of a set-up's `error`, if it timed out while the attempt was still being named.
    pub fn explain(&self, error: Error, world_size: usize) -> Error {
        let attempt = self.attempt.as_ref().filter(|_| error.kind() == ErrorKind::Timeout);
        let holdup = attempt.and_then(|(keys, it)| attempt::holdup(keys, *it, world_size).ok()?);
        holdup.unwrap_or(error)
    }

    /// Keeps its keys apart from those under any other `prefix`.
    fn under(mut self, prefix: &str) -> Self {
        self.store = Arc::new(PrefixStore::new(self.store.clone(), format!("ccl/{prefix}")));
        self
    }

    /// Counts this rank among those that know of a failed set-up. A host waits for the rest, who
    /// would otherwise wait for a store that has come and gone.
    fn see_off(&self, world_size: usize, patience: Duration) -> Result<()> {
        let deadline = Instant::now() + patience;
        if self.store.add(TOLD_KEY, 1, deadline)? >= world_size as i64 {
            self.store.set(ALL_TOLD_KEY, b"", deadline)?;
        }
        self.host.as_ref().map_or(Ok(()), |_| self.store.wait(&[ALL_TOLD_KEY], deadline))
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
        // A rank that is leaving may still hear of the failure that its leaving has caused.
        let is_named = self.launcher.as_ref().is_some_and(|(_, it)| error.job_ranks().contains(it));
        if !(is_echo(error) && is_named) {
            let _ = self.failure.set(error.clone());
        }
        if let Some(host) = &self.host {
            // Read only by the host's `drop`, which the `Arc` orders after this.
            host.failed.store(true, Ordering::Relaxed);
        }
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        if let (Some((store, rank)), true) =
            (self.launcher.take(), self.failure.get().is_some_and(is_echo))
        {
            let _ = store.set(&echo_key(rank), b"", Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use ccl_core::Absence;

    use super::*;

    /// Whether `rank` of the job tells its launcher that it only echoed these failures.
    fn says_echo(rank: usize, failures: &[Error]) -> bool {
        let store: Arc<dyn Store> = Arc::new(HashStore::new());
        let mut stay = Stay::new(store.clone(), None);
        stay.launcher = Some((store.clone(), rank));
        failures.iter().for_each(|failure| stay.on_failure(failure));
        drop(stay);
        store.check(&[&echo_key(rank)], Instant::now()).unwrap()
    }

    #[test]
    fn a_rank_is_no_echo_of_its_own_leaving() {
        // In a communicator of the job's ranks 1 and 2.
        let left = |rank| Absence::Left.error("barrier", &[rank]).numbered_for(Some(&[1, 2]));
        assert!(says_echo(1, &[left(1)]));
        assert!(!says_echo(2, &[left(1)]));
        assert!(says_echo(2, &[left(1), left(0)]));
    }
}
