"""Hashes of code, so that a changed library, model or method is never served a stale result."""

import functools
import hashlib
import json
import sys
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fedkin
from fedkin import packs, trees
from fedkin.usercode import is_users

DUNDERS = ("__init__", "__post_init__", "__call__", "__getitem__", "__getattr__")


def hash_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@functools.cache
def library() -> str:
    """The source of everything that computes a run."""
    root, here = Path(fedkin.__file__).parent, Path(__file__).parent
    paths = [
        *sorted(path for path in root.rglob("*") if path.suffix in (".py", ".c", ".h")),
        here / "jobs.py",
        here / "blending.py",
    ]
    return hash_of([(path.name, path.read_text("utf-8")) for path in paths])


def of_code(target: Any) -> str:
    """A user's function or class with all of the user's code and values that it reaches, in a file or a notebook."""
    return hash_of(_walk(target, {}, True))


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _walk(value: Any, seen: dict[int, Any], root: bool = False) -> Any:
    def each(items: Any) -> list[Any]:
        return [_walk(item, seen) for item in items]

    if value is None or isinstance(value, bool | int | float | complex | str | bytes | Path | range):
        return repr(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return packs.digest(
            value if isinstance(value, torch.Tensor) or value.dtype.kind in "biuf" else str(value.tolist())
        )
    if isinstance(value, set | frozenset):
        return sorted(map(str, each(value)))
    if isinstance(value, tuple):
        return each(value)
    if id(value) in seen:
        return getattr(value, "__name__", "again") if callable(value) else "again"
    seen[id(value)] = value  # held, so that its id is not reused
    if isinstance(value, list | dict):
        return each(value.items() if isinstance(value, dict) else value)
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_names, each(value.co_consts)]
    if isinstance(value, functools.partial):
        return each([value.func, value.args, value.keywords])
    if isinstance(value, types.ModuleType):
        own = {k: v for k, v in vars(value).items() if not k.startswith("__")} if is_users(value) else None
        return [value.__name__] if own is None else each(own.items())
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        return each([value.__func__, getattr(value, "__self__", None)])
    if isinstance(value, property | functools.cached_property):
        return each([value.fget if isinstance(value, property) else value.func])
    if hasattr(value, "__wrapped__") and not isinstance(value, types.FunctionType):
        return each([value.__wrapped__])
    if not isinstance(value, type | types.FunctionType):
        state = trees.fields_of(value) if trees.is_record(value) else getattr(value, "__dict__", None)
        readable = isinstance(value, torch.nn.Module) or is_users(sys.modules.get(type(value).__module__))
        return each([type(value), state if readable else None])
    home = sys.modules.get(value.__module__)
    if not root and home and not is_users(home):
        return [value.__module__, value.__qualname__]
    if isinstance(value, type):
        members = {k: v for k, v in vars(value).items() if not k.startswith(("__", "_abc")) or k in DUNDERS}
        return each([value.__name__, value.__bases__, members])
    reached = {name: value.__globals__[name] for name in sorted(_names(value.__code__)) if name in value.__globals__}
    reached.pop("__name__", None)
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return each([value.__code__, value.__defaults__, value.__kwdefaults__, cells, reached])
