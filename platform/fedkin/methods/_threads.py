"""Keeps SciPy's and scikit-learn's compiled code on one thread."""

import functools
import importlib
from contextlib import AbstractContextManager
from typing import Any


def one_thread(module: str) -> AbstractContextManager[Any]:
    """Return a context in which the thread pools that a module uses have one thread.

    The bits are then the same on every machine. Small problems also run faster, since no idle
    thread spins beside them.
    """
    return _thread_pools(module).limit(limits=1)


@functools.cache
def _thread_pools(module: str) -> Any:
    from threadpoolctl import ThreadpoolController

    importlib.import_module(module)  # The controller sees only the pools that are loaded.
    return ThreadpoolController()
