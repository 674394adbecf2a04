"""The operations, written once for communicators, batches and overlaps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeAlias

from ._errors import InvalidArgument

if TYPE_CHECKING:
    from ._native import Call, Comm, Pending

Array: TypeAlias = object
"""Any contiguous array with `__dlpack__` or the buffer protocol.

These are refused: conjugate or negated views, tensor subclasses with `__torch_dispatch__`, tensors
without memory (on `meta`, inside `vmap`, or with a shrunken storage) and masked arrays. Read-only
arrays and JAX arrays are refused as outputs.
"""
AnyStream: TypeAlias = object
"""A stream of PyTorch, CuPy or `ccl`, anything with `__cuda_stream__`, an integer, or None."""
Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg"]


class Operations(ABC):
    """The operations that a `Communicator`, its `batch()` and its `overlap()` all have.

    On the CPU a communicator's call returns when it is done. On a GPU it is queued on `stream`, by
    default the current stream of the arrays' library. Counts are in elements, whatever the shape.

    A call on another stream than the arrays' current one keeps them alive until it is done,
    including memory that a tensor gives up through `set_` or an assignment to `data`. A `resize_`
    that reallocates frees the old memory at once. A wait that finds a resized output, or a resized
    input of an unfinished call, aborts the communicator and raises.

    The class is for annotations, not to be subclassed.
    """

    def all_reduce(
        self, x: Array, op: Op = "sum", *, out: Array = None, stream: AnyStream = None
    ) -> None:
        """Puts the reduction of all ranks' `x` in `out`, by default in `x`."""
        if out is None:
            self._issue(("all_reduce_in_place", None, x, op, 0, None, None, 0), stream)
        else:
            self._issue(("all_reduce", x, out, op, 0, None, None, 0), stream)

    def reduce(
        self, x: Array, root: int, op: Op = "sum", *, out: Array = None, stream: AnyStream = None
    ) -> None:
        """Reduces as `all_reduce` does, and leaves the result only on `root`."""
        if out is None:
            self._issue(("reduce_in_place", None, x, op, root, None, None, 0), stream)
        else:
            self._issue(("reduce", x, out, op, root, None, None, 0), stream)

    def broadcast(
        self, x: Array, root: int, *, out: Array = None, stream: AnyStream = None
    ) -> None:
        """Puts the `x` of `root` in every rank's `out`, by default in its `x`."""
        if out is None:
            self._issue(("broadcast_in_place", None, x, None, root, None, None, 0), stream)
        else:
            self._issue(("broadcast", x, out, None, root, None, None, 0), stream)

    def all_gather(
        self, x: Array, out: Array, *, counts: Sequence[int] | None = None, stream: AnyStream = None
    ) -> None:
        """Fills `out` with all ranks' `x` in rank order: `counts[r]` elements from rank `r`, by
        default the same number. `x` may be this rank's part of `out`."""
        name = "all_gather" if counts is None else "all_gather_v"
        self._issue((name, x, out, None, 0, None, counts, 0), stream)

    def reduce_scatter(
        self,
        x: Array,
        out: Array,
        op: Op = "sum",
        *,
        counts: Sequence[int] | None = None,
        stream: AnyStream = None,
    ) -> None:
        """Reduces all ranks' `x`, and gives rank `r` the `r`th part: `counts[r]` elements, by
        default an equal share. `out` may be that part of `x`."""
        name = "reduce_scatter" if counts is None else "reduce_scatter_v"
        self._issue((name, x, out, op, 0, counts, None, 0), stream)

    def scatter(self, x: Array, out: Array, root: int, *, stream: AnyStream = None) -> None:
        """Gives rank `r` the `r`th part of the `x` of `root`. The others may pass None for `x`."""
        self._issue(("scatter", x, out, None, root, None, None, 0), stream)

    def gather(self, x: Array, out: Array, root: int, *, stream: AnyStream = None) -> None:
        """Fills the `out` of `root` with all ranks' `x`. The others may pass None for `out`."""
        self._issue(("gather", x, out, None, root, None, None, 0), stream)

    def all_to_all(
        self,
        x: Array,
        out: Array = None,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        stream: AnyStream = None,
    ) -> None:
        """Sends the `r`th part of `x` to rank `r`, and receives the `r`th part of `out` from it.
        The parts are equal unless both lists of counts are given, in which case `out` is
        required."""
        if send_counts is not None or recv_counts is not None:
            self._issue(("all_to_all_v", x, out, None, 0, send_counts, recv_counts, 0), stream)
        elif out is None:
            self._issue(("all_to_all_in_place", None, x, None, 0, None, None, 0), stream)
        else:
            self._issue(("all_to_all", x, out, None, 0, None, None, 0), stream)

    def send(self, x: Array, peer: int, *, tag: int = 0, stream: AnyStream = None) -> None:
        """Sends `x`, and may wait for the receive. Only the CPU has tags other than 0."""
        self._issue(("send", x, None, None, peer, None, None, tag), stream)

    def recv(self, out: Array, peer: int, *, tag: int = 0, stream: AnyStream = None) -> None:
        """Receives the next send from `peer` that has this tag."""
        self._issue(("recv", None, out, None, peer, None, None, tag), stream)

    def barrier(self, *, stream: AnyStream = None) -> None:
        """Blocks until every rank's stream has reached this call. In an overlap it is queued.

        With no array to give a current stream, the default is a stream of the communicator's own.
        """
        self._issue(("barrier", None, None, None, 0, None, None, 0), stream)

    @contextmanager
    def batch(self, *, stream: AnyStream = None) -> Iterator[Operations]:
        """Collects calls, and issues them as one when the block ends, unless it raises. They make
        progress together, so a ring of sends and receives cannot deadlock."""
        batch = _Batch(stream)
        try:
            yield batch
        finally:
            batch.is_open = False
        self._issue_together(batch.calls, stream)

    @abstractmethod
    def _issue(self, call: Call, stream: AnyStream) -> None: ...

    @abstractmethod
    def _issue_together(self, calls: list[Call], stream: AnyStream) -> None: ...


class _Batch(Operations):
    def __init__(self, stream: AnyStream) -> None:
        self.calls: list[Call] = []
        self.is_open = True
        self._stream = stream

    def _issue(self, call: Call, stream: AnyStream) -> None:
        self._issue_together([call], stream)

    def _issue_together(self, calls: list[Call], stream: AnyStream) -> None:
        if not self.is_open:
            raise InvalidArgument("the batch has ended; make its calls inside the `with` block")
        if stream is not None and stream != self._stream:
            raise InvalidArgument("a batch has one stream; pass it to batch(stream=...)")
        self.calls += calls


class Side(Operations):
    """The calls of an overlap."""

    def __init__(self, comm: Comm, side: AnyStream, stream: AnyStream) -> None:
        self._comm, self._side, self._stream = comm, side, stream
        self._pending: list[Pending | None] = []
        self._is_open = True

    def _issue(self, call: Call, stream: AnyStream) -> None:
        self._issue_together([call], stream)

    def _issue_together(self, calls: list[Call], stream: AnyStream) -> None:
        self._fork(partial(self._comm.batch, calls), stream)

    def _fork(
        self, call: Callable[[AnyStream, AnyStream], Pending | None], stream: AnyStream
    ) -> None:
        if not self._is_open:
            raise InvalidArgument("the overlap has ended; make its calls inside the `with` block")
        self._pending.append(call(self._stream if stream is None else stream, self._side))

    def _end(self, *, join: bool) -> None:
        pending, self._pending, self._is_open = self._pending, [], False
        calls = list(filter(None, pending if join else ()))
        # A join checks its own call, but the later calls run while it waits.
        for call in calls[1:]:
            call.check_storages()
        for call in calls:
            call.join()
