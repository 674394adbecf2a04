//! Connecting ranks to each other: each dials the lower ranks, and accepts the higher.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Overtime, Ranks, Rendezvous, Result, Setup};

use crate::Secret;
use crate::link::{self, Acceptor};
use crate::net::link_error;

/// How long a rank accepts connections between looks at the peers' failures.
const SLICE: Duration = Duration::from_millis(50);
/// How long one attempt to reach a peer may take, between such looks.
const ATTEMPT: Duration = Duration::from_secs(4);

/// What a connection begins with: the listener's token, which only this communicator's ranks have
/// been told, the rank that dials, and which of its lines this is.
type Greeting = [[u8; 8]; 3];

/// Connects this rank to each of `peers` by `LINES` connections, and gives them in rank order. Every
/// rank calls it, and lists those that list it. The listener is closed again before it returns.
pub fn mesh<const LINES: usize>(
    setup: &Setup,
    rendezvous: &mut Rendezvous,
    purpose: &str,
    peers: &[usize],
) -> Result<Vec<[TcpStream; LINES]>> {
    let secret = setup.secret.as_deref().map(Secret::new).transpose()?;
    let ip = setup.listen.unwrap_or(Ipv4Addr::LOCALHOST.into());
    let listener =
        TcpListener::bind((ip, 0)).map_err(|e| Error::io(format_args!("listening on {ip}"), e))?;
    let address = SocketAddr::new(setup.advertise.unwrap_or(ip), listener.local_addr()?.port());
    let mut acceptor = Acceptor::new(listener, secret.clone(), purpose, size_of::<Greeting>())?;
    let token = getrandom::u64().map_err(Error::other)?;
    let listeners = rendezvous.all_gather(&(address, token))?;

    // Peers that see the listener close look for the cause, so it must have been reported by then.
    wire_up(&mut acceptor, secret.as_ref(), purpose, &listeners, rendezvous, peers)
        .map_err(|error| rendezvous.health().fail(error))
        .inspect_err(|error| rendezvous.report(error))
}

/// `listeners` has every rank's address and token.
fn wire_up<const LINES: usize>(
    acceptor: &mut Acceptor,
    secret: Option<&Secret>,
    purpose: &str,
    listeners: &[(SocketAddr, u64)],
    rendezvous: &Rendezvous,
    peers: &[usize],
) -> Result<Vec<[TcpStream; LINES]>> {
    let (rank, deadline) = (rendezvous.rank(), rendezvous.deadline());
    let (address, token) = listeners[rank];
    let mut lines: BTreeMap<usize, [Option<TcpStream>; LINES]> =
        peers.iter().map(|&peer| (peer, [const { None }; LINES])).collect();
    for (&peer, lines) in lines.range_mut(..rank) {
        let (address, token) = listeners[peer];
        for (line, place) in (0..).zip(lines) {
            let greeting: Greeting = [token, rank as u64, line].map(u64::to_le_bytes);
            let mut overtime = Overtime::after(deadline);
            let mut connected = Err(Error::new(ErrorKind::Timeout, "there was no time to try"));
            while connected.as_ref().is_err_and(|error| error.kind() == ErrorKind::Timeout)
                && let Some(end) = overtime.until()
            {
                connected =
                    link::connect(address, secret, purpose, end.min(Instant::now() + ATTEMPT));
                if connected.is_err() {
                    rendezvous.check()?;
                }
            }
            let greeted = connected.and_then(|mut stream| {
                stream.write_all(greeting.as_flattened()).map(|()| stream).map_err(link_error)
            });
            *place = Some(greeted.or_else(|error| {
                rendezvous.check()?;
                let context = format!(
                    "rank {rank} cannot reach rank {peer} at {address} \
                     (CCL_SOCKET_IFNAME and CCL_ADVERTISE_ADDR choose that address)"
                );
                Err(rendezvous.health().explain(error.context(context).with_ranks([peer])))
            })?);
        }
    }
    let mut awaited = LINES * lines.range(rank..).count();
    let mut overtime = Overtime::after(deadline);
    while awaited > 0 {
        if let Some((stream, greeting)) = acceptor.accept(Instant::now() + SLICE)? {
            let word = |index: usize| u64::from_le_bytes(greeting.as_chunks().0[index]);
            let lines = lines.get_mut(&(word(1) as usize)).filter(|_| word(0) == token);
            if let Some(place @ None) = lines.and_then(|lines| lines.get_mut(word(2) as usize)) {
                (*place, awaited) = (Some(stream), awaited - 1);
                continue;
            }
        }
        rendezvous.check()?;
        if overtime.until().is_none() {
            lines.retain(|_, lines| lines.iter().any(Option::is_none));
            let missing: Vec<_> = lines.into_keys().collect();
            let message =
                format!("set-up timed out: {} did not connect to {address}", Ranks(&missing));
            let error = Error::new(ErrorKind::Timeout, message).with_ranks(missing);
            return Err(rendezvous.explain(error));
        }
    }
    let whole = |line: Option<TcpStream>| line.expect("every line was dialled or accepted");
    Ok(lines.into_values().map(|lines| lines.map(whole)).collect())
}
