"""Runs experiments from Python.

`run` takes a config and returns `Results`. `check_method` tests a method of your own.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedkin_pipelines.api.contract import check_method
    from fedkin_pipelines.api.experiments import Results, run

__all__ = ["Results", "check_method", "run"]

_MODULES = {"run": "experiments", "Results": "experiments", "check_method": "contract"}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the command line starts without torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.api.{_MODULES[name]}"), name)
