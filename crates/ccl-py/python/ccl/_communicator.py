"""The communicator: a group of ranks, and this rank's end of it."""

from __future__ import annotations

import atexit
import os
import pickle
import sys
import threading
import weakref
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from itertools import accumulate
from typing import TYPE_CHECKING, Self, TypeVar, final, overload

from . import _native
from ._errors import Error
from ._operations import AnyStream, Array, Operations, Side

if TYPE_CHECKING:
    from ._native import Call

T = TypeVar("T")


def connect(
    at: object = "env://",
    *,
    rank: int | None = None,
    world_size: int | None = None,
    backend: str | None = None,
    device: object = None,
    name: str | None = None,
    timeout: float | timedelta | None = None,
    secret: str | None = None,
    share_devices: bool | None = None,
    reproducible: bool = False,
) -> Communicator:
    """Joins the other ranks, by default those that torchrun, `ccl run`, mpirun or srun started.

    `at` is `env://`, `tcp://host:port`, `file:///path`, a `Store`, a PyTorch store, or a
    `unique_id()`; the last three need `rank` and `world_size`. `device` is a name such as `cpu` or
    `cuda:1`, or a `torch.device`. What is not given comes from the `CCL_` variables.
    """
    options = {
        "rank": rank,
        "world_size": world_size,
        "backend": backend,
        "device": None if device is None else str(device),
        "name": name,
        "timeout": timeout,
        "secret": secret,
        "share_devices": share_devices,
        "reproducible": reproducible,
    }
    return Communicator(_native.connect(at, options))


def unique_id() -> bytes:
    """Returns a secret id, which ranks pass to `connect` to bootstrap through this process."""
    return _native.unique_id()


@final
class Communicator(Operations):
    """One rank's handle on a group of ranks, from `connect`, `spawn`, `split` or `shrink`.

    Every rank makes the same collective calls in the same order. As a context manager it closes at
    the end of the block, after telling the other ranks of an exception. The class is for
    annotations, not to be subclassed or constructed.
    """

    def __init__(self, native: _native.Comm) -> None:
        self._native = native
        _OPEN.add(native)

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def world_size(self) -> int:
        return self._native.world_size

    @property
    def name(self) -> str:
        """The name that error messages give the communicator."""
        return self._native.name

    @property
    def device(self) -> str:
        """The backend and the ordinal: `cpu:0`, `nccl:1` or `rccl:0`."""
        return self._native.device

    @property
    def device_index(self) -> int:
        """The ordinal of this rank's device, as `torch.cuda.set_device` takes it."""
        return int(self.device.partition(":")[2])

    @property
    def job_ranks(self) -> list[int]:
        """The communicator's ranks, as the job's first communicator numbers them."""
        return self._native.job_ranks()

    @property
    def timeout(self) -> float:
        """The seconds that a call of this rank may take, once the calls before it are done."""
        return self._native.timeout()

    @timeout.setter
    def timeout(self, timeout: float | timedelta) -> None:
        self._native.set_timeout(timeout)

    def all_reduce_rms_norm(
        self, x: Array, residual: Array, weight: Array, epsilon: float, *, stream: AnyStream = None
    ) -> None:
        """Sums `x`, adds that to `residual`, and leaves the RMSNorm of each row in `x`."""
        self._native.all_reduce_rms_norm(x, residual, weight, epsilon, stream)

    def broadcast_object(self, value: T | None, root: int) -> T:
        """Gives every rank the `value` of `root`, through pickle. It blocks until done."""
        data = bytearray(pickle.dumps(value) if self.rank == root else b"")
        length = array("q", [len(data)])
        self.broadcast(length, root)
        data = data or bytearray(length[0])
        self.broadcast(data, root)
        result: T = pickle.loads(data)
        return result

    def all_gather_object(self, value: T) -> list[T]:
        """Gives every rank all ranks' values, through pickle. It blocks until done."""
        own, lengths = pickle.dumps(value), array("q", [0] * self.world_size)
        self.all_gather(array("q", [len(own)]), lengths)
        data = memoryview(bytearray(sum(lengths)))
        self.all_gather(own, data, counts=lengths)
        ends = zip(accumulate(lengths), lengths, strict=True)
        return [pickle.loads(data[end - length : end]) for end, length in ends]

    @contextmanager
    def overlap(self, *, side: AnyStream = None, stream: AnyStream = None) -> Iterator[Operations]:
        """Yields operations that return at once and run beside the block, on the CPU too.

        Each runs on `side`, by default a stream of the communicator's own, after the work that is
        on `stream` when it is made. From the end of the block, `stream` waits for them all; on the
        CPU, the caller does. A block that raises waits for nothing.
        """
        calls = Side(self._native, self._native.side_stream() if side is None else side, stream)
        try:
            yield calls
        except BaseException:
            calls._end(join=False)
            raise
        calls._end(join=True)

    def new_stream(self, *, high_priority: bool = False) -> _native.Stream:
        """Makes a stream of this rank's device. A GPU starts high-priority work first."""
        return self._native.new_stream(high_priority)

    @overload
    def split(self, color: int, key: int = 0) -> Communicator: ...
    @overload
    def split(self, color: int | None, key: int = 0) -> Communicator | None: ...
    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Makes a communicator of the ranks with this `color`, ordered by `key`. Every rank calls
        it."""
        native = self._native.split(color, key)
        return None if native is None else Communicator(native)

    def shrink(self) -> Communicator:
        """Makes a communicator of the ranks that survive a failure. Every survivor calls it."""
        return Communicator(self._native.shrink())

    def synchronize(self) -> None:
        """Waits for every call queued so far, on any stream, and raises if one has failed."""
        self._native.synchronize()

    def check(self) -> None:
        """Raises the communicator's error, if it has failed. It does not wait."""
        self._native.check()

    def history(self) -> list[str]:
        """Returns the last calls of every rank that answers. Any thread may ask at any time."""
        return self._native.history()

    def abort(self, reason: str = "by the program") -> None:
        """Fails the communicator, from any thread. The other ranks get `PeerFailed`."""
        self._native.abort(reason)

    def close(self) -> None:
        """Waits for the queued calls and leaves the group. If a call has failed, this raises its
        error, unless the program has seen that error already."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _leave(self._native, error)

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.world_size}"
        return f"<ccl.Communicator {self.name!r}, {place}, on {self.device}>"

    def _issue(self, call: Call, stream: AnyStream) -> None:
        self._native.issue(call, stream, None)

    def _issue_together(self, calls: list[Call], stream: AnyStream) -> None:
        self._native.batch(calls, stream, None)


_OPEN: weakref.WeakSet[_native.Comm] = weakref.WeakSet()


def check_all_on(device: str) -> None:
    """Raises the error of any communicator on `device` whose failed call holds a stream."""
    for comm in list(_OPEN):
        if comm.device == device and comm.is_holding():
            comm.synchronize()


def _leave(comm: _native.Comm, error: BaseException | None) -> None:
    if error is None or isinstance(error, SystemExit) and not error.code:
        return comm.close()
    comm.abort(f"{type(error).__name__}: {error}")
    with suppress(Error):
        comm.close()


def leave_all(error: BaseException | None = None) -> None:
    """Closes every open communicator, after telling the peers of `error`."""
    with ExitStack() as each:
        for comm in list(_OPEN):
            each.callback(_leave, comm, error)


def _abort_on_crash() -> None:
    if error := getattr(sys, "last_value", None):
        leave_all(error)


@atexit.register
def _leave_at_exit() -> None:
    try:
        leave_all()
    except Error as error:
        # The program may have used the call's output, and must not seem to have succeeded.
        print(f"ccl: a queued call has failed: {error}", file=sys.stderr, flush=True)
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(1)


# This runs before Python waits for threads, which may be in calls. `atexit` runs after that.
threading._register_atexit(_abort_on_crash)  # type: ignore[attr-defined]
