"""Numbers as the arguments and results of calls."""

from __future__ import annotations

import struct
import sys
from typing import Any, Literal

from ._errors import InvalidArgument

ARRAY_TYPES: set[type] = set()
"""The types that `is_scalar` has ruled out. Looking here first is quicker than calling it."""


def is_scalar(x: object) -> bool:
    """Returns whether `x` is a number of Python or NumPy."""
    if isinstance(x, (int, float, getattr(sys.modules.get("numpy"), "generic", float))):
        return True
    ARRAY_TYPES.add(type(x))
    return False


class Scalars:
    """An array that holds numbers during a call, and then gives them as the call's result.

    It holds `value`, or with a `count` that many, which become a list. `op` is the call's operator.
    """

    __slots__ = ("_is_list", "_is_result", "array")

    def __init__(
        self, value: Any, op: object = None, *, count: int | None = None, is_result: bool = True
    ) -> None:
        self._is_list, self._is_result = count is not None, is_result
        length = 1 if count is None else count
        self.array: Any
        if not isinstance(value, int | float) or hasattr(value, "dtype"):
            self.array = sys.modules["numpy"].full(length, value)
        else:
            code = _format(value, op)
            if code == "q" and not -(2**63) <= value < 2**63:
                raise InvalidArgument(f"{value} does not fit in a signed integer of 64 bits")
            self.array = memoryview(bytearray(struct.calcsize(code) * length)).cast(code)
            self.array[0] = value

    def read(self) -> Any:
        if not self._is_result:
            return None
        return list(self.array) if self._is_list else self.array[0]


def _format(value: float, op: object) -> Literal["d", "q", "?"]:
    """Chooses the type that gives what Python's own arithmetic would."""
    if isinstance(value, float) or op == "avg" or isinstance(op, tuple):
        return "d"
    return "?" if isinstance(value, bool) and op not in ("sum", "prod") else "q"
