//! Graphs: captured work whose launch is one call on each lane that it uses.

use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard};

use ccl_core::sync::lock;
use ccl_core::{DType, Error, Op, OpKind, Result, Signature, Span};

use super::Communicator;
use super::lane::Lane;
use super::request::Request;
use super::submit::{List, fail, fail_all};
use crate::Stream;
use crate::device::buffer::{Claim, Gates};
use crate::device::stream::{
    CurrentRun, Doubts, Executable, Holdings, HostRun, Keepsake, Mark, Queue,
};
use crate::fork::Creator;
use crate::monitor::{Backlog, Entry, Line};
use crate::trace::{Subject, is_joint};

/// Work that [`Stream::capture`] recorded, to be run as often as needed.
///
/// It keeps its buffers and communicators alive, and may be dropped while a launch is queued.
#[must_use = "nothing runs until it is launched"]
pub struct Graph {
    stream: Stream,
    /// `None` only while it is dropped. The lock keeps launches in order.
    state: Mutex<Option<State>>,
    claims: Box<[Claim]>,
    gates: Gates,
    /// In the order of the lanes' addresses.
    lanes: Box<[GraphLane]>,
    host_functions: Option<CurrentRun>,
    creator: Creator,
}

struct State {
    executable: Executable,
    extras: Vec<Keepsake>,
    /// The last launch, if it was queued.
    last: Option<Mark>,
    /// Whether a launch has no mark, so that nothing says when it ends.
    is_lost: bool,
}

/// A lane that a graph has calls on.
pub(crate) struct GraphLane {
    comm: Communicator,
    /// What its ledger shows for a launch. The count is the number of the first captured call.
    signature: Signature,
    /// Whether one of the calls [`is_joint`].
    joint: bool,
    /// Whether one was captured while streams were not held, and so has no wait after it.
    has_unheld_calls: bool,
}

impl Communicator {
    /// [Captures](Stream::capture) this handle's stream while `work` makes calls on it.
    ///
    /// ```
    /// # ccl::launch().workers(2).threads(|comm| {
    /// let mut x = comm.device().zeros::<u32>(1)?;
    /// let graph = comm.capture(|comm| comm.all_reduce(&mut x, ccl::ReduceOp::Sum))?;
    /// for step in 0..3 {
    ///     x.copy_from_slice(&[step])?;
    ///     graph.launch()?;
    ///     assert_eq!(x.to_vec()?, [2 * step]);
    /// }
    /// # Ok(()) })?; Ok::<(), ccl::Error>(())
    /// ```
    pub fn capture(&self, work: impl FnOnce(&Self) -> Result<()>) -> Result<Graph> {
        self.stream.capture(|| work(self))
    }
}

impl Stream {
    /// Records the calls, copies, overlaps and [host functions](Self::run_with) that `work` gives
    /// this stream, and on a GPU any other work, without running them. All ranks capture the same
    /// calls, also where `work` then fails. The stream is as before however `work` ends.
    ///
    /// It is an error if all the calls went elsewhere. Outside the capture, this thread is refused
    /// any use of memory that captured work writes, and any writing of memory that it reads.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (executable, Holdings { claims, lanes, extras, host_functions }) =
            self.record_graph(work)?;
        Ok(Graph {
            stream: self.clone(),
            state: Mutex::new(Some(State { executable, extras, last: None, is_lost: false })),
            gates: Gates::of(claims.values().map(Claim::operand)),
            claims: claims.into_values().collect(),
            lanes: lanes.into_values().collect(),
            host_functions,
            creator: Creator::this_process(),
        })
    }
}

impl Graph {
    /// Queues the work on the stream that it was captured from. As with any call, it is ordered
    /// against other use of its buffers and communicators, every rank launches its own graph of the
    /// same capture, and an error fails the communicators.
    #[track_caller]
    pub fn launch(&self) -> Result<()> {
        self.launch_on(&self.stream)
    }

    /// As [`launch`](Self::launch), on another stream of the device.
    #[track_caller]
    pub fn launch_on(&self, stream: &Stream) -> Result<()> {
        self.creator.require("graph")?;
        self.stream.device().require(stream.device(), "stream")?;
        let queue = stream.refuse_capture("a launch")?;
        self.issue(queue, Location::caller()).map_err(|error| fail(self.comms(), error))
    }

    fn comms(&self) -> impl Iterator<Item = &Communicator> + Clone {
        self.lanes.iter().map(|lane| &lane.comm)
    }

    fn issue(&self, queue: Queue, site: &'static Location<'static>) -> Result<()> {
        let mut state = lock(&self.state);
        let State { executable, last, is_lost, .. } =
            state.as_mut().expect("it is not being dropped");
        let lanes = self.lanes.iter().map(|it| it.comm.shared.lanes.of(Line::of(&it.signature)));
        let mut lanes: List<_> = lanes.map(lock).collect();
        let _inside = self.gates.enter();
        let (operands, mut doubts) = (|| self.claims.iter().map(Claim::operand), Doubts::default());
        self.comms().try_for_each(Communicator::check)?;
        lanes.iter_mut().try_for_each(|lane| lane.follow(queue))?;
        last.iter().try_for_each(|last| queue.follow(last, &Doubts::default()))?;
        operands().try_for_each(|(buffer, access)| buffer.acquire(access, queue, &mut doubts))?;

        let mut entries = List::new();
        for (GraphLane { comm, signature, .. }, lane) in self.lanes.iter().zip(&lanes) {
            let (seq, untimed) = (lane.ledger.issued(), u8::from(comm.untimed) * Entry::UNTIMED);
            let op = Op::new(*signature, Span::EMPTY, Span::EMPTY);
            let mut entry = Entry::new(&op, site, Entry::LAUNCH | untimed);
            comm.watch().enter(&lane.ledger, &mut entry, None);
            lane.doubt(seq, &mut doubts);
            entries.push((seq, entry));
        }
        let device = self.stream.device();
        let host_run =
            self.host_functions.as_ref().map(|it| (it, HostRun::new(device, &mut doubts)));
        // Any of its communicators may send on what another has written.
        self.comms().try_for_each(|comm| doubts.bind(&comm.shared.health))?;
        let mut backlog = Backlog::default();
        for ((comm, lane), (seq, entry)) in self.comms().zip(&lanes).zip(&entries) {
            comm.shared.lanes.watch.post_call(
                (lane.ledger.line, *seq),
                entry,
                None,
                &mut backlog,
            )?;
        }
        backlog.finish()?;
        for (comm, lane) in self.comms().zip(&lanes).filter(|(comm, _)| comm.watch().is_strict()) {
            comm.watch().agree(&lane.ledger)?;
        }

        // SAFETY: the stream is of the graph's device, is not being captured, and was ordered above.
        // The graph holds its buffers, and `release` keeps them until the launch is done.
        let launch = || unsafe { device.raw().launch_graph(executable.raw, queue.raw()) };
        let launch = || match host_run {
            // SAFETY: as above.
            Some((current, run)) => unsafe { current.around(run, (device, queue), launch) },
            None => launch(),
        };
        // Every rank shows it under the same communicator.
        let shown = self
            .lanes
            .iter()
            .zip(&entries)
            .max_by_key(|(lane, _)| (lane.joint, lane.comm.watch().id));
        let traced =
            shown.and_then(|(it, (seq, _))| Some((it.comm.shared.probe.as_ref()?, it, *seq)));
        let result = match traced {
            Some((probe, lane, seq)) => {
                let slice = (Subject::Launch(lane.joint), site, Some(probe.place(seq)));
                probe.tracer.around(queue, slice, launch)
            }
            None => launch(),
        };
        let close = |((it, lane), (seq, _)): ((&GraphLane, &MutexGuard<Lane>), &(u64, _))| {
            let (comm, watch) = (&it.comm, it.comm.watch());
            let late =
                || it.has_unheld_calls.then(|| watch.wait_while_failed(&lane.ledger, *seq))?;
            if let Some(wait) = watch.wait_for_other_hosts(lane.ledger.line, *seq).or_else(late) {
                // SAFETY: as above.
                unsafe { comm.shared.backend.queue_wait(wait, queue.raw()) }?;
            }
            lane.precede_replays(queue)
        };
        let result =
            result.and_then(|()| self.lanes.iter().zip(&lanes).zip(&entries).try_for_each(close));
        let mut result = result.map_err(|error| fail_all(self.comms(), error));
        if let Queue::Inline(_) = queue {
            result = result.and_then(|()| doubts.settle());
        }

        let mark = match self.host_functions {
            Some(_) if result.is_err() => queue.mark_failed(&doubts),
            _ => queue.mark(&doubts),
        };
        operands().for_each(|(buffer, access)| buffer.release(access, queue, &mark, &doubts));
        *is_lost |= mark.is_err();
        *last = mark?.filter(|_| !matches!(queue, Queue::Inline(_)));
        for (lane, (seq, entry)) in lanes.iter_mut().zip(&entries) {
            if let Some(mark) = last {
                lane.queued(*seq, mark.clone(), entry);
            } else if result.is_ok() {
                lane.ledger.hand_over(*seq);
            }
        }
        // As after a call, a failure that came meanwhile must be seen.
        let mut queued = self.comms().filter(|comm| comm.watch().is_unchecked());
        result.and_then(|()| queued.try_for_each(Communicator::check))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("stream", &self.stream).finish_non_exhaustive()
    }
}

/// The backend's graph goes first, or on another thread: a communicator's teardown waits for it.
impl Drop for Graph {
    fn drop(&mut self) {
        match lock(&self.state).take() {
            Some(State { executable, extras, last, is_lost: false })
                if !self.creator.is_ancestor() =>
            {
                self.stream.device().reaper().drop_after(last.as_ref(), (executable, extras));
            }
            lost => std::mem::forget(lost),
        }
    }
}

/// Orders a batch, some of which is being captured, after the captured calls on its lanes.
#[cold]
pub(super) fn follow_captured(requests: &[Request], queues: &[Queue]) -> Result<()> {
    let capture = |queue: &Queue| match queue {
        Queue::Captured(stream) => {
            Some(stream.recording().filter(|it| it.is_ours()).map(|it| Arc::as_ptr(&it)))
        }
        _ => None,
    };
    if queues.iter().any(|queue| capture(queue) != capture(&queues[0])) {
        let message = "the streams of a batch must all be in one capture, or none";
        return Err(requests[0].blame(Error::invalid(message)));
    }
    requests.iter().try_for_each(|request| {
        let (stream, lane) = (&request.comm.stream, request.lane_address());
        stream.recording().map_or(Ok(()), |it| it.acquire(stream, lane..lane + 1, true))
    })
}

impl Request<'_> {
    /// Makes its lane part of the graph that it is captured in as call `seq`, if that is ours.
    #[cold]
    pub(super) fn lend_lane(&self, seq: u64) {
        let Some(recording) = self.comm.stream.recording().filter(|it| it.is_ours()) else {
            return self.comm.watch().note_foreign_capture();
        };
        let mut signature = Signature::new(OpKind::Barrier, DType::U8);
        if self.signature.kind.is_point_to_point() {
            (signature.kind, signature.root) = (self.signature.kind, self.signature.root);
        }
        signature.count = seq as usize;
        recording.hold(|holdings| {
            let new = || GraphLane {
                comm: self.comm.clone(),
                signature,
                joint: false,
                has_unheld_calls: false,
            };
            let lane = holdings.lanes.entry(self.lane_address()).or_insert_with(new);
            lane.joint |= is_joint(&self.signature);
            lane.has_unheld_calls |= !self.comm.watch().holds_streams();
            lane.comm.untimed |= self.comm.untimed;
        });
    }

    fn lane_address(&self) -> usize {
        std::ptr::from_ref(self.lane()).addr()
    }
}
