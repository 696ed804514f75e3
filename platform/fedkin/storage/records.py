"""Finds the class of a stored dataclass or named tuple among those that a method's code names. It imports nothing."""

import dataclasses
import re
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from fedkin.core.errors import RunError
from fedkin.user_code.code_origin import is_users


def home_of(kind: type) -> str:
    """What tells a class from its namesakes. A user's file counts by its name, which neither edits nor moves change."""
    return f"{re.sub(r'^fedkin_user_[0-9a-f]+_', '', kind.__module__)}.{kind.__qualname__}"


def _fields(kind: Any) -> set[str] | None:
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    return set(kind._fields) if hasattr(kind, "_asdict") else None


def near(method: object) -> list[type]:
    """The nearest first. The method's own module may not be importable here, so its functions lead the way too."""
    package = type(method).__module__.partition(".")[0]

    def is_followed(name: str) -> bool:
        ours = (
            name.startswith("fedkin.methods.")
            if name.startswith("fedkin.")
            else name.partition(".")[0] == package
        )
        return name != "builtins" and (ours or is_users(sys.modules.get(name), fileless=True))

    values: list[Any] = [type(method)]
    seen = set(map(id, values))
    for value in values:
        more: list[Any] = []
        if isinstance(value, type) and is_followed(value.__module__):
            more = [*vars(value).values(), sys.modules.get(value.__module__), *value.__bases__]
        elif isinstance(value, ModuleType) and is_followed(value.__name__):
            more = list(vars(value).values())
        elif isinstance(value, FunctionType) and is_followed(value.__module__ or ""):
            more = list(value.__globals__.values())
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # it is empty
                    more.append(cell.cell_contents)
        for other in more:
            if id(other) not in seen and isinstance(other, type | ModuleType | FunctionType):
                seen.add(id(other))
                values.append(other)
    return [value for value in values if isinstance(value, type) and _fields(value) is not None]


def find(kinds: Iterable[type], name: str, home: str | None, fields: Collection[str]) -> type:
    """Among namesakes, the one from `home`. Packs that do not say where that is are told apart by their fields."""
    named = [kind for kind in kinds if kind.__name__ == name]
    if not named:
        raise RunError(f"The state holds a {name}, which the method's own code does not name.")
    return max(named, key=lambda kind: (_fields(kind) == set(fields), home_of(kind) == home))
