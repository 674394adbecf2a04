"""The handle of a call with `async_op=True`."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Generator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Generic, TypeVar, final

from ._arrays import AnyStream
from ._errors import Timeout
from ._native import Pending, Request
from ._scalars import Scalars

if TYPE_CHECKING:
    from concurrent.futures import Future

T_co = TypeVar("T_co", covariant=True)


@final
class Work(Generic[T_co]):
    """A call that is under way. `wait()` and `await` give what the blocking call would return.

    Leave the call's arrays alone until one of those has returned, or `is_completed()` is true. Each
    may be used many times, from any thread, and raises the error of a call that has failed.

    Nothing but a failure, or closing the communicator, cancels a call. If you cancel an `await`,
    the call goes on, and you can wait for it again. If you drop the handle, the call goes on and
    keeps its arrays alive; `comm.synchronize()` then waits for its output, and raises its error.

    The class is for annotations, not to be constructed.
    """

    __slots__ = ("_call", "_current_stream", "_is_done", "_is_joined", "_result")

    def __init__(
        self,
        call: Pending | Request,
        result: Any,
        current_stream: Callable[[], AnyStream] | None = None,
    ) -> None:
        self._call, self._result, self._current_stream = call, result, current_stream
        self._is_done = False
        """Whether the host has seen the call succeed."""
        self._is_joined = False
        """Whether the stream on which the call was made has been made to wait for it."""

    def is_completed(self) -> bool:
        """Returns whether the call is done, so that any stream or thread may use its outputs."""
        if not self._is_done and self._call.is_complete():
            self._finish()
        return self._is_done

    def wait(self, timeout: float | timedelta | None = None) -> T_co:
        """Waits for the call, and returns its result.

        With a `timeout` this blocks, and raises `Timeout` if the call is not done by then. That
        fails nothing: the call goes on.

        Without one, for GPU arrays of PyTorch or CuPy, this returns at once, and makes the current
        stream wait, as well as the stream on which the call was made. A graph can capture that.
        """
        if timeout is not None:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            if not self._call.wait_ready(seconds):
                raise Timeout(f"the call was not done after {seconds} s; it goes on")
        elif self._current_stream and not self._is_done and isinstance(self._call, Pending):
            if not self._is_joined:
                self._call.join()
                self._is_joined = True
            self._call.join(self._current_stream())
            return self._read()
        self._finish()
        return self._read()

    def __await__(self) -> Generator[Any, None, T_co]:
        """Lets other tasks of asyncio run until the call is done, on a GPU too."""
        if not self._call.wait_ready(0):
            # These are slow to import, and a program that awaits has them already.
            from asyncio import wrap_future
            from concurrent.futures import Future

            ready: Future[None] = Future()
            threading.Thread(
                target=self._watch, args=[ready], name="ccl await", daemon=True
            ).start()
            yield from wrap_future(ready).__await__()
        self._finish()
        return self._read()

    def _watch(self, ready: Future[None]) -> None:
        """Sets `ready` when the call ends. The error is left for the task, since a failed call must
        hold its stream until the program has that."""
        try:
            self._call.wait_ready(math.inf, ready.cancelled)
        finally:
            if ready.set_running_or_notify_cancel():
                ready.set_result(None)

    def _finish(self) -> None:
        if self._is_done:
            return
        if isinstance(self._call, Pending):
            self._call.synchronize()
        else:
            self._call.join()
        self._is_done = True

    def _read(self) -> T_co:
        result: T_co = self._result
        if isinstance(result, Scalars | Sender):
            result = result.read()
        return result


class Sender:
    """The result of a receive from any rank."""

    def __init__(self, request: Request) -> None:
        self.read: Callable[[], Any] = request.peer


class Receives:
    """Keeps a communicator's receives on the CPU until they end, since dropping one cancels it."""

    def __init__(self) -> None:
        self._requests: set[Request] = set()
        self._next_sweep = 1

    def add(self, request: Request) -> Request:
        self._requests.add(request)
        if len(self._requests) > self._next_sweep:
            for other in list(self._requests):
                # Polling an unfinished receive would fail the communicator if its peer had left.
                if other.has_succeeded() and other.is_complete():
                    self._requests.discard(other)
            self._next_sweep = 2 * len(self._requests) + 1
        return request

    def join(self) -> None:
        for request in list(self._requests):
            request.join()
            self._requests.discard(request)
