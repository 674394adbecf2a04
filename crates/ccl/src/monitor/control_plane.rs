//! The control plane: the links from one rank's monitor to all others. A link is a function call
//! within a process, and TCP between processes.
//!
//! A process that dies closes its connections. A host that falls silent stops answering the
//! heartbeats that the kernels exchange on them, which a process that is merely stopped does not.

use std::collections::{BTreeMap, HashMap};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{Error, Rendezvous, Result, Setup};
use ccl_net::{Interest, Poller};
use itertools::Itertools;

use super::RankMonitor;
use super::message::{Message, Notice, Request, Response};
use super::socket::Socket;
use crate::config;

/// The most requests that may be unanswered by one rank, so that a stopped rank's buffers do not
/// fill.
const MAX_UNANSWERED: usize = 256;

/// The monitors of this process, each under a random number.
static LOCAL: Mutex<Vec<(u64, Weak<RankMonitor>)>> = Mutex::new(Vec::new());

/// One rank's links to all ranks of its job, itself included.
pub(crate) struct ControlPlane {
    rank: usize,
    links: Box<[PeerLink]>,
    /// There is a poller if any link is a socket.
    pub(super) poller: Option<Poller>,
    /// This lock is held from reading a message until the message has been handled.
    reading: Mutex<()>,
    /// The requests that threads are waiting on, each with its response once that has come.
    requests: Mutex<HashMap<u64, Option<Response>>>,
    /// The id of the next request. It orders nothing.
    next_id: AtomicU64,
    responded: Condvar,
}

struct PeerLink {
    connection: Connection,
    /// Whether the peer has gone. Release and acquire order its last notices before this flag.
    lost: AtomicBool,
    /// How many requests the peer has yet to answer. It orders nothing.
    unanswered: AtomicUsize,
}

enum Connection {
    Local(Weak<RankMonitor>),
    Remote(Socket),
}

impl ControlPlane {
    /// Connects `rank_monitor` to the other ranks. Every rank calls it.
    pub(super) fn connect(
        rank_monitor: &Arc<RankMonitor>,
        setup: &Setup,
        rendezvous: &mut Rendezvous,
    ) -> Result<()> {
        let token = getrandom::u64().map_err(Error::other)?;
        let silence = config::heartbeat_timeout()?;
        lock(&LOCAL).retain(|(_, rank_monitor)| rank_monitor.strong_count() > 0);
        lock(&LOCAL).push((token, Arc::downgrade(rank_monitor)));
        let tokens = rendezvous.all_gather(&token)?;
        let local = HashMap::<_, _>::from_iter(lock(&LOCAL).clone());
        let remote = Vec::from_iter(tokens.iter().positions(|token| !local.contains_key(token)));
        let local = |(peer, token)| Some((peer, Connection::Local(local.get(token)?.clone())));
        let mut connections = BTreeMap::from_iter(tokens.iter().enumerate().filter_map(local));
        let mut poller = None;
        // If any rank is in another process, every rank has some peer in another.
        if !remote.is_empty() {
            let streams = ccl_net::connect_peers(setup, rendezvous, "monitors", &remote)?;
            let poller = poller.insert(Poller::new()?);
            for (peer, [stream]) in remote.into_iter().zip(streams) {
                poller.add(&stream, peer, Interest::IN)?;
                connections.insert(peer, Connection::Remote(Socket::new(stream, silence)?));
            }
        }
        let links = connections.into_values().map(PeerLink::new).collect();
        rank_monitor.control_plane.get_or_init(|| Self::new(rendezvous.rank(), links, poller));
        Ok(())
    }

    fn new(rank: usize, links: Box<[PeerLink]>, poller: Option<Poller>) -> Self {
        let (reading, requests, next_id, responded) = Default::default();
        Self { rank, links, poller, reading, requests, next_id, responded }
    }

    pub(super) fn world_size(&self) -> usize {
        self.links.len()
    }

    /// Returns whether the rank's process or monitor has ended, or its host is silent.
    pub fn is_lost(&self, rank: usize) -> bool {
        self.links[rank].lost.load(Ordering::Acquire)
    }

    /// Returns how many requests the rank has yet to answer.
    pub(super) fn unanswered(&self, rank: usize) -> usize {
        self.links[rank].unanswered.load(Ordering::Relaxed)
    }

    pub(super) fn is_local(&self, rank: usize) -> bool {
        matches!(self.links[rank].connection, Connection::Local(_))
    }

    /// Returns whether `rank_monitor` belongs to another rank of this job.
    pub(super) fn links_to(&self, rank_monitor: &Arc<RankMonitor>) -> bool {
        let is_it = |link: &PeerLink| match &link.connection {
            Connection::Local(peer) => peer.as_ptr() == Arc::as_ptr(rank_monitor),
            Connection::Remote(_) => false,
        };
        self.links.iter().position(is_it).is_some_and(|rank| rank != self.rank)
    }

    /// Sends `ranks`, which may include this one, this rank's `value` for a step of `topic`.
    pub fn send_step(&self, ranks: &[usize], topic: u64, step: u64, value: Vec<u8>) {
        for &rank in ranks {
            self.notify(topic, rank, Notice::Step { step, value: value.clone() });
        }
    }

    /// Sends `rank` a notice about `comm`, without waiting.
    pub(super) fn notify(&self, comm: u64, rank: usize, notice: Notice) {
        match self.links[rank].local_peer() {
            Some(peer) => peer.handle_notice(self.rank, comm, notice),
            None => self.send(rank, Some(&Message::Notice { comm, notice })),
        }
    }

    /// Sends `ranks` a request about `comm`, and waits up to `timeout` for the responses. A rank
    /// that is lost or silent gives none. A rank's earlier notices are handled before its response.
    pub(super) fn query(
        &self,
        comm: u64,
        ranks: &[usize],
        request: Request,
        timeout: Duration,
    ) -> Vec<Option<Response>> {
        let (mut responses, mut sent) = (Vec::new(), Vec::new());
        for &rank in ranks {
            let link = &self.links[rank];
            responses.push(match &link.connection {
                _ if self.is_lost(rank) => None,
                Connection::Local(it) => {
                    it.upgrade().map(|it| it.respond(self.rank, comm, request))
                }
                Connection::Remote(_) if self.unanswered(rank) >= MAX_UNANSWERED => None,
                Connection::Remote(_) => {
                    let id = self.next_id.fetch_add(1, Ordering::Relaxed);
                    lock(&self.requests).insert(id, None);
                    link.unanswered.fetch_add(1, Ordering::Relaxed);
                    self.send(rank, Some(&Message::Request { id, comm, request }));
                    sent.push((responses.len(), rank, id));
                    None
                }
            });
        }
        let awaited = |requests: &mut HashMap<u64, Option<Response>>| {
            sent.iter().any(|&(_, rank, id)| requests[&id].is_none() && !self.is_lost(rank))
        };
        let mut requests = lock(&self.requests);
        // If this process is stopped in one half, the other is left for reading the responses.
        for half in [timeout / 2; 2] {
            let waited = self.responded.wait_timeout_while(requests, half, awaited);
            requests = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        sent.iter().for_each(|&(at, _, id)| responses[at] = requests.remove(&id).flatten());
        responses
    }

    /// Handles messages as they come, until the control plane is closed.
    pub(super) fn serve(&self, rank_monitor: &RankMonitor) {
        while let Some(Ok(Some(_))) = self.poller.as_ref().map(|poller| poller.wait(None)) {
            self.catch_up(rank_monitor);
        }
    }

    /// Returns once every message that has reached this host has been handled, even if this process
    /// has just been resumed and its other threads have not run yet.
    pub(super) fn catch_up(&self, rank_monitor: &RankMonitor) {
        let Some(poller) = &self.poller else { return };
        let _reading = lock(&self.reading);
        while let Ok(Some(ready)) = poller.wait(Some(Duration::ZERO)) {
            for &rank in &ready {
                let Connection::Remote(socket) = &self.links[rank].connection else { continue };
                if socket.receive(|message| self.handle_message(rank_monitor, rank, message)) {
                    self.send(rank, None);
                } else {
                    let _ = poller.remove(&socket.stream);
                    let _ = socket.stream.shutdown(Shutdown::Both);
                    self.mark_lost(rank_monitor, rank);
                }
            }
            if ready.len() < Poller::BATCH {
                break;
            }
        }
    }

    /// Ends the links, after the notices that were sent on them. Peers then find this rank lost.
    pub fn close(&self) {
        self.poller.iter().for_each(Poller::stop);
        for link in &self.links {
            if let Connection::Remote(socket) = &link.connection {
                let _ = socket.stream.shutdown(Shutdown::Write);
            } else if let Some(peer) = link.local_peer() {
                peer.control_plane.get().inspect(|it| it.mark_lost(&peer, self.rank));
            }
        }
    }

    fn mark_lost(&self, rank_monitor: &RankMonitor, rank: usize) {
        self.links[rank].lost.store(true, Ordering::Release);
        // The lock keeps this from falling between a requester's check and its wait.
        drop(lock(&self.requests));
        self.responded.notify_all();
        rank_monitor.monitors().iter().for_each(|monitor| monitor.note_losses());
        rank_monitor.mailbox.wake();
        rank_monitor.wake_watchdog();
    }

    fn handle_message(&self, rank_monitor: &RankMonitor, from: usize, message: Message) {
        match message {
            Message::Notice { comm, notice } => rank_monitor.handle_notice(from, comm, notice),
            Message::Request { id, comm, request } => {
                let response = rank_monitor.respond(from, comm, request);
                self.send(from, Some(&Message::Response { id, response }));
            }
            Message::Response { id, response } => {
                self.links[from].unanswered.fetch_sub(1, Ordering::Relaxed);
                lock(&self.requests).entry(id).and_modify(|place| *place = Some(response));
                self.responded.notify_all();
            }
        }
    }

    /// Sends `rank` what is left from before, and then `message`, if its link is a socket.
    fn send(&self, rank: usize, message: Option<&Message>) {
        let Connection::Remote(socket) = &self.links[rank].connection else { return };
        let Some(poller) = &self.poller else { return };
        socket.send(message, |behind| {
            let room = if behind { Interest::OUT } else { Interest::empty() };
            // It fails only for a connection that has ended.
            let _ = poller.modify(&socket.stream, rank, Interest::IN | room);
        });
    }
}

impl PeerLink {
    fn new(connection: Connection) -> Self {
        Self { connection, lost: AtomicBool::new(false), unanswered: AtomicUsize::new(0) }
    }

    /// Returns the peer's monitor, if that is in this process and has not ended.
    fn local_peer(&self) -> Option<Arc<RankMonitor>> {
        if let Connection::Local(peer) = &self.connection { peer.upgrade() } else { None }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::thread::{scope, sleep};

    use super::*;
    use ccl_core::LaneId;

    impl ControlPlane {
        /// Links `rank` to monitors of this process. One that cannot be upgraded is silent.
        pub(in crate::monitor) fn in_process(rank: usize, monitors: &[Weak<RankMonitor>]) -> Self {
            let links = monitors.iter().map(|it| PeerLink::new(Connection::Local(it.clone())));
            Self::new(rank, links.collect(), None)
        }
    }

    /// Holding the lock keeps the requester from running, as a suspension would.
    #[test]
    fn a_requester_that_wakes_past_its_timeout_still_waits_for_the_response() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let connection = Connection::Remote(Socket::new(stream, Duration::MAX).unwrap());
        let control_plane = ControlPlane::new(1, [PeerLink::new(connection)].into(), None);
        let (timeout, moment) = (Duration::from_secs(2), Duration::from_millis(50));
        scope(|scope| {
            let requester = scope.spawn(|| {
                control_plane.query(
                    0,
                    &[0],
                    Request::Call { lane: LaneId::Collective, seq: 0 },
                    timeout,
                )
            });
            while control_plane.unanswered(0) == 0 {
                sleep(moment);
            }
            sleep(moment);
            let suspension = lock(&control_plane.requests);
            sleep(timeout);
            drop(suspension);
            sleep(moment);
            lock(&control_plane.requests).values_mut().for_each(|it| *it = Some(Response::Unknown));
            control_plane.responded.notify_all();
            assert!(requester.join().unwrap()[0].is_some());
        });
    }
}
