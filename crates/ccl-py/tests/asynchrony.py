"""Checks that asynchronous calls return at once and end independently, on three CPU ranks."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

import ccl
from groups import new_group
from harness import eventually, raises

LARGE = 1 << 20
"""More floats than a transport buffers."""


def check_no_asynchronous_call_waits_for_an_earlier_one(comm: ccl.Communicator) -> None:
    def start(group: dist.ProcessGroup) -> tuple[list[dist.Work], list[Tensor]]:
        x, parts, part = torch.ones(4)[::2], list(torch.zeros(3, 2)), torch.zeros(2)
        sparse, keywords = torch.eye(2).to_sparse(), {"group": group, "async_op": True}
        # Each of the first calls reads the output of the one before.
        works = [
            dist.all_reduce(x, **keywords),
            dist.all_gather(parts, x, **keywords),
            dist.reduce_scatter(part, parts, **keywords),
            dist.all_reduce(part, **keywords),
            dist.all_reduce(sparse, **keywords),
            dist.barrier(**keywords),
        ]
        return works, [part, sparse]

    with new_group(comm) as first, new_group(comm) as second:
        # Rank 0 makes all its calls before the others make any, and they take the other order.
        if comm.rank == 0:
            started = [start(first), start(second)]
            assert not any(work.is_completed() for works, _ in started for work in works)
        comm.barrier()
        if comm.rank != 0:
            started = [start(second), start(first)]
        for works, (part, sparse) in started:
            works[-1].wait()
            assert part.tolist() == [27, 27] and sparse.to_dense().tolist() == [[3, 0], [0, 3]]


def check_a_copy_that_fails_in_the_background_fails_its_call(comm: ccl.Communicator) -> None:
    with new_group(comm) as group:
        # Both elements of the first output are one.
        parts = [torch.zeros(1).expand(2), torch.zeros(2), torch.zeros(2)]
        work = dist.all_gather(parts, torch.ones(2), group, async_op=True)
        with raises(RuntimeError, "single memory location"):
            work.wait()
        assert not work.is_success()


def check_the_send_of_a_batch_ends_before_its_receive(comm: ccl.Communicator) -> None:
    x = torch.zeros(1)
    if comm.rank == 0:
        ops = [dist.P2POp(dist.irecv, x, 1), dist.P2POp(dist.isend, torch.ones(1), 1)]
        recv, send = dist.batch_isend_irecv(ops)
        assert send.wait() and not recv.is_completed()
    comm.barrier()
    if comm.rank == 0:
        assert recv.wait() and x.item() == 2
    elif comm.rank == 1:
        dist.recv(x, 0)
        dist.send(x + 1, 0)


def check_a_receive_overtakes_one_with_another_tag(comm: ccl.Communicator) -> None:
    first, second = torch.zeros(LARGE), torch.zeros(LARGE)
    if comm.rank == 0:
        slow = dist.irecv(first, 1, tag=1)
        dist.recv(second, 1, tag=2)
        assert (second == 2).all() and not slow.is_completed()
    elif comm.rank == 1:
        dist.send(second + 2, 0, tag=2)
    comm.barrier()
    if comm.rank == 0:
        assert slow.wait() and (first == 1).all()
    elif comm.rank == 1:
        dist.send(first + 1, 0, tag=1)


def check_a_receive_takes_any_source(comm: ccl.Communicator) -> None:
    if comm.rank == 0:
        work = dist.irecv(x := torch.zeros(4)[::2], tag=5)
        with raises(ccl.InvalidArgument, "no source yet"):
            work.source_rank()
    comm.barrier()
    if comm.rank == 0:
        work.wait()
        sender = dist.recv(y := torch.zeros(2), tag=5)
        assert x.tolist() == [work.source_rank()] * 2 and y.tolist() == [sender] * 2
        assert {sender, work.source_rank()} == {1, 2}
    else:
        dist.send(torch.full((2,), float(comm.rank)), 0, tag=5)


def check_a_receive_has_no_deadline_until_it_is_waited_for(comm: ccl.Communicator) -> None:
    with new_group(comm) as group:
        group.set_timeout(timedelta(milliseconds=100))
        work = dist.irecv(x := torch.zeros(1), (comm.rank - 1) % 3, group)
        time.sleep(0.5)
        group.set_timeout(timedelta(seconds=30))
        comm.barrier()
        dist.send(torch.ones(1), (comm.rank + 1) % 3, group)
        assert work.wait() and x.item() == 1


def check_an_irecv_ignores_an_older_one_whose_peer_has_left(comm: ccl.Communicator) -> None:
    group = dist.new_group()
    if comm.rank == 0:
        dist.irecv(torch.zeros(1), 2, group)
    elif comm.rank == 2:
        dist.destroy_process_group(group)
    comm.barrier()
    for tag in range(20):
        if comm.rank == 0:
            assert dist.irecv(x := torch.zeros(1), 1, group, tag).wait() and x.item() == tag
        elif comm.rank == 1:
            dist.send(torch.full((1,), float(tag)), 0, group, tag)
    if comm.rank != 2:
        dist.destroy_process_group(group)


def check_a_group_is_destroyed_with_a_receive_unmatched(comm: ccl.Communicator) -> None:
    group = dist.new_group()
    work = dist.irecv(torch.zeros(1), (comm.rank - 1) % 3, group)
    dist.all_reduce(x := torch.ones(1), group=group)
    dist.destroy_process_group(group)
    assert x.item() == 3 and not work.is_success()


def check_a_receive_goes_on_when_its_work_is_dropped(comm: ccl.Communicator) -> None:
    dist.irecv(x := torch.zeros(1), (comm.rank - 1) % 3)
    comm.barrier()
    dist.send(torch.ones(1), (comm.rank + 1) % 3)
    eventually(lambda: x.item() == 1)


def check_a_tensor_that_is_resized_under_a_receive_fails_it(comm: ccl.Communicator) -> None:
    with new_group(comm) as group:
        if comm.rank == 0:
            work = dist.irecv(x := torch.zeros(4), 1, group)
            x.resize_(1 << 16)
            with raises(ccl.Aborted, "resized"):
                work.wait()


def check_a_receive_whose_copy_fails_leaves_later_calls_alone(comm: ccl.Communicator) -> None:
    with new_group(comm) as group:
        if comm.rank == 0:
            with raises(RuntimeError, "single memory location"):
                dist.recv(torch.zeros(1).expand(2), 1, group)
        elif comm.rank == 1:
            dist.send(torch.ones(2), 0, group)
        dist.barrier(group)
