//! Chooses the address at which a rank listens for its peers, and the one that it gives them.

use std::net::{IpAddr, SocketAddr};

use ccl_core::{Rendezvous, Result, Setup};
use ccl_store::TcpStore;
use if_addrs::Interface;
use serde::{Deserialize, Serialize};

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
    let network = sys::network_identity()?;
    let all = rendezvous.all_gather(&RankNetwork { network, store })?;
    if all.iter().all(|rank| rank.network == all[0].network) {
        setup.listen = own.filter(IpAddr::is_loopback);
        return Ok(());
    }
    // On the store's host the store's name may mean loopback, but the other hosts know its
    // address.
    let mut seen = all.iter().filter_map(|rank| rank.store).filter(|ip| !ip.is_loopback());
    let found = own.filter(|ip| !ip.is_loopback()).or_else(|| seen.find(|&ip| is_local(ip)));
    setup.listen = match net.listen.or(found) {
        Some(ip) => Some(ip),
        None => interfaces()?.first().map(Interface::ip),
    };
    setup.advertise = net.advertise;
    Ok(())
}

/// What a rank tells the other ranks about its network.
#[derive(Serialize, Deserialize)]
struct RankNetwork {
    network: String,
    /// The address at which the rank reached the store.
    store: Option<IpAddr>,
}
