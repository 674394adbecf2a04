//! This node's part in a job: the stores, and what the nodes tell each other through them.
//!
//! Node 0 hosts two stores. The open store at `MASTER_PORT` has no secret, since PyTorch could not
//! prove one. The other store has the job's secret, and serves `ccl`'s ranks and the nodes
//! themselves.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl::hidden::{RUN_STORE_VARIABLE, authority, listen_address, secondary_key};
use ccl::store::{PrefixStore, Secret, Store, TcpStore, TcpStoreServer};
use ccl::{Error, ErrorKind, MAX_WORLD_SIZE, Result};
use ccl_core::{Health, Ranks, Rendezvous, codec};

use super::Args;
use super::failures::{self, RankFailure};

/// This key of the open store holds the port of the other store.
const PORT_KEY: &str = "ccl/run/port";
const FAILURE_KEY: &str = "run/failure";
/// This key counts the failures that the job has outlived.
const FAILURE_COUNT_KEY: &str = "run/toll";
const NODES_KEY: &str = "run/nnodes";
/// Node 0 stays for this long after a failure, so that the other nodes can read its cause.
const LINGER_TIMEOUT: Duration = Duration::from_secs(1);
/// One request waits this long for something that may take as long as the job.
const IDLE_REQUEST_TIMEOUT: Duration = Duration::from_secs(3600);
/// A node sends a heartbeat this often.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// The least and the most heartbeats that a node may miss, whatever the timeout is.
const MISSED_HEARTBEATS: (u64, u64) = (5, 30);
/// A node retries this soon when the store is still that of an earlier job.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub struct Node {
    pub index: usize,
    pub first_rank: usize,
    pub world_size: usize,
    /// The environment variables that are the same for all ranks.
    pub variables: Vec<(&'static str, String)>,
    /// Whether the job outlives its ranks and nodes.
    pub keeps_going: bool,
    nodes: usize,
    /// The ranks of each node.
    layout: Vec<Range<usize>>,
    /// How many heartbeats a node may miss before it counts as lost.
    max_missed: u64,
    store: Arc<dyn Store>,
    /// The servers of the open store and of the store with the secret, which only node 0 has.
    servers: Option<(TcpStoreServer, Arc<TcpStoreServer>)>,
}

impl Node {
    /// Opens or reaches the stores, and waits for the other nodes.
    pub fn join(args: &Args) -> Result<Self> {
        let (index, host, mut port) = address(args)?;
        let mut host = host.to_owned();
        let health = Health::new(ccl::default_timeout()?);
        let deadline = health.deadline();
        // Nodes have no private way to share a new secret, so several nodes use the user's secret
        // or none.
        let secret = match Secret::from_env()? {
            None if args.nnodes == 1 => Some(Secret::generate()?),
            secret => secret,
        };
        let (store, own_port, servers): (Arc<dyn Store>, u16, _) = if index == 0 {
            let open = TcpStoreServer::bind(listen_address(&host, port, deadline)?, None)?;
            let own = TcpStoreServer::bind((open.local_addr().ip(), 0), secret.as_ref())?;
            let own_port = own.local_addr().port();
            port = open.local_addr().port();
            if !open.local_addr().ip().is_unspecified() {
                // On this host the name may mean another address than the one that is bound.
                host = open.local_addr().ip().to_string();
            }
            own.store().set(NODES_KEY, &codec::encode(&args.nnodes)?, deadline)?;
            open.store().set(PORT_KEY, &codec::encode(&own_port)?, deadline)?;
            (own.store(), own_port, Some((open, Arc::new(own))))
        } else {
            let (own, own_port) = connect_store(index, &host, port, secret.as_ref(), deadline)?;
            (Arc::new(own), own_port, None)
        };
        let (nodes, variables) = (args.nnodes, Vec::new());
        let max_missed = health.timeout().as_secs().clamp(MISSED_HEARTBEATS.0, MISSED_HEARTBEATS.1);
        let mut node = Self {
            index,
            first_rank: 0,
            world_size: 0,
            variables,
            keeps_going: args.keep_going,
            nodes,
            layout: Vec::new(),
            max_missed,
            store,
            servers,
        };
        let keys = Arc::new(PrefixStore::new(node.store.clone(), "run/nodes"));
        let mut rendezvous = Rendezvous::new(keys, health, index, nodes);
        let id = node.agree(args.ranks, &mut rendezvous).inspect_err(|e| rendezvous.report(e))?;
        node.variables = vec![
            ("MASTER_ADDR", host.clone()),
            ("MASTER_PORT", port.to_string()),
            (RUN_STORE_VARIABLE, format!("{id}@{}", authority(&host, own_port))),
            ("TORCHELASTIC_RUN_ID", id),
            ("TORCHELASTIC_USE_AGENT_STORE", "True".to_owned()),
        ];
        node.variables.extend(secret.map(|secret| ("CCL_SECRET", secret.expose().to_owned())));
        Ok(node)
    }

    /// Returns whether the job has no other node.
    pub fn is_only_node(&self) -> bool {
        self.nodes == 1
    }

    /// Returns whether `rank` has said that it fails only because another rank has.
    pub fn is_secondary(&self, rank: usize) -> bool {
        self.store.check(&[&secondary_key(rank)], Instant::now()) == Ok(true)
    }

    /// Tells the other nodes of `failure`, and returns the job's first failure.
    pub fn publish(&self, failure: Error) -> Error {
        if self.is_only_node() || failure.kind() == ErrorKind::PeerLost {
            return failure;
        }
        let named = failure.context(format_args!("node {}", self.index));
        if self.keeps_going && named.kind() == ErrorKind::Aborted {
            let error = named.clone().with_ranks(self.layout[self.index].clone());
            // If node 0 is gone, nobody keeps the count.
            let _ =
                mark_done(&*self.store, self.index, &[rank_failure(&*self.store, error, false)]);
            return named;
        }
        let first = codec::encode(&named)
            .and_then(|bytes| self.store.compare_set(FAILURE_KEY, b"", &bytes, Instant::now()));
        first.and_then(|bytes| codec::decode(&bytes)).unwrap_or(named)
    }

    /// Records the failure of `rank`, which the job outlives.
    pub fn record_failure(&self, rank: usize, error: Error) -> RankFailure {
        rank_failure(&*self.store, error.with_ranks([rank]), self.is_secondary(rank))
    }

    /// Ends this node's part, once its ranks have ended with these `failures`. Node 0, which comes
    /// last, fails unless the ranks of all nodes have succeeded.
    pub fn finish(&self, mut failures: Vec<RankFailure>) -> Result<()> {
        let (store, now) = (&*self.store, Instant::now());
        if store.check(&[FAILURE_KEY], now)? {
            return Err(codec::decode(&store.get(FAILURE_KEY, now)?)?);
        } else if self.index != 0 {
            mark_done(store, self.index, &failures)?;
            let whole = format!("this node's {} ranks", self.layout[self.index].len());
            return failures::summarize(&failures, &whole);
        }
        for (index, ranks) in self.layout.iter().enumerate().skip(1) {
            match store.get(&done_key(index), now) {
                Ok(theirs) => failures.extend(codec::decode::<Vec<_>>(&theirs)?),
                Err(_) if !self.keeps_going => return Err(lost(index, ranks)),
                Err(_) => failures.push(rank_failure(store, lost(index, ranks), false)),
            }
        }
        failures::summarize(&failures, &format!("{} ranks", self.world_size))
    }

    /// Returns a function that waits for another node's failure or loss, and meanwhile sends this
    /// node's heartbeats.
    pub fn until_failure(&self) -> impl FnOnce() -> Error + use<> {
        let (store, index, max_missed) = (self.store.clone(), self.index, self.max_missed);
        let mut missed = vec![0; self.nodes];
        let interval = if self.is_only_node() { IDLE_REQUEST_TIMEOUT } else { HEARTBEAT_INTERVAL };
        let (layout, keeps_going) = (self.layout.clone(), self.keeps_going);
        move || loop {
            let lose = |index| {
                let error = lost(index, &layout[index]);
                if keeps_going {
                    return mark_done(&*store, index, &[rank_failure(&*store, error, false)]);
                }
                let bytes = codec::encode(&error)?;
                store.compare_set(FAILURE_KEY, b"", &bytes, Instant::now()).map(drop)
            };
            // If the store is lost, the wait below says so.
            let _ = match index {
                0 => count_heartbeats(&*store, &mut missed, max_missed, lose),
                _ => store.set(&heartbeat_key(index), b"", Instant::now()),
            };
            match store.get(FAILURE_KEY, Instant::now() + interval) {
                Ok(bytes) => return codec::decode(&bytes).unwrap_or_else(|error| error),
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                Err(error) => return error,
            }
        }
    }

    /// Returns a function that waits until no other node needs this one.
    pub fn until_unneeded(&self) -> impl FnOnce() + use<> {
        let server = self.servers.as_ref().filter(|_| self.nodes > 1).map(|(_, own)| own.clone());
        let (store, nodes) = (self.store.clone(), self.nodes);
        // A node that fell silent, and was marked as done, may never close its connections.
        let is_done = move |index| store.check(&[&done_key(index)], Instant::now()) == Ok(true);
        let is_needed = move |own: &Arc<TcpStoreServer>| {
            !own.linger(Instant::now() + HEARTBEAT_INTERVAL) && !(1..nodes).all(&is_done)
        };
        move || while server.as_ref().is_some_and(&is_needed) {}
    }

    /// Counts the ranks of all nodes, and returns the job's id.
    fn agree(&mut self, ranks: usize, rendezvous: &mut Rendezvous) -> Result<String> {
        let (index, ours, deadline) = (self.index, self.nodes, rendezvous.deadline());
        let refuse = |message| Err(Error::new(ErrorKind::Mismatch, message).with_ranks([index]));
        let theirs: usize = codec::decode(&self.store.get(NODES_KEY, deadline)?)?;
        if ours != theirs {
            return refuse(format!("node {index} has --nnodes {ours}, but node 0 has {theirs}"));
        } else if self.store.add(&format!("run/node/{index}"), 1, deadline)? > 1 {
            return refuse(format!("two nodes have --node-rank {index}"));
        }
        let id = format!("ccl-{:.16}", Secret::generate()?.expose());
        let ours = (ranks, id, self.keeps_going);
        let mut all = rendezvous.all_gather(&ours).map_err(|error| match error.ranks() {
            missing @ [_, ..] if error.kind() == ErrorKind::Timeout => {
                let message =
                    format!("timed out waiting for the `ccl run` of node {}", Ranks(missing));
                Error::new(ErrorKind::Timeout, message).with_ranks(missing.iter().copied())
            }
            _ => error,
        })?;
        for &(ranks, ..) in &all {
            self.layout.push(self.world_size..self.world_size + ranks);
            self.world_size += ranks;
        }
        self.first_rank = self.layout[index].start;
        if let Some(other) = all.iter().position(|node| node.2 != all[0].2) {
            return refuse(format!("only one of nodes 0 and {other} has --keep-going"));
        } else if self.world_size > MAX_WORLD_SIZE {
            return refuse(format!("{} ranks are more than {MAX_WORLD_SIZE}", self.world_size));
        }
        Ok(all.swap_remove(0).1)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some((_, own)) = self.servers.as_ref().filter(|_| self.nodes > 1) {
            own.linger(Instant::now() + LINGER_TIMEOUT);
        }
    }
}

/// Connects node `index` to the store with the secret, and also returns that store's port. The
/// store of an earlier job closes only once it has no clients, so this does not stay connected to
/// wait.
fn connect_store(
    index: usize,
    host: &str,
    port: u16,
    secret: Option<&Secret>,
    deadline: Instant,
) -> Result<(TcpStore, u16)> {
    let connect = || {
        let open = TcpStore::connect(&authority(host, port), None, deadline)?;
        let own_port = codec::decode(&open.get(PORT_KEY, deadline)?)?;
        let own = TcpStore::connect(&authority(host, own_port), secret, Instant::now())?;
        if own.check(&[&done_key(index)], deadline)? || own.check(&[FAILURE_KEY], deadline)? {
            let message = format!("timed out: an earlier job still has {}", authority(host, port));
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        Ok((own, own_port))
    };
    let is_transient =
        |error: &Error| matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost);
    loop {
        match connect() {
            Err(error) if is_transient(&error) && Instant::now() < deadline => {
                std::thread::sleep(RETRY_INTERVAL)
            }
            result => return result,
        }
    }
}

/// Takes each other node's heartbeat, and calls `lose` for a node that has `missed` more than
/// `max_missed`.
fn count_heartbeats(
    store: &dyn Store,
    missed: &mut [u64],
    max_missed: u64,
    lose: impl Fn(usize) -> Result<()>,
) -> Result<()> {
    let now = Instant::now();
    for (index, missed) in missed.iter_mut().enumerate().skip(1) {
        let is_alive =
            store.delete(&heartbeat_key(index), now)? || store.check(&[&done_key(index)], now)?;
        *missed = if is_alive { 0 } else { *missed + 1 };
        if *missed > max_missed {
            lose(index)?;
        }
    }
    Ok(())
}

fn lost(index: usize, ranks: &Range<usize>) -> Error {
    let message = format!("lost the `ccl run` of node {index}");
    Error::new(ErrorKind::PeerLost, message).with_ranks(ranks.clone())
}

fn rank_failure(store: &dyn Store, error: Error, is_secondary: bool) -> RankFailure {
    let order = store.add(FAILURE_COUNT_KEY, 1, Instant::now()).unwrap_or(i64::MAX);
    RankFailure { error, is_secondary, order }
}

/// Records that node `index` has ended, and with which failures.
fn mark_done(store: &dyn Store, index: usize, failures: &[RankFailure]) -> Result<()> {
    store.set(&done_key(index), &codec::encode(&failures)?, Instant::now())
}

fn heartbeat_key(index: usize) -> String {
    format!("run/beat/{index}")
}

fn done_key(index: usize) -> String {
    format!("run/done/{index}")
}

/// Returns this node's index, and the host and port of node 0.
fn address(args: &Args) -> Result<(usize, &str, u16)> {
    let host = args.master_addr.as_deref().map(|host| host.trim().trim_matches(['[', ']']));
    let nodes = args.nnodes;
    match (args.node_rank, host.filter(|host| !host.is_empty()), args.master_port) {
        (Some(index), ..) if index >= nodes => {
            Err(Error::invalid(format!("--node-rank {index} must be less than --nnodes {nodes}")))
        }
        (_, host, port) if nodes == 1 => {
            let loopback =
                host.filter(|host| host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()));
            Ok((0, loopback.unwrap_or("127.0.0.1"), port.unwrap_or(0)))
        }
        (.., Some(0)) => Err(Error::invalid("several nodes need a --master-port other than 0")),
        (Some(index), Some(host), port) => Ok((index, host, port.unwrap_or(29500))),
        _ => Err(Error::invalid("several nodes need --node-rank, and node 0's --master-addr")),
    }
}
