//! Hands checked calls to the backend, in order with the work before them, and tracks them.

use std::sync::{Mutex, MutexGuard};

use ccl_core::sync::lock;
use ccl_core::{Call, Error, ErrorKind, OpKind, Result};
use smallvec::SmallVec;

use super::lane::Lane;
use super::request::{Arguments, Request};
use super::{Communicator, graph, staging};
use crate::buffer::Gates;
use crate::monitor::{Entry, Line};
use crate::stream::{Doubts, Queue};

/// Something for each operation of a batch. Up to 16 need no allocation.
pub(super) type List<T> = SmallVec<[T; 16]>;

impl Communicator {
    #[inline(always)]
    #[track_caller]
    pub(super) fn issue(&self, arguments: Arguments<'_>) -> Result<()> {
        let request = Request::new(self, arguments)?;
        if self.stream.is_inline() && !request.is_loopback() && !request.needs_copy() {
            return run_inline(&request).map_err(|error| fail([self].into_iter(), error));
        }
        submit(std::slice::from_ref(&request))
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
    let healthy = || comms.clone().all(|comm| comm.check().is_ok());
    if is_refusal(&error) && healthy() { error } else { fail_all(comms, error) }
}

#[cold]
pub(super) fn fail_all<'a>(
    comms: impl Iterator<Item = &'a Communicator> + Clone,
    error: Error,
) -> Error {
    let Some(first) = comms.clone().next() else { return error };
    let check = || comms.clone().try_for_each(Communicator::check);
    // The first to fail gives the ranks their numbering.
    let cause = check().err().unwrap_or_else(|| first.shared.health.fail(error));
    for shared in comms.clone().map(|comm| &comm.shared) {
        shared.health.fail(cause.clone());
        shared.lanes.note_error_seen();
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
    for barrier in requests.iter().filter(|request| request.signature.kind == OpKind::Barrier) {
        if let Queue::Deferred(_) = barrier.comm.stream.queue()?
            && !barrier.comm.overlapping
        {
            barrier.wait()?;
        }
    }
    Ok(())
}

/// What [`dispatch`] comes to for one call on the inline stream, where nanoseconds count.
fn run_inline(request: &Request) -> Result<()> {
    let shared = &*request.comm.shared;
    let (queue, mut doubts) = (Queue::Inline(&shared.device), Doubts::default());
    let mut lane = lock(request.lane());
    let tracked = request.input.is_tracked() || request.output.is_tracked();
    let gates = tracked.then(|| Gates::of(request.operands()));
    let _inside = gates.as_ref().map(Gates::enter);
    request.comm.check()?;
    lane.follow(queue)?;
    if tracked {
        acquire(request, queue, &mut doubts)?;
    }
    let seq = lane.ledger.issued();
    let calls = [Call::new(&*shared.backend, queue.raw(), request.op(), seq, request.site)];
    shared.gate.admit(&calls).map_err(|error| request.blame(error))?;
    request.enter(&lane, &calls[0], 0);
    if shared.lanes.watch.is_strict() {
        shared.lanes.watch.agree(&lane.ledger)?;
    }
    // SAFETY: the call was checked, and ordered above; it is done before the borrows end.
    let enqueue = || unsafe { shared.backend.enqueue(&calls) };
    let result = shared.probe.as_ref().map_or_else(enqueue, |it| it.around(queue, &calls, enqueue));
    // SAFETY: the output is borrowed for writing.
    unsafe { request.output.repair_bools() };
    result.map_err(|error| shared.health.fail(error))?;
    lane.ledger.hand_over(seq, None);
    if tracked {
        for (buffer, access) in request.operands() {
            buffer.release(access, queue, &Ok(None), &doubts);
        }
    }
    Ok(())
}

/// Enqueues `requests`, each on the queue that `queue_of` gives. One with a host slice must get an
/// inline queue, on a device that works on host memory.
pub(super) fn dispatch<'a>(
    requests: &[Request<'a>],
    queue_of: impl Fn(&Request<'a>) -> Result<Queue<'a>>,
) -> Result<()> {
    let Some(first) = requests.first() else { return Ok(()) };
    let mut lanes = LockedLanes::new(requests);
    let gates = Gates::of(requests.iter().flat_map(Request::operands));
    let _inside = gates.enter();
    let (mut queues, mut doubts) = (List::new(), Doubts::default());
    for request in requests {
        let queue = queue_of(request)?;
        request.comm.check()?;
        lanes.of(request).follow(queue)?;
        acquire(request, queue, &mut doubts)?;
        queues.push(queue);
    }
    if queues.iter().any(|queue| matches!(queue, Queue::Captured(_))) {
        graph::follow_captured(requests, &queues)?;
    }
    let mut calls = List::new();
    for (request, queue) in requests.iter().zip(&queues) {
        let shared = &*request.comm.shared;
        doubts.bind(&shared.health)?;
        calls.push(Call::new(&*shared.backend, queue.raw(), request.op(), 0, request.site));
    }
    let backend = &*first.comm.shared.backend;
    first.comm.shared.gate.admit(&calls).map_err(|error| first.blame(error))?;
    let mut entries = List::new();
    for ((request, queue), call) in requests.iter().zip(&queues).zip(&mut calls) {
        let (lane, captured) = (lanes.of(request), matches!(queue, Queue::Captured(_)));
        call.seq = lane.ledger.issued();
        let entry = request.enter(lane, call, if captured { Entry::CAPTURED } else { 0 });
        match queue {
            Queue::Deferred(_) => lane.doubt(call.seq, &mut doubts),
            Queue::Captured(_) => {
                call.ticket = request.comm.watch().ticket(call.seq, entry);
                request.lend_lane(call.seq);
            }
            Queue::Inline(_) => {}
        }
        entries.push(entry);
    }
    for request in requests.iter().filter(|request| request.comm.watch().is_strict()) {
        request.comm.watch().agree(&lanes.of(request).ledger)?;
    }
    // SAFETY: the calls were checked, and ordered above under their lanes' locks. Memory is
    // kept alive by `release` below, by its owner's promise, or by a borrow that outlasts the call.
    let enqueue = || unsafe { backend.enqueue(&calls) };
    let probe = first.comm.shared.probe.as_ref();
    let result = probe.map_or_else(enqueue, |it| it.around(queues[0], &calls, enqueue));
    // Even a failed batch may have queued some work, so it is tracked all the same.
    let mut result = result.map_err(|error| fail_all(requests.iter().map(|it| it.comm), error));
    let mut mark = Ok(None);
    for (index, (request, &queue)) in requests.iter().zip(&queues).enumerate() {
        if index == 0 || !queue.is(queues[index - 1]) {
            mark = queue.mark(&doubts);
        }
        let (lane, seq) = (lanes.of(request), calls[index].seq);
        match &mark {
            Ok(Some(mark)) => {
                lane.queued(mark);
                lane.ledger.hand_over(seq, Some((mark, &entries[index])));
            }
            Ok(None) if result.is_ok() => lane.ledger.hand_over(seq, None),
            Ok(None) => {}
            Err(error) => result = result.and(Err(error.clone())),
        }
        for (buffer, access) in request.operands() {
            buffer.release(access, queue, &mark, &doubts);
        }
        // SAFETY: the output is borrowed for writing.
        unsafe { request.output.repair_bools() };
    }
    result
}

/// Orders `request` after the work on its buffers.
fn acquire(request: &Request, queue: Queue, doubts: &mut Doubts) -> Result<()> {
    request.operands().try_for_each(|(buffer, access)| buffer.acquire(access, queue, doubts))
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

    /// Enters it in the ledger of its lane, as `call`.
    #[inline(always)]
    fn enter(&self, lane: &Lane, call: &Call, flags: u8) -> Entry {
        let untimed = if self.comm.untimed { Entry::UNTIMED } else { 0 };
        let mut entry = Entry::new(&call.op, self.site, flags | untimed);
        self.comm.watch().enter(&lane.ledger, &mut entry, Some(&call.op));
        entry
    }

    #[inline]
    fn is_loopback(&self) -> bool {
        self.signature.kind.is_point_to_point() && self.signature.root == self.comm.rank()
    }
}

/// The lanes of a batch, locked in the order of their addresses so that batches cannot deadlock.
struct LockedLanes<'a>(List<(*const Mutex<Lane>, MutexGuard<'a, Lane>)>);

impl<'a> LockedLanes<'a> {
    fn new(requests: &[Request<'a>]) -> Self {
        let mut lanes: List<_> = requests.iter().map(Request::lane).collect();
        lanes.sort_unstable_by_key(|&lane| &raw const *lane);
        lanes.dedup_by_key(|lane| &raw const **lane);
        Self(lanes.iter().map(|&lane| (&raw const *lane, lock(lane))).collect())
    }

    fn of(&mut self, request: &Request) -> &mut Lane {
        let index = self.0.partition_point(|(lane, _)| *lane < &raw const *request.lane());
        &mut self.0[index].1
    }
}
