"""Runs a function on ranks that are new processes of this host."""

import io
import multiprocessing
import os
import pickle
import secrets
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import FunctionType
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from ._communicator import connect, leave_all
from ._errors import InvalidArgument, PeerFailed, PeerLeft, PeerLost, WorkerError
from ._native import MAX_WORLD_SIZE, Store, StoreServer
from ._tuning import Tuning

T = TypeVar("T")

_FAILURE_TIMEOUT = 0.5
"""The seconds that workers get to end by themselves once one has failed."""
_EXIT_TIMEOUT = 10.0
"""The seconds that a worker gets to exit once all have returned."""


class _Options(TypedDict, total=False):
    backend: str | None
    timeout: float | timedelta | None
    share_devices: bool | None
    reproducible: bool
    tuning: Tuning | None
    devices: Sequence[object] | None
    env: Mapping[str, str] | None
    pin_cores: bool


@overload
def spawn(
    function: Callable[..., T],
    world_size: int,
    args: Sequence[object] = (),
    *,
    keep_going: Literal[False] = False,
    **options: Unpack[_Options],
) -> list[T]: ...
@overload
def spawn(
    function: Callable[..., T],
    world_size: int,
    args: Sequence[object] = (),
    *,
    keep_going: bool,
    **options: Unpack[_Options],
) -> list[T | WorkerError]: ...
def spawn(
    function: Callable[..., T],
    world_size: int,
    args: Sequence[object] = (),
    *,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    share_devices: bool | None = None,
    reproducible: bool = False,
    tuning: Tuning | None = None,
    devices: Sequence[object] | None = None,
    env: Mapping[str, str] | None = None,
    pin_cores: bool = False,
    keep_going: bool = False,
) -> list[Any]:
    """Runs `function(comm, *args)` in `world_size` new processes, and returns each rank's result.

    If one raises or dies, the others are ended and this raises `WorkerError`, with the rank and its
    traceback. The function, arguments and results are pickled, and each worker imports the main
    module, so call this under `if __name__ == "__main__":`. In a notebook, the function must come
    from a module that the workers can import.

    - `devices` has the `device` of each rank, as `connect` takes it.
    - `env` sets variables in each worker, once it has imported the main module.
    - `pin_cores` keeps each worker on one of the CPUs that this process may use.
    - `keep_going` lets the others run on when one fails, for example to `shrink`. The list then has
      a `WorkerError` in that rank's place.
    - The other keywords mean what they do in `connect`.

    On GPUs, begin `function` with `torch.cuda.set_device(comm.device_index)` or the like.
    """
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise InvalidArgument(f"there must be 1 to {MAX_WORLD_SIZE} ranks, not {world_size}")
    if devices is not None and len(devices) != world_size:
        raise InvalidArgument(f"there are {len(devices)} devices for {world_size} ranks")
    task, cores = _pickle_task(function, args), sorted(os.sched_getaffinity(0))
    secret = secrets.token_hex(32)
    options = {
        "world_size": world_size,
        "backend": backend,
        "timeout": timeout,
        "secret": secret,
        "share_devices": share_devices,
        "reproducible": reproducible,
        "tuning": tuning,
    }
    context, server = multiprocessing.get_context("spawn"), StoreServer(secret=secret)
    workers: list[tuple[BaseProcess, Connection]] = []
    exit_timeout = 0.0
    try:
        for rank in range(world_size):
            ours, theirs = context.Pipe(duplex=False)
            own = options | {"rank": rank, "device": devices[rank] if devices else None}
            core = cores[rank % len(cores)] if pin_cores else None
            spec = (theirs, server.address, task, own, dict(env or {}), core)
            process = context.Process(target=_work, args=spec, name=f"ccl rank {rank}")
            with theirs:
                process.start()
            workers.append((process, ours))
        results = _collect(workers, keep_going)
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


class _TaskPickler(pickle.Pickler):
    """Refuses what a worker would look for in a main module that it cannot import."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            main = sys.modules["__main__"]
            module = getattr(main.__spec__, "name", "")
            if not hasattr(main, "__file__") or module.rpartition(".")[2] == "__main__":
                raise InvalidArgument(
                    f"workers cannot import `{value.__qualname__}`, which was defined in a "
                    "notebook, at the prompt, by `python -c` or in a __main__.py; put it in a "
                    "module, for example with %%writefile, and import it from there"
                )
        return NotImplemented


def _pickle_task(function: object, args: Sequence[object]) -> bytes:
    if getattr(sys.modules["__main__"], "__file__", None) == "<stdin>":
        raise InvalidArgument("workers cannot import a program from stdin; run it from a file")
    try:
        _TaskPickler(task := io.BytesIO()).dump((function, tuple(args)))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        advice = "pass a function from the top level of a module, and plain arguments"
        raise InvalidArgument(f"the task cannot be pickled ({error}); {advice}") from None
    return task.getvalue()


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


def _work(
    reports: Connection,
    address: str,
    task: bytes,
    options: dict[str, Any],
    env: dict[str, str],
    core: int | None,
) -> None:
    threading.Thread(target=_die_with_parent, name="ccl lifeline", daemon=True).start()
    try:
        os.environ.update(env)
        if core is not None:
            os.sched_setaffinity(0, [core])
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


def _collect(workers: list[tuple[BaseProcess, Connection]], keep_going: bool) -> list[Any]:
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
                if not keep_going:
                    deadline = min(deadline, time.monotonic() + _FAILURE_TIMEOUT)
            else:
                results[rank] = report
    if failures and not keep_going:
        rank = min(failures, key=lambda rank: failures[rank].is_secondary)
        raise failures[rank].error(rank)
    return [
        failures[rank].error(rank) if rank in failures else pickle.loads(results[rank])
        for rank in range(len(workers))
    ]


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
