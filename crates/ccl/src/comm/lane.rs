//! Lanes: the sequences within which a communicator's calls keep their order across streams.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{Health, OpKind, Result, Signature};

use crate::Device;
use crate::stream::{Doubts, Mark, Progress, Queue};

/// One lane for the collectives, then for each peer one to send and one to receive.
#[derive(Default)]
pub(super) struct Lanes {
    lanes: Box<[Mutex<Lane>]>,
    /// Whether the communicator's error has been returned to the program. It orders nothing.
    error_seen: Arc<AtomicBool>,
}

/// Its lock is held while a call is issued, which on the inline stream is until it is done.
pub(super) struct Lane {
    progress: Arc<Progress>,
    issued: u64,
    /// The last call, if it was queued.
    last: Option<Mark>,
}

impl Lanes {
    pub fn new(health: &Arc<Health>, world_size: usize) -> Self {
        let error_seen = Arc::<AtomicBool>::default();
        let progress = || Progress::new(health.clone(), error_seen.clone());
        let lane = |_| Mutex::new(Lane { progress: progress(), issued: 0, last: None });
        Self { lanes: (0..1 + 2 * world_size).map(lane).collect(), error_seen }
    }

    #[inline]
    pub fn of(&self, call: &Signature) -> &Mutex<Lane> {
        &self.lanes[match call.kind {
            OpKind::Send => 1 + 2 * call.root,
            OpKind::Recv => 2 + 2 * call.root,
            _ => 0,
        }]
    }

    /// Waits for all queued calls, and returns the error of one that failed.
    pub fn drain(&self, device: &Device) -> Result<()> {
        self.lanes.iter().try_for_each(|lane| Lane::drain(lane, device))
    }

    /// As [`drain`](Self::drain), but for an error that the program has already been given.
    pub fn finish(&self, device: &Device) -> Result<()> {
        let seen = self.error_seen.load(Ordering::Relaxed);
        self.drain(device).or_else(|error| if seen { Ok(()) } else { Err(error) })
    }

    pub fn note_error_seen(&self) {
        self.error_seen.store(true, Ordering::Relaxed);
    }

    /// Whether any call is still queued.
    pub fn is_busy(&self) -> bool {
        self.lanes.iter().any(|lane| lock(lane).last.as_ref().is_some_and(|last| !last.is_done()))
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
    #[inline]
    pub fn follow(&mut self, queue: Queue) -> Result<()> {
        let Some(last) = &self.last else { return Ok(()) };
        if let Queue::Inline(_) = queue {
            let doubts = self.doubts();
            queue.follow(last, &doubts)?;
            self.last = None;
            return doubts.settle();
        }
        queue.follow(last, &Doubts::default())
    }

    /// Takes the next sequence number.
    #[inline]
    pub fn next(&mut self) -> u64 {
        self.issued += 1;
        self.issued - 1
    }

    /// Gives back the last number, whose call the backend refused.
    pub fn retract(&mut self) {
        self.issued -= 1;
    }

    /// Notes that the last call was queued, and is done when `mark` is.
    pub fn queued(&mut self, mark: &Mark) {
        self.last = Some(mark.clone());
    }

    /// Adds call `seq` of this lane to `doubts`.
    pub fn doubt(&self, seq: u64, doubts: &mut Doubts) {
        doubts.add(&self.progress, seq);
    }

    fn doubts(&self) -> Doubts {
        let mut doubts = Doubts::default();
        if let Some(seq) = self.issued.checked_sub(1) {
            self.doubt(seq, &mut doubts);
        }
        doubts
    }
}
