//! Finds the calls of other communicators that are queued behind a failed one, and fails them too.
//!
//! They may read its output, through kernels and events that `ccl` does not see, and would send wrong
//! data to ranks that know of no failure. A call that finishes while the failed one is held does not
//! depend on it. One that makes no progress is taken to.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ccl_core::{Error, OpKind};

use super::{Ledger, Line, Watch};
use crate::device::stream::Mark;

/// A lane may stand still for this many looks.
const LOOKS: u32 = 60;
pub(super) const PAUSE: Duration = Duration::from_millis(5);

/// The work that a device's healthy communicators had queued at some moment.
#[derive(Default)]
pub(super) struct Followers(Vec<Follower>);

struct Follower {
    watch: Weak<Watch>,
    ledger: Arc<Ledger>,
    /// How many calls the lane had, and how many of them were over at the last look.
    issued: u64,
    finished: u64,
    /// Stands for the launches of the program's own graphs.
    launches: Option<Mark>,
    idle_looks: u32,
    /// Whether it is known to wait for a failed call, and not just suspected to.
    is_on_a_held_stream: bool,
    /// Whether polls of its communicator wait until it is dropped.
    is_awaited: bool,
}

impl Followers {
    /// Notes the work that is now queued beside that of `failed`.
    pub fn of(failed: &Watch) -> Self {
        let is_held = failed.holds_streams() && failed.is_unchecked();
        let mut others = if is_held { failed.on_same_device() } else { Vec::new() };
        others.retain(|other| other.health.check().is_ok());
        let of_lane = |watch: &Arc<Watch>, ledger: Arc<Ledger>| Follower {
            watch: Arc::downgrade(watch),
            issued: ledger.issued(),
            finished: 0,
            launches: ledger.replays.get().and_then(|it| it.pending()),
            idle_looks: 0,
            is_on_a_held_stream: false,
            is_awaited: false,
            ledger,
        };
        let lanes = others
            .iter()
            .flat_map(|it| it.ledgers().into_iter().map(move |lane| of_lane(it, lane)));
        Self(lanes.collect())
    }

    /// Makes polls of their communicators wait for the outcome of [`fail_stalled`](Self::fail_stalled).
    pub fn awaited(mut self) -> Self {
        for follower in &mut self.0 {
            if let Some(watch) = follower.watch.upgrade() {
                watch.report.judgements.fetch_add(1, Relaxed);
                follower.is_awaited = true;
            }
        }
        self
    }

    /// Waits until each lane has finished that work, or has stalled and been failed, or until `stop`.
    pub fn fail_stalled(mut self, failed: &Watch, stop: impl Fn() -> bool) {
        let Err(cause) = failed.health.check() else { return };
        while !stop() {
            self.0.retain_mut(|follower| {
                let watch = follower.watch.upgrade().filter(|it| it.health.check().is_ok());
                let Some(watch) = watch.filter(|_| follower.may_follow(failed)) else {
                    return false;
                };
                if follower.idle_looks >= LOOKS {
                    if !follower.is_on_a_held_stream {
                        watch.report.note_failure_on_suspicion();
                    }
                    watch.health.fail(passed_on(&cause, failed, &watch));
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
    fn may_follow(&mut self, failed: &Watch) -> bool {
        let Ok((finished, mark)) = self.ledger.poll() else { return false };
        self.idle_looks = if finished > self.finished { 0 } else { self.idle_looks + 1 };
        self.finished = finished;
        let sends = !matches!(self.ledger.line, Line::ReceivesFrom(_));
        if sends && self.launches.as_ref().is_some_and(|it| !it.is_done()) {
            return true;
        } else if finished >= self.issued {
            return false;
        }
        let entries = || (finished..self.issued).rev().map(|seq| self.ledger.entry(seq));
        let follows = |ledger: &Arc<Ledger>| {
            let Ok((first, held)) = ledger.poll() else { return true };
            self.is_on_a_held_stream |=
                mark.as_ref().zip(held).is_some_and(|(it, held)| it.is_after(&held));
            // A graph's launch may have come at any time.
            let since = match ledger.replays.get().filter(|it| !it.is_idle()) {
                Some(_) => 0,
                None => ledger.entry(first).map_or(u64::MAX, |it| it.millis),
            };
            let may_read = |entry: Option<super::Entry>| {
                entry.is_none_or(|it| {
                    it.millis >= since && (it.is_launch() || it.signature.kind != OpKind::Barrier)
                })
            };
            self.is_on_a_held_stream || sends && entries().any(may_read)
        };
        failed.ledgers().iter().any(follows)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        if let Some(watch) = self.watch.upgrade().filter(|_| self.is_awaited) {
            watch.report.judgements.fetch_sub(1, Relaxed);
        }
    }
}

/// Gives the error for `follower`. Ranks of another job mean nothing to it.
fn passed_on(cause: &Error, failed: &Watch, follower: &Watch) -> Error {
    let context = format!("a call was queued behind one that failed on {:?}", failed.name);
    if Arc::ptr_eq(&failed.hub, &follower.hub) {
        return cause.clone().context(context);
    }
    Error::new(cause.kind(), format!("{context}: {cause}"))
}
