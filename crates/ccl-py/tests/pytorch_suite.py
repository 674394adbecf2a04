"""Runs PyTorch's own `distributed_test` on three CPU ranks: `python pytorch_suite.py [FILTER]`.

Each case runs on Gloo first, and one that passes there must pass on ccl. PyTorch starts new
processes for each case. Here one set of ranks runs them all, with a new default group for each.
"""

import faulthandler
import os
import sys
import tempfile
import traceback
import unittest
import warnings
from collections import Counter
from datetime import timedelta
from pathlib import Path

import ccl
from harness import PATIENCE, finish

if __name__ != "__main__":
    # Only the ranks pay for these. The suite decides what to skip by the backend's name, when it is
    # imported.
    os.environ.update(BACKEND="gloo", WORLD_SIZE="3", INIT_METHOD="file://")
    import torch
    import torch.distributed as dist
    from torch.testing._internal import common_distributed, common_utils
    from torch.testing._internal.distributed import distributed_test

    class Case(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        pass

    # From here on the variable only decides whether the cases for subgroups run. They need three
    # ranks, but ask for eight unless it says "mpi".
    os.environ["BACKEND"] = "mpi"


LEAST_CASES = {"2.13": 109}
"""At least this many cases pass on Gloo, so that a run which skips them does not pass."""


class LikeGloo(str):
    """A backend's name that equals Gloo's, so that a case takes the branches which are for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other == "gloo"

    def __ne__(self, other: object) -> bool:
        return other != "gloo"


def is_marked_skipped(name: str) -> bool:
    case = getattr(Case, name)
    if not getattr(case, "__unittest_skip__", False):
        return False
    # Gloo has this call too.
    return "Only MPI supports CPU all_to_all_single" not in case.__unittest_skip_why__


def run_case(comm: ccl.Communicator, name: str, backend: str, folder: str) -> str:
    """Returns `passed`, `skipped`, or the failure's traceback."""
    os.environ["TEMP_DIR"] = folder
    distributed_test.BACKEND = LikeGloo(backend)
    distributed_test.INIT_METHOD = f"file://{folder}/again"
    distributed_test.Barrier.barrier_id = 0
    case = Case(name)
    case.rank, case.file_name = comm.rank, f"{folder}/store"
    seconds = distributed_test.CUSTOM_PG_TIMEOUT.get(name, distributed_test.default_pg_timeout)
    dist.init_process_group(backend, case.init_method, timedelta(seconds=seconds), 3, comm.rank)
    # Some cases begin by destroying the group, which fails a Gloo rank that is still connecting.
    comm.barrier()
    common_utils.set_rng_seed()
    try:
        getattr(case, name)()
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as exit:
        skips = [skip.exit_code for skip in common_distributed.TEST_SKIPS.values()]
        return "skipped" if exit.code in skips else traceback.format_exc()
    except Exception:  # noqa: BLE001 (it is reported)
        return traceback.format_exc()
    return "passed"


def run_on_all_ranks(comm: ccl.Communicator, name: str, backend: str) -> str:
    """Returns the worst outcome of any rank."""
    faulthandler.dump_traceback_later(3 * PATIENCE, exit=True)
    with tempfile.TemporaryDirectory() as own:
        for part in ("barrier", "test_dir"):
            Path(own, part).mkdir()
        outcome = run_case(comm, name, backend, comm.broadcast_object(own, 0))
        outcomes = comm.all_gather_object(outcome)
        dist.destroy_process_group()
        dist.set_debug_level(dist.DebugLevel.OFF)
        comm.barrier()
    faulthandler.cancel_dump_traceback_later()
    return max(outcomes, key=lambda it: {"passed": 0, "skipped": 1}.get(it, 2))


def rank(comm: ccl.Communicator) -> int:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    counts, filters = Counter[str](), sys.argv[1:]
    for name in unittest.defaultTestLoader.getTestCaseNames(Case):
        if not any(it in name for it in filters or [""]):
            continue
        control = "skipped" if is_marked_skipped(name) else run_on_all_ranks(comm, name, "gloo")
        if control == "skipped":
            kind, details = "skipped on Gloo", ""
        elif control != "passed":
            kind, details = "failed on Gloo", f"SKIPPED {name}, which fails on Gloo\n{control}"
        elif (outcome := run_on_all_ranks(comm, name, "ccl")) == "passed":
            kind, details = "passed", f"ok     {name}"
        else:
            kind, details = "failed", f"FAILED {name}\n{outcome}"
        counts[kind] += 1
        if details and comm.rank == 0:
            print(details, flush=True)
    least = 1 if filters else LEAST_CASES.get(".".join(torch.__version__.split(".")[:2]), 1)
    if comm.rank == 0:
        print(f"PyTorch {torch.__version__}: {dict(counts)}; at least {least} must pass")
    return max(counts["failed"], least - counts["passed"])


if __name__ == "__main__":
    # Most cases start the profiler, which would log that each time.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", KINETO_LOG_LEVEL="6")
    finish(sum(ccl.spawn(rank, 3, backend="cpu", timeout=4 * PATIENCE)))
