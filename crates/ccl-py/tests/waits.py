"""Checks of what a work answers, and of each way to wait for one, on three CPU ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch._C._distributed_c10d import WorkResult
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import ccl
from harness import await_failure, eventually, raises

FAILURES = (ccl.Timeout, ccl.PeerFailed)


@contextmanager
def doomed_group(
    comm: ccl.Communicator, kind: type[ccl.Error]
) -> Iterator[tuple[dist.ProcessGroup, Callable[[], None]]]:
    """A group, and a function for all ranks that fails the calls that only rank 0 has made."""
    group = dist.new_group()
    own = group._get_backend(torch.device("cpu")).communicator("cpu")

    def fail() -> None:
        comm.barrier()
        if kind is ccl.Timeout:
            own.timeout = 0.2
        elif comm.rank == 2:
            own.abort()

    try:
        yield group, fail
        await_failure(own)
    finally:
        dist.distributed_c10d._abort_process_group(group)


def check_a_work_that_has_failed_says_so(comm: ccl.Communicator) -> None:
    for kind, result in zip(FAILURES, (WorkResult.TIMEOUT, WorkResult.COMM_ERROR), strict=True):
        with doomed_group(comm, kind) as (group, fail):
            if comm.rank == 0:
                work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            fail()
            if comm.rank == 0:
                with raises(kind):
                    work.wait()
                assert not work.is_success() and isinstance(work.exception(), kind)
                assert WorkResult(work.get_future_result().wait()) == result


def check_a_work_is_a_success_only_once_it_is_done(comm: ccl.Communicator) -> None:
    if comm.rank == 0:
        work = dist.irecv(x := torch.zeros(1), 2)
        with raises(ccl.Timeout):
            work.wait(timedelta(milliseconds=5))
        early = (work.is_success(), work.exception())
    comm.barrier()
    if comm.rank == 2:
        dist.send(torch.ones(1), 0)
    elif comm.rank == 0:
        eventually(work.is_success)
        assert early == (False, None) and x.item() == 1 and work.exception() is None
        assert WorkResult(work.get_future_result().wait()) == WorkResult.SUCCESS


def check_a_work_knows_its_source_and_its_result(comm: ccl.Communicator) -> None:
    before = (comm.rank - 1) % 3
    send, recv = dist.isend(torch.ones(1), (comm.rank + 1) % 3), dist.irecv(torch.ones(1), before)
    send.wait(), recv.wait()
    assert recv.source_rank() == recv._source_rank() == before
    with raises(ccl.InvalidArgument, "one receive"):
        send.source_rank()


def check_a_blocking_call_gives_no_empty_result(comm: ccl.Communicator) -> None:
    options = dist.AllreduceOptions()
    options.asyncOp = False
    work = dist.group.WORLD.allreduce([torch.ones(1)], options)
    assert work.is_success()
    for ask in (work.result, work.get_future):
        with raises(ccl.Unsupported, "asyncOp"):
            ask()


def check_every_wait_for_a_failed_call_raises(comm: ccl.Communicator) -> None:
    def start(group: dist.ProcessGroup) -> Iterator[Callable[[], object]]:
        for new in (lambda: torch.ones(2), lambda: torch.ones(4)[::2]):
            work = dist.irecv(new(), 2, group)
            yield from (work.wait, work.result, work.synchronize, work.get_future().wait)
            yield partial(work.wait, timedelta(seconds=30))
            yield partial(eventually, work.is_completed)
            yield work.get_future().then(lambda future: future.value()).wait
            yield partial(torch.futures.wait_all, [work.get_future()])
        yield functional.all_reduce(torch.ones(2), "sum", group).tolist
        for output in functional.all_reduce_coalesced([torch.ones(2)] * 2, "sum", group):
            yield output.wait
        yield functional.all_to_all_single(torch.ones(3), None, None, group)[1:].sum
        yield partial(dist.barrier, group)

    for kind in FAILURES:
        with doomed_group(comm, kind) as (group, fail):
            waits = [] if comm.rank else list(start(group))
            fail()
            for wait in waits:
                with raises(RuntimeError, "not arrived|rank 2 failed"):
                    wait()


def check_the_end_of_an_overlap_raises_for_a_failed_call(comm: ccl.Communicator) -> None:
    for kind in FAILURES:
        with doomed_group(comm, kind) as (group, fail):
            if comm.rank:
                fail()
                continue
            own = group._get_backend(torch.device("cpu")).communicator("cpu")
            with raises(kind), own.overlap() as side:
                side.all_reduce(torch.ones(1))
                fail()


def check_ddp_raises_for_gradients_that_were_not_reduced(comm: ccl.Communicator) -> None:
    for hook in (None, allreduce_hook):
        with doomed_group(comm, ccl.Timeout) as (group, fail):
            model = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
            if hook:
                model.register_comm_hook(group, hook)
            loss = model(torch.ones(2)).sum()
            fail()
            if comm.rank == 0:
                with raises(RuntimeError, "not arrived"):
                    loss.backward()


def check_wait_tensor_waits_for_an_eager_call_in_flight(comm: ccl.Communicator) -> None:
    x = torch.ones(4)[::2]
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x, async_op=True)
        assert functional.wait_tensor(x).tolist() == [3, 3]


def check_outputs_that_are_copied_need_no_more_waiting_than_others(comm: ccl.Communicator) -> None:
    def gathered(group: dist.ProcessGroup | None = None) -> list[Tensor]:
        # The others are late, so that rank 0 makes its next call while this one is queued.
        if comm.rank:
            comm.recv(bytearray(1), 0)
        dist.all_gather(parts := list(torch.zeros(3, 1)), torch.ones(1), group, async_op=True)
        if comm.rank == 0:
            comm.send(b"!", 1), comm.send(b"!", 2)
        return parts

    results = []
    for call in (dist.all_reduce, lambda x: dist.all_reduce(x, async_op=True).wait()):
        call(part := gathered()[1])
        results.append(part.item())
    parts = gathered()
    dist.broadcast(torch.ones(1), 0)
    results.append(parts[1].item())
    parts, inbox = gathered(group := dist.new_group()), torch.zeros(4)[::2]
    dist.irecv(inbox, (comm.rank - 1) % 3, group)
    dist.send(torch.ones(2), (comm.rank + 1) % 3, group)
    # Destroying the group would cancel a receive whose message had not been sent.
    comm.barrier()
    dist.destroy_process_group(group)
    results += [parts[1].item(), inbox[1].item()]
    assert results == [3, 3, 1, 1, 1], results
