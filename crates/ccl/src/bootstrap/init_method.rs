//! The ways in which a rank reaches its job's store.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, ExtendedDeadline, Health, Rendezvous, Result, Store, ensure};
use ccl_net::Backoff;
use ccl_store::{PrefixStore, Secret, TcpStore, TcpStoreServer};

use super::hosted_store::{HostedStore, StoreAddress, StoreLocation};
use super::id::USED_KEY;
use super::local_id::LocalIdServer;
use super::store_session::StoreSession;
use super::{UniqueId, attempt};
use crate::comm::{claim_key, first_prefix};
use crate::config::network::NetConfig;

/// Rank 0 tries for this long to reach a store that occupies the address of its own.
const EXISTING_STORE_TIMEOUT: Duration = Duration::from_secs(1);
/// A rank that has already failed waits this long for the other ranks, in order to tell them.
pub(super) const FAILURE_REPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// The rank waits only this long if the other ranks are unlikely to come.
const SHORT_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// This key says who owns a store at an address: a rank, or else something that outlives its jobs.
const OWNER_KEY: &str = "ccl/owner";
const A_RANK: &[u8] = b"a rank";
const NO_RANK: &[u8] = b"no rank";

/// How the ranks reach the store through which they meet.
pub(super) enum InitMethod {
    /// The caller provides the store.
    Store(Arc<dyn Store>),
    /// torchrun's agent hosts the store, which has no secret.
    Agent { addr: String, run: String },
    /// `ccl run` hosts the store.
    Run { addr: String },
    /// The process that made the id hosts the store.
    Id(UniqueId),
    /// The store is at an address, where rank 0 hosts it unless one is already there. `job` is the
    /// launcher's id for the job, or empty.
    Tcp { address: StoreAddress, job: String },
    /// Rank 0 hosts the store on this host, and its [`LocalIdServer`] says where.
    Local { job: String },
}

/// A rank that is about to join its job.
pub(super) struct JoinRequest<'a> {
    pub method: InitMethod,
    /// The name of the communicator that is to be set up.
    pub name: &'a str,
    pub rank: usize,
    pub world_size: usize,
    pub secret: Option<&'a Secret>,
    /// A bad variable is an error here only if this rank has to listen by it.
    pub net: &'a Result<NetConfig>,
    pub deadline: Instant,
}

impl JoinRequest<'_> {
    /// Reaches the store. `health` is the job's.
    pub fn open_store(&self, health: &Arc<Health>) -> Result<StoreSession> {
        let Self { name, rank, world_size, secret, net, deadline, .. } = *self;
        // A store that outlives a set-up may hold the keys of one that failed.
        let new_attempt = |mut session: StoreSession| {
            let keys = PrefixStore::new(session.store.clone(), format!("ccl/attempts/{name}"));
            let attempt = attempt::agree(&keys, rank, world_size, deadline)?;
            session.attempt = Some((keys, attempt));
            Ok(session.with_prefix(&attempt.to_string()))
        };
        // Until rank 0 has begun, a store that closes may only have been an earlier communicator's.
        let if_begun = |session: StoreSession| {
            let store = Arc::new(PrefixStore::new(session.store.clone(), first_prefix(name)));
            // A reported failure ends the wait too, and set-up then finds that failure again.
            let rendezvous = Rendezvous::new(store.clone(), health.clone(), rank, world_size);
            let failed = rendezvous.check().is_err();
            if !store.check(&[&claim_key(0)], deadline)? && !failed {
                return Ok(None);
            }
            if let Some(connection) = &session.connection {
                connection.set_host(0);
            }
            Ok(Some(session))
        };
        match &self.method {
            InitMethod::Store(store) => new_attempt(StoreSession::new(store.clone())),
            InitMethod::Agent { addr, run } => {
                let store = TcpStore::connect(addr, None, deadline)?;
                new_attempt(StoreSession::connected(store).with_prefix(run))
            }
            InitMethod::Run { addr } => {
                let store = TcpStore::connect(addr, Secret::from_env()?.as_ref(), deadline)?;
                let mut session = StoreSession::connected(store);
                session.launcher = Some((session.store.clone(), rank));
                new_attempt(session)
            }
            InitMethod::Id(id) => match HostedStore::find(&id.name()) {
                Some(host) => StoreSession::hosted(host).with_secret_of(id),
                None => StoreSession::connected(id.connect(deadline)?).with_secret_of(id),
            },
            InitMethod::Tcp { address, job } if rank == 0 => {
                let session = host_or_connect(address, self)?.with_prefix(job);
                if session.host.is_some() { Ok(session) } else { new_attempt(session) }
            }
            InitMethod::Tcp { address, job } => {
                let (key, addr) = (address.authority(), address.to_connect(net, deadline));
                wait_for_rank_zero(deadline, || {
                    let store = TcpStore::connect(&addr, secret, deadline)?;
                    if !store.check(&[OWNER_KEY], deadline)? {
                        return Ok(None);
                    }
                    let is_hosted = store.get(OWNER_KEY, deadline)? == A_RANK;
                    let session = StoreSession::hosted_or_connected(&key, store).with_prefix(job);
                    if is_hosted { if_begun(session) } else { new_attempt(session).map(Some) }
                })
            }
            InitMethod::Local { job } => {
                let start = || {
                    let host = HostedStore::find_or_start(job, || {
                        let (id, server) = UniqueId::serve(Ipv4Addr::LOCALHOST.into())?;
                        Ok(HostedStore::new(server, Some(LocalIdServer::start(job, id)?)))
                    })?;
                    StoreSession::hosted(host).with_secret_of(&LocalIdServer::fetch(job)?)
                };
                let connect = || {
                    // There is one try, since the next store of this job will have another port.
                    let id = LocalIdServer::fetch(job)?;
                    let store = id.connect(Instant::now())?;
                    StoreSession::hosted_or_connected(job, store).with_secret_of(&id)
                };
                match rank {
                    // If the socket is taken, this job has a second rank 0, and set-up will say so.
                    0 => start().or_else(|error: Error| connect().map_err(|_: Error| error)),
                    _ => wait_for_rank_zero(deadline, || if_begun(connect()?)),
                }
            }
        }
    }

    /// Tells whoever hosts the store how set-up has ended for this rank.
    pub fn report_outcome(&self, session: &StoreSession, failure: Option<&Error>) -> Result<()> {
        use InitMethod::{Id, Local, Tcp};
        match (&self.method, failure) {
            (Id(_), None) if self.rank == 0 => session.store.set(USED_KEY, b"", Instant::now()),
            (Id(_) | Tcp { .. } | Local { .. }, Some(error)) => {
                // Ranks that are lost or have timed out are not about to come, and a rank that
                // aborts does not want to wait.
                let is_short = is_transient(error) || error.kind() == ErrorKind::Aborted;
                let timeout = if is_short { SHORT_REPORT_TIMEOUT } else { FAILURE_REPORT_TIMEOUT };
                session.acknowledge_failure(self.world_size, timeout)
            }
            _ => Ok(()),
        }
    }
}

/// Rank 0 hosts the store at an address, unless one such as `ccl store` or PyTorch's is there.
fn host_or_connect(address: &StoreAddress, request: &JoinRequest<'_>) -> Result<StoreSession> {
    let JoinRequest { secret, net, deadline, .. } = *request;
    let key = address.authority();
    if let Some(host) = HostedStore::find(&key) {
        return Ok(StoreSession::hosted(host));
    }
    let own = |store: &dyn Store, owner| {
        let is_ours = store.compare_set(OWNER_KEY, b"", owner, deadline)? == owner;
        ensure!(is_ours, "another rank 0 is there; give each job its own port");
        Result::<()>::Ok(())
    };
    let addr = address.to_connect(net, deadline);
    let connect = |deadline| {
        let store = TcpStore::connect(&addr, secret, deadline)?;
        own(&store, NO_RANK).map(|()| StoreSession::connected(store))
    };
    let location = address.locate(deadline)?;
    let is_elsewhere = location == StoreLocation::Elsewhere;
    if is_elsewhere {
        match connect(Instant::now()) {
            Err(error) if is_transient(&error) => {}
            result => return result,
        }
    }
    let start = || {
        let server = TcpStoreServer::bind(address.to_listen(location, net)?, secret)?;
        own(&*server.store(), A_RANK).map(|()| HostedStore::new(server, None))
    };
    match HostedStore::find_or_start(&key, start) {
        Ok(host) => Ok(StoreSession::hosted(host)),
        Err(error) if is_elsewhere => connect(deadline).map_err(|other| other.context(error)),
        Err(error) => connect(deadline.min(Instant::now() + EXISTING_STORE_TIMEOUT))
            .map_err(|other| if is_transient(&other) { error } else { other.context(error) }),
    }
}

/// Reconnects to the store until `arrive` finds rank 0 there too.
///
/// The store that answers may be an earlier communicator's, which lingers while it has clients, so
/// a rank does not stay connected to wait.
fn wait_for_rank_zero(
    deadline: Instant,
    arrive: impl Fn() -> Result<Option<StoreSession>>,
) -> Result<StoreSession> {
    let mut backoff = Backoff::up_to(Duration::from_millis(50));
    let mut extended_deadline = ExtendedDeadline::after(deadline);
    loop {
        let last = match arrive() {
            Ok(Some(session)) => return Ok(session),
            Ok(None) => Error::other("it has not come to the store"),
            Err(error) if is_transient(&error) && error.rank().is_none() => error,
            Err(error) => return Err(error),
        };
        let Some(end) = extended_deadline.until() else {
            let message = format!("set-up timed out waiting for rank 0: {last}");
            return Err(Error::new(ErrorKind::Timeout, message).with_ranks([0]));
        };
        backoff.sleep(end);
    }
}

fn is_transient(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout)
}
