"""torch, imported when it is first used. A task's measures need only numpy, and so does a report."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["F", "torch"]


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := getattr(importlib.import_module(self._name), name))
        return found


if TYPE_CHECKING:
    import torch
    from torch.nn import functional as F
else:
    torch, F = _Module("torch"), _Module("torch.nn.functional")
