//! A typed method for each operation, on [`Communicator`], which issues it, and on [`Batch`], which
//! collects it. Each only makes an [`Operation`].

use ccl_core::{OpKind, ReduceOp, Result};

use super::{Batch, Communicator, Factor, Operation};
use crate::device::{AsBuffer, AsBufferMut};

#[inline]
#[track_caller]
fn one(kind: OpKind, buffer: &mut (impl AsBufferMut + ?Sized)) -> Operation<'_> {
    Operation::in_place(kind, buffer.as_raw_mut())
}

#[inline]
#[track_caller]
fn two<'a>(
    kind: OpKind,
    input: &'a (impl AsBuffer + ?Sized),
    output: &'a mut (impl AsBufferMut + ?Sized),
) -> Operation<'a> {
    Operation::new(kind, input.as_raw(), output.as_raw_mut())
}

/// Defines the methods. `$a` is how long their buffers stay borrowed, and `$bound` is the same if it has a
/// name.
macro_rules! operations {
    ($a:lifetime $(, $bound:lifetime)?) => {
        /// Replaces `buffer` on every rank with the reduction of all ranks' buffers.
        #[track_caller]
        pub fn all_reduce(
            &self,
            buffer: &$a mut (impl AsBufferMut + ?Sized),
            op: ReduceOp,
        ) -> Result<()> {
            self.issue(one(OpKind::AllReduce, buffer).reduce(op))
        }

        /// Writes the reduction of all ranks' inputs to `output` on every rank.
        #[track_caller]
        pub fn all_reduce_into(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            output: &$a mut (impl AsBufferMut + ?Sized),
            op: ReduceOp,
        ) -> Result<()> {
            self.issue(two(OpKind::AllReduce, input, output).reduce(op))
        }

        /// Replaces `buffer` on every rank with the sum of all ranks' buffers, each multiplied by its
        /// rank's `factor`. The other reductions take a factor [as an `Operation`](Operation::factor).
        #[track_caller]
        pub fn all_reduce_premul_sum<'factor $(: $bound)?>(
            &self,
            buffer: &$a mut (impl AsBufferMut + ?Sized),
            factor: impl Into<Factor<'factor>>,
        ) -> Result<()> {
            let factor: Factor = factor.into();
            self.issue(one(OpKind::AllReduce, buffer).reduce(ReduceOp::PreMulSum).factor(factor))
        }

        /// Replaces `buffer` on `root` with the reduction of all ranks' buffers.
        #[track_caller]
        pub fn reduce(
            &self,
            buffer: &$a mut (impl AsBufferMut + ?Sized),
            op: ReduceOp,
            root: usize,
        ) -> Result<()> {
            self.issue(one(OpKind::Reduce, buffer).reduce(op).root(root))
        }

        /// Writes the reduction of all ranks' inputs to `output` on `root`. Other ranks' `output`
        /// is ignored.
        #[track_caller]
        pub fn reduce_into(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            output: &$a mut (impl AsBufferMut + ?Sized),
            op: ReduceOp,
            root: usize,
        ) -> Result<()> {
            self.issue(two(OpKind::Reduce, input, output).reduce(op).root(root))
        }

        /// Replaces `buffer` on every rank with that of `root`.
        #[track_caller]
        pub fn broadcast(
            &self,
            buffer: &$a mut (impl AsBufferMut + ?Sized),
            root: usize,
        ) -> Result<()> {
            self.issue(one(OpKind::Broadcast, buffer).root(root))
        }

        /// Copies the `input` of `root` to `output` on every rank. Other ranks' `input` is ignored.
        #[track_caller]
        pub fn broadcast_into(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            output: &$a mut (impl AsBufferMut + ?Sized),
            root: usize,
        ) -> Result<()> {
            self.issue(two(OpKind::Broadcast, input, output).root(root))
        }

        /// Fills `output` on every rank with all ranks' inputs, in rank order.
        #[track_caller]
        pub fn all_gather(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            output: &$a mut (impl AsBufferMut + ?Sized),
        ) -> Result<()> {
            self.issue(two(OpKind::AllGather, input, output))
        }

        /// Does an [`all_gather`](Self::all_gather) whose input is already in this rank's part of
        /// `buffer`.
        #[track_caller]
        pub fn all_gather_in_place(
            &self,
            buffer: &$a mut (impl AsBufferMut + ?Sized),
        ) -> Result<()> {
            self.issue(one(OpKind::AllGather, buffer))
        }

        /// Does a variable-count [`all_gather`](Self::all_gather), with `counts[r]` elements from
        /// rank `r`.
        #[track_caller]
        pub fn all_gather_v(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            output: &$a mut (impl AsBufferMut + ?Sized),
            counts: &$a [usize],
        ) -> Result<()> {
            self.issue(two(OpKind::AllGatherV, input, output).recv_counts(counts))
        }

        /// Does an [`all_gather_v`](Self::all_gather_v) whose input is already in this rank's part
        /// of `buffer`.
        #[track_caller]
        pub fn all_gather_v_in_place(
            &self,
            buffer: &$a mut (impl AsBufferMut + ?Sized),
            counts: &$a [usize],
        ) -> Result<()> {
            self.issue(one(OpKind::AllGatherV, buffer).recv_counts(counts))
        }

        /// Reduces all ranks' inputs, and gives rank `r` the `r`th of equal parts of the result.
        #[track_caller]
        pub fn reduce_scatter(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            output: &$a mut (impl AsBufferMut + ?Sized),
            op: ReduceOp,
        ) -> Result<()> {
            self.issue(two(OpKind::ReduceScatter, input, output).reduce(op))
        }

        /// Does a [`reduce_scatter`](Self::reduce_scatter) of `buffer` into this rank's part of it.
        #[track_caller]
        pub fn reduce_scatter_in_place(
            &self,
            buffer: &$a mut (impl AsBufferMut + ?Sized),
            op: ReduceOp,
        ) -> Result<()> {
            self.issue(one(OpKind::ReduceScatter, buffer).reduce(op))
        }

        /// Does a variable-count [`reduce_scatter`](Self::reduce_scatter), with `counts[r]`
        /// elements for rank `r`.
        #[track_caller]
        pub fn reduce_scatter_v(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            output: &$a mut (impl AsBufferMut + ?Sized),
            counts: &$a [usize],
            op: ReduceOp,
        ) -> Result<()> {
            let operation = two(OpKind::ReduceScatterV, input, output);
            self.issue(operation.reduce(op).send_counts(counts))
        }

        /// Does a [`reduce_scatter_v`](Self::reduce_scatter_v) of `buffer` into this rank's part of
        /// it.
        #[track_caller]
        pub fn reduce_scatter_v_in_place(
            &self,
            buffer: &$a mut (impl AsBufferMut + ?Sized),
            counts: &$a [usize],
            op: ReduceOp,
        ) -> Result<()> {
            let operation = one(OpKind::ReduceScatterV, buffer);
            self.issue(operation.reduce(op).send_counts(counts))
        }

        /// Gives rank `r` the `r`th of equal parts of the `input` of `root`. Other ranks' `input`
        /// is ignored.
        #[track_caller]
        pub fn scatter(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            output: &$a mut (impl AsBufferMut + ?Sized),
            root: usize,
        ) -> Result<()> {
            self.issue(two(OpKind::Scatter, input, output).root(root))
        }

        /// Does a [`scatter`](Self::scatter) into this rank's part of `buffer`, which is as long as
        /// the root's.
        #[track_caller]
        pub fn scatter_in_place(
            &self,
            buffer: &$a mut (impl AsBufferMut + ?Sized),
            root: usize,
        ) -> Result<()> {
            self.issue(one(OpKind::Scatter, buffer).root(root))
        }

        /// Fills `output` on `root` with all ranks' inputs, in rank order. Other ranks' `output` is
        /// ignored.
        #[track_caller]
        pub fn gather(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            output: &$a mut (impl AsBufferMut + ?Sized),
            root: usize,
        ) -> Result<()> {
            self.issue(two(OpKind::Gather, input, output).root(root))
        }

        /// Does a [`gather`](Self::gather) from this rank's part of `buffer`, which is as long as
        /// the root's.
        #[track_caller]
        pub fn gather_in_place(
            &self,
            buffer: &$a mut (impl AsBufferMut + ?Sized),
            root: usize,
        ) -> Result<()> {
            self.issue(one(OpKind::Gather, buffer).root(root))
        }

        /// Sends the `r`th of equal parts of `input` to rank `r`, and receives from rank `r` into
        /// the `r`th part of `output`.
        #[track_caller]
        pub fn all_to_all(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            output: &$a mut (impl AsBufferMut + ?Sized),
        ) -> Result<()> {
            self.issue(two(OpKind::AllToAll, input, output))
        }

        /// Does an [`all_to_all`](Self::all_to_all) in one buffer.
        ///
        /// On a GPU the data passes through the workspace and the call waits for its peers by
        /// itself, so one thread that drives several GPUs cannot use it. With three or more GPU
        /// ranks and tens of MiB for each peer, all ranks should use the same form. NCCL cuts a
        /// long group into several kernels and may run ahead with some peers, so, judging by its
        /// source, the call could time out if only some ranks make it in place.
        #[track_caller]
        pub fn all_to_all_in_place(
            &self,
            buffer: &$a mut (impl AsBufferMut + ?Sized),
        ) -> Result<()> {
            self.issue(one(OpKind::AllToAll, buffer))
        }

        /// Does a variable-count [`all_to_all`](Self::all_to_all), with `send_counts[r]` elements
        /// to rank `r` and `recv_counts[r]` from it.
        #[track_caller]
        pub fn all_to_all_v(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            output: &$a mut (impl AsBufferMut + ?Sized),
            send_counts: &$a [usize],
            recv_counts: &$a [usize],
        ) -> Result<()> {
            let operation = two(OpKind::AllToAllV, input, output);
            self.issue(operation.send_counts(send_counts).recv_counts(recv_counts))
        }

        /// Sends `input` to `peer`, which receives as many elements of the same dtype. A send may
        /// wait for its receive, so ranks that both send first need a [`Batch`], as does a rank
        /// that sends to itself.
        #[track_caller]
        pub fn send(&self, input: &$a (impl AsBuffer + ?Sized), peer: usize) -> Result<()> {
            self.send_tagged(input, peer, 0)
        }

        /// Receives the next send from `peer` into `output`.
        #[track_caller]
        pub fn recv(
            &self,
            output: &$a mut (impl AsBufferMut + ?Sized),
            peer: usize,
        ) -> Result<()> {
            self.recv_tagged(output, peer, 0)
        }

        /// Does a [`send`](Self::send) with a tag. Only the CPU backend has tags other than 0.
        #[track_caller]
        pub fn send_tagged(
            &self,
            input: &$a (impl AsBuffer + ?Sized),
            peer: usize,
            tag: u32,
        ) -> Result<()> {
            self.issue(Operation::send(input.as_raw(), peer).tag(tag))
        }

        /// Receives the next send from `peer` that has this tag. Earlier sends are kept for later
        /// receives.
        #[track_caller]
        pub fn recv_tagged(
            &self,
            output: &$a mut (impl AsBufferMut + ?Sized),
            peer: usize,
            tag: u32,
        ) -> Result<()> {
            self.issue(Operation::recv(output.as_raw_mut(), peer).tag(tag))
        }

        /// Blocks until every rank's stream has reached this call.
        #[track_caller]
        pub fn barrier(&self) -> Result<()> {
            self.issue(Operation::barrier())
        }
    };
}

impl Communicator {
    operations!('_);
}

impl<'a> Batch<'_, 'a> {
    operations!('a, 'a);
}
