//! Shrinking a communicator to the ranks that are left.
//!
//! Each attempt has three steps, over the monitor's connections. The ranks announce their arrival.
//! Each then votes with the list of ranks that it saw arrive. If all votes agree, the ranks set up
//! a communicator.
//!
//! If anything goes wrong on the way, the next attempt is a shrink of that new communicator. So a
//! rank that did get the communicator, and finds it failed, meets the other ranks there.

use std::collections::BTreeSet;
use std::mem::replace;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Peers, Ranks, Result, bail, codec};

use super::setup::Member;
use super::{AbortHandle, Communicator};
use crate::device::unreported;
use crate::monitor::derive_id;

/// A rank that a timeout has already blamed has this long to arrive after all.
const SUSPECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A rank whose process answers is given this many timeouts, since it may be waiting one out for
/// another rank.
const TIMEOUTS_IF_ALIVE: u32 = 3;
/// A check of the missing ranks, and the pause before the next check, count for at most this long.
/// If either took longer, this rank was suspended.
const MAX_CHECK_TIME: Duration = Duration::from_secs(1);
const MAX_PAUSE_TIME: Duration = Duration::from_millis(100);

/// The numbers of an attempt's first two steps.
const ARRIVAL: u64 = 0;
const VOTE: u64 = 1;
/// This salt sets the ids of shrinks apart from the ids of splits.
const SHRINK: u64 = u64::MAX;

impl Communicator {
    /// Makes a communicator of the ranks that are left, in their present order. Every rank that is
    /// to go on calls this, usually after an error; that includes a rank that aborted.
    ///
    /// Ranks that have died or have dropped this communicator are left out at once, and a rank that
    /// a timeout blamed is left out after a second. Other ranks are waited for up to the timeout,
    /// or three times that if their process answers. A rank that was left out gets
    /// [`ErrorKind::Aborted`] if it calls this later. If the network is partitioned, each side goes
    /// on by itself.
    ///
    /// Shrinking needs no store. [`job_ranks`](Self::job_ranks) tells which ranks are left. First
    /// drop the communicators that were split from this one, so that no peer waits for this rank in
    /// them.
    ///
    /// ```
    /// let sums = ccl::launch().workers(3).keep_going().threads(|comm| {
    ///     if comm.rank() == 1 {
    ///         return Err(ccl::Error::other("out of memory"));
    ///     }
    ///     assert_eq!(comm.barrier().unwrap_err().ranks(), [1]);
    ///     let (comm, mut sum) = (comm.shrink()?, [1]);
    ///     comm.all_reduce(&mut sum, ccl::ReduceOp::Sum)?;
    ///     Ok((comm.job_ranks().to_vec(), sum[0]))
    /// })?;
    /// assert_eq!(sums[2], Ok((vec![0, 2], 2)));
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn shrink(&self) -> Result<Self> {
        self.shrink_without(&[], &AbortHandle::default())
    }

    /// Shrinks as [`shrink`](Self::shrink) does, and leaves out the `excluded` ranks too, even if
    /// they are alive. They do not call this, and all other ranks pass the same list. Another
    /// thread may end the call with `stop`.
    pub fn shrink_without(&self, excluded: &[usize], stop: &AbortHandle) -> Result<Self> {
        self.refuse_inherited()?;
        let (shared, monitor) = (&*self.shared, self.monitor());
        let is_no_peer = |&&rank: &&usize| rank == self.rank() || rank >= self.world_size();
        if let Some(rank) = excluded.iter().find(is_no_peer) {
            bail!("rank {rank} to leave out is not a peer of {self:?}");
        }
        let numbered = |error: Error| error.numbered_for(Some(self.job_ranks()));
        shared.job.health.check().map_err(numbered)?;
        let everyone: Vec<_> = (0..self.world_size()).collect();
        // Ranks that are stuck in a call must learn of the loss, and shrink too.
        let absent = monitor.absent(&everyone, "shrink");
        if let Some(error) = absent.filter(|it| it.kind() == ErrorKind::PeerLost) {
            shared.health.fail(error);
        }
        let failure = self.synchronize().err();
        if failure.is_some() {
            // The stream goes to the new communicator, and must not report the old one's failure.
            let _ = unreported(|| self.stream.synchronize());
        }
        let blamed = |error: &Error| match error.kind() {
            ErrorKind::Timeout => error.job_ranks().to_vec(),
            _ => Vec::new(),
        };
        let mut suspects = failure.as_ref().map_or_else(Vec::new, blamed);
        let staying = everyone.iter().filter(|rank| !excluded.contains(rank));
        let mut members: Vec<_> = staying.map(|&rank| monitor.members[rank]).collect();
        let (mut id, mut nth) = (monitor.id, shared.shrinks.fetch_add(1, Ordering::Relaxed));
        // Nearly every attempt that fails removes a rank.
        let mut attempts = self.world_size() + 1;
        loop {
            let topic = derive_id(id, [SHRINK, nth]);
            (id, nth) = (derive_id(topic, [SHRINK, SHRINK]), 0);
            let is_first = attempts > self.world_size();
            let vote = self.vote_on_survivors(topic, &members, &suspects, is_first, stop);
            monitor.rank_monitor.mailbox.close(topic);
            let (survivors, disputed) = vote
                .map_err(|it| numbered(it).context(format_args!("shrinking {:?}", self.name())))?;
            // Without agreement the set-up only serves to fail any rank that saw an agreement.
            let asked = replace(&mut members, survivors);
            let ranks = if disputed.is_empty() { members.clone() } else { asked };
            let member = Member::of(self, id, self.name().to_owned(), ranks);
            let outcome = member.connect_among_peers(Some(&stop.0), || match disputed.is_empty() {
                true => Ok(self.stream.clone()),
                false => Err(disagreement(disputed)),
            });
            attempts -= 1;
            match outcome {
                Err(error) if attempts > 0 && is_about_members(&error) => suspects = blamed(&error),
                Err(error) => return Err(self.renumber_error(error, &members)),
                Ok(child) => return Ok(Self { has_call_sites: self.has_call_sites, ..child }),
            }
        }
    }

    /// Returns, for each rank, its rank in the job: in the first communicator, from which this one
    /// was split or shrunk.
    pub fn job_ranks(&self) -> &[usize] {
        &self.monitor().members
    }

    /// Runs an attempt's first two steps. Returns the `members` that have voted and that every vote
    /// names, and the disputed ranks, which only some votes name.
    fn vote_on_survivors(
        &self,
        topic: u64,
        members: &[usize],
        suspects: &[usize],
        is_first: bool,
        stop: &AbortHandle,
    ) -> Result<(Vec<usize>, BTreeSet<usize>)> {
        let (job, monitor) = (&self.shared.job, self.monitor());
        let (rank_monitor, me) = (&monitor.rank_monitor, monitor.job_rank());
        let step = |step, from: &[usize], value| {
            // Ranks that an earlier attempt left out are told too, or they might go on by
            // themselves.
            rank_monitor.control_plane().send_step(&monitor.members, topic, step, value);
            let _wait = rank_monitor.untracked_wait(from.iter().copied());
            let (mut waited, mut checked_at) = (Duration::ZERO, Instant::now());
            rank_monitor.mailbox.collect(topic, step, from, |missing| {
                let mut lap = || replace(&mut checked_at, Instant::now()).elapsed();
                waited += lap().min(MAX_PAUSE_TIME);
                job.health.check().and(stop.0.check())?;
                monitor.propagate_failure(missing);
                let timeout = self.timeout();
                // A rank that got an earlier attempt's communicator may have dropped this one
                // since.
                let left = |rank| match monitor.rank_of(rank).filter(|_| is_first) {
                    Some(rank) => monitor.absence(rank).is_some(),
                    None => rank_monitor.control_plane().is_lost(rank),
                };
                let is_out = |&rank: &usize| {
                    step == ARRIVAL && suspects.contains(&rank) && waited >= SUSPECT_TIMEOUT
                };
                let (mut gone, late): (Vec<_>, Vec<_>) =
                    missing.iter().partition(|it| left(**it) || is_out(it));
                if waited >= timeout.saturating_mul(TIMEOUTS_IF_ALIVE) {
                    gone.extend(late);
                } else if waited >= timeout {
                    gone.extend(rank_monitor.silent(&late));
                }
                // If this process was stopped meanwhile, what the peers sent in time is still
                // unread.
                monitor.catch_up();
                waited += lap().min(MAX_CHECK_TIME);
                Ok(gone)
            })
        };
        let arrivals = step(ARRIVAL, members, Vec::new())?;
        let arrived =
            Vec::from_iter(members.iter().copied().filter(|it| arrivals.contains_key(it)));
        let mut votes = step(VOTE, &arrived, codec::encode(&arrived)?)?;
        votes.retain(|rank, _| arrived.contains(rank));
        let (mut survivors, mut named) = (arrived.clone(), BTreeSet::new());
        for (&from, theirs) in &votes {
            let theirs: BTreeSet<usize> = codec::decode(theirs)?;
            if !theirs.contains(&me) {
                let (from, rank) = (Ranks(&monitor.ranks_of(&[from])), self.rank());
                let message = format!("{from} went on without rank {rank}, which came too late");
                return Err(Error::new(ErrorKind::Aborted, message).with_ranks([rank]));
            }
            survivors.retain(|rank| theirs.contains(rank) && votes.contains_key(rank));
            named.extend(theirs);
        }
        let disputed = &named - &survivors.iter().copied().collect();
        Ok((survivors, disputed))
    }
}

/// Returns the error that fails an attempt over the `disputed` ranks of the job, so that another
/// attempt follows.
fn disagreement(disputed: BTreeSet<usize>) -> Error {
    let error = Error::new(ErrorKind::PeerLeft, "the ranks differ on who is left");
    error.with_ranks(disputed).numbered_for(None)
}

/// Returns whether set-up failed for want of a rank, so that it may work with fewer. A peer may
/// blame a rank that this rank has left out already, and which has no number in the failed
/// communicator.
fn is_about_members(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::PeerLeft | ErrorKind::Timeout)
        && !error.job_ranks().is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the results of `work` on the last two of four ranks, of which the first leaves at
    /// once.
    fn last_two<T: Send>(work: impl Fn(&Communicator) -> Result<T> + Send + Sync) -> Vec<T> {
        let launch = crate::launch().backend(crate::backend::Backend::cpu()).workers(4);
        let outcomes = launch.threads(|comm| (comm.rank() > 0).then(|| work(comm)).transpose());
        outcomes.unwrap().into_iter().skip(2).flatten().collect()
    }

    /// Plays an attempt to shrink the communicator `id` in which ranks 2 and 3 vote for each other,
    /// and this rank then sets up `ranks`. Also returns the `id` for the next attempt.
    fn attempt(
        comm: &Communicator,
        id: u64,
        ranks: &[usize],
        failure: Option<Error>,
    ) -> (u64, Result<Communicator>) {
        let topic = derive_id(id, [SHRINK, 0]);
        let id = derive_id(topic, [SHRINK, SHRINK]);
        comm.vote_on_survivors(topic, &[2, 3], &[], false, &AbortHandle::default()).unwrap();
        let member = Member::of(comm, id, comm.name().to_owned(), ranks.to_vec());
        (id, member.connect_among_peers(None, || failure.map_or(Ok(comm.stream.clone()), Err)))
    }

    #[test]
    fn a_rank_whose_vote_reaches_only_some_is_disputed_by_the_others() {
        let votes = last_two(|comm| {
            if comm.rank() > 1 {
                return comm.vote_on_survivors(1, &[1, 2, 3], &[], true, &AbortHandle::default());
            }
            let control_plane = comm.monitor().rank_monitor.control_plane();
            control_plane.send_step(&[2, 3], 1, ARRIVAL, Vec::new());
            control_plane.send_step(&[3], 1, VOTE, codec::encode(&vec![1usize, 2, 3])?);
            Ok(Default::default())
        });
        assert_eq!(votes, [(vec![2, 3], [1].into()), (vec![1, 2, 3], [].into())]);
    }

    #[test]
    fn an_attempt_that_fails_for_a_rank_already_left_out_is_not_the_last() {
        let members = last_two(|comm| {
            let rest = match comm.rank() {
                1 => return Ok(Vec::new()),
                2 => comm.shrink()?,
                _ => {
                    let failure = Some(disagreement([1].into()));
                    let (id, first) = attempt(comm, comm.monitor().id, &[1, 2, 3], failure);
                    assert_eq!(first.unwrap_err().job_ranks(), [1]);
                    attempt(comm, id, &[2, 3], None).1?
                }
            };
            rest.barrier().map(|()| rest.job_ranks().to_vec())
        });
        assert_eq!(members, [[2, 3], [2, 3]]);
    }

    #[test]
    fn a_rank_that_was_left_out_names_itself_in_both_numberings() {
        let blamed = last_two(|comm| {
            let rest = comm.shrink()?;
            rest.barrier()?;
            if comm.rank() < 3 {
                return rest.shrink_without(&[2], &AbortHandle::default()).map(|_| None);
            }
            Ok(rest.shrink().err().map(|it| (it.ranks().to_vec(), it.job_ranks().to_vec())))
        });
        assert_eq!(blamed, [None, Some((vec![2], vec![3]))]);
    }

    #[test]
    fn a_rank_that_fails_an_attempt_is_named_by_peers_that_number_it_otherwise() {
        let blamed = last_two(|comm| {
            let failure = Some(Error::other("out of memory"));
            let outcome = match comm.rank() {
                1 => return Ok(Vec::new()),
                2 => attempt(comm, comm.monitor().id, &[1, 2, 3], failure).1,
                _ => comm.shrink(),
            };
            Ok(outcome.unwrap_err().ranks().to_vec())
        });
        assert_eq!(blamed[1], [2]);
    }
}
