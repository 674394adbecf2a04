"""Checks that the profiler and dispatch modes see each call of a group, on three CPU ranks."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ccl
from against_gloo import same
from tensors import negated


class Recorder(TorchDispatchMode):
    """Notes each operator of c10d, with the shapes of its tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, list[torch.Size]]] = []

    def __torch_dispatch__(
        self, op: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if op.namespace == "c10d":
            shapes = [it.shape for it in tree_leaves(args) if isinstance(it, torch.Tensor)]
            self.calls.append((op.name(), shapes))
        return op(*args, **kwargs or {})


def every_call(group: dist.ProcessGroup) -> list[object]:
    """Makes each kind of call once, and returns the outputs."""
    rank = group.rank()

    def new(length: int) -> torch.Tensor:
        return torch.arange(float(length)) + rank

    def each(length: int) -> list[torch.Tensor]:
        return [new(length) * it for it in range(3)]

    x, lists = [new(length) for length in range(16)], [each(length) for length in range(16)]
    dist.all_reduce(x[1], group=group)
    dist.broadcast(x[2], 1, group, async_op=True).wait()
    dist.reduce(new(3), 1, group=group)
    dist.all_gather(lists[4], new(4), group)
    dist.all_gather_into_tensor(x[15], new(5), group)
    dist.reduce_scatter(x[6], each(6), group=group)
    dist.reduce_scatter_tensor(x[7], new(21), group=group)
    dist.gather(new(8), lists[8] if rank == 0 else None, 0, group)
    dist.scatter(x[9], each(9) if rank == 0 else None, 0, group)
    # Gloo lacks this form in PyTorch 2.11.
    with suppress(RuntimeError) if group.name() == "gloo" else nullcontext():
        dist.all_to_all(each(10), each(10), group)
    dist.all_to_all_single(x[12], new(12), group=group)
    dist.all_reduce_coalesced([x[11], x[13]], group=group)
    dist.all_gather_coalesced([[it] for it in lists[14]], [new(14)], group)
    group.allgather_into_tensor_coalesced([x[3]], [new(1)]).wait()
    group.reduce_scatter_tensor_coalesced([x[4]], [new(12)]).wait()
    sends = [dist.isend(new(length), (rank + 1) % 3, group, length) for length in (5, 8)]
    dist.recv(x[5], (rank - 1) % 3, group, 5)
    dist.recv(x[8], None, group, 8)
    for send in sends:
        send.wait()
    dist.barrier(group)
    return [x, lists]


def check_dispatch_modes_see_what_they_see_of_gloo(comm: ccl.Communicator) -> None:
    seen, gloo = [], dist.new_group(backend="gloo")
    for group in (gloo, dist.group.WORLD):
        with Recorder() as recorder, CommDebugMode() as debug:
            outputs = every_call(group)
        seen.append((recorder.calls, dict(debug.get_comm_counts()), outputs))
    (their_calls, their_counts, expected), (calls, counts, outputs) = seen
    assert calls == their_calls and len({name for name, _ in calls}) == 19, calls
    assert counts.items() >= their_counts.items() and len(counts) == 15, counts
    same(outputs, expected)
    comm.barrier()
    dist.destroy_process_group(gloo)


def check_the_profiler_sees_each_call_with_its_sizes(comm: ccl.Communicator) -> None:
    model = DistributedDataParallel(torch.nn.Linear(16, 1))
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        every_call(dist.group.WORLD)
        model(torch.ones(16)).sum().backward()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    calls = [(it.name[4:], it.input_shapes) for it in events if it.name.startswith("ccl:")]
    assert calls == [
        ("all_reduce", [[1]]),
        ("broadcast", [[2]]),
        ("reduce", [[3]]),
        ("all_gather", [[4]]),
        ("all_gather", [[5]]),
        ("reduce_scatter", [[6]] * 3),
        ("reduce_scatter", [[21]]),
        ("gather", [[8]]),
        ("scatter", [[9]] * (3 if comm.rank == 0 else 1)),
        ("all_to_all", [[10]] * 3),
        ("all_to_all", [[12]]),
        ("all_reduce", [[11], [13]]),
        ("all_gather", [[14]]),
        ("all_gather", [[1]]),
        ("reduce_scatter", [[12]]),
        ("send", [[5]]),
        ("send", [[8]]),
        ("recv", [[5]]),
        ("recvAnySource", [[8]]),
        ("barrier", []),
        ("all_reduce", [[17]]),
    ], calls
    assert Counter(event.name for event in events)["c10d::allreduce_"] == 2


def check_an_observed_call_writes_a_negated_view(comm: ccl.Communicator) -> None:
    x = negated(1)
    with Recorder():
        dist.all_reduce(x)
    assert x.item() == 3


def check_fake_tensors_make_no_call(comm: ccl.Communicator) -> None:
    if comm.rank == 0:
        with FakeTensorMode():
            dist.all_reduce(torch.ones(2))
            dist.broadcast(torch.ones(2), 0, async_op=True).wait()
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == 3


def check_a_compiled_function_is_profiled(comm: ccl.Communicator) -> None:
    @torch.compile(backend="aot_eager")
    def function(x: torch.Tensor) -> torch.Tensor:
        dist.broadcast(y := x * 2, 1)
        dist.barrier()
        return y + 1

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        assert function(torch.tensor([float(comm.rank)])).item() == 3
    assert {"ccl:broadcast", "ccl:barrier"} <= {event.name for event in profiler.events()}
