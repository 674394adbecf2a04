"""What calls need of the arrays' libraries: new outputs, and the current stream."""

from __future__ import annotations

import math
import sys
from array import array
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

from ._errors import InvalidArgument
from ._native import foreign_stream

Array: TypeAlias = object
"""Any contiguous array with `__dlpack__` or the buffer protocol.

These are refused: conjugate or negated views, tensor subclasses with `__torch_dispatch__`, tensors
without memory (on `meta`, inside `vmap`, or with a shrunken storage) and masked arrays. Read-only
arrays and JAX arrays are refused as outputs.
"""
AnyStream: TypeAlias = object
"""A stream of PyTorch, CuPy or `ccl`, anything with `__cuda_stream__`, an integer, or None."""


def dtype_name(dtype: object) -> str:
    """Returns the name of a dtype, which may be a library's."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def shape_of(x: Any) -> tuple[int, ...]:
    return tuple(x.shape if hasattr(x, "shape") else memoryview(x).shape or ())


def size_of(x: Array) -> int:
    return 0 if x is None else math.prod(shape_of(x))


def new_like(x: Any, stream: AnyStream, count: int | None = None) -> Any:
    """Allocates an array with the library, device and dtype of `x`, for a call on `stream`.

    It has the shape of `x`. With a `count` of elements, only the first dimension differs; if they
    make no whole number of rows, the array is flat.
    """
    if x is None:
        return None
    shape = shape_of(x)
    if count is not None:
        count, row = max(int(count), 0), math.prod(shape[1:])
        shape = (count // row, *shape[1:]) if row and count % row == 0 else (count,)
    # A GPU's allocator hands out memory that only the current stream may use at once.
    if torch := _library(x, "torch", "Tensor"):
        is_moved = stream is not None and x.is_cuda
        with torch.cuda.stream(_torch_stream(torch, stream, x)) if is_moved else nullcontext():
            return x.new_empty(shape)
    if cupy := _library(x, "cupy", "ndarray"):
        with x.device, nullcontext() if stream is None else _cupy_stream(cupy, stream):
            return cupy.empty(shape, x.dtype)
    if numpy := _library(x, "numpy", "ndarray"):
        return numpy.empty(shape, x.dtype)
    if isinstance(x, array):
        return array(x.typecode, bytes(shape[0] * x.itemsize))
    if isinstance(x, bytes | bytearray):
        return bytearray(shape[0])
    if 0 in shape:
        return None
    if isinstance(x, memoryview):
        return memoryview(bytearray(math.prod(shape) * x.itemsize)).cast(x.format, shape)  # type: ignore[call-overload]
    raise InvalidArgument(f"ccl cannot allocate an array like a {type(x).__name__}; pass `out`")


def current_stream_of(arrays: Iterable[Any]) -> Callable[[], AnyStream] | None:
    """Returns the function that gives the current stream of the first GPU array's library."""
    for x in arrays:
        if (torch := _library(x, "torch", "Tensor")) and x.is_cuda:
            return partial(torch.cuda.current_stream, x.device)
        if cupy := _library(x, "cupy", "ndarray"):
            return partial(cupy.cuda.get_current_stream, x.device.id)
    return None


def _library(x: object, name: str, array_class: str) -> Any:
    """Returns the module `name` if `x` is one of its arrays. It imports nothing."""
    module = sys.modules.get(name)
    return module if isinstance(x, getattr(module, array_class, ())) else None


def _torch_stream(torch: Any, stream: AnyStream, x: Any) -> Any:
    if handle := foreign_stream(stream)[0]:
        return torch.cuda.ExternalStream(handle, x.device)
    return torch.cuda.default_stream(x.device)


def _cupy_stream(cupy: Any, stream: AnyStream) -> Any:
    return cupy.cuda.ExternalStream(foreign_stream(stream)[0])
