//! Lanes: the sequences within which a communicator's calls keep their order across streams.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use ccl_core::Result;
use ccl_core::sync::lock;

use crate::Device;
use crate::device::stream::{AFTER_FAILURE, Doubts, Mark, Queue, Replays, SLICE, unfinished_work};
use crate::monitor::{Entry, Ledger, Line, Watch};

/// One lane for the collectives, then for each peer one to send and one to receive. Each is made
/// on first use.
pub(super) struct Lanes {
    lanes: Box<[OnceLock<Box<Mutex<Lane>>>]>,
    pub watch: Arc<Watch>,
}

/// Its lock is held while a call is issued, which on the inline stream is until it is done.
pub(super) struct Lane {
    pub ledger: Arc<Ledger>,
    /// The last call, if it was queued.
    last: Option<Mark>,
    /// The mark of a call that is over. The next call records it again, which spares it the pool.
    spent: Option<Mark>,
    /// Whether the ledger has its `replays`.
    has_replays: bool,
}

impl Lanes {
    pub fn new(watch: Arc<Watch>) -> Self {
        Self { lanes: (0..1 + 2 * watch.members().len()).map(|_| OnceLock::new()).collect(), watch }
    }

    #[inline]
    pub fn of(&self, line: Line) -> &Mutex<Lane> {
        let index = match line {
            Line::Collectives => 0,
            Line::SendsTo(peer) => 1 + 2 * peer,
            Line::ReceivesFrom(peer) => 2 + 2 * peer,
        };
        let new = || Lane {
            ledger: self.watch.ledger(line),
            last: None,
            spent: None,
            has_replays: false,
        };
        self.lanes[index].get_or_init(|| Box::new(Mutex::new(new())))
    }

    /// Moves the lanes into the result.
    pub fn take(&mut self) -> Self {
        Self { lanes: std::mem::take(&mut self.lanes), watch: self.watch.clone() }
    }

    /// Waits for all queued calls, and returns the error of one that failed.
    pub fn drain(&self, device: &Device) -> Result<()> {
        self.used().try_for_each(|lane| {
            Lane::drain(lane, device)?;
            let ledger = lock(lane).ledger.clone();
            ledger.replays.get().map_or(Ok(()), |replays| self.drain_replays(replays))
        })
    }

    /// Waits for the calls in the graphs that the program has launched by itself. The watchdog keeps
    /// the deadline of one that has begun, and of a call that they may be queued behind.
    fn drain_replays(&self, replays: &Replays) -> Result<()> {
        let (watch, mut waited) = (&self.watch, Duration::ZERO);
        while !replays.wait(SLICE)? {
            if let Err(error) = watch.health.check() {
                watch.note_error_seen();
                return replays.wait(AFTER_FAILURE).and(Err(error));
            }
            waited = if watch.is_device_in_a_call() { Duration::ZERO } else { waited + SLICE };
            if waited >= watch.health.timeout() {
                watch.health.fail(unfinished_work(watch.health.timeout()));
            }
        }
        Ok(())
    }

    /// As [`drain`](Self::drain), but for an error that the program has already been given.
    pub fn finish(&self, device: &Device) -> Result<()> {
        let seen = self.watch.error_seen.load(Ordering::Relaxed);
        self.drain(device).or_else(|error| if seen { Ok(()) } else { Err(error) })
    }

    /// Whether [`finish`](Self::finish) may wait, for queued calls or for a peer's word on them.
    pub fn is_busy(&self) -> bool {
        let is_open =
            |lane: &Lane| lane.is_running() || lane.last.is_some() && !lane.doubts().confirm();
        self.used().any(|lane| is_open(&lock(lane)))
    }

    /// Whether a queued call is still to finish on the device.
    pub fn is_running(&self) -> bool {
        self.used().any(|lane| lock(lane).is_running())
    }

    fn used(&self) -> impl Iterator<Item = &Mutex<Lane>> {
        self.lanes.iter().filter_map(|lane| lane.get().map(|lane| &**lane))
    }
}

impl Lane {
    /// Waits for the lane's queued calls, and returns the error of one that failed. Another
    /// communicator's failure on the same stream is not its concern.
    pub fn drain(lane: &Mutex<Self>, device: &Device) -> Result<()> {
        let lane = lock(lane);
        let (Some(last), doubts) = (lane.last.clone(), lane.doubts()) else { return Ok(()) };
        drop(lane);
        doubts.drain(&last, device.timeout())?;
        doubts.settle()
    }

    /// Orders the coming call on `queue` after the lane's last.
    #[inline(always)]
    pub fn follow(&mut self, queue: Queue) -> Result<()> {
        if self.has_replays || matches!(queue, Queue::Captured(_)) {
            self.follow_replays(queue)?;
        }
        if self.last.as_ref().is_none_or(|last| queue.carries(last)) {
            return Ok(());
        }
        self.follow_from_elsewhere(queue)
    }

    /// Orders later launches of the program's own graphs after the call just given to `queue`.
    #[inline(always)]
    pub fn precede_replays(&self, queue: Queue) -> Result<()> {
        if !self.has_replays {
            return Ok(());
        }
        self.ledger.replays.get().map_or(Ok(()), |replays| replays.after_call(queue))
    }

    #[inline(never)]
    fn follow_replays(&mut self, queue: Queue) -> Result<()> {
        if let Queue::Captured(stream) = queue
            && !self.has_replays
            && queue.is_foreign_capture()
            && let Some(replays) = Replays::new(stream.device(), self.last.as_ref())?
        {
            stream.device().expose();
            self.ledger.replays.get_or_init(|| replays);
            self.has_replays = true;
        }
        self.ledger.replays.get().map_or(Ok(()), |replays| replays.before_call(queue))
    }

    fn follow_from_elsewhere(&mut self, queue: Queue) -> Result<()> {
        let Some(last) = &self.last else { return Ok(()) };
        if let Queue::Inline(_) = queue {
            let doubts = self.doubts();
            queue.follow(last, &doubts)?;
            self.last = None;
            return doubts.settle();
        }
        queue.follow(last, &Doubts::default())
    }

    /// As [`Queue::mark`], for a call of this lane.
    #[inline]
    pub fn mark(&mut self, queue: Queue, doubts: &Doubts) -> Result<Option<Mark>> {
        queue.mark_with(self.spent.take(), doubts)
    }

    /// Notes that call `seq`, the next in order, was queued, and is done when `mark` is.
    #[inline(always)]
    pub fn queued(&mut self, seq: u64, mark: Mark, entry: &Entry) {
        self.spent = self.ledger.hand_over_queued(seq, &mark, entry);
        self.last = Some(mark);
    }

    /// Makes whatever follows the lane's last call follow the work that `mark` stands for.
    pub fn extend_to(&mut self, mark: Option<Mark>) {
        self.last = mark.or(self.last.take());
    }

    /// Adds call `seq` of this lane to `doubts`.
    #[inline]
    pub fn doubt(&self, seq: u64, doubts: &mut Doubts) {
        doubts.add(&self.ledger.progress, seq);
    }

    fn is_running(&self) -> bool {
        self.last.as_ref().is_some_and(|last| !last.is_done())
            || self.ledger.replays.get().is_some_and(|replays| !replays.is_idle())
    }

    fn doubts(&self) -> Doubts {
        let mut doubts = Doubts::default();
        if let Some(seq) = self.ledger.queued().checked_sub(1) {
            self.doubt(seq, &mut doubts);
        }
        doubts
    }
}
