"""The registry of methods. Every public module here is one method, named after its file.

The methods' docstrings share a few symbols. θ is the shared model and θ_0 the initial one. The head
is a model's last layer, the body is the rest, and the features z are what the head reads. The pool
is the unlabelled public rows that every client and the server hold.
"""

import dataclasses
import functools
import importlib
import pkgutil
from importlib.metadata import entry_points

from fedkin.core.errors import unknown

__all__ = ["find", "names"]

ENTRY_POINTS = "fedkin.methods"


@functools.cache
def built_in() -> tuple[str, ...]:
    """Return the names of fedkin's methods, in alphabetical order."""
    modules = [module.name for module in pkgutil.iter_modules(__path__)]
    return tuple(sorted(name.replace("_", "-") for name in modules if not name.startswith("_")))


@functools.cache
def names() -> tuple[str, ...]:
    """Return the names of the built-in methods, then of those that installed packages offer.

    A package offers a method in the entry-point group `fedkin.methods`.
    """
    installed = entry_points(group=ENTRY_POINTS).names - set(built_in())
    return (*built_in(), *sorted(installed))


def find(name: str) -> type:
    """Import the method of this name, and return its class.

    Args:
        name: One of `names()`, such as `fedavg-ft`.

    Raises:
        InputError: If no method has that name.
    """
    if name not in names():
        raise unknown("method", name, names())
    if name not in built_in():
        return entry_points(group=ENTRY_POINTS)[name].load()
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    # A file may also import other methods, and define a dataclass for its state.
    (method,) = (
        value
        for value in vars(module).values()
        if dataclasses.is_dataclass(value)
        and value.__module__ == module.__name__
        and hasattr(value, "evaluate")
    )
    assert isinstance(method, type)
    return method
