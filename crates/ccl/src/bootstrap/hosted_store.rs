//! The stores that this process hosts: where they listen, and for how long.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, Result};
use ccl_net::{Backoff, resolve};
use ccl_store::TcpStoreServer;

use super::local_id::LocalIdServer;
use crate::config::network::{NetConfig, authority, is_local, parse_ip};

/// A store whose owner is done keeps serving other ranks for this long: normally, and after a
/// failure.
const LINGER_TIMEOUT: Duration = Duration::from_secs(10);
const FAILED_LINGER_TIMEOUT: Duration = Duration::from_millis(250);

/// The stores of this process, by name. An address takes one listener, so the communicators that
/// use an address share its store. Each entry has the process's id, since a forked child inherits
/// the list but none of the servers.
static HOSTED_STORES: Mutex<BTreeMap<(u32, String), Weak<HostedStore>>> =
    Mutex::new(BTreeMap::new());

/// A store's server, which lives as long as the communicators that were set up through it.
pub(super) struct HostedStore {
    /// This tells ranks on this host where the server is, if they have no address.
    _id_server: Option<LocalIdServer>,
    pub server: TcpStoreServer,
    /// Whether a communicator has failed, which shortens the wait in `drop`.
    pub failed: AtomicBool,
}

impl HostedStore {
    pub fn new(server: TcpStoreServer, id_server: Option<LocalIdServer>) -> Self {
        Self { _id_server: id_server, server, failed: AtomicBool::new(false) }
    }

    /// Returns the store called `name`, if this process hosts it.
    pub fn find(name: &str) -> Option<Arc<Self>> {
        lock(&HOSTED_STORES).get(&(std::process::id(), name.to_owned()))?.upgrade()
    }

    /// Returns the store called `name`, which `start` makes if this process has none.
    pub fn find_or_start(name: &str, start: impl FnOnce() -> Result<Self>) -> Result<Arc<Self>> {
        let (mut hosts, key) = (lock(&HOSTED_STORES), (std::process::id(), name.to_owned()));
        if let Some(host) = hosts.get(&key).and_then(Weak::upgrade) {
            return Ok(host);
        }
        let host = Arc::new(start()?);
        hosts.retain(|_, host| host.strong_count() > 0);
        hosts.insert(key, Arc::downgrade(&host));
        Ok(host)
    }
}

impl Drop for HostedStore {
    fn drop(&mut self) {
        let failed = self.failed.load(Ordering::Relaxed) || std::thread::panicking();
        let timeout = if failed { FAILED_LINGER_TIMEOUT } else { LINGER_TIMEOUT };
        self.server.linger(Instant::now() + timeout);
    }
}

/// The host and port at which a job's ranks look for their store.
pub(super) struct StoreAddress {
    pub host: String,
    pub port: u16,
}

/// What the address of a store means on this host.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StoreLocation {
    /// The address is one of this host's own.
    Here(IpAddr),
    /// The address is this host's name, and resolves here to loopback, as with Debian's 127.0.1.1.
    /// What it resolves to on other hosts is unknown.
    OwnName,
    /// The address is another host's, unless it is forwarded to this host.
    Elsewhere,
}

impl StoreAddress {
    pub fn authority(&self) -> String {
        authority(&self.host, self.port)
    }

    /// Resolves the host, and retries a name that does not resolve until the deadline.
    pub fn locate(&self, deadline: Instant) -> Result<StoreLocation> {
        let (host, mut backoff) = (&self.host, Backoff::up_to(Duration::from_millis(250)));
        let mut addrs = resolve(&self.authority(), deadline);
        while addrs.is_err() && backoff.sleep(deadline) {
            addrs = resolve(&self.authority(), deadline);
        }
        let timed_out =
            |it| Error::new(ErrorKind::Timeout, format!("timed out looking up {host:?}: {it}"));
        let ips = addrs.map_err(timed_out)?.into_iter().map(|addr| addr.ip());
        let means_loopback = parse_ip(host).is_some() || host.to_lowercase().contains("localhost");
        Ok(match ips.filter(|&ip| is_local(ip)).min_by_key(IpAddr::is_loopback) {
            Some(ip) if ip.is_loopback() && !means_loopback => StoreLocation::OwnName,
            Some(ip) => StoreLocation::Here(ip),
            None => StoreLocation::Elsewhere,
        })
    }

    /// Returns where to listen in order to be reached at this address.
    pub fn to_listen(
        &self,
        location: StoreLocation,
        net: &Result<NetConfig>,
    ) -> Result<SocketAddr> {
        let Self { host, port } = self;
        let ip = match location {
            StoreLocation::Here(ip) => ip,
            StoreLocation::OwnName => net.clone()?.listen.unwrap_or_else(any_address),
            StoreLocation::Elsewhere => net.clone()?.listen.ok_or_else(|| {
                Error::invalid(format!(
                    "{host} is not an address of this host, which is to serve the store; if it is \
                     forwarded here, set CCL_SOCKET_IFNAME to the interface that receives it"
                ))
            })?,
        };
        Ok(SocketAddr::new(ip, *port))
    }

    /// Returns where this host finds the store that listens as [`to_listen`](Self::to_listen) says.
    pub fn to_connect(&self, net: &Result<NetConfig>, deadline: Instant) -> String {
        let interface = net.as_ref().ok().and_then(|net| net.listen);
        let own = interface.filter(|_| self.locate(deadline) == Ok(StoreLocation::OwnName));
        own.map_or_else(|| self.authority(), |ip| SocketAddr::new(ip, self.port).to_string())
    }
}

/// Returns where to listen in order to be reached at `host` and `port`. A name that does not
/// resolve is retried until the deadline.
pub fn listen_address(host: &str, port: u16, deadline: Instant) -> Result<SocketAddr> {
    let address = StoreAddress { host: host.to_owned(), port };
    address.to_listen(address.locate(deadline)?, &NetConfig::from_env())
}

/// Returns the wildcard address. On Linux the IPv6 wildcard accepts IPv4 too.
fn any_address() -> IpAddr {
    let any = Ipv6Addr::UNSPECIFIED.into();
    if is_local(any) { any } else { Ipv4Addr::UNSPECIFIED.into() }
}
