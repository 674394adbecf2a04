//! A communicator's first error and its deadline, which every wait looks at.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Ranks, Result};
use crate::history::History;
use crate::sync::lock;

/// Whether a communicator has failed. The first error stays for good.
#[derive(Debug)]
pub struct Health {
    error: OnceLock<Error>,
    /// It tells the job from the others of this process. A child has its parent's.
    job: u64,
    /// The job's rank for each of the communicator's, unless they are the same.
    members: Option<Box<[usize]>>,
    timeout_ns: AtomicU64,
    listeners: Mutex<Vec<Weak<dyn FailureListener>>>,
    peers: OnceLock<Weak<dyn Peers>>,
}

/// Something that must act when a [`Health`] fails: wake a sleeper, or tell the peers.
pub trait FailureListener: Send + Sync {
    /// Called once, on the thread that reported the failure. It must not block.
    fn on_failure(&self, error: &Error);

    /// Called when a rank has gone; see [`Health::absence`]. It must not block.
    fn on_absence(&self) {}
}

/// How a rank went, if not with an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Absence {
    /// It dropped the communicator.
    Left,
    /// It died, or its host fell silent.
    Lost,
}

impl Absence {
    /// The error for `what`, which needs `ranks` that went this way.
    pub fn error(self, what: &str, ranks: &[usize]) -> Error {
        let (kind, how) = match self {
            Self::Left => (ErrorKind::PeerLeft, "left the communicator"),
            Self::Lost => (ErrorKind::PeerLost, "died or became unreachable"),
        };
        Error::new(kind, format!("{what}: {} {how}", Ranks(ranks))).with_ranks(ranks.to_vec())
    }
}

/// What `ccl` knows of a communicator's other ranks, through connections of its own.
pub trait Peers: Send + Sync {
    /// See [`Health::absence`].
    fn absence(&self, rank: usize) -> Option<Absence>;
    /// See [`Health::explain`].
    fn explain(&self, error: Error) -> Error;
    /// Where the ranks' last calls arrive as each hears of a failure.
    fn history(&self) -> Arc<History>;
    /// Fails the communicators that would pass on what this one's failed calls wrote.
    fn fail_dependents(&self, error: &Error);
    /// See [`Health::wait_until_told`].
    fn wait_until_told(self: Arc<Self>);
    /// See [`Health::abort`].
    fn note_abort_request(&self);
    /// Ends every wait on the semaphores.
    fn release_streams(&self);
    /// See [`Health::has_unfinished_calls`].
    fn has_unfinished_calls(&self) -> bool;
    /// As the process exits: if it `waits`, waits up to their deadlines for the calls that peers
    /// need. Gives the text to print if a call has failed and the program has not been told.
    fn finish_for_exit(&self, waits: bool) -> Option<String>;
    /// After that: fails the calls that are still unfinished, if their streams are to be held, and
    /// returns whether there are any. The process must then end without aborting them.
    fn abandon_held_calls(&self) -> bool;
    /// Completes the process's trace, while the device can still be asked.
    fn close_trace(&self);
    /// Lets the rank's failed calls be aborted from now on, though the program has not been told.
    fn end_hold(&self);
    /// Gives every rank every rank's value for this step of set-up.
    fn all_gather(&self, step: u64, value: Vec<u8>, deadline: Instant) -> Result<Vec<Vec<u8>>>;
    /// Fails if a rank has gone, or has failed, during set-up.
    fn check_setup(&self) -> Result<()>;
}

impl Health {
    /// The timeout where none is given.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

    /// A healthy state, whose waits may last `timeout` each.
    pub fn new(timeout: Duration) -> Arc<Self> {
        static NEXT_JOB: AtomicU64 = AtomicU64::new(0);
        Self::of(NEXT_JOB.fetch_add(1, Ordering::Relaxed), None, timeout)
    }

    /// The state of a communicator of these `members` of the job, or of all its ranks. It fails
    /// when this one does, but not the other way round.
    #[doc(hidden)]
    pub fn child(&self, members: Option<Box<[usize]>>) -> Arc<Self> {
        let child = Self::of(self.job, members, self.timeout());
        self.subscribe(&child);
        child
    }

    /// The first error, if there is one. One load when there is none.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.error.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Records `error` unless one came before, and returns whichever was first.
    pub fn fail(&self, error: Error) -> Error {
        let peers = self.peers();
        let history = peers.as_ref().map(|peers| peers.history());
        // A communicator may fail with one of another job, whose ranks mean nothing to it.
        let is_foreign = self.members.is_some() && error.origin().is_some_and(|it| it != self.job);
        let error = if is_foreign { error.with_ranks([]) } else { error };
        let origin = error.origin().or(Some(self.job));
        let error = error.numbered_for(self.members.as_deref()).with_origin(origin);
        let error = error.with_history(history);
        let first = self.error.get_or_init(|| error);
        // Unlike the listeners, this is done by every caller, any of whom may go on to release the
        // work that is queued behind the failed call.
        peers.iter().for_each(|peers| peers.fail_dependents(first));
        self.notify();
        first.clone()
    }

    /// Whether all ranks that `error` names are known to be this job's. The program's own error
    /// is taken to name those.
    #[doc(hidden)]
    pub fn knows_ranks_of(&self, error: &Error) -> bool {
        let is_the_programs = error.kind() == ErrorKind::Other && error.is_unnumbered();
        error.job_ranks().is_empty() || is_the_programs || error.origin() == Some(self.job)
    }

    /// Tells `listener` of the failure when it comes, or now if it has, for as long as it lives.
    pub fn subscribe(&self, listener: &Arc<impl FailureListener + 'static>) {
        let mut listeners = lock(&self.listeners);
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(Arc::downgrade(listener) as Weak<dyn FailureListener>);
        drop(listeners);
        self.notify();
    }

    /// Whether `rank` has gone. That is an error only for a call that needs it.
    pub fn absence(&self, rank: usize) -> Option<Absence> {
        self.peers()?.absence(rank)
    }

    /// The cause of `error`, which names no rank, if that lies with a peer: a vendor's library may
    /// notice a dying rank first. It asks them, which takes under a second.
    pub fn explain(&self, error: Error) -> Error {
        let cause = match self.peers() {
            Some(peers) if self.check().is_ok() => peers.explain(error),
            _ => error,
        };
        self.check().err().unwrap_or(cause)
    }

    /// After a failure, waits until the queued work may be aborted. A GPU backend calls this first,
    /// on a thread of its own, since aborted work leaves and sends wrong data.
    ///
    /// It waits until the other ranks know of the failure, for under a second. If the program can
    /// read the outputs without asking `ccl`, it also waits until the program has been given the
    /// error, and ends the process if that takes too long.
    pub fn wait_until_told(&self) {
        self.release_streams(|| ());
    }

    /// As [`wait_until_told`](Self::wait_until_told), and runs `prepare` before any stream goes on.
    #[doc(hidden)]
    pub fn release_streams(&self, prepare: impl FnOnce()) {
        let peers = self.peers();
        if let Some(peers) = &peers {
            peers.clone().wait_until_told();
        }
        prepare();
        if let Some(peers) = peers {
            peers.release_streams();
        }
    }

    /// Fails it at the program's request. If the program has polled an earlier error, streams go on.
    #[doc(hidden)]
    pub fn abort(&self, error: Error) {
        self.fail(error);
        if let Some(peers) = self.peers() {
            peers.note_abort_request();
        }
    }

    /// Whether a call that this rank has issued may still be running. It asks the device.
    #[doc(hidden)]
    pub fn has_unfinished_calls(&self) -> bool {
        self.peers().is_some_and(|peers| peers.has_unfinished_calls())
    }

    /// Says who knows about the other ranks.
    #[doc(hidden)]
    pub fn attach(&self, peers: Weak<dyn Peers>) {
        let _ = self.peers.set(peers);
    }

    /// Gives what was attached, while the rank has not left.
    #[doc(hidden)]
    pub fn peers(&self) -> Option<Arc<dyn Peers>> {
        self.peers.get()?.upgrade()
    }

    /// Tells the listeners that a rank has gone.
    #[doc(hidden)]
    pub fn notify_absence(&self) {
        let listeners = lock(&self.listeners).clone();
        listeners.iter().filter_map(Weak::upgrade).for_each(|listener| listener.on_absence());
    }

    /// How long one operation may take.
    pub fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_ns.load(Ordering::Relaxed))
    }

    /// Changes the timeout.
    #[doc(hidden)]
    pub fn set_timeout(&self, timeout: Duration) {
        let nanos = u64::try_from(timeout.as_nanos()).unwrap_or(u64::MAX);
        self.timeout_ns.store(nanos, Ordering::Relaxed);
    }

    /// When a wait that begins now must end.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.timeout()
    }

    fn of(job: u64, members: Option<Box<[usize]>>, timeout: Duration) -> Arc<Self> {
        let (error, timeout_ns, listeners, peers) = Default::default();
        let health = Self { error, job, members, timeout_ns, listeners, peers };
        health.set_timeout(timeout);
        Arc::new(health)
    }

    fn notify(&self) {
        let Some(error) = self.error.get() else { return };
        let listeners = std::mem::take(&mut *lock(&self.listeners));
        for listener in listeners.iter().filter_map(Weak::upgrade) {
            listener.on_failure(error);
        }
    }
}

impl FailureListener for Health {
    fn on_failure(&self, error: &Error) {
        self.fail(error.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_error_stays_and_flows_only_downwards() {
        let job = Health::new(Duration::MAX);
        let (a, b) = (job.child(None), job.child(None));
        a.fail(Error::other("a"));
        assert_eq!((job.check(), b.check()), (Ok(()), Ok(())));
        job.fail(Error::other("job"));
        assert_eq!(a.fail(Error::other("later")), Error::other("a"));
        assert_eq!(b.check(), Err(Error::other("job")));
        assert_eq!(job.child(None).check(), Err(Error::other("job")));
        assert!(job.deadline() > Instant::now());
    }

    #[test]
    fn ranks_do_not_pass_to_a_communicator_of_another_job() {
        let (ours, theirs) = (Health::new(Duration::MAX), Health::new(Duration::MAX));
        let communicator = |job: &Health| job.child(Some([0, 1].into()));
        let error = communicator(&theirs).fail(Absence::Left.error("barrier", &[1]));
        assert!(theirs.knows_ranks_of(&error) && !ours.knows_ranks_of(&error));
        assert_eq!(communicator(&theirs).fail(error.clone()).rank(), Some(1));
        assert_eq!(communicator(&ours).fail(error).rank(), None);
    }
}
