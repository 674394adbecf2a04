//! The stores that this process hosts: where they listen, and for how long.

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
static HOSTED_STORES: Mutex<Vec<(u32, String, Weak<HostedStore>)>> = Mutex::new(Vec::new());

/// A store's server, which lives as long as the communicators that were set up through it.
pub(super) struct HostedStore {
    /// This tells ranks on this host where the server is, if they have no address.
    pub _id_server: Option<LocalIdServer>,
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
        find(&lock(&HOSTED_STORES), name)
    }

    /// Returns the store called `name`, which `start` makes if this process has none.
    pub fn find_or_start(name: &str, start: impl FnOnce() -> Result<Self>) -> Result<Arc<Self>> {
        let mut hosts = lock(&HOSTED_STORES);
        if let Some(host) = find(&hosts, name) {
            return Ok(host);
        }
        let host = Arc::new(start()?);
        hosts.retain(|(.., host)| host.strong_count() > 0);
        hosts.push((std::process::id(), name.to_owned(), Arc::downgrade(&host)));
        Ok(host)
    }
}

impl Drop for HostedStore {
    fn drop(&mut self) {
        let failed = self.failed.load(Ordering::Relaxed) || std::thread::panicking();
        self.server
            .linger(Instant::now() + if failed { FAILED_LINGER_TIMEOUT } else { LINGER_TIMEOUT });
    }
}

/// What the address of a store means on this host.
pub(super) enum StoreLocation {
    /// The address is one of this host's own.
    Here(SocketAddr),
    /// The address is this host's name, and resolves here to loopback, as with Debian's 127.0.1.1.
    /// What it resolves to on other hosts is unknown.
    OwnName,
    /// The address is another host's, unless it is forwarded to this host.
    Elsewhere,
}

impl StoreLocation {
    /// Resolves `host`, and retries a name that does not resolve until the deadline.
    pub fn of(host: &str, port: u16, deadline: Instant) -> Result<Self> {
        let addrs = look_up(host, port, deadline)?;
        let local = addrs.iter().map(SocketAddr::ip).filter(|&ip| is_local(ip));
        let means_loopback = parse_ip(host).is_some() || host.to_lowercase().contains("localhost");
        Ok(match local.min_by_key(IpAddr::is_loopback) {
            Some(ip) if ip.is_loopback() && !means_loopback => Self::OwnName,
            Some(ip) => Self::Here(SocketAddr::new(ip, port)),
            None => Self::Elsewhere,
        })
    }

    /// Returns where to listen in order to be reached at `host` and `port`.
    pub fn listen_address(
        &self,
        host: &str,
        port: u16,
        net: &Result<NetConfig>,
    ) -> Result<SocketAddr> {
        let ip = match self {
            Self::Here(addr) => return Ok(*addr),
            Self::OwnName => net.clone()?.listen.unwrap_or_else(any_address),
            Self::Elsewhere => net.clone()?.listen.ok_or_else(|| {
                Error::invalid(format!(
                    "{host} is not an address of this host, which is to serve the store; if it is \
                     forwarded here, set CCL_SOCKET_IFNAME to the interface that receives it"
                ))
            })?,
        };
        Ok(SocketAddr::new(ip, port))
    }
}

/// Returns where to listen in order to be reached at `host` and `port`. A name that does not
/// resolve is retried until the deadline.
pub fn listen_address(host: &str, port: u16, deadline: Instant) -> Result<SocketAddr> {
    StoreLocation::of(host, port, deadline)?.listen_address(host, port, &NetConfig::from_env())
}

/// Returns where this host finds the store that listens at the [`listen_address`] of `host` and
/// `port`.
pub(super) fn connect_address(
    host: &str,
    port: u16,
    net: &Result<NetConfig>,
    deadline: Instant,
) -> String {
    let interface = net.as_ref().ok().and_then(|net| net.listen);
    match interface
        .filter(|_| matches!(StoreLocation::of(host, port, deadline), Ok(StoreLocation::OwnName)))
    {
        Some(ip) => SocketAddr::new(ip, port).to_string(),
        None => authority(host, port),
    }
}

fn look_up(host: &str, port: u16, deadline: Instant) -> Result<Vec<SocketAddr>> {
    let mut backoff = Backoff::up_to(Duration::from_millis(250));
    loop {
        match resolve(&authority(host, port), deadline) {
            Ok(addrs) => return Ok(addrs),
            Err(_) if backoff.sleep(deadline) => {}
            Err(error) => {
                let message = format!("timed out looking up {host:?}: {error}");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
        }
    }
}

/// Returns the wildcard address. On Linux the IPv6 wildcard accepts IPv4 too.
fn any_address() -> IpAddr {
    let any = Ipv6Addr::UNSPECIFIED.into();
    if is_local(any) { any } else { Ipv4Addr::UNSPECIFIED.into() }
}

fn find(hosts: &[(u32, String, Weak<HostedStore>)], name: &str) -> Option<Arc<HostedStore>> {
    let own = hosts.iter().filter(|(process, ..)| *process == std::process::id());
    own.filter(|(_, known, _)| known == name).find_map(|(.., host)| host.upgrade())
}
