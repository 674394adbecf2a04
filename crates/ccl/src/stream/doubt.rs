//! Doubts: queued operations that a result depends on, and that may yet turn out to have failed.
//!
//! A failed operation still drains from its stream, so a completed event alone proves nothing. An
//! operation is known to be good once it is seen complete while its communicator is still healthy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Health, Result};
use smallvec::SmallVec;

use super::Mark;

/// How far a sequence of operations, which run in order, is known to be good.
pub(crate) struct Progress {
    health: Arc<Health>,
    /// Operations numbered below this succeeded. It orders nothing: events order the data.
    good: AtomicU64,
    /// Set when the failure is returned to the program. It orders nothing.
    error_seen: Arc<AtomicBool>,
}

/// For each sequence that a result depends on, the last operation that it needs.
#[derive(Clone, Default)]
pub(crate) struct Doubts(SmallVec<[(Arc<Progress>, u64); 4]>);

/// What a host wait adds to the timeout, so that a backend's own timeout, which can name the
/// missing ranks, comes first.
const GRACE: Duration = Duration::from_secs(1);

/// How long work may take to drain once its communicator has failed. It may be behind other work
/// that an abort does not end.
const AFTER_FAILURE: Duration = Duration::from_secs(3);
/// How often a host wait looks for a failure.
const SLICE: Duration = Duration::from_millis(100);

impl Progress {
    pub fn new(health: Arc<Health>, error_seen: Arc<AtomicBool>) -> Arc<Self> {
        Arc::new(Self { health, good: AtomicU64::new(0), error_seen })
    }

    /// Notes that operation `seq` succeeded, and so did those before it.
    pub fn confirm(&self, seq: u64) {
        self.good.fetch_max(seq + 1, Ordering::Relaxed);
    }

    fn is_good(&self, seq: u64) -> bool {
        seq < self.good.load(Ordering::Relaxed)
    }
}

impl Doubts {
    pub fn add(&mut self, progress: &Arc<Progress>, seq: u64) {
        if let Some((_, last)) = self.0.iter_mut().find(|(p, _)| Arc::ptr_eq(p, progress)) {
            *last = seq.max(*last);
        } else if !progress.is_good(seq) {
            self.0.retain(|(progress, seq)| !progress.is_good(*seq));
            self.0.push((progress.clone(), seq));
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(progress, seq)| self.add(progress, *seq));
    }

    /// The error of the first operation that is known to have failed, or may have.
    pub fn check(&self) -> Result<()> {
        self.open().try_for_each(|(progress, _)| {
            progress
                .health
                .check()
                .inspect_err(|_| progress.error_seen.store(true, Ordering::Relaxed))
        })
    }

    /// Given that all the operations are complete: confirms those that succeeded, and checks.
    pub fn settle(&self) -> Result<()> {
        if self.confirm() { Ok(()) } else { self.check() }
    }

    /// Given that all the operations are complete: confirms those that succeeded, and returns
    /// whether all did.
    pub fn confirm(&self) -> bool {
        let healthy = self.open().filter(|(progress, _)| progress.health.check().is_ok());
        healthy.for_each(|(progress, seq)| progress.confirm(*seq));
        self.open().next().is_none()
    }

    /// Waits until `mark`, which follows all the operations, is complete, whether or not they
    /// succeeded. The limit is their timeout, or `otherwise`; passing it fails their communicators.
    pub fn drain(&self, mark: &Mark, otherwise: Duration) -> Result<()> {
        let timeouts = self.open().map(|(progress, _)| progress.health.timeout());
        let timeout = timeouts.max().unwrap_or(otherwise);
        let (started, mut failed_at) = (Instant::now(), None);
        let error = loop {
            match mark.wait(SLICE) {
                Ok(true) => return Ok(()),
                Ok(false) if started.elapsed().saturating_sub(GRACE) < timeout => {}
                Ok(false) => {
                    let message = format!(
                        "queued work did not finish within {timeout:?}; a rank may be missing"
                    );
                    break Error::new(ErrorKind::Timeout, message);
                }
                Err(error) => break error,
            }
            if self.open().any(|(progress, _)| progress.health.check().is_err())
                && failed_at.get_or_insert_with(Instant::now).elapsed() > AFTER_FAILURE
            {
                self.check()?;
            }
        };
        self.open().for_each(|(progress, _)| drop(progress.health.fail(error.clone())));
        self.check().and(Err(error))
    }

    fn open(&self) -> impl Iterator<Item = &(Arc<Progress>, u64)> {
        self.0.iter().filter(|(progress, seq)| !progress.is_good(*seq))
    }
}
