"""The operations, written once for communicators, batches and overlaps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    NamedTuple,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    final,
    overload,
)

from ._arrays import AnyStream, Array, current_stream_of, new_like, size_of
from ._errors import InvalidArgument
from ._scalars import ARRAY_TYPES, Scalars, is_scalar
from ._work import Work

if TYPE_CHECKING:
    from ._native import Call, Comm, Pending

A = TypeVar("A")
Number = TypeVar("Number", bound=float)
Seconds: TypeAlias = float | timedelta | None
Op: TypeAlias = "Literal['sum', 'prod', 'min', 'max', 'avg', 'band', 'bor', 'bxor'] | PreMulSum"
Start: TypeAlias = "Callable[[AnyStream, AnyStream], Pending | None]"
"""Makes a call on a stream. Given a side stream too, it overlaps there and returns the handle."""


class PreMulSum(NamedTuple):
    """The operator that `premul_sum` makes."""

    name: str
    factor: object


def premul_sum(factor: float | Array) -> PreMulSum:
    """Makes the `op` of a sum in which this rank's terms are first multiplied by `factor`.

    That is a number, or an array with one element of the call's dtype, which is read when the call
    runs. Each rank has its own.
    """
    return PreMulSum("premul_sum", factor)


class CallOptions(TypedDict, total=False):
    """The keywords that every call takes, besides `async_op`."""

    stream: AnyStream
    timeout: Seconds


class Operations(ABC):
    """The operations that a `Communicator`, its `batch()` and its `overlap()` all have.

    On the CPU a communicator's call returns when it is done. On a GPU it is queued on `stream`, by
    default the current stream of the arrays' library. Counts are in elements, whatever the shape.

    A call returns its output. If it needs an `out` and is given none, it allocates one with the
    library, device and dtype of `x`, in which only the first dimension differs; if the elements
    make no whole number of rows, that array is flat.

    A number travels as an f64, an i64 or a bool, or as its NumPy type, so all ranks must pass the
    same type. Python's integers wrap at 64 bits, and become floats in an average or a `premul_sum`.
    A call on a number blocks on a GPU, and cannot be in a batch.

    With `async_op=True` a call returns a `Work` at once. It runs on a stream of the communicator's
    own, after the work that is on `stream` and the earlier asynchronous calls. On the CPU, sends
    and receives are in no such order, and each ends by itself.

    `timeout` replaces the communicator's for one call. Exceeding it fails the communicator. With
    `math.inf` the call may wait for ever, and logs no warning.

    A call on another stream than the arrays' current one keeps them alive until it is done,
    including memory that a tensor gives up through `set_` or an assignment to `data`. A `resize_`
    that reallocates frees the old memory at once. A wait that finds a resized output, or a resized
    input of an unfinished call, aborts the communicator and raises.

    The class is for annotations, not to be subclassed.
    """

    _native: Comm
    _stream: AnyStream = None
    """The stream of the calls that name none."""
    _is_direct = False
    """Whether a call goes straight to its stream, rather than to a batch or a side stream."""

    @overload
    def all_reduce(
        self,
        x: A,
        op: Op = "sum",
        *,
        out: A | None = None,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> A: ...
    @overload
    def all_reduce(
        self,
        x: A,
        op: Op = "sum",
        *,
        out: A | None = None,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[A]: ...
    def all_reduce(
        self,
        x: Array,
        op: Op = "sum",
        *,
        out: Array = None,
        stream: AnyStream = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Puts the reduction of all ranks' `x` in `out`, by default in `x`. It may be a number."""
        call: Call
        if out is not None:
            call = ("all_reduce", x, out, op, 0, None, None, 0)
        elif type(x) not in ARRAY_TYPES and is_scalar(x):
            out = Scalars(x, op)
            call = ("all_reduce_in_place", None, out.array, op, 0, None, None, 0)
        else:
            call, out = ("all_reduce_in_place", None, x, op, 0, None, None, 0), x
            if self._is_direct and not async_op:
                # This is the most common call, and going through `_issue` would slow it.
                self._native.issue(call, stream, None, timeout)
                return x
        return self._issue(call, out, stream, timeout, async_op)

    @overload
    def reduce(
        self,
        x: A,
        root: int,
        op: Op = "sum",
        *,
        out: A | None = None,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> A | None: ...
    @overload
    def reduce(
        self,
        x: A,
        root: int,
        op: Op = "sum",
        *,
        out: A | None = None,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[A | None]: ...
    def reduce(
        self,
        x: Array,
        root: int,
        op: Op = "sum",
        *,
        out: Array = None,
        stream: AnyStream = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Reduces as `all_reduce` does, and leaves the result only on `root`. Others get None."""
        is_root = root == self._native.rank
        call: Call
        if out is not None:
            call, result = ("reduce", x, out, op, root, None, None, 0), out if is_root else None
        elif type(x) not in ARRAY_TYPES and is_scalar(x):
            result = Scalars(x, op, is_result=is_root)
            call = ("reduce_in_place", None, result.array, op, root, None, None, 0)
        else:
            call = ("reduce_in_place", None, x, op, root, None, None, 0)
            result = x if is_root else None
        return self._issue(call, result, stream, timeout, async_op)

    @overload
    def broadcast(
        self,
        x: A | None,
        root: int,
        *,
        out: A | None = None,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> A: ...
    @overload
    def broadcast(
        self,
        x: A | None,
        root: int,
        *,
        out: A | None = None,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[A]: ...
    def broadcast(
        self,
        x: Array,
        root: int,
        *,
        out: Array = None,
        stream: AnyStream = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Puts the `x` of `root` in every rank's `out`, by default in its `x`. It may be a number,
        and then the others pass any number of that type."""
        call: Call
        if out is not None:
            call = ("broadcast", x, out, None, root, None, None, 0)
        elif type(x) not in ARRAY_TYPES and is_scalar(x):
            out = Scalars(x)
            call = ("broadcast_in_place", None, out.array, None, root, None, None, 0)
        else:
            call, out = ("broadcast_in_place", None, x, None, root, None, None, 0), x
        return self._issue(call, out, stream, timeout, async_op)

    @overload
    def all_gather(
        self, x: Number, *, async_op: Literal[False] = False, **options: Unpack[CallOptions]
    ) -> list[Number]: ...
    @overload
    def all_gather(
        self, x: Number, *, async_op: Literal[True], **options: Unpack[CallOptions]
    ) -> Work[list[Number]]: ...
    @overload
    def all_gather(
        self,
        x: A | None,
        out: A | None = None,
        *,
        counts: Sequence[int] | None = None,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> A: ...
    @overload
    def all_gather(
        self,
        x: A | None,
        out: A | None = None,
        *,
        counts: Sequence[int] | None = None,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[A]: ...
    def all_gather(
        self,
        x: Array,
        out: Array = None,
        *,
        counts: Sequence[int] | None = None,
        stream: AnyStream = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Fills `out` with all ranks' `x` in rank order: `counts[r]` elements from rank `r`, by
        default the same number. `x` may be this rank's part of `out`. A number gives a list."""
        result = out
        if out is None and type(x) not in ARRAY_TYPES and is_scalar(x):
            result = Scalars(x, count=self._native.world_size)
            x, out = Scalars(x).array, result.array
        elif out is None:
            count = size_of(x) * self._native.world_size if counts is None else sum(counts)
            result = out = self._new(x, stream, count)
        name = "all_gather" if counts is None else "all_gather_v"
        return self._issue(
            (name, x, out, None, 0, None, counts, 0), result, stream, timeout, async_op
        )

    @overload
    def reduce_scatter(
        self,
        x: A,
        out: A | None = None,
        op: Op = "sum",
        *,
        counts: Sequence[int] | None = None,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> A: ...
    @overload
    def reduce_scatter(
        self,
        x: A,
        out: A | None = None,
        op: Op = "sum",
        *,
        counts: Sequence[int] | None = None,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[A]: ...
    def reduce_scatter(
        self,
        x: Array,
        out: Array = None,
        op: Op = "sum",
        *,
        counts: Sequence[int] | None = None,
        stream: AnyStream = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Reduces all ranks' `x`, and gives rank `r` the `r`th part: `counts[r]` elements, by
        default an equal share. `out` may be that part of `x`."""
        if out is None:
            rank, share = self._native.rank, size_of(x) // self._native.world_size
            out = self._new(x, stream, share if counts is None else sum(counts[rank : rank + 1]))
        name = "reduce_scatter" if counts is None else "reduce_scatter_v"
        return self._issue((name, x, out, op, 0, counts, None, 0), out, stream, timeout, async_op)

    @overload
    def scatter(
        self,
        x: A | None,
        out: A | None = None,
        root: int = 0,
        *,
        like: A | None = None,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> A: ...
    @overload
    def scatter(
        self,
        x: A | None,
        out: A | None = None,
        root: int = 0,
        *,
        like: A | None = None,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[A]: ...
    def scatter(
        self,
        x: Array,
        out: Array = None,
        root: int = 0,
        *,
        like: Array = None,
        stream: AnyStream = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Gives rank `r` the `r`th part of the `x` of `root`. The others may pass None for `x`, and
        then need an `out`, or an array `like` the one to allocate."""
        if out is None and like is not None:
            out = self._new(like, stream)
        elif out is None and x is not None:
            out = self._new(x, stream, size_of(x) // self._native.world_size)
        elif out is None:
            raise InvalidArgument("a rank that scatters no `x` must pass `out` or `like`")
        return self._issue(
            ("scatter", x, out, None, root, None, None, 0), out, stream, timeout, async_op
        )

    @overload
    def gather(
        self,
        x: Number,
        out: None = None,
        root: int = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> list[Number] | None: ...
    @overload
    def gather(
        self,
        x: Number,
        out: None = None,
        root: int = 0,
        *,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[list[Number] | None]: ...
    @overload
    def gather(
        self,
        x: A,
        out: A | None = None,
        root: int = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> A | None: ...
    @overload
    def gather(
        self,
        x: A,
        out: A | None = None,
        root: int = 0,
        *,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[A | None]: ...
    def gather(
        self,
        x: Array,
        out: Array = None,
        root: int = 0,
        *,
        stream: AnyStream = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Fills the `out` of `root` with all ranks' `x`. The others need no `out`, and get None. A
        number gives a list."""
        is_root, world_size = root == self._native.rank, self._native.world_size
        result = out if is_root else None
        if out is None and type(x) not in ARRAY_TYPES and is_scalar(x):
            result = Scalars(x, count=world_size, is_result=is_root)
            x, out = Scalars(x).array, result.array if is_root else None
        elif out is None and is_root:
            result = out = self._new(x, stream, size_of(x) * world_size)
        return self._issue(
            ("gather", x, out, None, root, None, None, 0), result, stream, timeout, async_op
        )

    @overload
    def all_to_all(
        self,
        x: A,
        out: A | None = None,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        in_place: bool = True,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> A: ...
    @overload
    def all_to_all(
        self,
        x: A,
        out: A | None = None,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        in_place: bool = True,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[A]: ...
    def all_to_all(
        self,
        x: Array,
        out: Array = None,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        in_place: bool = True,
        stream: AnyStream = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Sends the `r`th part of `x` to rank `r`, and receives the `r`th part of `out` from it.
        The parts are equal unless both lists of counts are given. With no `out`, equal parts are
        exchanged within `x`, unless `in_place` is false."""
        call: Call
        if send_counts is not None or recv_counts is not None:
            if out is None and recv_counts is not None:
                out = self._new(x, stream, sum(recv_counts))
            call = ("all_to_all_v", x, out, None, 0, send_counts, recv_counts, 0)
        elif out is None and in_place:
            call, out = ("all_to_all_in_place", None, x, None, 0, None, None, 0), x
        else:
            out = self._new(x, stream) if out is None else out
            call = ("all_to_all", x, out, None, 0, None, None, 0)
        return self._issue(call, out, stream, timeout, async_op)

    @overload
    def send(
        self,
        x: Array,
        peer: int,
        *,
        tag: int = 0,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> None: ...
    @overload
    def send(
        self,
        x: Array,
        peer: int,
        *,
        tag: int = 0,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[None]: ...
    def send(
        self,
        x: Array,
        peer: int,
        *,
        tag: int = 0,
        stream: AnyStream = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Sends `x`, and may wait for the receive. Only the CPU has tags other than 0."""
        return self._issue(
            ("send", x, None, None, peer, None, None, tag), None, stream, timeout, async_op
        )

    @overload
    def recv(
        self,
        out: A | None = None,
        peer: int = ...,
        *,
        like: A | None = None,
        tag: int = 0,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> A: ...
    @overload
    def recv(
        self,
        out: A | None = None,
        peer: int = ...,
        *,
        like: A | None = None,
        tag: int = 0,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[A]: ...
    def recv(
        self,
        out: Array = None,
        peer: int | None = None,
        *,
        like: Array = None,
        tag: int = 0,
        stream: AnyStream = None,
        timeout: Seconds = None,
        async_op: bool = False,
    ) -> Any:
        """Receives the next send from `peer` that has this tag, into `out` or into a new array
        `like` another."""
        if peer is None:
            raise InvalidArgument("recv needs a `peer`; recv_any receives from any rank")
        if out is None:
            out = self._new(like, stream)
        return self._issue(
            ("recv", None, out, None, peer, None, None, tag), out, stream, timeout, async_op
        )

    @overload
    def barrier(
        self, *, async_op: Literal[False] = False, **options: Unpack[CallOptions]
    ) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True], **options: Unpack[CallOptions]) -> Work[None]: ...
    def barrier(
        self, *, stream: AnyStream = None, timeout: Seconds = None, async_op: bool = False
    ) -> Any:
        """Blocks until every rank's stream has reached this call. In an overlap it is queued.

        With no array to give a current stream, the default is a stream of the communicator's own.
        """
        return self._issue(
            ("barrier", None, None, None, 0, None, None, 0), None, stream, timeout, async_op
        )

    @contextmanager
    def batch(
        self, *, stream: AnyStream = None, timeout: Seconds = None, async_op: bool = False
    ) -> Iterator[Batch]:
        """Collects calls, and issues them as one when the block ends, unless it raises. They make
        progress together, so a ring of sends and receives cannot deadlock.

        The keywords apply to all the calls. With `async_op`, the batch then has a `work`.
        """
        stream = self._stream if stream is None else stream
        batch = Batch(self._native, stream, timeout)
        try:
            yield batch
        finally:
            batch._is_open = False
        work = self._issue_together(batch._calls, batch._results, stream, timeout, async_op)
        batch._work = work if async_op else None

    def _new(self, like: Array, stream: AnyStream, count: int | None = None) -> Any:
        return new_like(like, self._stream if stream is None else stream, count)

    def _issue(
        self, call: Call, result: Any, stream: AnyStream, timeout: Seconds, async_op: bool
    ) -> Any:
        """Issues `call`, and returns its `result`, or with `async_op` a `Work` that gives it."""
        return self._issue_together([call], result, stream, timeout, async_op)

    @abstractmethod
    def _issue_together(
        self, calls: list[Call], result: Any, stream: AnyStream, timeout: Seconds, async_op: bool
    ) -> Any: ...


class Runner(Operations):
    """Operations that start when they are made, as those of a batch do not."""

    def _issue_together(
        self, calls: list[Call], result: Any, stream: AnyStream, timeout: Seconds, async_op: bool
    ) -> Any:
        start = partial(self._native.batch, calls, timeout=timeout)
        arrays = (array for call in calls for array in call[1:3])
        return self._run(start, arrays, result, stream, async_op)

    @abstractmethod
    def _run(
        self, start: Start, arrays: Iterable[Array], result: Any, stream: AnyStream, async_op: bool
    ) -> Any:
        """Does what `_issue` does, for any work on `arrays`."""

    @property
    def _is_on_cpu(self) -> bool:
        return self._native.device.startswith("cpu:")

    def _refuse_queued_number(self, result: Any) -> None:
        if isinstance(result, Scalars) and not self._is_on_cpu:
            raise InvalidArgument("on a GPU, a call on a number blocks; pass an array on the GPU")


@final
class Batch(Operations):
    """The calls of a batch. The outputs that they return are filled only once it has run.

    The class is for annotations, not to be constructed.
    """

    def __init__(self, native: Comm, stream: AnyStream, timeout: Seconds) -> None:
        self._native, self._stream, self._timeout = native, stream, timeout
        self._calls: list[Call] = []
        self._results: list[Any] = []
        self._is_open = True
        self._work: Work[list[Any]] | None = None

    @property
    def work(self) -> Work[list[Any]]:
        """The handle of a batch with `async_op=True`. It gives a list of the calls' results."""
        if self._work is None:
            raise InvalidArgument("a batch has a work after its block, and only with async_op=True")
        return self._work

    def _issue_together(
        self, calls: list[Call], result: Any, stream: AnyStream, timeout: Seconds, async_op: bool
    ) -> Any:
        if not self._is_open:
            raise InvalidArgument("the batch has ended; make its calls inside the `with` block")
        if stream is not None and stream != self._stream:
            raise InvalidArgument("a batch has one stream; pass it to batch(stream=...)")
        if timeout is not None and timeout != self._timeout:
            raise InvalidArgument("a batch has one timeout; pass it to batch(timeout=...)")
        if async_op:
            raise InvalidArgument("a batch has one handle; pass async_op=True to batch()")
        if isinstance(result, Scalars):
            raise InvalidArgument("a call in a batch cannot return a number; pass an array")
        self._calls += calls
        self._results.append(result)
        return result


@final
class Side(Runner):
    """The calls of an overlap."""

    def __init__(self, native: Comm, side: AnyStream, stream: AnyStream) -> None:
        self._native, self._side, self._stream = native, side, stream
        self._pending: list[Pending] = []
        self._is_open = True

    def _run(
        self, start: Start, arrays: Iterable[Array], result: Any, stream: AnyStream, async_op: bool
    ) -> Any:
        if not self._is_open:
            raise InvalidArgument("the overlap has ended; make its calls inside the `with` block")
        self._refuse_queued_number(result)
        if isinstance(result, Scalars) and not async_op:
            raise InvalidArgument("a call in an overlap returns a number only with async_op=True")
        pending = start(self._stream if stream is None else stream, self._side)
        assert pending is not None
        self._pending.append(pending)
        return Work(pending, result, current_stream_of(arrays)) if async_op else result

    def _end(self, *, join: bool) -> None:
        pending, self._pending, self._is_open = self._pending, [], False
        calls = pending if join else []
        # A join checks its own call, but the later calls run while it waits.
        for call in calls[1:]:
            call.check_storages()
        for call in calls:
            call.join()
