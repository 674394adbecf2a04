"""The backend "ccl" of `torch.distributed`, for CPU and GPU tensors.

Under torchrun or `ccl run`:

    import torch

    torch.distributed.init_process_group("ccl")
    x = torch.ones(4)
    torch.distributed.all_reduce(x)
    torch.distributed.destroy_process_group()

PyTorch imports this module when it first meets the name, and importing it registers the backend.
"""

# The backend is written in Python so that nothing links libtorch, and one wheel serves every
# release. Each module imports only those before it: `_plan`, `_work`, `_messages`, `_sparse`,
# `_backend`, `_calls`, `_dispatch`, `_monitored_barrier`, `_group`, `_overrides`.

import torch.distributed as _dist

from . import _group, _overrides
from ._backend import Backend, Options
from ._group import ProcessGroup

__all__ = ["Backend", "Options", "ProcessGroup"]

_dist.Backend.register_backend("ccl", _group.create, extended_api=True, devices=["cpu", "cuda"])
_overrides.install()
