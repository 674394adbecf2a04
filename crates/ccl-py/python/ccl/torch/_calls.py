"""Each call of a process group, as calls of `ccl`."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidArgument, Timeout, Unsupported
from ._backend import Backend
from ._plan import CPU, Plan
from ._work import DONE, Work

if TYPE_CHECKING:
    from .._native import Reduction

# A `ReduceOp` hashes to its number. Asking for its `op` takes as long as a small all-reduce.
_OPS = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp, name.upper()))): name
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")
}
_BATCH = dist.batch_isend_irecv.__code__
_ZERO = timedelta(0)

_Unissued = tuple[Plan, Work]
"""A plan that is collecting calls, and the one work that stands for them all."""


class Calls:
    """The calls of one group, in the forms that PyTorch's C++ class has: the last argument of a
    collective is its options."""

    def __init__(self, backend: Backend) -> None:
        self.count = 0
        """How many calls the group has made."""
        self._backend, self._rank, self._size = backend, backend.rank(), backend.size()
        self._issue_on_cpu = backend.communicator(CPU)._native.issue
        self._coalesced: _Unissued | None = None
        self._thread = threading.local()

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        x = tensors[0] if type(tensors) is list and len(tensors) == 1 else _only(tensors)
        is_alone = not (opts.asyncOp or self._coalesced or self._backend._has_queued)
        if is_alone and type(x) is Tensor and x.is_cpu:
            # A small call on the CPU takes less time than making a plan, or than asking whether the
            # tensor needs one. If it does, the call is refused before anything is done.
            # The common cases of the helpers are spelled out here for the same reason.
            op, timeout = _OPS.get(hash(opts.reduceOp)) or _reduction(opts, x), opts.timeout
            call = ("all_reduce_in_place", None, x, op, 0, None, None, 0)
            try:
                self._issue_on_cpu(call, None, None, timeout if timeout > _ZERO else None)
            except InvalidArgument:
                pass
            else:
                self.count += 1
                return DONE
        if x.is_sparse:
            return self._allreduce_sparse(x, opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        plan = self._plan()
        for tensor in tensors:
            op = _reduction(opts, tensor)
            out = _real(plan.write(tensor), op)
            plan.calls.append(("all_reduce_in_place", None, out, op, 0, None, None, 0))
        return self._run(plan, opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        plan, op = self._plan(), _reduction(opts, _only(tensors))
        out = _real(plan.write(tensors[0]), op)
        plan.calls.append(("reduce_in_place", None, out, op, opts.rootRank, None, None, 0))
        return self._run(plan, opts)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        plan = self._plan()
        out = plan.write(_only(tensors))
        plan.calls.append(("broadcast_in_place", None, out, None, opts.rootRank, None, None, 0))
        return self._run(plan, opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        plan, counts = self._plan(), self._counts(_only(outputs))
        x, out = plan.read(_only(inputs)), plan.write_all(outputs[0])
        name = "all_gather" if len(set(counts)) == 1 else "all_gather_v"
        plan.calls.append((name, x, out, None, 0, None, counts, 0))
        return self._run(plan, opts)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work:
        plan = self._plan()
        counts = [tensor.numel() for tensor in inputs]
        if [[tensor.numel() for tensor in part] for part in outputs] != [counts] * self._size:
            raise InvalidArgument(
                f"the outputs must be a list for each rank, with tensors of {counts} elements"
            )
        x, out = plan.read_all(inputs), plan.write_all([it for part in outputs for it in part])
        plan.calls.append(("all_gather", x, out, None, 0, None, None, 0))
        return self._run(plan, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        plan = self._plan()
        for out, x in zip(outputs, inputs, strict=True):
            plan.calls.append(("all_gather", plan.read(x), plan.write(out), None, 0, None, None, 0))
        return self._run(plan, opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        plan, op = self._plan(), _reduction(opts, _only(outputs))
        counts = self._counts(_only(inputs))
        x, out = _real(plan.read_all(inputs[0]), op), _real(plan.write(outputs[0]), op)
        counts = [count * (1 + outputs[0].is_complex()) for count in counts]
        name = "reduce_scatter" if len(set(counts)) == 1 else "reduce_scatter_v"
        plan.calls.append((name, x, out, op, 0, counts, None, 0))
        return self._run(plan, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        plan = self._plan()
        for output, input in zip(outputs, inputs, strict=True):
            op = _reduction(opts, output)
            x, out = _real(plan.read(input), op), _real(plan.write(output), op)
            plan.calls.append(("reduce_scatter", x, out, op, 0, None, None, 0))
        return self._run(plan, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        plan, root = self._plan(), opts.rootRank
        out = plan.write_all(self._equal(_only(outputs))) if self._rank == root else None
        plan.calls.append(("gather", plan.read(_only(inputs)), out, None, root, None, None, 0))
        return self._run(plan, opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        plan, root = self._plan(), opts.rootRank
        x = plan.read_all(self._equal(_only(inputs))) if self._rank == root else None
        plan.calls.append(("scatter", x, plan.write(_only(outputs)), None, root, None, None, 0))
        return self._run(plan, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        plan, sends, recvs = self._plan(), self._counts(inputs), self._counts(outputs)
        x, out = plan.read_all(inputs), plan.write_all(outputs)
        plan.calls.append(("all_to_all_v", x, out, None, 0, sends, recvs, 0))
        return self._run(plan, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any,
    ) -> Work:
        # A rank whose parts are equal cannot tell whether the other ranks' are, so every call is
        # variable-count. Such a call does not work in place.
        plan = self._plan()
        sends, recvs = self._parts(input, input_rows), self._parts(output, output_rows)
        x, out = plan.read(input), plan.write(output)
        if x.numel() and x.data_ptr() == out.data_ptr():
            x = plan.read_all([x])
        plan.calls.append(("all_to_all_v", x, out, None, 0, sends, recvs, 0))
        return self._run(plan, opts)

    def barrier(self, opts: Any) -> Work:
        plan = Plan()
        plan.calls.append(("barrier", None, None, None, 0, None, None, 0))
        if opts.asyncOp:
            plan.before = self._backend._wait_for_gpus_later()
        else:
            self._backend._drain()
        try:
            work = self._run(plan, opts)
        except Timeout as error:
            # PyTorch's tests look for the word "timeout".
            error.args = (f"{error}; if a rank is only slow, raise the timeout of the group",)
            raise
        self._backend._messages.finish_receives()
        return work

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._send_or_recv("send", _only(tensors), peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._send_or_recv("recv", _only(tensors), peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        if not _only(tensors).is_cpu:
            raise Unsupported("only a tensor on the CPU can be received from any source; pass src")
        return self._started(self._backend._messages.recv(tensors[0], None, tag))

    def start_coalescing(self) -> None:
        self._coalesced = _new_unissued()

    def end_coalescing(self) -> Work:
        if self._coalesced is None:
            raise InvalidArgument("the group is not coalescing calls")
        (plan, work), self._coalesced = self._coalesced, None
        self._backend._start(plan, None, work)
        return self._started(work)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        if _reduction(opts, tensor) != "sum":
            raise Unsupported(f"sparse tensors have only SUM, not {opts.reduceOp.op}")
        plan = self._backend._sparse.plan(tensor)
        if tensor.is_cpu:
            return self._run(plan, opts)
        # The sum returns to the GPU on the current stream, which only this thread has.
        self._backend._run(plan, _timeout(opts))
        work = Work(plan.results)
        work.follow(None, None, plan)
        return self._started(work)

    def _send_or_recv(self, name: str, tensor: Tensor, peer: int, tag: int) -> Work:
        """Issues a send or a receive, or on a GPU adds it to the batch that is being made.

        `batch_isend_irecv` tells a group that is written in Python neither where a batch begins nor
        where it ends, and on a GPU a ring whose calls are issued singly deadlocks. So this looks
        for that function among the callers, and issues its calls together when the last has come.
        """
        if tensor.is_cpu and not self._coalesced:
            messages = self._backend._messages
            start = messages.send if name == "send" else messages.recv
            return self._started(start(tensor, peer, tag))
        caller: FrameType | None = sys._getframe()
        while caller is not None and caller.f_code is not _BATCH:
            caller = caller.f_back
        begun = vars(self._thread).pop("batch", None)
        together: _Unissued | None = begun[1] if begun and begun[0] is caller else self._coalesced
        plan, work = together or _new_unissued()
        x, out = (plan.read(tensor), None) if name == "send" else (None, plan.write(tensor))
        # Like NCCL's group, this ignores tags on a GPU.
        plan.calls.append((name, x, out, None, peer, None, None, tag if tensor.is_cpu else 0))
        if self._coalesced:
            return work
        if caller is not None and len(plan.calls) < len(caller.f_locals["p2p_op_list"]):
            self._thread.batch = (caller, (plan, work))
            return work
        self._backend._start(plan, None, work)
        return self._started(work)

    def _plan(self) -> Plan:
        return self._coalesced[0] if self._coalesced else Plan()

    def _run(self, plan: Plan, opts: Any) -> Work:
        if self._coalesced and plan is self._coalesced[0]:
            return self._coalesced[1] if opts.asyncOp else DONE
        if opts.asyncOp:
            self._backend._start(plan, _timeout(opts), work := Work(plan.results))
            return self._started(work)
        work = self._backend._run(plan, _timeout(opts))
        self.count += 1
        return work

    def _started(self, work: Work) -> Work:
        self.count += 1
        work.register()
        return work

    def _counts(self, tensors: Sequence[Tensor]) -> list[int]:
        if len(tensors) != self._size:
            raise InvalidArgument(f"the list has {len(tensors)} tensors for {self._size} ranks")
        return [tensor.numel() for tensor in tensors]

    def _equal(self, tensors: list[Tensor]) -> list[Tensor]:
        counts = self._counts(tensors)
        if len(set(counts)) > 1:
            raise InvalidArgument(f"the list's tensors must have one size, not {counts} elements")
        return tensors

    def _parts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Returns how many elements each rank's part has. Without `rows` the parts are equal."""
        if rows:
            row = math.prod(tensor.shape[1:])
            return [count * row for count in rows]
        if (length := math.prod(tensor.shape[:1])) % self._size:
            raise InvalidArgument(f"{self._size} ranks cannot share {length} rows")
        return [tensor.numel() // self._size] * self._size


def _new_unissued() -> _Unissued:
    plan = Plan()
    return plan, Work(plan.results)


def _only(items: list[Any]) -> Any:
    if not isinstance(items, (list, tuple)) or len(items) != 1:
        raise InvalidArgument("a call takes a list of one tensor, or of one list of tensors")
    return items[0]


def _timeout(opts: Any) -> timedelta | None:
    """Returns the call's own timeout. PyTorch gives a negative one to a call that has none."""
    timeout: timedelta = opts.timeout
    return timeout if timeout > _ZERO else None


def _reduction(opts: Any, tensor: Tensor) -> Reduction:
    """Returns the reduction of a call on `tensor`."""
    op = opts.reduceOp
    if name := _OPS.get(hash(op)):
        return name
    # PyTorch 2.11 shows the factor only to pickle.
    kind, factor = op.__getstate__()
    if kind != dist.ReduceOp.PREMUL_SUM:
        raise Unsupported(f"ccl does not have {kind}")
    if isinstance(factor, Tensor):
        factor = factor.detach().to(tensor.device, tensor.dtype.to_real())
    return ("premul_sum", factor)


def _real(tensor: Tensor, op: Reduction) -> Tensor:
    if not tensor.is_complex():
        return tensor
    if isinstance(op, str) and op not in ("sum", "avg"):
        raise InvalidArgument(f"{op} is not defined for complex tensors")
    return torch.view_as_real(tensor)
