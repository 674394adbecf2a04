"""`monitored_barrier`, in which rank 0 finds the ranks that do not arrive.

The errors begin as Gloo's do, because programs and PyTorch's tests look for those words.
"""

from __future__ import annotations

import time
from datetime import timedelta

import torch

from .._errors import Error, Timeout
from ._backend import Backend
from ._plan import CPU
from ._work import poll

_TAG = 1 << 31
"""No message of the program has this tag, since PyTorch's tags are signed 32-bit numbers."""


def monitored_barrier(backend: Backend, timeout: timedelta, wait_all_ranks: bool) -> None:
    """Each rank reports to rank 0, which answers once all have. A failure fails the group."""
    if backend.rank() == 0:
        _await_reports(backend, timeout, wait_all_ranks)
        peers = range(1, backend.size())
        for answer in [backend._messages.send(_token(), peer, _TAG) for peer in peers]:
            answer.wait()
        return
    try:
        backend._messages.send(_token(), 0, _TAG).wait()
        backend._messages.recv(_token(), 0, _TAG).wait()
    except Error as error:
        message = (
            f"Rank {backend.rank()} successfully reached monitoredBarrier, but received errors "
            f"while waiting for send/recv from rank 0: {error}"
        )
        raise _error(type(error), message, error.ranks) from None


def _await_reports(backend: Backend, timeout: timedelta, wait_all_ranks: bool) -> None:
    deadline = time.monotonic() + timeout.total_seconds()
    limit = f"{timeout // timedelta(milliseconds=1)} ms"
    missing, cause = list(range(1, backend.size())), None
    if missing and timeout <= timedelta(0):
        backend._cpu.abort(message := f"Rank 0 timed out in monitoredBarrier after {limit}")
        raise Timeout(message)
    try:
        reports = {peer: backend._messages.recv(_token(), peer, _TAG) for peer in missing}
        for peer, report in reports.items():
            if poll(report.is_completed, deadline - time.monotonic()):
                missing.remove(peer)
    except Error as error:
        missing, cause = list(error.ranks) or missing, error
    if not missing:
        return
    who = f"Ranks {', '.join(map(str, missing))}" if wait_all_ranks else f"Rank {missing[0]}"
    message = f"{who} failed to pass monitoredBarrier in {limit}" + (f": {cause}" if cause else "")
    backend._cpu.abort(message)
    raise _error(type(cause) if cause else Timeout, message, tuple(missing))


def _token() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.uint8, device=CPU)


def _error(kind: type[Error], message: str, ranks: tuple[int, ...]) -> Error:
    error = kind(message)
    error.ranks = ranks
    return error
