//! Chooses the address at which a rank listens for its peers, and the one that it gives them.

use std::net::{IpAddr, SocketAddr};

use ccl_core::{Rendezvous, Result, Setup};
use ccl_store::TcpStore;
use if_addrs::Interface;

use crate::config::network::{NetConfig, interfaces, is_local};
use crate::sys;

/// Fills in the addresses of `setup`. All ranks call this, each with its connection to the store.
pub(crate) fn choose_addresses(
    net: NetConfig,
    connection: Option<&TcpStore>,
    setup: &mut Setup,
    rendezvous: &mut Rendezvous,
) -> Result<()> {
    let ip = |addr: SocketAddr| addr.ip().to_canonical();
    let own = connection.map(|store| ip(store.local_addr()));
    let store = connection.map(|store| ip(store.server_addr()));
    // Each rank tells its network, and the address at which it reached the store.
    let all = rendezvous.all_gather(&(sys::network_identity()?, store))?;
    if all.iter().all(|(network, _)| *network == all[0].0) {
        setup.listen = own.filter(IpAddr::is_loopback);
        return Ok(());
    }
    // On the store's host the store's name may mean loopback, but the other hosts know its
    // address.
    let mut seen = all.iter().filter_map(|&(_, store)| store).filter(|ip| !ip.is_loopback());
    let found = own.filter(|ip| !ip.is_loopback()).or_else(|| seen.find(|&ip| is_local(ip)));
    setup.listen = match net.listen.or(found) {
        Some(ip) => Some(ip),
        None => interfaces()?.first().map(Interface::ip),
    };
    setup.advertise = net.advertise;
    Ok(())
}
