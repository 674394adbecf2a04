//! Sessions over TCP: the controller's listener, and the other nodes that dial it.
//!
//! A node makes one connection for itself and one as each worker's lifeline, and starts the workers
//! on those lifelines. Each worker then makes another connection for its commands.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Health, Ranks, Result};
use ccl_net::{AuthListener, connect_with_retry, set_heartbeat};
use ccl_store::{Secret, TcpStoreServer};

use super::crew::{Crew, Route, spawn};
use crate::config::CONTROLLER_VARIABLE;
use crate::launch::Seat;
use crate::launch::channel::{self, Duty, Order, Report};
use crate::launch::process::{GRACE, Program, vanished};
use crate::{Backend, Launch, config, sys};

const PURPOSE: &str = "session";
/// While it waits for connections, the controller looks for failed workers this often.
const LOOK: Duration = Duration::from_millis(20);

/// What a connection is for. A connection's greeting is its role, and the rank of the node or the
/// worker.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Node,
    Lifeline,
    Commands,
}

const GREETING_BYTES: usize = 5;

/// The controller's answer to a node's [`fingerprint`]: the ranks of the node's workers, and how to
/// start them.
type Brief = Result<(Range<usize>, Program)>;

/// Makes a connection to the controller at `address`.
pub(crate) fn dial(
    address: &str,
    secret: Option<&Secret>,
    role: Role,
    rank: u32,
    deadline: Instant,
) -> Result<UnixStream> {
    let (mut stream, _) = connect_with_retry(address, secret, PURPOSE, deadline)
        .map_err(|error| error.context(format_args!("cannot reach the controller at {address}")))?;
    role.watch(&stream)?;
    stream.write_all(&[&[role as u8], &rank.to_le_bytes()[..]].concat())?;
    Ok(plain(stream))
}

/// Runs a node, which starts its workers and ends when the session has ended.
pub(crate) fn node_main(address: &str) -> Result<()> {
    let (secret, deadline) = (Secret::from_env()?, Health::new(config::timeout()?).deadline());
    let (place, code) = (config::node_rank()?.unwrap_or(u32::MAX), fingerprint()?);
    let controller = dial(address, secret.as_ref(), Role::Node, place, deadline)?;
    let lost = |_| Error::new(ErrorKind::PeerLost, format!("the controller at {address} is gone"));
    channel::send(&controller, &code).map_err(lost)?;
    let (ranks, program) = channel::receive::<Brief>(&controller).map_err(lost)??;
    let (mut processes, deadline) = (Vec::new(), Health::new(config::timeout()?).deadline());
    let served = ranks.into_iter().try_for_each(|rank| {
        let lifeline = dial(address, secret.as_ref(), Role::Lifeline, rank as u32, deadline)?;
        let report =
            |lifeline: &UnixStream, error| drop(channel::send(lifeline, &Report::Failed(error)));
        let process = program.start_on(rank, lifeline.try_clone()?);
        let process = Arc::new(process.inspect_err(|error| report(&lifeline, error.clone()))?);
        processes.push(process.clone());
        // The controller heeds this only if the worker has not said how it ended.
        let mourn = move || {
            sys::wait_for_exit(process.id());
            report(&lifeline, vanished(rank, Some(&process), true));
        };
        spawn("ccl watcher", mourn).map(drop)
    });
    let ended = served.and_then(|()| channel::receive::<Result<()>>(&controller).map_err(lost)?);
    let deadline = Instant::now() + GRACE;
    for process in processes {
        process.wait(deadline);
        process.kill();
    }
    ended
}

impl Crew {
    /// Starts this node's workers, and waits until those of all nodes have connected.
    pub(super) fn start_nodes(
        &mut self,
        launch: &Launch,
        backend: &Backend,
        seats: &[Seat],
        groups: usize,
    ) -> Result<()> {
        let (nodes, listener, secret) = listen(launch)?;
        let (here, per_node) = (listener.local_addr()?, seats.len() / nodes);
        let store = self
            .store
            .insert(TcpStoreServer::bind((here.ip(), 0), secret.as_ref())?)
            .local_addr()
            .port();
        let mut listener = AuthListener::new(listener, secret.clone(), PURPOSE, GREETING_BYTES)?;
        let deadline = Health::new(seats[0].options.timeout()).deadline();
        let order = |rank: usize, ip: IpAddr, secret| {
            let duty =
                Duty::Session(groups, Route::Tcp(SocketAddr::new(ip, here.port()).to_string()));
            Order::new(seats[rank], duty, backend, SocketAddr::new(ip, store), secret)
        };
        self.gather_nodes(&mut listener, nodes, deadline)?;
        for (node, first) in self.nodes.iter().zip((per_node..).step_by(per_node)) {
            channel::send(node, &Brief::Ok((first..first + per_node, launch.program.clone())))?;
        }
        (0..per_node).try_for_each(|rank| {
            self.start_process(launch, order(rank, own_address(here.ip()), secret.as_ref()))
        })?;
        // For each rank, this says whether its lifeline and its commands have a connection.
        let mut connected: Vec<_> = (0..seats.len()).map(|rank| [rank < per_node, false]).collect();
        while connected.as_flattened().contains(&false) {
            self.controller.with(|schedule| schedule.check())?;
            if Instant::now() >= deadline {
                let late: Vec<_> = (0..seats.len()).filter(|&rank| !connected[rank][1]).collect();
                let message = format!("timed out waiting for {} to connect", Ranks(&late));
                return Err(Error::new(ErrorKind::Timeout, message).with_ranks(late));
            }
            let Some((stream, role, rank)) = accept(&mut listener, Instant::now() + LOOK)? else {
                continue;
            };
            match (role, connected.get_mut(rank)) {
                (Role::Lifeline, Some([lifeline @ false, _])) => {
                    *lifeline = true;
                    // The secret never travels: a node's workers have it in their environment.
                    let order = order(rank, stream.local_addr()?.ip().to_canonical(), None);
                    self.watch(rank, plain(stream), Some(order), None)?;
                }
                (Role::Commands, Some([_, commands @ false])) => {
                    *commands = true;
                    self.relay(rank, Arc::new(plain(stream)))?;
                }
                _ => tracing::warn!("the session has all its nodes; another was turned away"),
            }
        }
        Ok(())
    }

    /// Waits for the other nodes to connect, and sorts them by node rank.
    fn gather_nodes(
        &mut self,
        listener: &mut AuthListener,
        nodes: usize,
        deadline: Instant,
    ) -> Result<()> {
        let code = (nodes > 1).then(fingerprint).transpose()?;
        let mut places = Vec::new();
        while self.nodes.len() + 1 < nodes {
            let Some((stream, role, place)) = accept(listener, deadline)? else {
                let present = self.nodes.len() + 1;
                let message = format!(
                    "timed out with {present} of {nodes} nodes; on the others, run this program with \
                     {CONTROLLER_VARIABLE}=host:port and the same CCL_SECRET"
                );
                return Err(Error::new(ErrorKind::Timeout, message));
            };
            let (Role::Node, Ok(peer)) = (role, stream.peer_addr()) else { continue };
            let node = plain(stream);
            node.set_read_timeout(Some(Duration::from_secs(10)))?;
            let Ok(theirs) = channel::receive::<u64>(&node) else { continue };
            let index = places.partition_point(|&other| other <= place);
            places.insert(index, place);
            self.nodes.insert(index, node);
            if Some(theirs) != code {
                let message = format!(
                    "the node at {} runs another build; copy the controller's program to it",
                    peer.ip()
                );
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
        }
        Ok(())
    }

    /// Takes the place of the worker `rank` at its pipes, and copies between the pipes and the
    /// worker's connection.
    fn relay(&mut self, rank: usize, socket: Arc<UnixStream>) -> Result<()> {
        let (replies, commands) = self.controller.exchange.worker_ends(rank);
        let upstream = socket.clone();
        self.sockets.push(socket.clone());
        // A connection that fails ends its worker, and the worker's lifeline reports that.
        self.spawn("ccl replies", move || drop(copy(&*upstream, replies)))?;
        self.spawn("ccl commands", move || {
            let _ = copy(commands, &*socket);
            let _ = socket.shutdown(Shutdown::Write);
        })
    }
}

/// Returns the number of nodes, the listener, and the listener's secret.
fn listen(launch: &Launch) -> Result<(usize, TcpListener, Option<Secret>)> {
    let Some((nodes, listener)) = &launch.nodes else {
        return Ok((1, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, Some(Secret::generate()?)));
    };
    let secret = launch.secret.clone().map_or_else(Secret::from_env, |secret| Ok(Some(secret)))?;
    let address = listener.local_addr()?;
    if secret.is_none() && !address.ip().to_canonical().is_loopback() {
        return Err(Error::invalid(format!(
            "a session that listens on {address} needs a secret; set CCL_SECRET on every node, \
             say to the output of `openssl rand -hex 32`"
        )));
    }
    Ok((*nodes, listener.try_clone()?, secret))
}

impl Role {
    /// Makes `stream` close if the other host falls silent. The connection for commands is exempt:
    /// commands may lie unread for any time, which would look the same.
    fn watch(self, stream: &TcpStream) -> Result<()> {
        match self {
            Self::Commands => Ok(()),
            _ => Ok(set_heartbeat(stream, config::heartbeat_timeout()?)?),
        }
    }
}

fn accept(
    listener: &mut AuthListener,
    deadline: Instant,
) -> Result<Option<(TcpStream, Role, usize)>> {
    while let Some((stream, greeting)) = listener.accept(deadline)? {
        let roles = [Role::Node, Role::Lifeline, Role::Commands];
        if let (Some(&role), Some(&rank)) =
            (roles.get(usize::from(greeting[0])), greeting.last_chunk())
        {
            role.watch(&stream)?;
            return Ok(Some((stream, role, u32::from_le_bytes(rank) as usize)));
        }
    }
    Ok(None)
}

/// Returns the address at which this host reaches its own listener on `ip`.
fn own_address(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    }
}

/// Converts the stream, so that one type serves for local and remote workers. Reading, writing,
/// timeouts and shutting down are the same calls on any stream socket.
fn plain(stream: TcpStream) -> UnixStream {
    OwnedFd::from(stream).into()
}

/// Passes on whatever has arrived as one write, until the stream ends.
fn copy(from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut from = BufReader::with_capacity(64 << 10, from);
    loop {
        let count = match from.fill_buf() {
            Ok([]) => return Ok(()),
            Ok(bytes) => to.write_all(bytes).and_then(|()| to.flush()).map(|()| bytes.len())?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
            Err(error) => return Err(error),
        };
        from.consume(count);
    }
}

/// Hashes the length and the start of this program's file, which holds the sizes of its segments
/// and the linker's build id. Hashing all of a debug build would take seconds.
fn fingerprint() -> Result<u64> {
    let hash = || {
        let (file, mut start, mut hasher) = (sys::own_program()?, Vec::new(), DefaultHasher::new());
        hasher.write_u64(file.metadata()?.len());
        file.take(64 << 10).read_to_end(&mut start)?;
        hasher.write(&start);
        io::Result::Ok(hasher.finish())
    };
    hash().map_err(|error| Error::io("reading this program", error))
}
