"""Sends and receives on the CPU, each of which ends by itself."""

from __future__ import annotations

import threading
from contextlib import suppress

from torch import Tensor

from .._communicator import Communicator
from .._errors import Error, InvalidArgument
from .._native import Request
from ._plan import Plan, copy
from ._work import Work


class Messages:
    """The sends and receives of one group. They take no part in the order of its collectives."""

    def __init__(self, cpu: Communicator) -> None:
        self._comm = cpu._native
        self._receives: set[_Message] = set()
        """The receives that nobody has seen end. Dropping one would cancel it."""
        self._next_sweep = 1

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        plan = Plan()
        x = plan.read(tensor)
        plan.prepare()
        return _Message(Request.send(self._comm, x, peer, tag), plan, None)

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
        """Receives from `peer`, or without one from any rank."""
        if len(self._receives) >= self._next_sweep:
            # Polling an unfinished receive would fail the communicator if its peer had left.
            self.finish_receives(polls=False)
        plan = Plan()
        request = Request.recv(self._comm, plan.write(tensor), peer, tag)
        work = _Message(request, plan, self._receives)
        self._receives.add(work)
        return work

    def finish_receives(self, *, polls: bool = True) -> None:
        """Makes the copies of the receives that are done, and lets go of those."""
        for work in list(self._receives):
            # The communicator keeps the error for its next call.
            with suppress(Error):
                if polls or work._request.has_succeeded():
                    work.is_completed()
        self._next_sweep = 2 * len(self._receives) + 1


class _Message(Work):
    """The work of one send, or of a receive that stays in `receives` until it has ended."""

    def __init__(self, request: Request, plan: Plan, receives: set[_Message] | None) -> None:
        super().__init__(plan.results)
        self._request, self._receives, self._is_issued = request, receives, True
        self._copies, self._copying = plan.copies_out, threading.Lock()

    def is_completed(self) -> bool:
        return self._request.is_complete() and self.wait()

    def source_rank(self) -> int:
        if self._receives is None:
            raise InvalidArgument("only the work of one receive has a source rank")
        if (peer := self._request.peer()) is None:
            raise InvalidArgument("the receive has no source yet; wait for it first")
        return peer

    _source_rank = source_rank

    def _join(self) -> None:
        self._request.join()
        if self._receives is not None:
            try:
                with self._copying:
                    if self._copies:
                        copy(self._copies)
                        self._copies = []
            finally:
                # If it stayed, a copy that has failed would fail every later barrier.
                self._receives.discard(self)
