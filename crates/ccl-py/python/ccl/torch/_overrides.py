"""Functions of PyTorch that know only its own backends, extended to groups of `ccl`.

For any other group, each does what it did.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from types import FunctionType
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group, _SymmetricMemory
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from .._errors import Unsupported
from ._backend import Backend
from ._group import ProcessGroup

Original = Callable[..., Any]


def install() -> None:
    _override(distributed_c10d.monitored_barrier, _monitored_barrier)
    _override(distributed_c10d._set_pg_timeout, _set_pg_timeout)
    _override(distributed_c10d._get_split_source, _get_split_source)
    _override(distributed_c10d._create_shrunk_process_group, _create_shrunk_process_group)
    _override(DistributedDataParallel._register_builtin_comm_hook, _register_builtin_comm_hook)
    _SymmetricMemory.rendezvous = staticmethod(partial(_rendezvous, _SymmetricMemory.rendezvous))


def _override(function: Any, replacement: Callable[..., Any]) -> None:
    """Makes `function` call `replacement`, with the original as a first argument. It changes the
    function itself, since the program may have imported it by name."""
    original = FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    function.__code__, function.__wrapped__ = _forward.__code__, original
    function.__kwdefaults__ = {"_to": partial(replacement, original)}


def _forward(*args: object, _to: Callable[..., object], **keywords: object) -> object:
    return _to(*args, **keywords)


def _monitored_barrier(
    original: Original,
    group: object = None,
    timeout: timedelta | float | None = None,
    wait_all_ranks: bool = False,
) -> Any:
    """PyTorch refuses any backend but Gloo."""
    own = dist.group.WORLD if group is None else group
    if not isinstance(own, ProcessGroup):
        return original(group, timeout, wait_all_ranks)
    limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
    return own.monitored_barrier(limit, wait_all_ranks)


def _set_pg_timeout(original: Original, timeout: timedelta, group: object = None) -> Any:
    """PyTorch passes over any backend but its own."""
    own = dist.group.WORLD if group is None else group
    return own.set_timeout(timeout) if isinstance(own, ProcessGroup) else original(timeout, group)


def _get_split_source(original: Original, pg: object) -> Any:
    """PyTorch would ask NCCL to split our communicator for `new_group(backend="nccl")`."""
    return None if isinstance(pg, ProcessGroup) else original(pg)


def _create_shrunk_process_group(
    original: Original, backend: object, ranks: list[int], metadata: dict[str, Any], is_world: bool
) -> Any:
    """PyTorch would put our backend into a group of its C++ class."""
    if not isinstance(backend, Backend):
        return original(backend, ranks, metadata, is_world)
    description = f"{metadata['original_group_name']}:shrunk"
    return ProcessGroup(backend, metadata["new_group_name"], description)


def _register_builtin_comm_hook(original: Original, self: Any, comm_hook_type: object) -> Any:
    """The FP16 hook in C++ needs a kind of future that Python cannot make, so this registers
    PyTorch's Python version of it."""
    is_ours = isinstance(self.process_group, ProcessGroup)
    if not is_ours or comm_hook_type != dist.BuiltinCommHookType.FP16_COMPRESS:
        return original(self, comm_hook_type)
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    self.logger._set_comm_hook_name(str(comm_hook_type))
    return dist._register_comm_hook(self.reducer, self.process_group, fp16_compress_hook)


def _rendezvous(original: Original, tensor: object, group_name: str | None = None) -> Any:
    """Symmetric memory would crash on the store of the C++ class, which Python cannot set."""
    if group_name is not None and isinstance(_resolve_process_group(group_name), ProcessGroup):
        raise Unsupported("symmetric memory needs a group of NCCL or Gloo; make one with new_group")
    return original(tensor, group_name)
