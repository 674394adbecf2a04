"""The `Work` that a call of `torch.distributed` returns."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import (
    WorkResult,
    _allow_inflight_collective_as_graph_input,
    _register_work,
)

from .._errors import Error, InvalidArgument, Timeout, Unsupported
from ._plan import Plan, copy

if TYPE_CHECKING:
    from .._native import Pending

T = TypeVar("T")


class Work(dist.Work):  # type: ignore[misc]
    """The handle of an asynchronous call, which keeps the tensors alive even if it is dropped.

    On the CPU, `wait` blocks. On a GPU it makes the current stream wait, unless it is given a
    timeout.
    """

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results, self._is_issued = results, False
        self._sources: list[int] = []
        self._is_joined = False
        self._registered: _Registered | None = None
        self._pending: Pending | None = None
        self._stream: torch.cuda.Stream | None = None
        self._copied: torch.cuda.Event | None = None
        self._step_error: Error | None = None

    def follow(self, pending: Pending | None, stream: torch.cuda.Stream | None, plan: Plan) -> None:
        """Makes this stand for `pending`. On a GPU that is on `stream`, where this queues the
        plan's last copies."""
        self._pending, self._stream, self._is_issued = pending, stream, True
        self._sources = [call[4] for call in plan.calls if call[0] == "recv"]
        if stream is not None and plan.copies_out:
            copy(plan.copies_out, stream)
            self._copied = stream.record_event()

    def run_step(self, step: Callable[[], None]) -> None:
        """Runs a step of the plan on a background stream, and keeps its error for `wait`."""
        try:
            step()
        except Error as error:
            self._step_error = error
            raise
        except Exception as error:
            self._step_error = Error(f"the call's tensors could not be copied: {error}")
            raise self._step_error from error

    def register(self) -> None:
        """Makes PyTorch's `wait_tensor` on an output wait for this, if the program has asked for
        that."""
        if _allow_inflight_collective_as_graph_input():
            self._registered = _Registered(self)
            for tensor in self._results:
                _register_work(tensor, self._registered)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not poll(self.is_completed, timeout.total_seconds()):
            raise Timeout(f"the call was not done after {timeout.total_seconds()} s; it goes on")
        if not self._is_issued:
            raise InvalidArgument("the call's batch has not been issued")
        self._join()
        self._is_joined = True
        if self._registered is not None:
            self._registered.work = DONE
        return True

    def is_completed(self) -> bool:
        """Raises if the call has failed, so True means that the outputs can be read."""
        if self._pending is not None and not self._pending.is_complete():
            return False
        if self._stream is None:
            return self.wait()
        return self._copied is None or bool(self._copied.query())

    def is_success(self) -> bool:
        """Returns whether the call is done, or on a GPU has been waited for, and is not known to
        have failed."""
        try:
            return self.is_completed() or self._is_joined
        except InvalidArgument:
            # In a capture, or before its batch is issued, there is nothing to ask.
            return self._is_joined
        except Error:
            return False

    def exception(self) -> Error | None:
        try:
            self.is_completed()
        except Error as error:
            return None if isinstance(error, InvalidArgument) else error
        return None

    def source_rank(self) -> int:
        if len(self._sources) != 1:
            raise InvalidArgument("only the work of one receive has a source rank")
        return self._sources[0]

    _source_rank = source_rank

    def get_future_result(self) -> torch.futures.Future[int]:
        """Returns a future of a `WorkResult`'s number: success, a timeout or another error."""

        def outcome() -> int:
            try:
                if self._stream is None:
                    self.wait()
                poll(self.is_completed, math.inf)
            except Error as error:
                is_late = isinstance(error, Timeout)
                return int(WorkResult.TIMEOUT if is_late else WorkResult.COMM_ERROR)
            return int(WorkResult.SUCCESS)

        return _future_of(outcome)

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """Returns a future of the outputs. On the CPU, a callback gets the call's error from the
        future's `value()`."""
        if self._stream is not None:
            # Whoever uses this future waits for the stream that is current when it is set.
            future = torch.futures.Future(devices=[self._stream.device])
            with torch.cuda.stream(self._stream):
                future.set_result(self._results)
            return future
        return _future_of(self.result)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def _join(self) -> None:
        if self._pending is None:
            return
        if self._stream is not None:
            current = torch.cuda.current_stream(self._stream.device)
            self._pending.join(current)
            if self._copied is not None:
                current.wait_event(self._copied)
            return
        try:
            self._pending.join()
        finally:
            # The step's error is the cause of the abort that the join may have raised.
            if self._step_error is not None:
                raise self._step_error


class _Done(Work):
    """The one work of all blocking calls. Making one for each would slow the small ones."""

    def __init__(self) -> None:
        super().__init__([])
        self._is_issued = True

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def result(self) -> NoReturn:
        raise Unsupported("a blocking call keeps no result; use its tensors, or set asyncOp")

    get_future = result


DONE = _Done()


class _Registered(dist.Work):  # type: ignore[misc]
    """A proxy for a work. PyTorch keeps it until `wait_tensor`, which may never come, so the proxy
    lets go of its work once that has been waited for."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work = work

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self.work.wait(timeout)


def _future_of(function: Callable[[], T]) -> torch.futures.Future[T]:
    """Runs `function` on a thread of its own, and returns a future of its result or error."""
    # Only an exception from a callback is one to PyTorch's C++ code too.
    start = torch.futures.Future()
    future = start.then(lambda _: function())
    threading.Thread(target=start.set_result, args=(None,), name="ccl future").start()
    return future


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Returns whether `is_done` becomes true within `seconds`."""
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        time.sleep(min(waited / 8, 0.01))
    return True
