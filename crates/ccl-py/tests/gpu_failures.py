"""Programs that read their tensors with PyTorch alone while a peer fails."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ENDED = 70
"""The exit code of a process that has not asked for its error."""
SMALL, LARGE = 4096, 1 << 20
"""Floats that go through ccl's own kernels, and through the vendor's."""


def join(rank: int, folder: str):
    import torch
    import torch.distributed as dist

    import ccl.torch  # noqa: F401 (it registers the backend)

    place = {"rank": rank, "world_size": 2, "device_id": torch.device("cuda", 0)}
    dist.init_process_group("ccl", f"file://{folder}/store", **place)
    return torch, dist


def play(program: Callable[..., None], rank: int, folder: str, *args: object) -> None:
    os.dup2(os.open(f"{folder}/{rank}", os.O_WRONLY | os.O_CREAT), 2)
    program(rank, *join(rank, folder), *args)


def start(program: Callable[..., None], *args: object) -> Callable[[], list[tuple[int, str]]]:
    """Starts two ranks. The result waits for them, and gives their exit codes and stderr."""
    folder, context = tempfile.TemporaryDirectory(), multiprocessing.get_context("spawn")
    ranks = [context.Process(target=play, args=(program, it, folder.name, *args)) for it in (0, 1)]
    for rank in ranks:
        rank.start()

    def wait() -> list[tuple[int, str]]:
        with folder:
            for rank in ranks:
                rank.join(60)
                rank.kill()
            return [
                (it.exitcode, Path(folder.name, str(n)).read_text()) for n, it in enumerate(ranks)
            ]

    return wait


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def decode(rank: int, torch, dist, length: int, in_graph: bool) -> None:
    x = torch.zeros(length, device="cuda")

    def step() -> None:
        dist.all_reduce(x.fill_(rank + 1))

    step()
    if in_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    for nth in range(8):
        if nth == 4 and rank == 1:
            # Time for rank 0 to read the step before, and to issue this one.
            time.sleep(1), die()
        graph.replay() if in_graph else step()
        assert x.cpu().unique().tolist() == [3], "a wrong value was read"


def differ(rank: int, torch, dist, length: int) -> None:
    x = torch.ones(length, dtype=[torch.bfloat16, torch.float16][rank], device="cuda")
    dist.all_reduce(x)
    sys.exit(f"a wrong value was read: {x.cpu()[0]}")


def recover(rank: int, torch, dist, wait: str) -> None:
    import ccl

    group, x = dist.new_group(), torch.ones(LARGE, device="cuda")
    dist.all_reduce(x, group=group)
    dist.barrier()
    if rank == 1:
        time.sleep(1), die()
    comm = group._get_backend(x.device).communicator()
    dist.all_reduce(x, group=group)
    try:
        # The barrier is that of another group.
        dist.barrier() if wait == "barrier" else comm.synchronize()
    except ccl.PeerLost as error:
        assert list(error.ranks) == [1], error
    else:
        sys.exit("there was no error")
    torch.cuda.synchronize()
    with comm.shrink() as alone:
        alone.all_reduce(x.fill_(5))
        assert x.cpu().unique().tolist() == [5]


def expect_ended(outcome: tuple[int, str], *words: str) -> None:
    assert outcome[0] == ENDED and all(it in outcome[1] for it in words), outcome


def check_a_reader_ends_naming_its_killed_peer() -> None:
    for wait in [start(decode, length, False) for length in (SMALL, LARGE)]:
        expect_ended(wait()[0], "rank 1 died")


def check_a_reader_of_a_graph_ends_naming_its_killed_peer() -> None:
    for wait in [start(decode, length, True) for length in (SMALL, LARGE)]:
        expect_ended(wait()[0], "rank 1 died")


def check_a_reader_of_a_mismatch_gets_no_value_and_both_calls() -> None:
    for wait in [start(differ, length) for length in (SMALL, LARGE)]:
        for code, stderr in wait():
            is_shown = all(it in stderr for it in ("× bf16", "× f16"))
            assert code and is_shown and "wrong value was read" not in stderr, (code, stderr)


def check_a_rank_that_waits_through_ccl_keeps_its_context_and_shrinks() -> None:
    for wait in [start(recover, how) for how in ("barrier", "synchronize")]:
        assert (outcome := wait()[0])[0] == 0, outcome
