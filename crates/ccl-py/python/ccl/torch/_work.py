"""The `Plan` of what a call of `torch.distributed` issues, and the `Work` that it returns."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, NoReturn, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import WorkResult, _register_work

from .._errors import Error, InvalidArgument, Timeout, Unsupported

if TYPE_CHECKING:
    from .._native import Call, Pending

T = TypeVar("T")

Copies: TypeAlias = list[tuple[Tensor, Tensor]]
"""Pairs of a destination and its source. A detached destination keeps its memory if the program
assigns to the tensor's `data` before the copy is made."""


class Plan:
    """The calls for some tensors, with copies for those that `ccl` cannot take as they are."""

    __slots__ = ("calls", "copies_in", "copies_out", "device", "results", "work")

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.copies_in: Copies = []
        self.copies_out: Copies = []
        self.results: list[Tensor] = []
        self.device: torch.device | None = None
        self.work: Work | None = None

    def read(self, tensor: Tensor) -> Tensor:
        """Returns the tensor, or a staging tensor that gets its values before the calls."""
        tensor = self._check(tensor)
        return tensor if _is_dense(tensor) else self.read_all([tensor])

    def write(self, tensor: Tensor) -> Tensor:
        """Returns the tensor, or a staging tensor that is filled first and copied back later."""
        tensor = self._check(tensor)
        self.results.append(tensor)
        if _is_dense(tensor):
            return tensor
        staging = self.read_all([tensor])
        self.copies_out.append((tensor.detach(), staging.view(tensor.shape)))
        return staging

    def read_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns a staging tensor that gets the tensors' elements, end to end."""
        whole, parts = self._staging(tensors)
        self.copies_in += [(part, tensor) for tensor, part in parts]
        return whole

    def write_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns a staging tensor whose elements are copied to the tensors afterwards."""
        whole, parts = self._staging(tensors)
        self.results += tensors
        self.copies_out += [(tensor.detach(), part) for tensor, part in parts]
        return whole

    def handle(self) -> Work:
        """Returns the work that stands for all the plan's calls."""
        self.work = self.work or Work(self.results)
        return self.work

    def _check(self, tensor: Tensor) -> Tensor:
        if self.device is None:
            self.device = tensor.device
        elif tensor.device != self.device:
            raise InvalidArgument(f"one call has tensors on {self.device} and on {tensor.device}")
        if tensor.layout is not torch.strided:
            raise Unsupported(f"ccl takes dense tensors, not {tensor.layout}")
        # The result of a functional collective wraps the tensor that has the memory.
        is_wrapped = type(tensor) is not Tensor and hasattr(tensor, "trigger_wait")
        return tensor.trigger_wait() if is_wrapped else tensor

    def _staging(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Copies]:
        tensors = [self._check(tensor) for tensor in tensors]
        if len(dtypes := {tensor.dtype for tensor in tensors}) != 1:
            raise InvalidArgument(f"a list's tensors must have one dtype, not {dtypes}")
        counts = [tensor.numel() for tensor in tensors]
        whole = tensors[0].new_empty(sum(counts))
        parts = zip(tensors, whole.split(counts), strict=True)
        return whole, [(tensor, part.view(tensor.shape)) for tensor, part in parts]


def _is_dense(tensor: Tensor) -> bool:
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def copy(copies: Copies, stream: torch.cuda.Stream | None = None) -> None:
    """Makes the copies, on `stream` if there is one."""
    # No other mode may write both parameters and inference tensors.
    with torch.inference_mode(), torch.cuda.stream(stream) if stream else nullcontext():
        for pair in copies:
            pair[0].copy_(pair[1])
            for tensor in pair if stream else ():
                tensor.record_stream(stream)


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
        self._copies: Copies = []
        self._copied: torch.cuda.Event | None = None
        self._copying = threading.Lock()

    def follow(
        self,
        pending: Pending | None,
        stream: torch.cuda.Stream | None,
        plan: Plan,
    ) -> None:
        """Makes this stand for `pending`, which on a GPU is on `stream`, and the plan's copies."""
        self._pending, self._stream, self._is_issued = pending, stream, True
        self._sources = [call[4] for call in plan.calls if call[0] == "recv"]
        copies = plan.copies_out
        if stream is None:
            self._copies = copies
        elif copies:
            copy(copies, stream)
            self._copied = stream.record_event()

    def register(self) -> None:
        """Makes PyTorch's `wait_tensor` on one of the outputs wait for this."""
        self._registered = _Registered(self)
        for tensor in self._results:
            _register_work(tensor, self._registered)

    def copies_to(self, tensors: Sequence[Tensor]) -> bool:
        """Returns whether a pending copy goes to the storage of one of `tensors`."""
        storages = {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}
        return any(it.untyped_storage().data_ptr() in storages for it, _ in self._copies)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not poll(self.is_completed, timeout.total_seconds()):
            raise Timeout(f"the call was not done after {timeout.total_seconds()} s; it goes on")
        if not self._is_issued:
            raise InvalidArgument("the call's batch has not been issued")
        if self._pending is None:
            return True
        if self._stream is None:
            self._pending.join()
            with self._copying:
                if self._copies:
                    copy(self._copies)
                    self._copies = []
        else:
            current = torch.cuda.current_stream(self._stream.device)
            self._pending.join(current)
            if self._copied is not None:
                current.wait_event(self._copied)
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


class _Done(Work):
    """The one work of all blocking calls. Making one for each would slow the small ones."""

    def __init__(self) -> None:
        super().__init__([])
        self._is_issued = True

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
