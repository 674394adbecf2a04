//! Set-up of the connections: each rank dials the lower ranks, and accepts the higher.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use ccl_core::{Error, ErrorKind, Ranks, Rendezvous, Result, Setup};
use ccl_store::Secret;
use ccl_store::link::{self, Acceptor};

use super::Wire;

/// How long a rank accepts connections between looks at the peers' failures.
const SLICE: Duration = Duration::from_millis(50);
/// How long one attempt to reach a peer may take, between such looks.
const ATTEMPT: Duration = Duration::from_secs(4);
const PURPOSE: &str = "cpu ranks";

/// What a connection begins with.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    /// The listener's, which only this communicator's ranks have been told.
    token: u64,
    rank: u32,
    line: u32,
}

/// Connects this rank to `peers`, and gives the wires in rank order. Every rank calls it, and lists
/// those that list it. The listener is closed again before it returns.
pub(crate) fn dial(
    setup: &Setup,
    rendezvous: &mut Rendezvous,
    peers: &[usize],
) -> Result<Vec<Wire>> {
    let secret = setup.secret.as_deref().map(Secret::new).transpose()?;
    let ip = setup.listen.unwrap_or(Ipv4Addr::LOCALHOST.into());
    let listener =
        TcpListener::bind((ip, 0)).map_err(|e| Error::io(format_args!("listening on {ip}"), e))?;
    let address = SocketAddr::new(setup.advertise.unwrap_or(ip), listener.local_addr()?.port());
    let mut acceptor = Acceptor::new(listener, secret.clone(), PURPOSE, size_of::<Greeting>())?;
    let token = getrandom::u64().map_err(Error::other)?;
    let listeners = rendezvous.all_gather(&(address, token))?;

    // Peers that see the listener close look for the cause, so it must be in the store by then.
    wire_up(&mut acceptor, secret.as_ref(), &listeners, rendezvous, peers)
        .map_err(|error| rendezvous.health().fail(error))
        .inspect_err(|error| rendezvous.report(error))
}

/// `listeners` has every rank's address and token.
fn wire_up(
    acceptor: &mut Acceptor,
    secret: Option<&Secret>,
    listeners: &[(SocketAddr, u64)],
    rendezvous: &Rendezvous,
    peers: &[usize],
) -> Result<Vec<Wire>> {
    let (rank, deadline) = (rendezvous.rank(), rendezvous.deadline());
    let (address, token) = listeners[rank];
    let mut lines: BTreeMap<usize, [Option<TcpStream>; 3]> =
        peers.iter().map(|&peer| (peer, Default::default())).collect();
    for (&peer, lines) in lines.range_mut(..rank) {
        let (address, token) = listeners[peer];
        for (line, place) in (0..).zip(lines) {
            let greeting = Greeting { token, rank: rank as u32, line };
            let connected = loop {
                let by = deadline.min(Instant::now() + ATTEMPT);
                match link::connect(address, secret, PURPOSE, by) {
                    Err(error) if error.kind() == ErrorKind::Timeout && by < deadline => {
                        rendezvous.check()?
                    }
                    settled => break settled,
                }
            };
            let greeted = connected.and_then(|mut stream| {
                Ok(stream.write_all(bytemuck::bytes_of(&greeting)).map(|()| stream)?)
            });
            *place = Some(greeted.or_else(|error| {
                rendezvous.check()?;
                let context = format!(
                    "rank {rank} cannot reach rank {peer} at {address} \
                     (CCL_SOCKET_IFNAME and CCL_ADVERTISE_ADDR choose that address)"
                );
                Err(error.context(context).with_ranks([peer]))
            })?);
        }
    }
    let mut awaited = 3 * lines.range(rank..).count();
    while awaited > 0 {
        if let Some((stream, greeting)) = acceptor.accept(deadline.min(Instant::now() + SLICE))? {
            let greeting: Greeting = bytemuck::pod_read_unaligned(&greeting);
            let lines =
                lines.get_mut(&(greeting.rank as usize)).filter(|_| greeting.token == token);
            if let Some(place @ None) =
                lines.and_then(|lines| lines.get_mut(greeting.line as usize))
            {
                (*place, awaited) = (Some(stream), awaited - 1);
                continue;
            }
        }
        rendezvous.check()?;
        if Instant::now() >= deadline {
            lines.retain(|_, lines| lines.iter().any(Option::is_none));
            let missing: Vec<_> = lines.into_keys().collect();
            let message =
                format!("set-up timed out: {} did not connect to {address}", Ranks(&missing));
            return Err(Error::new(ErrorKind::Timeout, message).with_ranks(missing));
        }
    }
    let wire = |(peer, lines): (usize, [Option<TcpStream>; 3])| {
        Ok(Wire::new(peer, lines.map(|line| line.expect("every line was dialled or accepted")))?)
    };
    lines.into_iter().map(wire).collect()
}
