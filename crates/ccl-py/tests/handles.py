"""Checks of calls with `async_op=True`, on three CPU ranks, with only the standard library."""

import asyncio
import math
import signal
import threading
import time
import weakref
from array import array
from datetime import timedelta

import ccl
from calls import RANKS, folded, press_ctrl_c, values, zeros
from harness import await_failure, eventually, raises

LARGE = 12_000_000
"""More bytes than can be sent before the receive has started."""


async def awaited(work: ccl.Work) -> object:
    return await work


def polled(work: ccl.Work) -> object:
    eventually(work.is_completed)
    return work.wait(0)


WAITS = (ccl.Work.wait, lambda it: it.wait(60), polled, lambda it: asyncio.run(awaited(it)))


def has_no_watcher() -> bool:
    return all(thread.name != "ccl await" for thread in threading.enumerate())


def check_each_way_to_wait_gives_the_result_of_each_call(comm: ccl.Communicator) -> None:
    rank, own, later = comm.rank, slice(2 * comm.rank, 2 * comm.rank + 2), {"async_op": True}
    everyone, sums, x = values(0) + values(1) + values(2), array("i", folded(sum)), values(rank)
    for wait in WAITS:
        norm = array("f", [1, -1]), array("f", [1, -1]), array("f", [0.5, 2]), 0.0
        works = [
            (comm.all_reduce(values(rank), **later), sums),
            (comm.all_reduce(rank + 0.5, **later), 4.5),
            (comm.reduce(values(rank), 1, **later), sums if rank == 1 else None),
            (comm.broadcast(values(rank), 2, **later), values(2)),
            (comm.all_gather(x, **later), everyone),
            (comm.reduce_scatter(x, **later), sums[own]),
            (comm.scatter(x, root=1, **later), values(1)[own]),
            (comm.gather(x, **later), None if rank else everyone),
            (
                comm.all_to_all(values(rank, 3), **later),
                array("i", [values(r)[rank] for r in RANKS]),
            ),
            (comm.recv(like=x, peer=(rank - 1) % 3, **later), values((rank - 1) % 3)),
            (comm.send(x, (rank + 1) % 3, **later), None),
            (comm.all_reduce_rms_norm(*norm, **later), array("f", [0.5, -2])),
            (comm.barrier(**later), None),
        ]
        for work, expected in reversed(works):
            assert wait(work) == expected == work.wait() and work.is_completed(), expected


def check_a_wait_that_times_out_leaves_the_call_running(comm: ccl.Communicator) -> None:
    part = comm.split(0)
    if comm.rank == 0:
        works = [part.all_reduce(1, async_op=True), part.recv(zeros(6), 1, async_op=True)]
        for work in works:
            start = time.monotonic()
            with raises(ccl.Timeout, "it goes on"):
                work.wait(timedelta(milliseconds=50))
            assert time.monotonic() - start >= 0.05 and not work.is_completed()
    comm.barrier()
    if comm.rank == 0:
        assert [work.wait() for work in works] == [3, values(1)]
    else:
        part.all_reduce(1)
    if comm.rank == 1:
        part.send(values(1), 0)


def check_an_await_lets_the_loop_run_idles_and_can_be_cancelled(comm: ccl.Communicator) -> None:
    async def first(part: ccl.Communicator) -> list[object]:
        works = [part.all_reduce(1, async_op=True), part.recv(zeros(6), 1, async_op=True)]
        start = time.process_time()
        with raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*works), 1)
        assert time.process_time() - start < 0.2
        eventually(has_no_watcher)
        # The peers go on only if the loop runs while this task waits.
        asyncio.get_running_loop().call_later(0.05, comm.barrier)
        return await asyncio.gather(*works, works[0])

    part = comm.split(0)
    if comm.rank == 0:
        assert asyncio.run(first(part)) == [3, values(1), 3]
        return
    comm.barrier()
    part.all_reduce(1)
    if comm.rank == 1:
        part.send(values(1), 0)


def check_every_wait_for_a_failed_call_raises(comm: ccl.Communicator) -> None:
    for wait in WAITS:
        part = comm.split(0)
        if comm.rank == 0:
            works = [part.all_reduce(1, async_op=True), part.recv(zeros(1), 2, async_op=True)]
        comm.barrier()
        if comm.rank == 2:
            time.sleep(0.05)
            part.abort("on purpose")
        for work in [] if comm.rank else works * 2:
            with raises(ccl.PeerFailed, "on purpose"):
                wait(work)
        await_failure(part)


def check_a_calls_own_timeout_fails_the_communicator(comm: ccl.Communicator) -> None:
    def in_batch(part: ccl.Communicator) -> None:
        with part.batch(timeout=0.2) as batch:
            batch.recv(zeros(1), 1)

    for call in (
        lambda part: part.recv(zeros(1), 1, timeout=0.2),
        lambda part: asyncio.run(awaited(part.recv(zeros(1), 1, timeout=0.2, async_op=True))),
        lambda part: asyncio.run(awaited(part.barrier(timeout=0.2, async_op=True))),
        in_batch,
    ):
        part = comm.split(0)
        if comm.rank == 0:
            with raises(ccl.Timeout) as caught:
                call(part)
            assert 1 in caught.error.ranks
        await_failure(part)
    part = comm.split(0)
    part.timeout = 0.1
    time.sleep(0.4 * comm.rank)
    part.barrier(timeout=math.inf)
    part.timeout = comm.timeout


def check_a_cancelled_await_does_not_swallow_the_error(comm: ccl.Communicator) -> None:
    async def abandon(part: ccl.Communicator) -> None:
        task = asyncio.ensure_future(part.all_reduce(zeros(1), async_op=True))
        await asyncio.sleep(0)
        comm.barrier()
        # The thread that watches the call has found the failure, but the task never hears of it.
        eventually(has_no_watcher)
        task.cancel()

    part = comm.split(0)
    if comm.rank == 0:
        asyncio.run(abandon(part))
        with raises(ccl.PeerFailed):
            part.close()
        return
    comm.barrier()
    if comm.rank == 1:
        part.abort()
    await_failure(part)


def check_a_call_whose_handle_is_dropped_goes_on(comm: ccl.Communicator) -> None:
    part, x, inbox = comm.split(0), values(comm.rank), zeros(6)
    if comm.rank == 0:
        part.all_reduce(x, async_op=True)
        part.recv(inbox, 1, async_op=True)
        part.all_reduce(unnamed := zeros(1), async_op=True)
        alive, unnamed = weakref.ref(unnamed), None
        assert alive() is not None
    comm.barrier()
    if comm.rank:
        part.all_reduce(x)
        part.all_reduce(zeros(1))
    if comm.rank == 1:
        time.sleep(0.1)
        part.send(values(1), 0, async_op=True)
    part.synchronize()
    assert list(x) == folded(sum)
    if comm.rank == 0:
        assert inbox == values(1)
        eventually(lambda: alive() is None)
    comm.barrier()


def check_closing_cancels_a_receive(comm: ccl.Communicator) -> None:
    with comm.split(0) as part:
        work = part.recv(zeros(1), comm.rank, async_op=True)
    for wait in WAITS:
        with raises(ccl.Aborted, "cancelled"):
            wait(work)


def check_receives_end_by_themselves_and_name_their_sender(comm: ccl.Communicator) -> None:
    if comm.rank == 0:
        last = comm.recv_any(late := zeros(6), tag=9, async_op=True)
        inbox, senders = zeros(6), set()
        for _ in range(2):
            senders.add(sender := comm.recv_any(inbox, tag=4))
            assert inbox == values(sender)
        assert senders == {1, 2} and not last.is_completed()
    else:
        comm.send(values(comm.rank), 0, tag=4)
    comm.barrier()
    if comm.rank == 2:
        comm.send(values(7), 0, tag=9)
    elif comm.rank == 0:
        assert (last.wait(), late) == (2, values(7))


def check_a_batch_has_one_handle_and_an_overlap_one_for_each_call(comm: ccl.Communicator) -> None:
    x, before = values(comm.rank), (comm.rank - 1) % 3
    with comm.batch(async_op=True) as batch:
        batch.send(x, (comm.rank + 1) % 3)
        batch.recv(like=x, peer=before)
        refusals = {
            "one handle": lambda: batch.barrier(async_op=True),
            "one timeout": lambda: batch.barrier(timeout=1),
            "cannot return a number": lambda: batch.all_reduce(1),
            "after its block": lambda: batch.work,
        }
        for message, call in refusals.items():
            with raises(ccl.InvalidArgument, message):
                call()
    assert batch.work.wait() == [None, values(before)]
    with comm.overlap() as side:
        with raises(ccl.InvalidArgument, "only with async_op"):
            side.all_reduce(1)
        assert side.all_reduce(1, async_op=True).wait() == 3
        sums = side.reduce_scatter(x)
    assert list(sums) == folded(sum)[2 * comm.rank :][:2]


def check_ctrl_c_ends_a_timed_wait(comm: ccl.Communicator) -> None:
    part = comm.split(0)
    if comm.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        press_ctrl_c(0.3)
        with raises(KeyboardInterrupt):
            part.barrier(async_op=True).wait(600)
    await_failure(part)


def check_closing_raises_if_a_send_is_lost(comm: ccl.Communicator) -> None:
    part = comm.split(0)
    if comm.rank == 0:
        part.timeout = 0.2
        part.send(bytearray(LARGE), 1, async_op=True)
        with raises(ccl.Timeout, "isend"):
            part.close()
    else:
        await_failure(part)
    # The failure may also come first, before or after the handle is dropped.
    for is_kept in (False, True):
        part = comm.split(0)
        works = [] if comm.rank else [part.send(bytearray(LARGE), 1, async_op=True)]
        if not is_kept:
            works.clear()
        comm.barrier()
        if comm.rank == 1:
            part.abort("on purpose")
            part.close()
        elif comm.rank == 0:
            eventually(part.absent_ranks)
            works.clear()
            with raises(ccl.PeerFailed, "on purpose"):
                part.close()
        comm.barrier()


def check_a_receive_ignores_an_older_one_whose_peer_has_left(comm: ccl.Communicator) -> None:
    with comm.split(0) as part:
        if comm.rank == 0:
            part.recv(zeros(1), 2, async_op=True)
            eventually(lambda: 2 in part.absent_ranks())
            for tag in range(1, 5):
                assert part.recv(zeros(6), 1, tag=tag, async_op=True).wait() == values(tag)
                assert part.recv_any(zeros(6), tag=tag) == 1
        elif comm.rank == 1:
            for tag in sorted([*range(1, 5)] * 2):
                part.send(values(tag), 0, tag=tag)


def check_the_shortest_wait_notices_a_peer_that_has_left(comm: ccl.Communicator) -> None:
    with comm.split(0) as part:
        if comm.rank == 0:
            work = part.recv(zeros(1), 1, async_op=True)
            eventually(lambda: 1 in part.absent_ranks())
            with raises(ccl.PeerLeft):
                work.wait(0)
