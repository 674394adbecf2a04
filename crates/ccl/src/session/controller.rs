//! What all handles of a session share: the schedule, and the ways to wait for the schedule.
//!
//! A thread that waits reads the replies itself, so no other thread stands between a call and its
//! result. The session's *progress thread* takes over only for futures, and for work that nobody
//! waits for.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{Error, Result, ensure};
use ccl_cpu::session_pipes::SessionPipes;

use super::pending::Wait;
use super::queue::WorkerQueue;
use super::remote::Borrow;
use super::rpc::{Rpc, overlap};
use super::schedule::Schedule;
use super::wire::{self, Command, Work};
use crate::worker::AnyTask;

/// A future may be woken this much later than its deadline.
const WAKE_TOLERANCE: Duration = Duration::from_millis(1);

pub(super) struct Controller {
    pub world_size: usize,
    pub group_size: usize,
    pub pipes: Arc<SessionPipes>,
    /// The tasks that have been called, by address, which is how thread workers find them.
    pub tasks: Mutex<BTreeMap<usize, &'static dyn AnyTask>>,
    schedule: Mutex<Schedule>,
    /// The futures that are waiting, by the address of their dependencies. A waker may own a
    /// remote, so no waker is woken or dropped under a lock.
    futures: Mutex<HashMap<usize, (Wait, Waker)>>,
    /// Whether the progress thread should end. The pipes' wake-ups order this flag.
    ended: AtomicBool,
}

impl Controller {
    pub fn new(world_size: usize, group_size: usize, timeout: Duration) -> Result<Arc<Self>> {
        let pipes =
            SessionPipes::create(world_size).map_err(|e| Error::io("making shared memory", e))?;
        let workers =
            (0..world_size).map(|rank| WorkerQueue::new(pipes.controller_ends(rank))).collect();
        let schedule = Mutex::new(Schedule::new(workers, group_size, timeout));
        let (tasks, futures, ended) = Default::default();
        Ok(Arc::new(Self { world_size, group_size, pipes, tasks, schedule, futures, ended }))
    }

    /// Queues a call on `ranks`.
    pub fn call(
        self: &Arc<Self>,
        work: Work,
        ranks: Range<usize>,
        borrows: &[Borrow<'_>],
        payload: &[u8],
    ) -> Result<Arc<Rpc>> {
        let name = work.name();
        self.check_borrows(borrows).map_err(|error| error.context(&name))?;
        let ids = borrows.iter().map(|borrow| (borrow.slot.made.id, borrow.mutably)).collect();
        self.with_room(ranks.clone(), |schedule| {
            schedule.check()?;
            let (id, mut deps) = (schedule.next_id, Vec::new());
            for borrow in borrows {
                borrow.slot.add_deps(&borrow.ranks, id, &mut deps);
            }
            // The program has had this error, so nothing later would bring it up again.
            let mut failures = deps.iter().filter_map(|dep| dep.failure_for(id));
            if let Some(failure) = failures.find(|failure| failure.cause.was_reported_by(id)) {
                let error = failure.cause.acknowledge(id);
                return Err(error.context(format_args!("{name} was not run")));
            }
            let frame = wire::frame(&Command::Call(id, work, ids), payload)?;
            let rpc = schedule.add(name, ranks, frame, Some(deps));
            for borrow in borrows.iter().filter(|borrow| borrow.mutably) {
                borrow.slot.changed_by(&rpc, &borrow.ranks);
            }
            Ok(rpc)
        })
    }

    /// Reads or changes the schedule, and then advances it.
    pub fn with<T>(&self, change: impl FnOnce(&mut Schedule) -> T) -> T {
        self.step(change, true).0
    }

    /// Waits until `poll` returns a result. Until then, `poll` returns how long it may be left
    /// alone.
    pub fn block<T>(&self, mut poll: impl FnMut(&mut Schedule) -> Result<T, Duration>) -> T {
        let mut last = self.with(&mut poll);
        loop {
            let limit = match last {
                Ok(result) => return result,
                Err(limit) => limit,
            };
            self.pipes.wait_for_progress(true, limit, || {
                let moved;
                (last, moved) = self.step(&mut poll, true);
                moved || last.is_ok()
            });
        }
    }

    /// Waits until no RPC is left, the session cannot go on, or no worker has finished anything for
    /// the session's timeout.
    pub fn drain(&self) {
        let since = Instant::now();
        self.block(|schedule| {
            let left = schedule.time_left(since, u64::MAX);
            let is_over = schedule.is_empty() || schedule.check().is_err() || left.is_zero();
            if is_over { Ok(()) } else { Err(left) }
        });
    }

    /// Has the progress thread wake `waker` when `wait` is over.
    pub fn wake_when_over(&self, wait: Wait, waker: &Waker) {
        let entry = (wait, waker.clone());
        let replaced = lock(&self.futures).insert(key(&entry.0), entry);
        drop(replaced);
        self.wake_progress_thread();
    }

    /// Undoes [`wake_when_over`](Self::wake_when_over).
    pub fn forget(&self, wait: &Wait) {
        let removed = lock(&self.futures).remove(&key(wait));
        drop(removed);
    }

    /// Runs the progress thread, until [`end_progress_thread`](Self::end_progress_thread).
    pub fn run_progress_thread(&self) {
        let mut eager = false;
        loop {
            let mut limit = None;
            self.pipes.wait_for_attention_request(|| {
                limit = self.wake_ready_futures().0;
                limit.is_some() || self.ended.load(Ordering::Relaxed)
            });
            let Some(limit) = limit else { return };
            let started = Instant::now();
            let is_sooner =
                |left: Duration| left.saturating_add(started.elapsed() + WAKE_TOLERANCE) < limit;
            eager = self.pipes.wait_for_progress(eager, limit, || {
                let (left, moved) = self.wake_ready_futures();
                moved || left.is_none_or(is_sooner)
            });
        }
    }

    /// Lets the progress thread end, once no RPC is left.
    pub fn end_progress_thread(&self) {
        self.ended.store(true, Ordering::Relaxed);
        self.wake_progress_thread();
    }

    fn wake_progress_thread(&self) {
        self.pipes.request_attention();
        self.pipes.announce();
    }

    /// Wakes the futures that are ready. Returns the time until the progress thread must look
    /// again, if it must, and whether anything has happened.
    fn wake_ready_futures(&self) -> (Option<Duration>, bool) {
        let mut ready = Vec::new();
        let look = |schedule: &mut Schedule| {
            let mut limit = schedule.needs_attention().then_some(Schedule::AUDIT_INTERVAL);
            ready.extend(lock(&self.futures).extract_if(|_, (wait, _)| {
                let left = wait.time_left(schedule);
                limit = limit.into_iter().chain(left).min();
                left.is_none()
            }));
            limit
        };
        let state = self.step(look, false);
        ready.into_iter().for_each(|(_, (_, waker))| waker.wake());
        state
    }

    /// Runs `change` between two advances of the schedule, and also returns whether anything has
    /// happened. With `delegate`, what is left to do is passed on to the progress thread.
    fn step<T>(&self, change: impl FnOnce(&mut Schedule) -> T, delegate: bool) -> (T, bool) {
        let mut schedule = lock(&self.schedule);
        let before = schedule.advance();
        let result = change(&mut schedule);
        let moved = schedule.advance() || before;
        let needs_attention = delegate && schedule.needs_attention();
        drop(schedule);
        if moved {
            self.pipes.announce();
        }
        if needs_attention {
            self.pipes.request_attention();
        }
        (result, moved)
    }

    /// Waits until the queues of `ranks` have room, and then runs `add`.
    fn with_room<T>(
        &self,
        ranks: Range<usize>,
        add: impl FnOnce(&mut Schedule) -> Result<T>,
    ) -> Result<T> {
        let (mut add, mut since) = (Some(add), None);
        self.block(|schedule| {
            let is_full = schedule.workers[ranks.clone()].iter().any(WorkerQueue::is_full);
            if let Some(add) = add.take_if(|_| !is_full || schedule.check().is_err()) {
                return Ok(add(schedule));
            }
            let left = schedule.time_left(*since.get_or_insert_with(Instant::now), u64::MAX);
            let timed_out = || schedule.timeout_error(u64::MAX).context("the queue is full");
            if left.is_zero() { Ok(Err(timed_out())) } else { Err(left) }
        })
    }

    fn check_borrows(self: &Arc<Self>, borrows: &[Borrow<'_>]) -> Result<()> {
        for (index, borrow) in borrows.iter().enumerate() {
            let name = &borrow.slot.made.name;
            let is_ours = Arc::ptr_eq(self, &borrow.slot.controller);
            ensure!(is_ours, "the remote from {name} is another session's");
            borrow.slot.require(&borrow.ranks)?;
            let conflicts = borrows[..index].iter().any(|other| {
                std::ptr::eq(other.slot, borrow.slot)
                    && (other.mutably || borrow.mutably)
                    && overlap(&borrow.ranks, &other.ranks)
            });
            ensure!(!conflicts, "the remote from {name} is passed twice, and is written to");
        }
        Ok(())
    }
}

fn key(wait: &Wait) -> usize {
    Arc::as_ptr(&wait.deps).addr()
}
