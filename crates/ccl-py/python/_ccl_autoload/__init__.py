"""The entry point that `import torch` runs, so that the backend "ccl" needs no import.

It registers nothing yet, because PyTorch treats its own backends differently once any other is
registered. It is outside the package `ccl`, so that a program which never names the backend does
not load that either.
"""

import importlib
from typing import Any


class _ImportOnUse:
    """Stands for `torch.distributed.Backend.CCL`, which PyTorch reads when it is given the name."""

    def __get__(self, instance: object, backends: Any) -> str:
        backends.CCL = "ccl"
        importlib.import_module("ccl.torch")
        return "ccl"


def offer_backend() -> None:
    """Makes the first use of the name "ccl" register the backend."""
    import torch.distributed as dist

    if dist.is_available() and "CCL" not in vars(dist.Backend):
        dist.Backend.CCL = _ImportOnUse()
        # `is_backend_available` looks for a function of this name.
        dist.is_ccl_available = lambda: True
