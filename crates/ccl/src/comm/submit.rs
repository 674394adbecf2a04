//! Hands checked calls to the backend, in order with the work before them, and tracks them.

use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard};

use ccl_core::sync::lock;
use ccl_core::{Call, Error, ErrorKind, OpKind, Result};
use smallvec::SmallVec;

use super::lane::Lane;
use super::request::{Arguments, Request};
use super::{Communicator, graph, staging};
use crate::device::buffer::Gates;
use crate::device::stream::{Doubts, Mark, Queue};
use crate::monitor::{Backlog, Entry, Line};

/// Something for each operation of a batch. Up to 16 need no allocation.
pub(super) type List<T> = SmallVec<[T; 16]>;

impl Communicator {
    #[inline(always)]
    #[track_caller]
    pub(super) fn issue(&self, arguments: Arguments<'_>) -> Result<()> {
        let mut request = Request::unbound(self, &arguments);
        request.bind(arguments.buffers)?;
        let is_direct = !request.is_loopback() && !request.needs_copy();
        let (is_inline, is_tracked) = (self.stream.is_inline(), request.is_tracked());
        let result = if is_direct && is_inline && !is_tracked {
            run_inline(&request)
        } else if is_direct && (is_inline || !request.has_host_slice() && !request.is_barrier()) {
            dispatch_one(&request)
        } else {
            issue_and_wait(std::slice::from_ref(&request))
        };
        result.map_err(|error| fail([self].into_iter(), error))
    }
}

/// Issues `requests` as one, and waits for them if a host slice or a barrier asks for that.
pub(super) fn submit(requests: &[Request]) -> Result<()> {
    issue_and_wait(requests).map_err(|error| fail(requests.iter().map(|it| it.comm), error))
}

/// Any error but a refusal fails the communicators, or they would be a call behind their peers.
#[cold]
pub(super) fn fail<'a>(
    comms: impl Iterator<Item = &'a Communicator> + Clone,
    error: Error,
) -> Error {
    let healthy = || comms.clone().all(|comm| comm.require_healthy().is_ok());
    if is_refusal(&error) && healthy() { error } else { fail_all(comms, error) }
}

#[cold]
pub(super) fn fail_all<'a>(
    comms: impl Iterator<Item = &'a Communicator> + Clone,
    error: Error,
) -> Error {
    let Some(first) = comms.clone().next() else { return error };
    let check = || comms.clone().try_for_each(Communicator::require_healthy);
    // The first to fail gives the ranks their numbering.
    let cause = check().err().unwrap_or_else(|| first.shared.health.fail(error));
    for shared in comms.clone().map(|comm| &comm.shared) {
        shared.health.fail(cause.clone());
        shared.lanes.watch.note_error_seen();
    }
    check().err().unwrap_or(cause)
}

fn issue_and_wait(requests: &[Request]) -> Result<()> {
    check_loopbacks(requests)?;
    if requests.iter().any(|request| request.has_host_slice() || request.needs_copy()) {
        staging::submit(requests)?;
    } else {
        dispatch(requests, |request| request.comm.stream.queue())?;
    }
    for barrier in requests.iter().filter(|request| request.is_barrier()) {
        if let Queue::Deferred(_) = barrier.comm.stream.queue()?
            && !barrier.comm.overlapping
        {
            barrier.wait()?;
        }
    }
    Ok(())
}

/// What [`dispatch`] comes to for one call on the inline stream, with no other work on its buffers.
/// Nanoseconds count here.
fn run_inline(request: &Request) -> Result<()> {
    let shared = &*request.comm.shared;
    let (queue, mut lane) = (Queue::Inline(&shared.device), lock(request.lane()));
    request.comm.require_healthy()?;
    lane.follow(queue)?;
    let mut calls = [request.call(queue)];
    calls[0].seq = lane.ledger.issued();
    shared.gate.admit(&calls).map_err(|error| request.blame(error))?;
    let mut entry = request.entry(&calls[0], queue);
    request.enter(&lane, &calls[0], &mut entry);
    if shared.lanes.watch.is_unchecked() {
        let mut backlog = Backlog::default();
        request.post(&lane, &mut calls[0], &entry, &mut backlog)?;
        backlog.finish()?;
        if shared.lanes.watch.is_strict() {
            shared.lanes.watch.agree(&lane.ledger)?;
        }
    }
    // SAFETY: the call was checked, and ordered above; it is done before the borrows end.
    let enqueue = || unsafe { shared.backend.enqueue(&calls) };
    let result = shared.probe.as_ref().map_or_else(enqueue, |it| it.around(queue, &calls, enqueue));
    // SAFETY: the output is borrowed for writing.
    unsafe { request.output.repair_bools() };
    result.map_err(|error| shared.health.fail(error))?;
    lane.ledger.hand_over(calls[0].seq);
    Ok(())
}

/// Enqueues `requests`, each on the queue that `queue_of` gives. One with a host slice must get an
/// inline queue, on a device that works on host memory.
pub(super) fn dispatch<'a>(
    requests: &[Request<'a>],
    queue_of: impl Fn(&Request<'a>) -> Result<Queue<'a>>,
) -> Result<()> {
    if requests.is_empty() {
        return Ok(());
    }
    // Lanes are locked in the order of their addresses, so that batches cannot deadlock.
    let mut order: List<_> = requests.iter().map(Request::lane).collect();
    order.sort_unstable_by_key(|&lane| &raw const *lane);
    order.dedup_by_key(|lane| &raw const **lane);
    let mut lanes: List<_> = order.iter().map(|lane| lock(lane)).collect();
    // A gate may block, so the streams are asked about captures only after it.
    let gates = gates(requests);
    let _inside = gates.enter();
    let (mut steps, mut calls, mut streams) = (List::new(), List::new(), List::new());
    for request in requests {
        let lane = order.partition_point(|&lane| (&raw const *lane) < &raw const *request.lane());
        let queue = queue_of(request)?;
        let call = request.call(queue);
        let id = queue.deferred_to();
        let doubts = streams.iter().position(|&it| it == id).unwrap_or_else(|| {
            streams.push(id);
            streams.len() - 1
        });
        steps.push(Step { lane, doubts, queue, entry: request.entry(&call, queue) });
        calls.push(call);
    }
    let mut doubts: List<_> = streams.iter().map(|_| Doubts::default()).collect();
    run(requests, &mut lanes, &mut doubts, &mut steps, &mut calls)
}

/// [`dispatch`] for one call on its own stream. The compiler drops the loops of [`run`] here.
#[inline(never)]
fn dispatch_one(request: &Request) -> Result<()> {
    let (requests, mut lanes) = (std::slice::from_ref(request), [lock(request.lane())]);
    let gates = gates(requests);
    let _inside = gates.enter();
    let queue = request.comm.stream.queue()?;
    let mut calls = [request.call(queue)];
    let step = Step { lane: 0, doubts: 0, queue, entry: request.entry(&calls[0], queue) };
    run(requests, &mut lanes, &mut [Doubts::default()], &mut [step], &mut calls)
}

/// Where one request of a batch goes.
struct Step<'a> {
    /// An index into the batch's locked lanes.
    lane: usize,
    /// An index into its doubts. Each stream has its own, since one may end before another.
    doubts: usize,
    queue: Queue<'a>,
    entry: Entry,
}

/// Orders, enters, enqueues and tracks at least one request, each with its step and its call. The
/// caller is inside their gates.
#[inline(always)]
fn run<'a>(
    requests: &[Request<'a>],
    lanes: &mut [MutexGuard<Lane>],
    doubts: &mut [Doubts],
    steps: &mut [Step<'a>],
    calls: &mut [Call],
) -> Result<()> {
    let first = &requests[0];
    for (request, step) in requests.iter().zip(&*steps) {
        request.comm.require_healthy()?;
        lanes[step.lane].follow(step.queue)?;
        acquire(request, step.queue, &mut doubts[step.doubts])?;
        if request.comm.device().is_host() {
            if request.input.is_foreign() {
                doubts[step.doubts].merge(&request.comm.stream.unseen_on_host());
            }
            if request.output.is_foreign() {
                request.comm.stream.note_foreign_output();
            }
        }
    }
    if steps.iter().any(|step| matches!(step.queue, Queue::Captured(_))) {
        graph::follow_captured(requests, &steps.iter().map(|it| it.queue).collect::<List<_>>())?;
    }
    for (request, step) in requests.iter().zip(&*steps) {
        doubts[step.doubts].bind(&request.comm.shared.health)?;
    }
    let shared = &*first.comm.shared;
    shared.gate.admit(calls).map_err(|error| first.blame(error))?;
    for ((request, step), call) in requests.iter().zip(&mut *steps).zip(&mut *calls) {
        let lane = &lanes[step.lane];
        call.seq = lane.ledger.issued();
        request.enter(lane, call, &mut step.entry);
        match step.queue {
            Queue::Deferred(_) => lane.doubt(call.seq, &mut doubts[step.doubts]),
            Queue::Captured(_) => {
                call.ticket = request.comm.watch().ticket(call.seq, step.entry);
                request.lend_lane(call.seq);
            }
            Queue::Inline(_) => {}
        }
    }
    let mut backlog = Backlog::default();
    for ((request, step), call) in requests.iter().zip(&*steps).zip(&mut *calls) {
        request.post(&lanes[step.lane], call, &step.entry, &mut backlog)?;
    }
    backlog.finish()?;
    for (request, step) in requests.iter().zip(&*steps) {
        if request.comm.watch().is_strict() {
            request.comm.watch().agree(&lanes[step.lane].ledger)?;
        }
    }
    // SAFETY: the calls were checked, and ordered above under their lanes' locks. Memory is
    // kept alive by `release` below, by its owner's promise, or by a borrow that outlasts the call.
    let enqueue = || unsafe { shared.backend.enqueue(calls) };
    let probe = shared.probe.as_ref();
    let result = probe.map_or_else(enqueue, |it| it.around(steps[0].queue, calls, enqueue));
    // Even a failed batch may have queued some work, so it is tracked all the same.
    let mut result = result.map_err(|error| fail_all(requests.iter().map(|it| it.comm), error));
    let mut passed_on = None;
    for (index, (request, step)) in requests.iter().zip(&*steps).enumerate() {
        let (lane, doubts, seq) = (&mut lanes[step.lane], &doubts[step.doubts], calls[index].seq);
        let mark = passed_on.take().unwrap_or_else(|| lane.mark(step.queue, doubts));
        if steps.get(index + 1).is_some_and(|next| next.queue.is(step.queue)) {
            passed_on = Some(mark.clone());
        }
        release(request, step.queue, &mark, doubts);
        result = result.and_then(|()| lane.precede_replays(step.queue));
        // SAFETY: the output is borrowed for writing.
        unsafe { request.output.repair_bools() };
        match mark {
            Ok(Some(mark)) => lane.queued(seq, mark, &step.entry),
            Ok(None) if result.is_ok() => lane.ledger.hand_over(seq),
            Ok(None) => {}
            Err(error) => result = result.and(Err(error)),
        }
    }
    // A failure that came while they were being issued lets their streams go on, so it must be seen.
    let mut queued = requests.iter().filter(|request| request.comm.watch().is_unchecked());
    result.and_then(|()| queued.try_for_each(|request| request.comm.require_healthy()))
}

#[inline(always)]
fn gates(requests: &[Request]) -> Gates {
    let mut gates = Gates::default();
    for request in requests {
        request.each_operand(|buffer, access| gates.include(buffer, access));
    }
    gates
}

/// Orders `request` after the work on its buffers.
#[inline(always)]
fn acquire(request: &Request, queue: Queue, doubts: &mut Doubts) -> Result<()> {
    let mut result = Ok(());
    request.each_operand(
        #[inline(always)]
        |buffer, access| {
            if result.is_ok() && buffer.needs_order(queue) {
                result = buffer.acquire(access, queue, doubts);
            }
        },
    );
    result
}

/// Orders later work on its buffers after it.
#[inline(always)]
fn release(request: &Request, queue: Queue, mark: &Result<Option<Mark>>, doubts: &Doubts) {
    request.each_operand(
        #[inline(always)]
        |buffer, access| {
            if buffer.needs_order(queue) {
                buffer.release(access, queue, mark, doubts);
            }
        },
    );
}

fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported)
}

/// A message from a rank to itself has its receive in the same batch, as the vendors demand.
fn check_loopbacks(requests: &[Request]) -> Result<()> {
    let ends = |kind| {
        let wanted = |request: &&Request| request.is_loopback() && request.signature.kind == kind;
        let mut ends: List<_> = requests.iter().filter(wanted).collect();
        ends.sort_by_key(|request| (&raw const *request.comm.shared, request.tag));
        ends
    };
    let Some(any) = requests.iter().find(|request| request.is_loopback()) else { return Ok(()) };
    let message = |request: &&Request| {
        let signature = request.signature;
        (&raw const *request.comm.shared, request.tag, signature.dtype, signature.count)
    };
    if ends(OpKind::Send).iter().map(message).eq(ends(OpKind::Recv).iter().map(message)) {
        return Ok(());
    }
    let message = "a rank's sends to itself and receives from itself must match, in one batch";
    Err(any.blame(Error::invalid(message)))
}

impl<'a> Request<'a> {
    /// Waits until it is done, once it has been issued.
    pub fn wait(&self) -> Result<()> {
        Lane::drain(self.lane(), self.comm.device())
    }

    #[inline]
    pub fn lane(&self) -> &'a Mutex<Lane> {
        self.comm.shared.lanes.of(Line::of(&self.signature))
    }

    /// What the backend gets, but for the number.
    #[inline(always)]
    fn call(&self, queue: Queue) -> Call<'a> {
        Call::new(&*self.comm.shared.backend, queue.raw(), self.op(), 0, self.site)
    }

    #[inline(always)]
    fn entry(&self, call: &Call, queue: Queue) -> Entry {
        let untimed = if self.comm.untimed { Entry::UNTIMED } else { 0 };
        let captured = if let Queue::Captured(_) = queue { Entry::CAPTURED } else { 0 };
        let (shared, mut entry) =
            (&self.comm.shared, Entry::new(&call.op, self.site, untimed | captured));
        if shared.has_windows.load(Ordering::Relaxed)
            && let Some(places) = shared.backend.window_offsets(&call.op)
        {
            entry.set_windows(places);
        }
        entry
    }

    /// Enters it in the ledger of its lane, as `call`.
    #[inline(always)]
    fn enter(&self, lane: &Lane, call: &Call, entry: &mut Entry) {
        self.comm.watch().enter(&lane.ledger, entry, Some(&call.op));
    }

    /// Compares it with the other ranks' calls, and says what the stream must wait for after it.
    #[inline(always)]
    fn post(
        &self,
        lane: &Lane,
        call: &mut Call,
        entry: &Entry,
        backlog: &mut Backlog,
    ) -> Result<()> {
        let (shared, ledger) = (&*self.comm.shared, &*lane.ledger);
        let watch = &shared.lanes.watch;
        call.then_wait = watch.wait_after((ledger, call.seq), &call.op, &*shared.backend);
        watch.post_call((ledger.line, call.seq), entry, Some(&call.op), backlog)
    }

    #[inline]
    fn is_tracked(&self) -> bool {
        self.input.is_tracked() || self.output.is_tracked()
    }

    #[inline]
    fn is_barrier(&self) -> bool {
        self.signature.kind == OpKind::Barrier
    }

    #[inline]
    fn is_loopback(&self) -> bool {
        self.signature.kind.is_point_to_point() && self.signature.root == self.comm.rank()
    }
}
