//! The method of `ccl` that each step stands for.

use ccl::{
    AsBuffer, AsBufferMut, Batch, Communicator, DType, Factor, OpKind, Operation, RawBufferMut,
    ReduceOp, Result,
};

use super::Kind::*;
use super::{Step, reference};

/// A step with its buffers borrowed.
pub struct Call<'a> {
    pub(super) step: Step,
    pub(super) rank: usize,
    pub(super) input: Option<RawBufferMut<'a>>,
    pub(super) output: RawBufferMut<'a>,
    /// The factor of a pre-multiplied sum, if it is not given as a number.
    pub(super) factor: Option<RawBufferMut<'a>>,
    pub(super) send_counts: &'a [usize],
    pub(super) recv_counts: &'a [usize],
    /// The next and the previous rank.
    pub(super) ring: [usize; 2],
}

/// A communicator and a batch have the same methods, but no trait in common.
macro_rules! dispatch {
    ($call:ident, $on:ident) => {{
        let (Step { kind, op, root, .. }, [next, previous]) = ($call.step, $call.ring);
        let (out, sends, recvs) = (&mut $call.output, $call.send_counts, $call.recv_counts);
        match (kind, &$call.input) {
            (AllReduce, None) => $on.all_reduce(out, op),
            (AllReduce, Some(input)) => $on.all_reduce_into(input, out, op),
            (Reduce, None) => $on.reduce(out, op, root),
            (Reduce, Some(input)) => $on.reduce_into(input, out, op, root),
            (ReduceScatter, None) => $on.reduce_scatter_in_place(out, op),
            (ReduceScatter, Some(input)) => $on.reduce_scatter(input, out, op),
            (ReduceScatterV, None) => $on.reduce_scatter_v_in_place(out, sends, op),
            (ReduceScatterV, Some(input)) => $on.reduce_scatter_v(input, out, sends, op),
            (Broadcast, None) => $on.broadcast(out, root),
            (Broadcast, Some(input)) => $on.broadcast_into(input, out, root),
            (AllGather, None) => $on.all_gather_in_place(out),
            (AllGather, Some(input)) => $on.all_gather(input, out),
            (AllGatherV, None) => $on.all_gather_v_in_place(out, recvs),
            (AllGatherV, Some(input)) => $on.all_gather_v(input, out, recvs),
            (Scatter, None) => $on.scatter_in_place(out, root),
            (Scatter, Some(input)) => $on.scatter(input, out, root),
            (Gather, None) => $on.gather_in_place(out, root),
            (Gather, Some(input)) => $on.gather(input, out, root),
            (AllToAll, None) => $on.all_to_all_in_place(out),
            (AllToAll, Some(input)) => $on.all_to_all(input, out),
            (AllToAllV, Some(input)) => $on.all_to_all_v(input, out, sends, recvs),
            (Ring, Some(input)) => $on.send(input, next).and($on.recv(out, previous)),
            (AllToAllV | Ring, None) => panic!("{kind:?} has no in-place form"),
        }
    }};
}

impl Call<'_> {
    /// Adds it to a batch.
    pub fn add_to<'a>(&'a mut self, batch: &Batch<'_, 'a>) -> Result<()> {
        if self.is_premul_sum() {
            return batch.issue(self.premul_sum());
        }
        dispatch!(self, batch)
    }

    /// Makes it on its own.
    pub fn issue(&mut self, comm: &Communicator) -> Result<()> {
        match self.step.kind {
            Ring => comm.batch(|batch| self.add_to(batch)),
            _ if self.is_premul_sum() => comm.issue(self.premul_sum()),
            _ => dispatch!(self, comm),
        }
    }

    fn is_premul_sum(&self) -> bool {
        self.step.reduces() && self.step.op == ReduceOp::PreMulSum
    }

    /// Only an [`Operation`] takes a factor in every form.
    fn premul_sum(&mut self) -> Operation<'_> {
        let Step { kind, dtype, op, root, .. } = self.step;
        let kind = match kind {
            AllReduce => OpKind::AllReduce,
            Reduce => OpKind::Reduce,
            ReduceScatter => OpKind::ReduceScatter,
            _ => OpKind::ReduceScatterV,
        };
        let bits = self.step.factor(self.rank);
        let factor = match (&self.factor, dtype) {
            (Some(element), _) => Factor::element(element.as_raw()),
            _ if reference::is_float(dtype) => f64::from_bits(bits).into(),
            (_, DType::I8) => (bits as i8).into(),
            (_, DType::I32) => (bits as i32).into(),
            (_, DType::I64) => (bits as i64).into(),
            _ => bits.into(),
        };
        let operation = match &self.input {
            Some(input) => Operation::new(kind, input.as_raw(), self.output.as_raw_mut()),
            None => Operation::in_place(kind, self.output.as_raw_mut()),
        };
        operation.reduce(op).factor(factor).root(root).send_counts(self.send_counts)
    }
}
