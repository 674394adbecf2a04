"""The two routes from a process group's methods to its `Calls`: directly, and through PyTorch.

The route through PyTorch is the one that its own backends take. Its binding turns a short form into
the long one, and its dispatcher shows the call to dispatch modes, tracers and the profiler. The
dispatcher would then look for a backend in C++, so a kernel of ours takes the call just before
that. The route costs several small all-reduces, and a call takes it only if it must.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _len_torch_dispatch_stack
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame
from torch.autograd import profiler
from torch.utils import _python_dispatch

from .._errors import Unsupported
from .._native import refuse_tracers
from ._calls import Calls
from ._work import Work

_LIBRARY = torch.library.Library("c10d", "IMPL")
_LAZY_SIGNS = DispatchKeySet(DispatchKey.Conjugate) | DispatchKeySet(DispatchKey.Negative)
_REGISTERED: set[str] = set()
_REGISTERING = threading.Lock()
# An operator has the arguments of its call, with these in place of the group and the options.
_OPTIONS = {"process_group", "reduce_op", "root_rank", "root_tensor", "async_op", "timeout"}
_OPTIONS |= {"sparse_indices", "tensor", "device_ids"}


@dataclass
class _Routed:
    """A call of this thread that is on its way through PyTorch."""

    hidden: set[str]
    """The names under which PyTorch's C++ class has yet to look for an override of the method."""
    arguments: tuple[object, ...]
    work: Work | None = None
    """The call's work, once the kernel has run."""


class _Thread(threading.local):
    routed: _Routed | None = None


_THREAD = _Thread()


@dataclass(frozen=True)
class _Operator:
    """The dispatcher's form of one of the `Calls`."""

    name: str
    """The operator's name in `torch.ops.c10d`."""
    last_argument: type
    """The type of the last argument of the call's long form."""
    title: str
    """The call's name in a profile, after `ccl:`."""


_OPERATORS = {
    "allreduce": _Operator("allreduce_", c10d.AllreduceOptions, "all_reduce"),
    "allreduce_coalesced": _Operator(
        "allreduce_coalesced_", c10d.AllreduceCoalescedOptions, "all_reduce"
    ),
    "reduce": _Operator("reduce_", c10d.ReduceOptions, "reduce"),
    "broadcast": _Operator("broadcast_", c10d.BroadcastOptions, "broadcast"),
    "allgather": _Operator("allgather_", c10d.AllgatherOptions, "all_gather"),
    "allgather_coalesced": _Operator("allgather_coalesced_", c10d.AllgatherOptions, "all_gather"),
    "all_gather_single": _Operator("_allgather_base_", c10d.AllgatherOptions, "all_gather"),
    "all_gather_single_coalesced": _Operator(
        "allgather_into_tensor_coalesced_", c10d.AllgatherOptions, "all_gather"
    ),
    "reduce_scatter": _Operator("reduce_scatter_", c10d.ReduceScatterOptions, "reduce_scatter"),
    "reduce_scatter_single": _Operator(
        "_reduce_scatter_base_", c10d.ReduceScatterOptions, "reduce_scatter"
    ),
    "reduce_scatter_single_coalesced": _Operator(
        "reduce_scatter_tensor_coalesced_", c10d.ReduceScatterOptions, "reduce_scatter"
    ),
    "gather": _Operator("gather_", c10d.GatherOptions, "gather"),
    "scatter": _Operator("scatter_", c10d.ScatterOptions, "scatter"),
    "alltoall": _Operator("alltoall_", c10d.AllToAllOptions, "all_to_all"),
    "all_to_all_single": _Operator("alltoall_base_", c10d.AllToAllOptions, "all_to_all"),
    "barrier": _Operator("barrier", c10d.BarrierOptions, "barrier"),
    "send": _Operator("send", int, "send"),
    "recv": _Operator("recv_", int, "recv"),
    "recv_anysource": _Operator("recv_any_source_", int, "recvAnySource"),
}
# These are the calls that PyTorch's C++ class passes to an override in Python, if it finds one.
_OVERRIDDEN = {
    "allreduce",
    "allreduce_coalesced",
    "broadcast",
    "allgather",
    "all_gather_single_coalesced",
    "reduce_scatter",
    "reduce_scatter_single_coalesced",
    "all_to_all_single",
    "barrier",
    "send",
    "recv",
}
# These are the names before PyTorch 2.13, which has both.
_OLD_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}


def add_methods(group_class: type) -> None:
    """Gives the group a method for each call, with every form that PyTorch's own has."""
    for call in _OPERATORS:
        for name in _names(call):
            setattr(group_class, name, _Method(call, name))


def register_kernel(call: str) -> None:
    """Registers the kernel of a call. Other backends' calls then pass through it too, which slows
    them, so it waits until it is needed."""
    with _REGISTERING:
        if call not in _REGISTERED:
            _never_compile(_kernel)
            name = _OPERATORS[call].name
            _LIBRARY.impl(name, partial(_kernel, call), "BackendSelect", with_keyset=True)
            _REGISTERED.add(call)


class _Method:
    """A method that chooses a call's route, and can hide from PyTorch's C++ class."""

    def __init__(self, call: str, name: str) -> None:
        function, last_argument = getattr(Calls, call), _OPERATORS[call].last_argument
        count = function.__code__.co_argcount - 1

        def method(group: Any, *args: Any, **keywords: Any) -> dist.Work:
            if keywords and keywords.keys() == {"opts"}:
                args += (keywords.pop("opts"),)
            if (
                keywords
                or len(args) != count
                or type(args[-1]) is not last_argument
                or profiler._is_profiler_enabled
                # The count leaves out the modes that come before dispatch. The flag has them, but
                # any thread may clear it.
                or _python_dispatch._is_in_torch_dispatch_mode
                or _len_torch_dispatch_stack()
            ):
                return _route_through_pytorch(call, group, args, keywords)
            return function(group._calls, *args)

        _never_compile(method)
        self._name, self._function = name, method

    def __get__(self, group: object, owner: type) -> Callable[..., dist.Work]:
        routed = _THREAD.routed
        if routed is not None and self._name in routed.hidden:
            # The C++ class would pass the call back to this method, and not on to the dispatcher.
            routed.hidden.remove(self._name)
            raise AttributeError(self._name)
        return self._function if group is None else MethodType(self._function, group)


def _never_compile(function: Callable[..., object]) -> None:
    """Keeps `torch.compile` out of a function and those that it calls. `torch.compiler.disable`
    would take seconds to import the compiler, and slow each call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def _names(call: str) -> set[str]:
    return {call, _OLD_NAMES.get(call, call)}


def _route_through_pytorch(
    call: str, group: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> dist.Work:
    # `make_fx` records the call but not the wait for it. The other tracers drop the call, since the
    # operators do not declare that they write their tensors.
    is_blocking = bool(args) and not getattr(args[-1], "asyncOp", True)
    if not is_blocking or torch.jit.is_tracing() or torch.compiler.is_exporting():
        refuse_tracers()
    register_kernel(call)
    method = getattr(dist.ProcessGroup, _OLD_NAMES.get(call, call))
    hidden = _names(call) if call in _OVERRIDDEN else set()
    routed, outer = _Routed(hidden, (*args, *keywords.values())), _THREAD.routed
    _THREAD.routed = routed
    try:
        # The dispatcher would give the kernel a copy of a conjugate or negated output.
        with torch._C._ExcludeDispatchKeyGuard(_LAZY_SIGNS):
            theirs = method(group, *args, **keywords)
    finally:
        _THREAD.routed = outer
    # With fake tensors the kernel does not run. Otherwise ours is the work that has every method.
    return routed.work or theirs


def _kernel(call: str, keys: DispatchKeySet, *args: Any) -> object:
    operator = _OPERATORS[call]
    overload = getattr(torch.ops.c10d, operator.name).default
    schema = overload._schema
    values = {it.name: it.default_value for it in schema.arguments}
    values.update(zip(list(values), args, strict=False))
    calls = getattr(dist.ProcessGroup.unbox(values["process_group"]), "_calls", None)
    if not isinstance(calls, Calls) or keys.has(DispatchKey.Meta):
        return overload.redispatch(keys.remove(DispatchKey.BackendSelect), *args)

    routed = _THREAD.routed
    arguments = [value for name, value in values.items() if name not in _OPTIONS]
    # As on Gloo, a profile shows the shapes of the inputs, which are the last tensors.
    inputs = next(filter(None, (list(_tensors_in(it)) for it in reversed(arguments))), [])
    if operator.last_argument is not int:
        arguments.append(_options(values, routed))
    event = torch.autograd._record_function_with_args_enter(f"ccl:{operator.title}", *inputs)
    try:
        work = getattr(calls, call)(*arguments)
    finally:
        torch.autograd._record_function_with_args_exit(event)
    if routed is not None:
        routed.work = work
    boxed = _Holder(work).held().boxed()
    return boxed if len(schema.returns) == 1 else (args[0], boxed)


def _options(values: dict[str, Any], routed: _Routed | None) -> SimpleNamespace:
    """Puts an operator's arguments back into the options that they came from."""
    options = SimpleNamespace(
        rootRank=values.get("root_rank"),
        asyncOp=values["async_op"],
        timeout=timedelta(milliseconds=values.get("timeout", -1)),
    )
    if "reduce_op" not in values:
        return options
    kind = dist.ReduceOp.RedOpType(values["reduce_op"].op())
    if kind != dist.ReduceOp.PREMUL_SUM:
        options.reduceOp = dist.ReduceOp(kind)
        return options
    # Python cannot read the factor from the dispatcher's form of the operator.
    for argument in routed.arguments if routed else ():
        options.reduceOp = getattr(argument, "reduceOp", argument)
        if isinstance(options.reduceOp, dist.ReduceOp):
            return options
    raise Unsupported("torch.ops.c10d hides PREMUL_SUM's factor; call torch.distributed instead")


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _tensors_in(item)


class _Holder(dist.ProcessGroup):  # type: ignore[misc]
    """Wraps a work for C++, whose own reference would not keep the Python object alive. PyTorch
    makes such a wrapper only for the result of a group's method."""

    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, opts: object) -> Work:
        return self._work

    def held(self) -> dist.Work:
        return dist.ProcessGroup.barrier(self)
