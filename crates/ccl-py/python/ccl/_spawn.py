"""Runs a function on ranks that are new processes of this host."""

import multiprocessing
import os
import pickle
import secrets
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from ._communicator import connect, leave_all
from ._errors import InvalidArgument, PeerFailed, PeerLeft, PeerLost, WorkerError
from ._native import MAX_WORLD_SIZE, Store, StoreServer

T = TypeVar("T")

_FAILURE_TIMEOUT = 0.5
"""The seconds that workers get to end by themselves once one has failed."""
_EXIT_TIMEOUT = 10.0
"""The seconds that a worker gets to exit once all have returned."""


def spawn(
    function: Callable[..., T],
    world_size: int,
    args: Sequence[object] = (),
    *,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    share_devices: bool | None = None,
    reproducible: bool = False,
) -> list[T]:
    """Runs `function(comm, *args)` in `world_size` new processes, and returns each rank's result.

    If one raises or dies, the others are ended and this raises `WorkerError`, with the rank and its
    traceback. The function, arguments and results are pickled, and each worker imports the main
    module, so call this under `if __name__ == "__main__":`. The keywords mean what they do in
    `connect`.

    On GPUs, begin `function` with `torch.cuda.set_device(comm.device_index)` or the like.
    """
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise InvalidArgument(f"there must be 1 to {MAX_WORLD_SIZE} ranks, not {world_size}")
    try:
        task = pickle.dumps((function, tuple(args)))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        advice = "pass a function from the top level of a module, and plain arguments"
        raise InvalidArgument(f"the task cannot be pickled ({error}); {advice}") from None
    secret = secrets.token_hex(32)
    options = {
        "world_size": world_size,
        "backend": backend,
        "timeout": timeout,
        "secret": secret,
        "share_devices": share_devices,
        "reproducible": reproducible,
    }
    context, server = multiprocessing.get_context("spawn"), StoreServer(secret=secret)
    workers: list[tuple[BaseProcess, Connection]] = []
    exit_timeout = 0.0
    try:
        for rank in range(world_size):
            ours, theirs = context.Pipe(duplex=False)
            spec = (theirs, server.address, task, options | {"rank": rank})
            process = context.Process(target=_work, args=spec, name=f"ccl rank {rank}")
            with theirs:
                process.start()
            workers.append((process, ours))
        results = _collect(workers)
        exit_timeout = _EXIT_TIMEOUT
        return results
    finally:
        deadline = time.monotonic() + exit_timeout
        for worker, reports in workers:
            worker.join(max(deadline - time.monotonic(), 0))
            worker.kill()
            worker.join()
            reports.close()
        server.close()


@dataclass
class _Failure:
    text: str
    is_secondary: bool = False
    """Whether the failure only follows from the failure of another rank."""
    exception: bytes | None = None
    code: int | None = None

    @classmethod
    def of(cls, error: BaseException) -> "_Failure":
        text = "failed:\n" + "".join(traceback.format_exception(error)).rstrip()
        failure = cls(text, isinstance(error, PeerFailed | PeerLeft | PeerLost))
        with suppress(Exception):
            failure.exception = pickle.dumps(error)
        return failure

    def error(self, rank: int) -> WorkerError:
        error = WorkerError(f"rank {rank} {self.text}")
        error.ranks, error.code = (rank,), self.code
        with suppress(Exception):
            error.__cause__ = pickle.loads(self.exception) if self.exception else None
        return error


def _work(reports: Connection, address: str, task: bytes, options: dict[str, Any]) -> None:
    threading.Thread(target=_die_with_parent, name="ccl lifeline", daemon=True).start()
    try:
        function, args = pickle.loads(task)
        comm = connect(Store.tcp(address, secret=options["secret"]), **options)
        result = pickle.dumps(function(comm, *args))
        leave_all()
    except BaseException as error:  # noqa: BLE001 (the parent raises it)
        # The parent hears first, so that the others' failures come after their cause.
        reports.send(_Failure.of(error))
        leave_all(error)
    else:
        reports.send(result)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)


def _collect(workers: list[tuple[BaseProcess, Connection]]) -> list[Any]:
    waiting = dict(enumerate(workers))
    results: dict[int, bytes] = {}
    failures: dict[int, _Failure] = {}
    deadline = float("inf")
    while waiting and time.monotonic() < deadline:
        # A worker's own children may keep its pipes open, so its end may not wake us.
        wait([reports for _, reports in waiting.values()], timeout=0.1)
        for rank, (process, reports) in list(waiting.items()):
            if process.is_alive() and not reports.poll():
                continue
            del waiting[rank]
            report = _receive(process, reports)
            if isinstance(report, _Failure):
                failures[rank] = report
                deadline = min(deadline, time.monotonic() + _FAILURE_TIMEOUT)
            else:
                results[rank] = report
    if failures:
        rank = min(failures, key=lambda rank: failures[rank].is_secondary)
        raise failures[rank].error(rank)
    return [pickle.loads(results[rank]) for rank in range(len(workers))]


def _receive(process: BaseProcess, reports: Connection) -> bytes | _Failure:
    with suppress(EOFError, OSError):
        if reports.poll():
            report: bytes | _Failure = reports.recv()
            return report
    process.join(_EXIT_TIMEOUT)
    code = process.exitcode
    if code is not None and code < 0:
        return _Failure(f"was ended by signal {-code} ({signal.strsignal(-code)})", code=128 - code)
    return _Failure(f"exited with code {code} and no result", code=code)
