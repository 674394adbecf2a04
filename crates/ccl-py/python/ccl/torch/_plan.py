"""The `Plan` of what one call of `torch.distributed` issues."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from .._errors import InvalidArgument, Unsupported

if TYPE_CHECKING:
    from .._native import Call

CPU = torch.device("cpu")

Copies: TypeAlias = list[tuple[Tensor, Tensor]]
"""Pairs of a destination and its source. Both are detached, and so keep their memory if the program
assigns to a tensor's `data` before the copy is made."""


class Plan:
    """The calls for some tensors, with copies for those that `ccl` cannot take as they are."""

    __slots__ = ("after", "before", "calls", "copies_in", "copies_out", "device", "results")

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.copies_in: Copies = []
        self.copies_out: Copies = []
        self.results: list[Tensor] = []
        self.device: torch.device | None = None
        self.before: Callable[[], None] | None = None
        """On the CPU, a step that runs before the calls."""
        self.after: Callable[[], None] | None = None
        """On the CPU, a step that runs after the calls."""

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
        self.copies_in += [(part, tensor.detach()) for tensor, part in parts]
        return whole

    def write_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns a staging tensor whose elements are copied to the tensors afterwards."""
        whole, parts = self._staging(tensors)
        self.results += tensors
        self.copies_out += [(tensor.detach(), part) for tensor, part in parts]
        return whole

    def prepare(self) -> None:
        """Does what precedes the calls, on this thread and the current stream."""
        if self.copies_in:
            copy(self.copies_in)
        if self.before:
            self.before()

    def finish(self) -> None:
        """Does what follows the calls, on this thread and the current stream."""
        if self.after:
            self.after()
        if self.copies_out:
            copy(self.copies_out)

    def _check(self, tensor: Tensor) -> Tensor:
        if self.device is None:
            self.device = tensor.device
        elif tensor.device != self.device:
            raise InvalidArgument(f"one call has tensors on {self.device} and on {tensor.device}")
        if tensor.layout is not torch.strided:
            raise Unsupported(f"this call takes dense tensors, not {tensor.layout}")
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
