//! The address at which a rank listens for its peers, and the one that it gives them.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use ccl_core::{Error, Rendezvous, Result, Setup};
use ccl_store::TcpStore;
use if_addrs::Interface;
use serde::{Deserialize, Serialize};

use crate::{config, sys};

const IFNAME: &str = "CCL_SOCKET_IFNAME";
const ADVERTISE: &str = "CCL_ADVERTISE_ADDR";

/// The addresses that the user asked for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wishes {
    pub listen: Option<IpAddr>,
    pub advertise: Option<IpAddr>,
}

/// What a rank tells the others of where it is.
#[derive(Serialize, Deserialize)]
struct Whereabouts {
    network: String,
    /// The address at which it reached the store.
    store: Option<IpAddr>,
}

impl Wishes {
    pub fn from_env() -> Result<Self> {
        let parse = |text: String| {
            let ip = parse_ip(&text).filter(|ip| !ip.is_unspecified());
            ip.ok_or_else(|| {
                Error::invalid(format!("{ADVERTISE} is {text:?}, not a host's IP address"))
            })
        };
        let advertise = config::var(ADVERTISE).map(parse).transpose()?;
        let named = config::var(IFNAME).map(|names| named_interface(IFNAME, &names)).transpose()?;
        Ok(Self { listen: named.or(advertise.filter(|&ip| is_local(ip))), advertise })
    }

    /// Fills in the addresses of `setup`. All ranks call it, each with its connection to the store.
    pub fn settle(
        self,
        connection: Option<&TcpStore>,
        setup: &mut Setup,
        rendezvous: &mut Rendezvous,
    ) -> Result<()> {
        let ip = |addr: SocketAddr| addr.ip().to_canonical();
        let own = connection.map(|store| ip(store.local_addr()));
        let store = connection.map(|store| ip(store.server_addr()));
        let network = sys::network_identity()?;
        let all = rendezvous.all_gather(&Whereabouts { network, store })?;
        if all.iter().all(|rank| rank.network == all[0].network) {
            setup.listen = own.filter(IpAddr::is_loopback);
            return Ok(());
        }
        // On the store's host its name may mean loopback, but the other hosts know its address.
        let mut seen = all.iter().filter_map(|rank| rank.store).filter(|ip| !ip.is_loopback());
        let found = own.filter(|ip| !ip.is_loopback()).or_else(|| seen.find(|&ip| is_local(ip)));
        setup.listen = match self.listen.or(found) {
            Some(ip) => Some(ip),
            None => interfaces()?.first().map(Interface::ip),
        };
        setup.advertise = self.advertise;
        Ok(())
    }
}

/// Reads an IP address, which may be in brackets.
pub(super) fn parse_ip(text: &str) -> Option<IpAddr> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    bare.parse().ok()
}

/// `host:port`, with an IPv6 address in brackets.
pub fn authority(host: &str, port: u16) -> String {
    parse_ip(host).map_or(format!("{host}:{port}"), |ip| SocketAddr::new(ip, port).to_string())
}

/// Whether this host can listen on `ip`.
pub(super) fn is_local(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

/// The address of the first of `names` that is an interface, or the start of one's name. As in
/// NCCL, `=` before the list asks for whole names, and `^` for an interface that is not in it.
pub(super) fn named_interface(variable: &str, names: &str) -> Result<IpAddr> {
    let all = interfaces()?;
    let list = names.trim_start_matches(['^', '=']);
    let marks = &names[..names.len() - list.len()];
    let mut list = list.split(',').map(str::trim).filter(|name| !name.is_empty());
    let fits = |it: &Interface, name: &str| match marks.contains('=') {
        true => it.name == name,
        false => it.name.starts_with(name),
    };
    let find = |name: &str| {
        let exact = all.iter().find(|interface| interface.name.eq_ignore_ascii_case(name));
        exact.or_else(|| all.iter().find(|interface| fits(interface, name)))
    };
    let found = match marks.contains('^') {
        true => all.iter().find(|it| !list.clone().any(|name| fits(it, name))),
        false => list.find_map(find),
    };
    found.map(Interface::ip).ok_or_else(|| {
        let known: Vec<_> = all.iter().map(|it| format!("{} ({})", it.name, it.ip())).collect();
        Error::invalid(format!("{variable} is {names:?}, but this host has {}", known.join(", ")))
    })
}

/// The addresses that need no scope, those most likely to reach other hosts first.
fn interfaces() -> Result<Vec<Interface>> {
    let mut all = if_addrs::get_if_addrs().map_err(|e| Error::io("listing interfaces", e))?;
    all.retain(|interface| interface.ip().is_ipv4() || !interface.is_link_local());
    all.sort_by_key(|it| {
        let is_bridge = ["docker", "virbr", "br-"].iter().any(|name| it.name.starts_with(name));
        (it.is_loopback(), !it.is_oper_up(), is_bridge, it.ip().is_ipv6())
    });
    Ok(all)
}
