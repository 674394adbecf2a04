"""Checks and times one Gloo collective on f32, with the method and the sizes of `ccl bench`.

usage: gloo_bench.py RANKS COLLECTIVE SECONDS BYTES...

The times include Python and PyTorch's dispatcher, as they do for Gloo's users.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist

MIN_SAMPLES = 5
ROOTS = itertools.count()

# A collective on buffers that it holds; the argument is the root.
Call = Callable[[int], object]


def values(rank: int, length: int) -> torch.Tensor:
    """Small integers, so that a sum is exact in any order."""
    period = torch.arange(4093, dtype=torch.float32) + (7 * rank + 1)
    return period.repeat(length // len(period) + 1)[:length]


def prepare(collective: str, length: int) -> tuple[Call, torch.Tensor, torch.Tensor]:
    """The call, this rank's output, and what that must hold after a call with root 0."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    part, previous = length // ranks, (rank - 1) % ranks
    own = slice(rank * part, (rank + 1) * part)
    source, target = values(rank, length), torch.full((length,), -1.0)
    source_part, target_part = source[:part], target[:part]
    at_root = slice(length if rank == 0 else 0)

    def total() -> torch.Tensor:
        return values(0, length) * ranks + 7 * sum(range(ranks))

    def from_each(elements: slice) -> torch.Tensor:
        return torch.cat([values(peer, length)[elements].clone() for peer in range(ranks)])

    def parts(whole: torch.Tensor, root: int) -> list[torch.Tensor] | None:
        return list(whole.view(ranks, part)) if rank == root else None

    def ring(_root: int) -> None:
        for work in [dist.isend(source, (rank + 1) % ranks), dist.irecv(target, previous)]:
            work.wait()

    match collective:
        case "all-reduce":
            return lambda _: dist.all_reduce(source), source, total()
        case "all-gather":
            expected = from_each(slice(part))
            return lambda _: dist.all_gather_into_tensor(target, source_part), target, expected
        case "reduce-scatter":
            expected = total()[own]
            return lambda _: dist.reduce_scatter_tensor(target_part, source), target_part, expected
        case "broadcast":
            return lambda root: dist.broadcast(source, root), source, values(0, length)
        case "reduce":
            return lambda root: dist.reduce(source, root), source[at_root], total()[at_root]
        case "all-to-all":
            return lambda _: dist.all_to_all_single(target, source), target, from_each(own)
        case "scatter":
            expected = values(0, length)[own]
            return lambda r: dist.scatter(target_part, parts(source, r), r), target_part, expected
        case "gather":
            output, expected = target[at_root], from_each(slice(part))[at_root]
            return lambda r: dist.gather(source_part, parts(target, r), r), output, expected
        case "send-recv":
            return ring, target, values(previous, length)
        case "barrier":
            return lambda _: dist.barrier(), target, source
    raise ValueError(f"unknown collective {collective}")


def over_ranks(value: float, op: dist.ReduceOp.RedOpType) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, op)
    return float(tensor)


def sample(call: Call, calls: int) -> float:
    """The mean seconds of back-to-back calls, on the slowest rank."""
    roots = [next(ROOTS) % dist.get_world_size() for _ in range(calls)]
    dist.barrier()
    start = time.perf_counter()
    for root in roots:
        call(root)
    return over_ranks((time.perf_counter() - start) / calls, dist.ReduceOp.MAX)


def median_seconds(call: Call, budget: float) -> float:
    estimate = min(sample(call, 2), sample(call, 2))
    calls = 100 if estimate < 20e-6 else 10 if estimate < 200e-6 else 1
    samples: list[float] = []
    while len(samples) < MIN_SAMPLES or sum(samples) * calls < budget:
        samples.append(sample(call, calls))
    return statistics.median_high(samples)


def run_rank(rank: int, ranks: int, store: str, collective: str, budget: str, *sizes: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    for size in map(int, sizes):
        call, output, expected = prepare(collective, size // 4)
        call(0)
        wrong = int(over_ranks(float((output != expected).sum()), dist.ReduceOp.SUM))
        if collective in ("all-reduce", "reduce"):
            # Results become inputs, and only zeros stay finite. The view may be empty.
            output.untyped_storage().fill_(0)
        time_us = median_seconds(call, float(budget)) * 1e6
        if rank == 0:
            row = {"collective": collective, "bytes": size, "time_us": time_us, "wrong": wrong}
            print(json.dumps(row), flush=True)
    dist.destroy_process_group()


def main() -> None:
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    ranks = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, f"{folder}/store", *sys.argv[2:])
        torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="fork")


if __name__ == "__main__":
    main()
