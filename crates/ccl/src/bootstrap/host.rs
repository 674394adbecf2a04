//! The stores that this process hosts: where they listen, and for how long.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, Result};
use ccl_store::TcpStoreServer;
use ccl_store::link::{Backoff, resolve};

use super::Wishes;
use super::beacon::Beacon;
use super::network::{authority, is_local, parse_ip};

/// How long a host that is done serves ranks that are not, and how long after a failure.
const LINGER: Duration = Duration::from_secs(10);
const LINGER_AFTER_FAILURE: Duration = Duration::from_millis(250);

/// An address takes one listener, so communicators of this process that meet there share it. Each
/// is listed with the process's id, since a forked child has the list but none of the servers.
static HOSTS: Mutex<Vec<(u32, String, Weak<Host>)>> = Mutex::new(Vec::new());

/// A store that lives as long as the communicators that met through it.
pub(super) struct Host {
    /// Tells ranks on this host where the server is, if they have no address.
    pub _beacon: Option<Beacon>,
    pub server: TcpStoreServer,
    pub failed: AtomicBool,
}

impl Host {
    pub fn new(server: TcpStoreServer, beacon: Option<Beacon>) -> Self {
        Self { _beacon: beacon, server, failed: AtomicBool::new(false) }
    }

    /// The host of the venue called `name`, if it is in this process.
    pub fn find(name: &str) -> Option<Arc<Self>> {
        find(&lock(&HOSTS), name)
    }

    /// As [`find`](Self::find), or else the one that `start` makes.
    pub fn find_or_start(name: &str, start: impl FnOnce() -> Result<Self>) -> Result<Arc<Self>> {
        let mut hosts = lock(&HOSTS);
        if let Some(host) = find(&hosts, name) {
            return Ok(host);
        }
        let host = Arc::new(start()?);
        hosts.retain(|(.., host)| host.strong_count() > 0);
        hosts.push((std::process::id(), name.to_owned(), Arc::downgrade(&host)));
        Ok(host)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let failed = self.failed.load(Ordering::Relaxed) || std::thread::panicking();
        self.server.linger(Instant::now() + if failed { LINGER_AFTER_FAILURE } else { LINGER });
    }
}

/// What an address of the store means on this host.
pub(super) enum Site {
    /// It is reached by listening there.
    Here(SocketAddr),
    /// A name for this host that here means loopback, as Debian's 127.0.1.1 does. What it means
    /// to the others is unknown.
    OwnName,
    /// Another host, unless it is forwarded to this one.
    Elsewhere,
}

impl Site {
    /// A name is tried until the deadline.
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

    /// Where to listen so as to be reached at `host` and `port`, which this is the site of.
    pub fn listen_address(&self, host: &str, port: u16) -> Result<SocketAddr> {
        let ip = match self {
            Self::Here(addr) => return Ok(*addr),
            Self::OwnName => Wishes::from_env()?.listen.unwrap_or_else(any_address),
            Self::Elsewhere => Wishes::from_env()?.listen.ok_or_else(|| {
                Error::invalid(format!(
                    "{host} is not an address of this host, which is to serve the store; if it is \
                     forwarded here, set CCL_SOCKET_IFNAME to the interface that receives it"
                ))
            })?,
        };
        Ok(SocketAddr::new(ip, port))
    }
}

/// Where to listen so as to be reached at `host` and `port`. A name is tried until the deadline.
pub fn listen_address(host: &str, port: u16, deadline: Instant) -> Result<SocketAddr> {
    Site::of(host, port, deadline)?.listen_address(host, port)
}

/// Where this host finds the store that listens at the [`listen_address`] of `host` and `port`.
pub(super) fn dial_address(host: &str, port: u16, deadline: Instant) -> String {
    let interface = Wishes::from_env().ok().and_then(|wishes| wishes.listen);
    match interface.filter(|_| matches!(Site::of(host, port, deadline), Ok(Site::OwnName))) {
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

/// On Linux the IPv6 wildcard takes IPv4 too.
fn any_address() -> IpAddr {
    let any = Ipv6Addr::UNSPECIFIED.into();
    if is_local(any) { any } else { Ipv4Addr::UNSPECIFIED.into() }
}

fn find(hosts: &[(u32, String, Weak<Host>)], name: &str) -> Option<Arc<Host>> {
    let own = hosts.iter().filter(|(process, ..)| *process == std::process::id());
    own.filter(|(_, known, _)| known == name).find_map(|(.., host)| host.upgrade())
}
