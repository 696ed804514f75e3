"""Imports torch only when it is first used. A task's metrics and a report need only numpy."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["F", "torch"]


class _LazyModule:
    """Stands for a module, which is imported when one of its names is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        value = getattr(importlib.import_module(self._name), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import torch
    from torch.nn import functional as F
else:
    torch = _LazyModule("torch")
    F = _LazyModule("torch.nn.functional")
