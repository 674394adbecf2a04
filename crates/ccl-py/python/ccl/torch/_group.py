"""The process group: each call of `torch.distributed`, as calls of `ccl`.

It is written in Python so that nothing links libtorch, and one wheel serves every release.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidArgument, Unsupported
from ._backend import CPU, Backend, Options
from ._work import DONE, Plan, Work

# A `ReduceOp` hashes to its number. Asking for its `op` takes as long as a small all-reduce.
_OPS = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp, name.upper()))): name
    for name in ("sum", "avg", "product", "min", "max")
}
_BATCH = dist.batch_isend_irecv.__code__


class _Defaults:
    """The options of a call that is given none."""

    reduceOp = dist.ReduceOp(dist.ReduceOp.SUM)
    rootRank = 0
    asyncOp = True


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """The group that `init_process_group("ccl")` and `new_group` make."""

    def __init__(self, setup: Any, options: object) -> None:
        super().__init__(setup.group_rank, setup.group_size)
        world = dist.group.WORLD
        parent = world._backend if isinstance(world, ProcessGroup) else None
        if options is None:
            options = parent.options if parent else Options()
        elif not isinstance(options, Options):
            # NCCL's options, from a program in which only the backend's name has changed.
            options = Options(getattr(options, "is_high_priority_stream", False))
        self._name, self._description, self._store = setup.group_id, "", setup.store
        self._coalesced: Plan | None = None
        self._thread = threading.local()
        place = (setup.group_rank, setup.group_size)
        self._backend: Backend = Backend(
            setup.store, f"group {setup.group_id}", *place, setup.timeout, options
        )
        self._issue_on_cpu = self._backend.communicator(CPU)._native.issue
        if parent and parent.bound_device_id:
            self._backend.eager_connect_single_device(parent.bound_device_id)

    def allreduce(self, tensors: list[Tensor], opts: Any = _Defaults) -> Work:
        # A small call on the CPU takes less time than making a plan.
        x = _only(tensors)
        is_plain = type(x) is Tensor and x.is_cpu and x.is_contiguous() and not x.is_neg()
        if is_plain and self._coalesced is None and not (opts.asyncOp or self._backend._copying):
            call = ("all_reduce_in_place", None, x, _op(opts), 0, None, None, 0)
            self._issue_on_cpu(call, None, None)
            return DONE
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = _Defaults) -> Work:
        plan, op = self._plan(), _op(opts)
        for tensor in tensors:
            out = _real(plan.write(tensor), op)
            plan.calls.append(("all_reduce_in_place", None, out, op, 0, None, None, 0))
        return self._run(plan, opts.asyncOp)

    def reduce(self, tensors: list[Tensor], opts: Any = _Defaults) -> Work:
        plan, op = self._plan(), _op(opts)
        out = _real(plan.write(_only(tensors)), op)
        plan.calls.append(("reduce_in_place", None, out, op, opts.rootRank, None, None, 0))
        return self._run(plan, opts.asyncOp)

    def broadcast(self, tensors: list[Tensor], opts: Any = _Defaults) -> Work:
        plan = self._plan()
        out = plan.write(_only(tensors))
        plan.calls.append(("broadcast_in_place", None, out, None, opts.rootRank, None, None, 0))
        return self._run(plan, opts.asyncOp)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _Defaults
    ) -> Work:
        plan, counts = self._plan(), self._counts(_only(outputs))
        x, out = plan.read(_only(inputs)), plan.write_all(outputs[0])
        name = "all_gather" if len(set(counts)) == 1 else "all_gather_v"
        plan.calls.append((name, x, out, None, 0, None, counts, 0))
        return self._run(plan, opts.asyncOp)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _Defaults
    ) -> Work:
        plan = self._plan()
        x, out = plan.read_all(inputs), plan.write_all([it for part in outputs for it in part])
        plan.calls.append(("all_gather", x, out, None, 0, None, None, 0))
        return self._run(plan, opts.asyncOp)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _Defaults) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _Defaults
    ) -> Work:
        plan = self._plan()
        for out, x in zip(outputs, inputs, strict=True):
            plan.calls.append(("all_gather", plan.read(x), plan.write(out), None, 0, None, None, 0))
        return self._run(plan, opts.asyncOp)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _Defaults
    ) -> Work:
        plan, op = self._plan(), _op(opts)
        counts = self._counts(_only(inputs))
        x, out = _real(plan.read_all(inputs[0]), op), _real(plan.write(_only(outputs)), op)
        counts = [count * (1 + outputs[0].is_complex()) for count in counts]
        name = "reduce_scatter" if len(set(counts)) == 1 else "reduce_scatter_v"
        plan.calls.append((name, x, out, op, 0, counts, None, 0))
        return self._run(plan, opts.asyncOp)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _Defaults) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _Defaults
    ) -> Work:
        plan, op = self._plan(), _op(opts)
        for output, input in zip(outputs, inputs, strict=True):
            x, out = _real(plan.read(input), op), _real(plan.write(output), op)
            plan.calls.append(("reduce_scatter", x, out, op, 0, None, None, 0))
        return self._run(plan, opts.asyncOp)

    def gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _Defaults
    ) -> Work:
        plan, root = self._plan(), opts.rootRank
        out = plan.write_all(self._equal(_only(outputs))) if self.rank() == root else None
        plan.calls.append(("gather", plan.read(_only(inputs)), out, None, root, None, None, 0))
        return self._run(plan, opts.asyncOp)

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _Defaults
    ) -> Work:
        plan, root = self._plan(), opts.rootRank
        x = plan.read_all(self._equal(_only(inputs))) if self.rank() == root else None
        plan.calls.append(("scatter", x, plan.write(_only(outputs)), None, root, None, None, 0))
        return self._run(plan, opts.asyncOp)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _Defaults) -> Work:
        plan, sends, recvs = self._plan(), self._counts(inputs), self._counts(outputs)
        x, out = plan.read_all(inputs), plan.write_all(outputs)
        plan.calls.append(("all_to_all_v", x, out, None, 0, sends, recvs, 0))
        return self._run(plan, opts.asyncOp)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = _Defaults,
    ) -> Work:
        plan, sends, recvs = self._plan(), None, None
        if output_rows or input_rows:
            sends, recvs = self._parts(input, input_rows), self._parts(output, output_rows)
        name = "all_to_all" if sends is None else "all_to_all_v"
        plan.calls.append((name, plan.read(input), plan.write(output), None, 0, sends, recvs, 0))
        return self._run(plan, opts.asyncOp)

    def barrier(self, opts: Any = _Defaults) -> Work:
        plan = Plan()
        plan.calls.append(("barrier", None, None, None, 0, None, None, 0))
        self._backend._drain()
        if not opts.asyncOp and opts.timeout > timedelta(0):
            self._run(plan, True).wait(opts.timeout)
            return DONE
        return self._run(plan, opts.asyncOp)

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        return self._send_or_recv("send", _only(tensors), peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        return self._send_or_recv("recv", _only(tensors), peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> NoReturn:
        raise Unsupported("ccl cannot receive from any source; pass src")

    # These are the names before PyTorch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = Plan()

    def _end_coalescing(self, device: torch.device) -> Work:
        plan, self._coalesced = self._plan(), None
        return self._run(plan, True)

    def _get_backend(self, device: torch.device) -> Backend:
        return self._backend

    @property
    def _device_types(self) -> list[torch.device]:
        return [CPU, torch.device("cuda")]

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend._set_default_timeout(timeout)

    def abort(self) -> None:
        self._backend.abort()

    def shutdown(self) -> None:
        self._backend.shutdown()

    def getBackendName(self) -> str:
        return self._backend.name()

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _plan(self) -> Plan:
        return self._coalesced or Plan()

    def _run(self, plan: Plan, in_background: bool) -> Work:
        if plan is self._coalesced:
            return plan.handle() if in_background else DONE
        return self._backend._run(plan, in_background)

    def _send_or_recv(self, name: str, tensor: Tensor, peer: int, tag: int) -> Work:
        """Issues a send or a receive, or adds it to the batch that is being made.

        `batch_isend_irecv` tells a group that is written in Python neither where a batch begins nor
        where it ends, and on a GPU a ring whose calls are issued singly deadlocks. So this looks
        for that function among the callers, and issues its calls together when the last has come.
        """
        caller: FrameType | None = sys._getframe()
        while caller is not None and caller.f_code is not _BATCH:
            caller = caller.f_back
        begun = vars(self._thread).pop("batch", None)
        plan = begun[1] if begun and begun[0] is caller else self._plan()
        x, out = (plan.read(tensor), None) if name == "send" else (None, plan.write(tensor))
        # Like NCCL's group, this ignores tags on a GPU.
        plan.calls.append((name, x, out, None, peer, None, None, tag if tensor.is_cpu else 0))
        if caller is not None and len(plan.calls) < len(caller.f_locals["p2p_op_list"]):
            self._thread.batch = (caller, plan)
            return plan.handle()
        return self._run(plan, True)

    def _counts(self, tensors: Sequence[Tensor]) -> list[int]:
        if len(tensors) != self.size():
            raise InvalidArgument(f"the list has {len(tensors)} tensors for {self.size()} ranks")
        return [tensor.numel() for tensor in tensors]

    def _equal(self, tensors: list[Tensor]) -> list[Tensor]:
        counts = self._counts(tensors)
        if len(set(counts)) > 1:
            raise InvalidArgument(f"the list's tensors must have one size, not {counts} elements")
        return tensors

    def _parts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        row = math.prod(tensor.shape[1:])
        return [count * row for count in rows or [len(tensor) // self.size()] * self.size()]


def _only(items: list[Any]) -> Any:
    if type(items) is not list or len(items) != 1:
        raise InvalidArgument("a call takes a list of one tensor, or of one list of tensors")
    return items[0]


def _op(opts: Any) -> str:
    if name := _OPS.get(hash(opts.reduceOp)):
        return name
    raise Unsupported(f"ccl has SUM, AVG, PRODUCT, MIN and MAX, but not {opts.reduceOp.op}")


def _real(tensor: Tensor, op: str) -> Tensor:
    if not tensor.is_complex():
        return tensor
    if op not in ("sum", "avg"):
        raise InvalidArgument(f"{op} is not defined for complex tensors")
    return torch.view_as_real(tensor)
