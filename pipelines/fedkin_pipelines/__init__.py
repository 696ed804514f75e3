"""Experiments from Python: `run` takes a config, and gives `Results`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedkin_pipelines.api.contract import check_method
    from fedkin_pipelines.api.experiments import Results, run

__all__ = ["Results", "check_method", "run"]
_HOMES = {"run": "experiments", "Results": "experiments", "check_method": "contract"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line starts without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.api.{_HOMES[name]}"), name)
