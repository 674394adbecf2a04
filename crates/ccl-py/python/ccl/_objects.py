"""Collectives on Python objects, through pickle.

Ranks exchange lengths first, and then bytes. A rank that cannot pickle its value sends the reason
instead, with a negative length, so that all ranks raise and stay in step.
"""

import pickle
from array import array
from itertools import accumulate
from typing import Any

from ._errors import InvalidArgument
from ._operations import Operations


def broadcast_object(comm: Operations, value: object, root: int) -> Any:
    own, own_length, cause = _pickle(value) if comm._native.rank == root else (b"", 0, None)
    length = comm.broadcast(own_length, root)
    data = comm.broadcast(bytearray(own or abs(length)), root)
    if length < 0:
        raise _refusal({root: data}) from cause
    return pickle.loads(data)


def all_gather_object(comm: Operations, value: object) -> list[Any]:
    own, own_length, cause = _pickle(value)
    lengths = comm.all_gather(array("q", [own_length]))
    counts = [abs(length) for length in lengths]
    data = memoryview(comm.all_gather(own, counts=counts))
    parts = [data[end - count : end] for end, count in zip(accumulate(counts), counts, strict=True)]
    if reasons := {rank: parts[rank] for rank, length in enumerate(lengths) if length < 0}:
        raise _refusal(reasons) from cause
    return [pickle.loads(part) for part in parts]


def _pickle(value: object) -> tuple[bytes, int, Exception | None]:
    """Returns the bytes and the length to send, and the exception if pickling has failed."""
    try:
        data = pickle.dumps(value)
    except Exception as error:  # noqa: BLE001 (every rank raises for it)
        reason = f"{type(error).__name__}: {error}".encode(errors="replace")
        return reason, -len(reason), error
    return data, len(data), None


def _refusal(reasons: dict[int, Any]) -> InvalidArgument:
    rank, reason = next(iter(reasons.items()))
    error = InvalidArgument(f"rank {rank} cannot pickle its value ({str(reason, 'utf-8')})")
    error.ranks = tuple(reasons)
    return error
