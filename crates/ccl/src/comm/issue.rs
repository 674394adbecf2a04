//! Issues operations: chooses between the inline fast path, [staging] and [`submit`].

use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard};

use ccl_core::sync::lock;
use ccl_core::{Call, Error, LaneId, Op, OpKind, Result};

use super::submit::{LaneCall, List, Work, compare, fail, submit};
use super::validate::CheckedOp;
use super::{Communicator, Operation, graph, staging};
use crate::device::{Access, RangeLocks, RawBuffer, StreamMode, StreamWork};
use crate::lane::{Lane, LogEntry};

impl Communicator {
    /// Issues `operation` on this handle's stream, as the method of its kind does.
    // It is inlined, so that the operation is never built in memory, and a known kind keeps only its
    // own checks.
    #[inline(always)]
    pub fn issue(&self, operation: Operation<'_>) -> Result<()> {
        let mut op = CheckedOp::unchecked(self, &operation);
        op.check(&operation).map_err(|error| op.blame(error))?;
        let is_direct = !op.is_loopback() && !op.needs_copy();
        let (is_inline, is_tracked) = (self.stream.is_inline(), op.is_tracked());
        let result = if is_direct && is_inline && !is_tracked {
            run_inline(&op)
        } else if is_direct && (is_inline || !op.has_host_slice() && !op.is_barrier()) {
            submit_one(&op)
        } else {
            issue_and_wait(std::slice::from_ref(&op))
        };
        result.map_err(|error| fail([self].into_iter(), error))
    }
}

/// Issues `ops` as one batch, and waits for them if a host slice or a barrier asks for that.
pub(super) fn issue_all(ops: &[CheckedOp]) -> Result<()> {
    issue_and_wait(ops).map_err(|error| fail(ops.iter().map(|it| it.comm), error))
}

/// Submits `ops`, each in the mode that `mode_of` gives. One with a host slice must be run inline, on a
/// device that works on host memory.
pub(super) fn submit_all<'a>(
    ops: &[CheckedOp<'a>],
    mode_of: impl Fn(&CheckedOp<'a>) -> Result<StreamMode<'a>>,
) -> Result<()> {
    if ops.is_empty() {
        return Ok(());
    }
    // Lanes are locked in the order of their addresses, so that batches cannot deadlock.
    let mut order: List<_> = ops.iter().map(CheckedOp::lane).collect();
    order.sort_unstable_by_key(|&lane| &raw const *lane);
    order.dedup_by_key(|lane| &raw const **lane);
    let mut lanes: List<_> = order.iter().map(|lane| lock(lane)).collect();
    // A range lock may block, so the streams are asked about captures only after it.
    let locks = range_locks(ops);
    let _guard = locks.lock();
    let (mut calls, mut backend_calls, mut streams) =
        (List::new(), List::new(), List::<StreamWork>::new());
    for op in ops {
        let (mode, lane) =
            (mode_of(op)?, order.partition_point(|&it| (&raw const *it) < &raw const *op.lane()));
        let stream = streams.iter().position(|it| it.mode.is(mode)).unwrap_or_else(|| {
            streams.push(StreamWork::new(mode));
            streams.len() - 1
        });
        let call = op.backend_call(mode);
        calls.push(LaneCall { lane, stream, ..op.lane_call(&call.op, mode) });
        backend_calls.push(call);
    }
    submit(Calls { ops, backend_calls: &mut backend_calls }, &mut calls, &mut lanes, &mut streams)
}

/// Does what [`submit_all`] does for one call. The compiler drops the loops of [`submit`] here.
#[inline(never)]
fn submit_one(op: &CheckedOp) -> Result<()> {
    let (ops, mut lanes) = (std::slice::from_ref(op), [lock(op.lane())]);
    let locks = range_locks(ops);
    let _guard = locks.lock();
    let mode = op.comm.stream.mode()?;
    let mut backend_calls = [op.backend_call(mode)];
    let mut calls = [op.lane_call(&backend_calls[0].op, mode)];
    let work = Calls { ops, backend_calls: &mut backend_calls };
    submit(work, &mut calls, &mut lanes, &mut [StreamWork::new(mode)])
}

/// Does what [`submit`] comes to for one call on the inline stream, with no other work on its buffers.
/// Nanoseconds count here.
fn run_inline(op: &CheckedOp) -> Result<()> {
    let shared = &*op.comm.shared;
    let (mode, mut lanes) = (StreamMode::Inline(&shared.device), [lock(op.lane())]);
    op.comm.require_healthy()?;
    lanes[0].follow(mode)?;
    let mut backend_calls = [op.backend_call(mode)];
    op.admit(&backend_calls)?;
    let (log, monitor) = (&*lanes[0].log, op.comm.monitor());
    let (mut call, seq) = (op.lane_call(&backend_calls[0].op, mode), log.issued());
    backend_calls[0].seq = seq;
    monitor.record(log, &mut call.entry, Some(&backend_calls[0].op));
    if monitor.needs_verification() {
        compare(&[LaneCall { seq, ..call }], &lanes, |_| Some(&backend_calls[0].op))?;
        backend_calls[0].then_wait =
            monitor.wait_after((log, seq), &backend_calls[0].op, &*shared.backend);
    }
    // SAFETY: the call was checked, and ordered above; it is done before the borrows end.
    let result = unsafe { op.enqueue(&backend_calls, mode) };
    // SAFETY: the output is borrowed for writing.
    unsafe { op.output.repair_bools() };
    result.map_err(|error| shared.health.fail(error))?;
    log.mark_enqueued(seq);
    Ok(())
}

fn issue_and_wait(ops: &[CheckedOp]) -> Result<()> {
    check_loopbacks(ops)?;
    if ops.iter().any(|op| op.has_host_slice() || op.needs_copy()) {
        staging::submit(ops)?;
    } else {
        submit_all(ops, |op| op.comm.stream.mode())?;
    }
    for barrier in ops.iter().filter(|op| op.is_barrier()) {
        if let StreamMode::Deferred(..) = barrier.comm.stream.mode()?
            && !barrier.comm.overlapping
        {
            barrier.wait()?;
        }
    }
    Ok(())
}

/// One or more operations, each with the call that the backend gets for it.
struct Calls<'list, 'a> {
    ops: &'list [CheckedOp<'a>],
    backend_calls: &'list mut [Call<'a>],
}

impl Work for Calls<'_, '_> {
    #[inline(always)]
    fn each_operand(&self, calls: &[LaneCall], mut visit: impl FnMut(&RawBuffer, Access, usize)) {
        for (op, call) in self.ops.iter().zip(calls) {
            op.each_operand(
                #[inline(always)]
                |buffer, access| visit(buffer, access, call.stream),
            );
        }
    }

    #[inline(always)]
    fn prepare(
        &mut self,
        calls: &[LaneCall],
        _: &[MutexGuard<Lane>],
        streams: &mut [StreamWork],
    ) -> Result<()> {
        for (op, call) in self.ops.iter().zip(calls).filter(|(op, _)| op.comm.device().is_host()) {
            if op.input.is_caller_owned()
                || op.factor_buffer().is_some_and(RawBuffer::is_caller_owned)
            {
                streams[call.stream].pending.merge(&op.comm.stream.unseen_on_host());
            }
            if op.output.is_caller_owned() {
                op.comm.stream.note_caller_owned_output();
            }
        }
        if streams.iter().any(|stream| matches!(stream.mode, StreamMode::Captured(_))) {
            graph::follow_captured(self.ops, streams)?;
        }
        self.ops[0].admit(self.backend_calls)
    }

    #[inline(always)]
    fn op(&self, index: usize) -> Option<&Op<'_>> {
        Some(&self.backend_calls[index].op)
    }

    #[inline(always)]
    unsafe fn enqueue(
        &mut self,
        calls: &[LaneCall],
        lanes: &[MutexGuard<Lane>],
        streams: &[StreamWork],
    ) -> Result<()> {
        for ((op, call), backend_call) in self.ops.iter().zip(calls).zip(&mut *self.backend_calls) {
            let (monitor, log) = (op.comm.monitor(), &*lanes[call.lane].log);
            backend_call.seq = call.seq;
            backend_call.then_wait =
                monitor.wait_after((log, call.seq), &backend_call.op, backend_call.comm);
            if let StreamMode::Captured(_) = streams[call.stream].mode {
                backend_call.captured_op_id = monitor.captured_op_id(call.seq, call.entry);
                op.add_lane_to_graph(call.seq);
            }
        }
        // SAFETY: the calls were checked, and ordered under their lanes' locks. Memory is kept alive by
        // its release, by its owner's promise, or by a borrow that outlasts the call.
        let result = unsafe { self.ops[0].enqueue(self.backend_calls, streams[0].mode) };
        for op in self.ops {
            // SAFETY: the output is borrowed for writing.
            unsafe { op.output.repair_bools() };
        }
        result
    }
}

#[inline(always)]
fn range_locks(ops: &[CheckedOp]) -> RangeLocks {
    let mut locks = RangeLocks::default();
    for op in ops {
        op.each_operand(|buffer, access| locks.include(buffer, access));
    }
    locks
}

/// Checks that each send from a rank to itself has its receive in the same batch, as the vendors demand.
fn check_loopbacks(ops: &[CheckedOp]) -> Result<()> {
    let ends = |kind| {
        let mut ends: List<_> =
            ops.iter().filter(|op| op.is_loopback() && op.signature.kind == kind).collect();
        ends.sort_by_key(|op| (&raw const *op.comm.shared, op.tag));
        ends
    };
    let Some(any) = ops.iter().find(|op| op.is_loopback()) else { return Ok(()) };
    let key = |op: &&CheckedOp| {
        (&raw const *op.comm.shared, op.tag, op.signature.dtype, op.signature.count)
    };
    if ends(OpKind::Send).iter().map(key).eq(ends(OpKind::Recv).iter().map(key)) {
        return Ok(());
    }
    let message = "a rank's sends to itself and receives from itself must match, in one batch";
    Err(any.blame(Error::invalid(message)))
}

impl<'a> CheckedOp<'a> {
    /// Waits until the operation is done, once it has been issued.
    pub fn wait(&self) -> Result<()> {
        Lane::drain(self.lane(), self.comm.device())
    }

    #[inline]
    pub fn lane(&self) -> &'a Mutex<Lane> {
        self.comm.shared.lanes.of(LaneId::of(&self.signature))
    }

    /// Returns the call that the backend gets, still without its number.
    #[inline(always)]
    fn backend_call(&self, mode: StreamMode) -> Call<'a> {
        Call::new(&*self.comm.shared.backend, mode.raw(), self.op(), 0, self.site)
    }

    /// Returns the call that the log gets, for the first lane and the first stream.
    #[inline(always)]
    fn lane_call(&self, op: &Op, mode: StreamMode) -> LaneCall<'a> {
        let captured = if let StreamMode::Captured(_) = mode { LogEntry::CAPTURED } else { 0 };
        let (shared, mut entry) = (&self.comm.shared, self.comm.log_entry(op, self.site, captured));
        if shared.has_windows.load(Ordering::Relaxed)
            && let Some(places) = shared.backend.window_offsets(op)
        {
            entry.set_windows(places);
        }
        LaneCall { comm: self.comm, lane: 0, stream: 0, entry, seq: 0 }
    }

    /// Lets the backend refuse `calls`, of which this operation is the first, and injects their faults.
    #[inline(always)]
    fn admit(&self, calls: &[Call]) -> Result<()> {
        let admitted = self.comm.shared.backend.admit(calls);
        admitted
            .and_then(|()| self.comm.inject_faults(calls.len()))
            .map_err(|error| self.blame(error))
    }

    /// Hands the backend `calls`, of which this operation is the first, and traces them.
    ///
    /// # Safety
    ///
    /// As for [`Collectives::enqueue`](ccl_core::Collectives::enqueue).
    #[inline(always)]
    unsafe fn enqueue(&self, calls: &[Call], mode: StreamMode) -> Result<()> {
        let shared = &*self.comm.shared;
        // SAFETY: the caller's contract.
        let enqueue = || unsafe { shared.backend.enqueue(calls) };
        shared.tracer.as_ref().map_or_else(enqueue, |it| it.around_calls(mode, calls, enqueue))
    }

    #[inline]
    fn is_tracked(&self) -> bool {
        self.input.is_tracked()
            || self.output.is_tracked()
            || self.factor_buffer().is_some_and(RawBuffer::is_tracked)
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
