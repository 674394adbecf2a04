//! Compares each call with the other ranks' as it is issued, so that a mismatch has no readable result.
//!
//! On one host, ranks post a digest in shared memory, and one that differs from the first does not
//! queue its call. Between hosts the digest travels beside the call, and the stream waits on a
//! semaphore until one rank of each other host has sent the same. The error itself comes from
//! [`compare`](super::compare), which knows the calls in full.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{
    Collectives, Error, ErrorKind, LaneId, Op, OpKind, Path, Rendezvous, Result, SemaphoreWait,
};
use ccl_cpu::host_memory::{HostId, HostMemory};
use ccl_net::Backoff;

use super::message::Notice;
use super::shared_words::{DigestRing, Posted, SharedWords};
use super::{CommMonitor, RankMonitor};
use crate::config::Checks;
use crate::lane::{LogEntry, OpLog, common_counts, mix, pair_counts};

/// How often a process renews its read time: the time at which it last read its peers' notices.
const READ_INTERVAL: Duration = Duration::from_millis(50);

/// Whom a rank compares its calls with, and how. Ranks that share no memory count as being on
/// different hosts.
pub(super) struct CallExchange {
    pub words: Arc<SharedWords>,
    /// False if all ranks began with their checks off.
    pub is_on: bool,
    /// The local rank of each rank that is on this host.
    local_ranks: Box<[Option<usize>]>,
    /// How many ranks share this rank's memory. The memory also has room for any that could not
    /// map it.
    local_size: usize,
    /// The ranks of other hosts that send this rank the digests of their collectives.
    sources: Box<[usize]>,
    /// The ranks of other hosts that get this rank's digests.
    targets: Box<[usize]>,
    /// How many variable-count all-to-alls there have been. The lane's lock orders it.
    all_to_all_v_calls: AtomicU64,
}

/// The comparisons with other hosts that are under way.
#[derive(Default)]
pub(super) struct RemoteCalls {
    /// This rank's digest or the peer's, whichever came first.
    digests: HashMap<DigestKey, u64>,
    /// For each lane, its calls that are not confirmed yet, with the number of digests that they lack.
    /// The last entry is the next call.
    open: HashMap<LaneId, BTreeMap<u64, usize>>,
}

/// This rank's lane, the number of a call on it, and the peer that the call is compared with.
type DigestKey = (LaneId, u64, usize);

/// A digest to post: its lane, its ring, its number in that ring, and its value.
type Posting = (LaneId, DigestRing, u64, u64);

/// The digests that could not be posted yet, because their rings were full.
#[derive(Default)]
pub(crate) struct Backlog(Vec<(Arc<CommMonitor>, Posting)>);

impl CommMonitor {
    /// Sets the exchange up, for a backend that does not compare calls itself. All ranks call it.
    pub fn start_exchange(
        &self,
        backend: &dyn Collectives,
        rendezvous: &mut Rendezvous,
    ) -> Result<()> {
        let (rank, world_size) = (self.rank, self.members.len());
        if backend.checks_calls() || world_size == 1 {
            return Ok(());
        }
        let hosts = rendezvous.all_gather(&HostId::here()?)?;
        let size = |local_size| SharedWords::size(local_size, world_size);
        let is_on = self.checks.get() != Checks::Off;
        let (memory, are_on) = HostMemory::share(&Vec::from_iter(&hosts), size, is_on, rendezvous)?;
        let local_ranks: Box<_> =
            (0..world_size).map(|it| memory.local_rank_of(it, rank)).collect();
        let (sources, targets) = partners(&memory.leaders, rank);
        let exchange = CallExchange {
            words: Arc::new(SharedWords::new(memory, rank)),
            is_on: are_on.contains(&true),
            local_size: local_ranks.iter().flatten().count(),
            local_ranks,
            sources,
            targets,
            all_to_all_v_calls: AtomicU64::new(0),
        };
        if exchange.crosses_hosts(LaneId::Collective) {
            self.rank_monitor.keep_read_times()?;
        }
        backend.map_semaphores(exchange.words.clone());
        self.exchange.get_or_init(|| exchange);
        Ok(())
    }

    /// Posts the digest of call `seq` of `lane`, which is recorded and is about to be queued. `op`
    /// supplies variable counts. Fails if the call differs from that of another rank of this host.
    #[inline]
    pub fn post_call(
        self: &Arc<Self>,
        (lane, seq): (LaneId, u64),
        entry: &LogEntry,
        op: Option<&Op>,
        backlog: &mut Backlog,
    ) -> Result<()> {
        self.delivery.note_caller();
        let Some(exchange) = self.exchange.get().filter(|it| it.is_on) else { return Ok(()) };
        let own = exchange.local_ranks[self.rank].unwrap_or_default();
        let digest = mix(entry.digest(seq), op.map_or(0, common_counts));
        let pairwise = op.filter(|op| op.signature.kind == OpKind::AllToAllV);
        let digest_for =
            |peer| pairwise.map_or(digest, |op| mix(digest, pair_counts(op, self.rank, peer)));
        let mut post = |ring, seq, digest| self.post_or_defer((lane, ring, seq, digest), backlog);
        let local_peer = |peer: usize| exchange.local_ranks[peer].filter(|_| peer != self.rank);
        let ring = match lane {
            LaneId::Collective => Some(DigestRing::Collectives(exchange.local_size)),
            LaneId::Send(peer) => local_peer(peer).map(|to| DigestRing::PointToPoint(own, to)),
            LaneId::Recv(peer) => local_peer(peer).map(|from| DigestRing::PointToPoint(from, own)),
        };
        if let Some(ring) = ring {
            post(ring, seq, digest)?;
        }
        if pairwise.is_some() {
            let nth = exchange.all_to_all_v_calls.fetch_add(1, Ordering::Relaxed);
            for peer in 0..self.members.len() {
                let Some(other) = local_peer(peer) else { continue };
                post(DigestRing::Counts(own.min(other), own.max(other)), nth, digest_for(peer))?;
            }
        }
        if exchange.crosses_hosts(lane) {
            self.exchange_with_other_hosts(exchange, (lane, seq), pairwise.is_some(), &digest_for);
        }
        Ok(())
    }

    /// Returns what a stream must wait for after call `seq` of `lane`, if the call has to be
    /// compared with other hosts.
    #[inline]
    pub fn wait_for_other_hosts(&self, lane: LaneId, seq: u64) -> Option<SemaphoreWait> {
        let exchange = self.exchange.get().filter(|it| it.is_on && it.crosses_hosts(lane))?;
        let waits = !matches!(lane, LaneId::Send(_)) && self.checks.get() != Checks::Off;
        let wait = waits.then(|| exchange.words.wait_until_confirmed(lane, seq + 1))?;
        Some(if self.holds_streams() { exchange.words.with_read_time(wait) } else { wait })
    }

    /// Returns what the stream must wait for after `op`, which is call `seq` of `log`, so that
    /// later work reads no wrong result. Our own kernels never finish with a failed peer's data.
    #[inline]
    pub fn wait_after(
        &self,
        (log, seq): (&OpLog, u64),
        op: &Op,
        backend: &dyn Collectives,
    ) -> Option<SemaphoreWait> {
        let has_result = op.output.bytes > 0 || op.signature.kind == OpKind::Barrier;
        self.exchange.get().filter(|_| has_result)?;
        self.wait_for_other_hosts(log.lane, seq).or_else(|| {
            let is_ours = backend.path(&op.signature) == Some(Path::Peer);
            if is_ours { None } else { self.wait_while_failed(log, seq) }
        })
    }

    /// Returns the wait that holds the stream after call `seq` of `log`, if streams are held.
    #[inline]
    pub fn wait_while_failed(&self, log: &OpLog, seq: u64) -> Option<SemaphoreWait> {
        let exchange = self.exchange.get()?;
        if !self.holds_streams() {
            log.note_unheld_call(seq);
            return None;
        }
        let (words, wait) = (&exchange.words, exchange.words.wait_while_failed());
        Some(if exchange.crosses_hosts(log.lane) { words.with_read_time(wait) } else { wait })
    }

    #[inline]
    fn post_or_defer(self: &Arc<Self>, posting: Posting, backlog: &mut Backlog) -> Result<()> {
        let (lane, ring, seq, digest) = posting;
        match self.exchange.get().map(|it| it.words.post(ring, seq, digest)) {
            Some(Posted::Full) => backlog.0.push((self.clone(), posting)),
            Some(Posted::Different) if self.checks.get() != Checks::Off => {
                return Err(self.refuse_call(lane));
            }
            _ => {}
        }
        Ok(())
    }

    /// Fails the communicator for a call of `lane` that differs from another rank's.
    #[cold]
    fn refuse_call(&self, lane: LaneId) -> Error {
        let found = self.find_log(lane).and_then(|log| self.wait_until_matched(&log).err());
        let message = format!("ranks made different calls on {:?}", self.name);
        self.health.fail(found.unwrap_or(Error::new(ErrorKind::Mismatch, message)))
    }

    #[inline(never)]
    fn exchange_with_other_hosts(
        &self,
        exchange: &CallExchange,
        (lane, seq): (LaneId, u64),
        is_pairwise: bool,
        digest_for: &dyn Fn(usize) -> u64,
    ) {
        let all: Vec<_>;
        let (sources, targets): (&[usize], &[usize]) = match &lane {
            LaneId::Send(peer) => (&[], std::slice::from_ref(peer)),
            LaneId::Recv(peer) => (std::slice::from_ref(peer), &[]),
            LaneId::Collective if is_pairwise => {
                let is_remote = |&rank: &usize| exchange.local_ranks[rank].is_none();
                all = (0..self.members.len()).filter(is_remote).collect();
                (&all, &all)
            }
            LaneId::Collective => (&exchange.sources, &exchange.targets),
        };
        for &peer in targets {
            let (lane, digest) = (lane.mirrored(self.rank), digest_for(peer));
            self.notify(peer, Notice::Digest { lane, seq, digest });
        }
        if !sources.is_empty() {
            let calls = &mut *lock(&self.remote_calls);
            let open = calls.open.entry(lane).or_default();
            open.extend([(seq, sources.len()), (seq + 1, usize::MAX)]);
            for &peer in sources {
                self.match_digest(calls, (lane, seq, peer), digest_for(peer));
            }
        }
    }

    /// Keeps `digest` until the other side's digest comes, or compares the two.
    pub(super) fn match_digest(&self, calls: &mut RemoteCalls, key: DigestKey, digest: u64) {
        let Some(other) = calls.digests.remove(&key) else {
            calls.digests.insert(key, digest);
            return;
        };
        if other != digest && self.checks.get() != Checks::Off {
            return self.rank_monitor.wake_watchdog();
        }
        let (lane, seq, _) = key;
        let open = calls.open.entry(lane).or_default();
        open.entry(seq).and_modify(|missing| *missing -= 1);
        while open.first_key_value().is_some_and(|(_, missing)| *missing == 0) {
            open.pop_first();
        }
        if let Some((exchange, (&count, _))) = self.exchange.get().zip(open.first_key_value()) {
            exchange.words.confirm(lane, count);
        }
    }
}

impl RankMonitor {
    /// Starts the thread that renews the read time of the rank's semaphores, unless it is running.
    /// The watchdog cannot do that job, since it waits for responses.
    fn keep_read_times(self: &Arc<Self>) -> Result<()> {
        fn run(rank_monitor: &RankMonitor) {
            while !rank_monitor.stopped.load(Ordering::Relaxed) {
                let time = SemaphoreWait::now();
                rank_monitor.control_plane().catch_up(rank_monitor);
                for exchange in rank_monitor.monitors().iter().filter_map(|it| it.exchange.get()) {
                    exchange.words.set_read_time(time);
                }
                std::thread::sleep(READ_INTERVAL);
            }
        }
        let has_thread = &mut *lock(&self.keeps_read_times);
        if !*has_thread {
            self.spawn("ccl read time", run)?;
            *has_thread = true;
        }
        Ok(())
    }
}

impl CallExchange {
    #[inline]
    fn crosses_hosts(&self, lane: LaneId) -> bool {
        lane.peer().map_or(!self.sources.is_empty(), |peer| self.local_ranks[peer].is_none())
    }
}

/// Releases the semaphores, which may outlive the communicator in a graph or on a waiting stream.
impl Drop for CallExchange {
    fn drop(&mut self) {
        self.words.release();
    }
}

impl Backlog {
    /// Waits until all the digests have been posted. The watchdog keeps the deadline.
    #[inline]
    pub fn finish(self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { self.retry() }
    }

    /// Tries every digest in every pass, since a peer's batch may wait for any of them.
    #[cold]
    fn retry(mut self) -> Result<()> {
        let mut backoff = Backoff::up_to(Duration::from_millis(2));
        while let Some((monitor, ..)) = self.0.first() {
            backoff.sleep(monitor.health.deadline());
            for (monitor, posting) in std::mem::take(&mut self.0) {
                monitor.health.check()?;
                monitor.post_or_defer(posting, &mut self)?;
            }
        }
        Ok(())
    }
}

/// Returns the ranks that send digests to `rank`, one of each other host, and the ranks that it
/// sends to. `leaders` names each rank's host. The nth rank of each host sends to the nth of the
/// others.
fn partners(leaders: &[usize], rank: usize) -> (Box<[usize]>, Box<[usize]>) {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for (rank, leader) in leaders.iter().enumerate() {
        hosts.entry(leader).or_default().push(rank);
    }
    let own = hosts.remove(&leaders[rank]).unwrap_or_default();
    let nth = own.partition_point(|&other| other < rank);
    let sources = hosts.values().map(|host| host[nth % host.len()]).collect();
    let targets = hosts.values().flat_map(|host| host.iter().skip(nth).step_by(own.len()));
    (sources, targets.copied().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_hears_from_one_rank_of_each_other_host_which_sends_to_it() {
        let leaders = [0, 1, 0, 0, 4, 1, 0, 0];
        for rank in 0..leaders.len() {
            let (sources, _) = partners(&leaders, rank);
            let mut hosts =
                Vec::from_iter(sources.iter().map(|&it| leaders[it]).chain([leaders[rank]]));
            hosts.sort_unstable();
            assert_eq!(hosts, [0, 1, 4]);
            for other in 0..leaders.len() {
                assert_eq!(partners(&leaders, other).1.contains(&rank), sources.contains(&other));
            }
        }
    }
}
