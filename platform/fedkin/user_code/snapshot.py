"""What a user's code can reach and change, as it was. It tells whether running the code changed that, and undoes it."""

import copy
import io
import logging
import random
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedkin.core.names import OUR_PACKAGES
from fedkin.user_code import bytecode
from fedkin.user_code.code_origin import is_users

ABSENT = object()
PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
# Packages whose compiled types are values, but for those that have a case of their own below.
STATELESS = {
    "builtins",
    "torch",
    "numpy",
    "re",
    "datetime",
    "decimal",
    "_thread",
    "typing",
    "operator",
    "_abc",
}
GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (lambda g: g.getstate(), lambda g, state: g.setstate(state)),
    np.random.RandomState: (lambda g: g.get_state(), lambda g, state: g.set_state(state)),
    np.random.Generator: (
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
    ),
    torch.Generator: (lambda g: g.get_state(), lambda g, state: g.set_state(state)),
}
SHARED_GENERATORS = {
    "Python's random numbers": random.random.__self__,  # type: ignore[attr-defined]
    "NumPy's random numbers": np.random.random.__self__,  # type: ignore[attr-defined]
}


class Location(NamedTuple):
    name: str
    before: Any
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    by_value: bool
    holder: Any


class Difference(NamedTuple):
    name: str
    now: Any
    """The new object, if the change put one under a name; else None."""
    holder: Any


def equal(a: Any, b: Any) -> bool:
    """By value, for tensors, arrays and generators' states. NaN equals itself."""
    if a is None or b is None:
        return a is b
    if isinstance(a, Tensor):
        a, b = a.to_dense(), b.to_dense()
        return a.shape == b.shape and (
            a.is_meta or a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
        )
    if isinstance(a, np.ndarray):
        return a.tobytes() == b.tobytes()
    try:
        return bool(a == b)
    except ValueError:  # it holds an array
        return all(map(equal, *((a.values(), b.values()) if isinstance(a, dict) else (a, b))))


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and a == b)


def _refill(holder: Any, content: Any) -> None:
    holder.clear()
    (holder.extend if isinstance(holder, list | deque | bytearray) else holder.update)(content)


def _public(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if not key.startswith("_")}


def _put_back(state: dict[str, Any], public: dict[str, Any]) -> None:
    _refill(state, {key: value for key, value in state.items() if key.startswith("_")} | public)


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner.pop(name) if value is ABSENT else owner.__setitem__(name, value)
    else:
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)


def content_of(cell: CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return ABSENT


def _slot(member: MemberDescriptorType, owner: Any) -> Any:
    with suppress(AttributeError):
        return member.__get__(owner)
    return ABSENT


def _is_transparent(kind: type) -> bool:
    """Whether all that a class adds to its objects lies in their attributes."""
    module = sys.modules.get(kind.__module__)
    written_in_python = str(getattr(module, "__file__", "")).endswith(".py") or is_users(
        module, True
    )
    return (
        written_in_python
        or hasattr(kind, "__get__")
        or kind.__module__.partition(".")[0] in STATELESS
    )


class Snapshot:
    """It follows closures, containers and attributes, and the globals that the user's own functions name."""

    def __init__(self, roots: Iterable[Any], skip: Iterable[Any] = ()) -> None:
        self._places: list[Location] = []
        self._seen = {id(value): value for value in skip}
        self._uses: Counter[int] = Counter()
        self.opaque: list[str] = []
        """The names of what it can neither compare nor put back."""
        self._pending = [
            ("torch's random numbers" if isinstance(root, torch.Generator) else "a value", root)
            for root in roots
        ] + list(SHARED_GENERATORS.items())
        while self._pending:
            name, value = self._pending.pop()
            self._uses[id(value)] += 1
            if not isinstance(value, PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name, value)

    def changes(self) -> list[Difference]:
        return [change for place in self._places for change in self._changes_at(place)]

    def is_log(self, holder: Any) -> bool:
        """Whether this is a list or a set that the code only ever adds to."""
        return isinstance(holder, list | set) and not self._uses[id(holder)]

    def restore(self) -> None:
        for place in self._places:
            if self._changes_at(place):
                place.write(place.before)

    @staticmethod
    def _changes_at(place: Location) -> list[Difference]:
        before, now = place.before, place.read()
        if place.by_value:
            return [] if equal(before, now) else [Difference(place.name, None, place.holder)]
        if isinstance(before, list):
            same = len(before) == len(now) and all(map(_same, before, now))
            return [] if same else [Difference(place.name, None, place.holder)]
        keys = [
            key for key in before | now if not _same(before.get(key, ABSENT), now.get(key, ABSENT))
        ]
        return [Difference(place.name or f"`{key}`", now.get(key), place.holder) for key in keys]

    def _watch(
        self,
        name: str,
        holder: Any,
        read: Callable[[], Any],
        write: Callable[[Any], Any],
        by_value: bool = False,
    ) -> None:
        before = read()
        self._places.append(Location(name, before, read, write, by_value, holder))
        if not by_value:
            items = before.items() if isinstance(before, dict) else enumerate(before)
            self._pending += [(name or f"`{key}`", value) for key, value in items]

    def _watch_name(self, name: str, read: Callable[[], Any], owner: Any, attribute: str) -> None:
        self._watch(
            "", owner, lambda: {name: read()}, lambda old: _assign(owner, attribute, old[name])
        )

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._visit_tensor(name, value)
        elif isinstance(value, np.ndarray):
            self._watch(name, value, value.copy, partial(np.copyto, value), True)
        elif found := [state for kind, state in GENERATORS.items() if isinstance(value, kind)]:
            self._watch(name, value, partial(found[0][0], value), partial(found[0][1], value), True)
        elif isinstance(value, dict | list | set | deque | bytearray):
            self._visit_attributes(value)
            self._watch(
                name,
                value,
                partial(dict if isinstance(value, dict) else list, value),
                partial(_refill, value),
            )
        elif isinstance(value, tuple | frozenset):
            self._pending += [(name, item) for item in value]
        elif isinstance(value, partial):
            self._pending.append((name, (value.func, *value.args, *value.keywords.values())))
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self._pending.append((name, (value.__func__, getattr(value, "__self__", None))))
        elif isinstance(value, BuiltinMethodType):
            self._pending.append((name, value.__self__))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            for kind in (
                kind for kind in value.__mro__ if is_users(sys.modules.get(kind.__module__), True)
            ):
                for key in (
                    key for key in vars(kind) if key == "__call__" or not key.startswith("__")
                ):
                    self._watch_name(key, partial(vars(kind).get, key, ABSENT), kind, key)
        elif isinstance(value, Iterator | io.IOBase) or not all(
            map(_is_transparent, type(value).__mro__)
        ):
            self.opaque.append(name)
        elif not isinstance(value, ModuleType | logging.Logger):
            self._visit_attributes(value)

    def _visit_tensor(self, name: str, tensor: Tensor) -> None:
        def write(before: Tensor) -> None:
            tensor.data = memory.copy_(before)

        def write_gradient(before: Tensor | None) -> None:
            tensor.grad = before

        memory = tensor.data  # `.data = ` gives a tensor other memory
        self._watch(name, tensor, lambda: tensor.detach().clone(), write, True)
        if tensor.is_leaf and tensor.requires_grad:
            self._watch(
                f"the gradient of {name}",
                tensor,
                lambda: copy.deepcopy(tensor.grad),
                write_gradient,
                True,
            )

    def _visit_function(self, function: FunctionType) -> None:
        code, space = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        for name, cell in cells.items():
            self._watch_name(name, partial(content_of, cell), cell, "cell_contents")
        self._pending.append(("a default", (function.__defaults__, function.__kwdefaults__)))
        if not is_users(space, True):
            return
        self._visit_attributes(function)
        for name in bytecode.operands(code, *bytecode.READS, *bytecode.WRITES):
            self._watch_name(name, partial(space.get, name, ABSENT), space, name)
            if isinstance(module := space.get(name), ModuleType) and is_users(module):
                for inner in bytecode.names(code):
                    self._watch_name(
                        inner, partial(vars(module).get, inner, ABSENT), vars(module), inner
                    )
        for name in bytecode.only_added_to(code):
            self._uses[id(content_of(cells[name]) if name in cells else space.get(name))] -= 1

    def _visit_attributes(self, value: Any) -> None:
        """One of fedkin's own objects shows its public ones alone, since the others lead to the whole federation."""
        state = getattr(value, "__dict__", None)
        self._pending.append(("a class", type(value)))
        if type(value).__module__.partition(".")[0] in OUR_PACKAGES and not isinstance(
            value, nn.Module
        ):
            if state is not None:
                self._watch("", state, partial(_public, state), partial(_put_back, state))
            return
        if isinstance(state, dict) and state is not value:
            self._watch("", state, state.copy, partial(_refill, state))
        for kind in (kind for kind in type(value).__mro__ if "__slots__" in vars(kind)):
            for key in (
                key
                for key, member in vars(kind).items()
                if isinstance(member, MemberDescriptorType)
            ):
                self._watch_name(key, partial(_slot, vars(kind)[key], value), value, key)
