"""Checks that no tracer of PyTorch leaves a call out of its graph, on three CPU ranks."""

import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ccl
from against_gloo import same
from harness import raises

warnings.filterwarnings("ignore", ".*torch.jit.trace.* deprecated")

Function = Callable[[Tensor], Tensor]


class Module(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


MAKE_FX: list[Callable[[Function, Tensor], Function]] = [
    lambda function, x: make_fx(function)(x),
    lambda function, x: make_fx(function, pre_dispatch=True)(x),
    lambda function, x: make_fx(function, tracing_mode="fake")(x),
]


def jit_trace(function: Function, x: Tensor) -> Function:
    return torch.jit.trace(function, x, check_trace=False)


def export(function: Function, x: Tensor) -> Function:
    return torch.export.export(Module(function), (x,), strict=False).module()


def around(call: Callable[[Tensor], object]) -> Function:
    def function(x: Tensor) -> Tensor:
        call(y := x * 2)
        return y + 1

    return function


def check_a_tracer_that_would_leave_a_call_out_is_refused(comm: ccl.Communicator) -> None:
    def overlapped(x: Tensor) -> None:
        with comm.overlap() as side:
            side.all_reduce(x)

    def barrier(x: Tensor) -> None:
        dist.barrier()

    codes, scales = torch.empty(4, dtype=torch.float8_e4m3fn), torch.empty(1)
    calls = [
        lambda x: dist.broadcast(x, 0, async_op=True).wait(),
        lambda x: dist.group.WORLD.send([x], 1, 0).wait(),
        comm.all_reduce,
        overlapped,
        lambda x: ccl.moe.to_fp8(comm, x, 4, codes, scales),
    ]
    for trace in [*MAKE_FX, jit_trace, export]:
        # An export turns an all-reduce into a functional collective.
        blocking = {jit_trace: [dist.all_reduce, barrier], export: [barrier]}.get(trace, [])
        for call in calls + blocking:
            with raises(ccl.Unsupported, "would leave this call out"):
                trace(around(call), torch.ones(4))
    same(around(dist.all_reduce)(torch.ones(1)), torch.tensor([7.0]))


def check_make_fx_traces_blocking_calls(comm: ccl.Communicator) -> None:
    def function(x: Tensor) -> Tensor:
        dist.all_reduce(y := x * 2)
        dist.barrier()
        dist.all_gather(parts := [torch.empty_like(y) for _ in range(3)], y + comm.rank)
        return torch.cat(parts)

    for trace in MAKE_FX:
        same(trace(function, torch.ones(1))(torch.tensor([2.0])), torch.tensor([12.0, 13, 14]))


def check_functional_collectives_are_traced(comm: ccl.Communicator) -> None:
    def function(x: Tensor) -> Tensor:
        name = dist.group.WORLD.group_name
        return functional.wait_tensor(torch.ops._c10d_functional.all_reduce(x, "sum", name)) + 1

    same(export(around(dist.all_reduce), torch.ones(1))(torch.zeros(1) + 2), torch.tensor([13.0]))
    for trace in [*MAKE_FX, export]:
        same(trace(function, torch.ones(2))(torch.full((2,), 2.0)), torch.full((2,), 7.0))


def check_compiled_observed_and_recomputed_calls_run(comm: ccl.Communicator) -> None:
    x, expected = torch.ones(2), torch.full((2,), 7.0)
    for call in (dist.all_reduce, comm.all_reduce):
        function = around(call)
        compiled = torch.compile(function, backend="aot_eager")
        same([compiled(x), compiled(x)], [expected] * 2)
        with FlopCounterMode(display=False), torch.device("cpu"):
            same(function(x), expected)
        leaf = x.clone().requires_grad_()
        checkpoint(lambda x, f=function: x * f(x.detach()), leaf, use_reentrant=False).backward(x)
        same(leaf.grad, expected)


def check_fsdp_averages_gradients(comm: ccl.Communicator) -> None:
    model = fully_shard(torch.nn.Linear(2, 3), mesh=init_device_mesh("cpu", (3,)))
    model(torch.full((1, 2), 3.0 * comm.rank)).sum().backward()
    same(model.weight.grad.full_tensor(), torch.full((3, 2), 3.0))
