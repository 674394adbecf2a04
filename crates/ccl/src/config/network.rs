//! The addresses that the user has asked for, and this host's network interfaces.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use ccl_core::{Error, Result};
use if_addrs::Interface;

use super::var;

const IFNAME: &str = "CCL_SOCKET_IFNAME";
const ADVERTISE: &str = "CCL_ADVERTISE_ADDR";

/// What `CCL_SOCKET_IFNAME` and `CCL_ADVERTISE_ADDR` ask for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct NetConfig {
    /// The address at which to listen for peers.
    pub listen: Option<IpAddr>,
    /// The address to give to peers.
    pub advertise: Option<IpAddr>,
}

impl NetConfig {
    pub fn from_env() -> Result<Self> {
        let parse = |text: String| {
            let ip = parse_ip(&text).filter(|ip| !ip.is_unspecified());
            ip.ok_or_else(|| {
                Error::invalid(format!("{ADVERTISE} is {text:?}, not a host's IP address"))
            })
        };
        let advertise = var(ADVERTISE).map(parse).transpose()?;
        let named = var(IFNAME).map(|names| named_interface(IFNAME, &names)).transpose()?;
        Ok(Self { listen: named.or(advertise.filter(|&ip| is_local(ip))), advertise })
    }

    /// Reads our own variables, or `NCCL_SOCKET_IFNAME` if they are unset.
    pub fn from_nccl_env() -> Result<Self> {
        const VARIABLE: &str = "NCCL_SOCKET_IFNAME";
        match (Self::from_env()?, var(VARIABLE)) {
            (Self { listen: None, advertise: None }, Some(names)) => {
                Ok(Self { listen: Some(named_interface(VARIABLE, &names)?), advertise: None })
            }
            (ours, _) => Ok(ours),
        }
    }
}

/// Parses an IP address, which may be in brackets.
pub(crate) fn parse_ip(text: &str) -> Option<IpAddr> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    bare.parse().ok()
}

/// Returns `host:port`, with an IPv6 address in brackets.
pub fn authority(host: &str, port: u16) -> String {
    parse_ip(host).map_or(format!("{host}:{port}"), |ip| SocketAddr::new(ip, port).to_string())
}

/// Returns whether this host can listen on `ip`.
pub(crate) fn is_local(ip: IpAddr) -> bool {
    UdpSocket::bind((ip, 0)).is_ok()
}

/// Returns the address of the first of `names` that is an interface's name, or the start of one. As
/// in NCCL, `=` before the list asks for whole names, and `^` for an interface that is not listed.
fn named_interface(variable: &str, names: &str) -> Result<IpAddr> {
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

/// Lists the addresses that need no scope id, starting with the most likely to reach other hosts.
pub(crate) fn interfaces() -> Result<Vec<Interface>> {
    let mut all = if_addrs::get_if_addrs().map_err(|e| Error::io("listing interfaces", e))?;
    all.retain(|interface| interface.ip().is_ipv4() || !interface.is_link_local());
    all.sort_by_key(|it| {
        let is_bridge = ["docker", "virbr", "br-"].iter().any(|name| it.name.starts_with(name));
        (it.is_loopback(), !it.is_oper_up(), is_bridge, it.ip().is_ipv6())
    });
    Ok(all)
}
