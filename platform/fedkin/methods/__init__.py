"""The registry. Every public module here is one method, named after its file."""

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
    return tuple(
        sorted(m.name.replace("_", "-") for m in pkgutil.iter_modules(__path__) if m.name[0] != "_")
    )


@functools.cache
def names() -> tuple[str, ...]:
    """The built-in methods, then those that installed packages offer in the entry-point group `fedkin.methods`."""
    return (*built_in(), *sorted(entry_points(group=ENTRY_POINTS).names - set(built_in())))


def find(name: str) -> type:
    if name not in names():
        raise unknown("method", name, names())
    if name not in built_in():
        return entry_points(group=ENTRY_POINTS)[name].load()
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    (method,) = (
        value
        for value in vars(module).values()
        if dataclasses.is_dataclass(value)
        and value.__module__ == module.__name__
        and hasattr(value, "evaluate")
    )
    assert isinstance(method, type)
    return method
