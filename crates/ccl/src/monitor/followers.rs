//! Finds the calls of other communicators that are queued behind a failed one, and fails them too.
//!
//! They may read its output, through kernels and events that `ccl` does not see, and would send wrong
//! data to ranks that know of no failure. A call that finishes while the failed one is held does not
//! depend on it. One that makes no progress is taken to.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ccl_core::{Error, LaneId, OpKind};

use super::CommMonitor;
use crate::device::PooledEvent;
use crate::lane::{Entry, OpLog};

/// A lane may stand still for this many looks.
const LOOKS: u32 = 60;
pub(super) const PAUSE: Duration = Duration::from_millis(5);

/// The work that a device's healthy communicators had queued at some moment.
#[derive(Default)]
pub(super) struct Followers(Vec<Follower>);

struct Follower {
    monitor: Weak<CommMonitor>,
    log: Arc<OpLog>,
    /// How many calls the lane had, and how many of them were over at the last look.
    issued: u64,
    finished: u64,
    /// Stands for the launches of the program's own graphs.
    launches: Option<PooledEvent>,
    idle_looks: u32,
    /// Whether it is known to wait for a failed call, and not just suspected to.
    is_on_a_held_stream: bool,
    /// Whether polls of its communicator wait until it is dropped.
    is_awaited: bool,
}

impl Followers {
    /// Notes the work that is now queued beside that of `failed`.
    pub fn of(failed: &CommMonitor) -> Self {
        let is_held = failed.holds_streams() && failed.verifies_calls();
        let mut others = if is_held { failed.on_same_device() } else { Vec::new() };
        others.retain(|other| other.health.check().is_ok());
        let of_lane = |monitor: &Arc<CommMonitor>, log: Arc<OpLog>| Follower {
            monitor: Arc::downgrade(monitor),
            issued: log.issued(),
            finished: 0,
            launches: log.replays.get().and_then(|it| it.pending()),
            idle_looks: 0,
            is_on_a_held_stream: false,
            is_awaited: false,
            log,
        };
        let lanes =
            others.iter().flat_map(|it| it.logs().into_iter().map(move |lane| of_lane(it, lane)));
        Self(lanes.collect())
    }

    /// Makes polls of their communicators wait for the outcome of [`fail_stalled`](Self::fail_stalled).
    pub fn awaited(mut self) -> Self {
        for follower in &mut self.0 {
            if let Some(monitor) = follower.monitor.upgrade() {
                monitor.report.judgements.fetch_add(1, Relaxed);
                follower.is_awaited = true;
            }
        }
        self
    }

    /// Waits until each lane has finished that work, or has stalled and been failed, or until `stop`.
    pub fn fail_stalled(mut self, failed: &CommMonitor, stop: impl Fn() -> bool) {
        let Err(cause) = failed.health.check() else { return };
        while !stop() {
            self.0.retain_mut(|follower| {
                let monitor = follower.monitor.upgrade().filter(|it| it.health.check().is_ok());
                let Some(monitor) = monitor.filter(|_| follower.may_follow(failed)) else {
                    return false;
                };
                if follower.idle_looks >= LOOKS {
                    if !follower.is_on_a_held_stream {
                        monitor.report.note_failure_on_suspicion();
                    }
                    monitor.health.fail(passed_on(&cause, failed, &monitor));
                }
                true
            });
            if self.0.is_empty() {
                return;
            }
            std::thread::sleep(PAUSE);
        }
    }
}

impl Follower {
    /// Looks at the lane, and returns whether some of its work may be waiting for that of `failed`.
    fn may_follow(&mut self, failed: &CommMonitor) -> bool {
        let Ok((finished, mark)) = self.log.poll() else { return false };
        self.idle_looks = if finished > self.finished { 0 } else { self.idle_looks + 1 };
        self.finished = finished;
        let sends = !matches!(self.log.lane, LaneId::Recv(_));
        if sends && self.launches.as_ref().is_some_and(|it| !it.is_done()) {
            return true;
        } else if finished >= self.issued {
            return false;
        }
        let entries = || (finished..self.issued).rev().map(|seq| self.log.entry(seq));
        let follows = |log: &Arc<OpLog>| {
            let Ok((first, held)) = log.poll() else { return true };
            self.is_on_a_held_stream |=
                mark.as_ref().zip(held).is_some_and(|(it, held)| it.is_after(&held));
            // A graph's launch may have come at any time.
            let since = match log.replays.get().filter(|it| !it.is_idle()) {
                Some(_) => 0,
                None => log.entry(first).map_or(u64::MAX, |it| it.millis),
            };
            let may_read = |entry: Option<Entry>| {
                entry.is_none_or(|it| {
                    it.millis >= since && (it.is_launch() || it.signature.kind != OpKind::Barrier)
                })
            };
            self.is_on_a_held_stream || sends && entries().any(may_read)
        };
        failed.logs().iter().any(follows)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        if let Some(monitor) = self.monitor.upgrade().filter(|_| self.is_awaited) {
            monitor.report.judgements.fetch_sub(1, Relaxed);
        }
    }
}

/// Gives the error for `follower`. Ranks of another job mean nothing to it.
fn passed_on(cause: &Error, failed: &CommMonitor, follower: &CommMonitor) -> Error {
    let context = format!("a call was queued behind one that failed on {:?}", failed.name);
    if Arc::ptr_eq(&failed.rank_monitor, &follower.rank_monitor) {
        return cause.clone().context(context);
    }
    Error::new(cause.kind(), format!("{context}: {cause}"))
}
