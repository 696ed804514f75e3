"""Records all that a user's code can reach and change.

A snapshot can later tell whether running the code changed any of that, and can undo the changes.
"""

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
from fedkin.user_code.code_origin import is_users, is_users_class

ABSENT = object()
"""The value of a variable, an attribute or a key that does not exist."""
IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, np.generic)
STATELESS_PACKAGES = {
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
"""Packages whose compiled types hide no state, apart from those that `Snapshot` treats itself."""
GRADIENT_OF = "the gradient of "
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
SHARED_GENERATORS = {
    "Python's random numbers": random.random.__self__,  # type: ignore[attr-defined]
    "NumPy's random numbers": np.random.random.__self__,  # type: ignore[attr-defined]
}
"""The global generators, which every snapshot watches, by their names in messages."""


class Location(NamedTuple):
    """One place that may change: a container, a variable, an object's attributes, or a tensor."""

    name: str
    """Its name in messages. If that is empty, each of its keys names itself."""
    before: Any
    """What `read` gave when the snapshot was taken."""
    read: Callable[[], Any]
    """Returns its content as a list or a dict, or a copy of its value if `by_value`."""
    write: Callable[[Any], Any]
    """Puts back what `read` gave."""
    by_value: bool
    """Whether its content is compared by value. Otherwise its items are compared by identity."""
    holder: Any
    """The object that it is part of."""


class Difference(NamedTuple):
    """One change since a snapshot was taken."""

    name: str
    now: Any
    """The new object, if the change put one under a name; else None."""
    holder: Any
    """The object that was changed."""


def equal(a: Any, b: Any) -> bool:
    """Compare tensors, arrays or generators' states by value. NaN equals itself."""
    if a is None or b is None:
        return a is b
    if isinstance(a, Tensor):
        return _equal_tensors(a.to_dense(), b.to_dense())
    if isinstance(a, np.ndarray):
        return a.tobytes() == b.tobytes()
    try:
        return bool(a == b)
    except ValueError:  # it is a container that holds an array
        if isinstance(a, dict):
            return all(map(equal, a.values(), b.values()))
        return all(map(equal, a, b))


def _equal_tensors(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    if a.is_meta or a.equal(b):
        return True
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _same(a: Any, b: Any) -> bool:
    """Say whether two values are one object, or are equal and immutable."""
    return a is b or (type(a) is type(b) and isinstance(a, IMMUTABLE) and a == b)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, list | deque | bytearray):
        container.extend(content)
    else:
        container.update(content)


def _public(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if not key.startswith("_")}


def _restore_public(attributes: dict[str, Any], public: dict[str, Any]) -> None:
    private = {key: value for key, value in attributes.items() if key.startswith("_")}
    _refill(attributes, private | public)


def _assign(owner: Any, name: str, value: Any) -> None:
    """Set a dict's key or an object's attribute, or remove it if the value is `ABSENT`."""
    if isinstance(owner, dict):
        if value is ABSENT:
            del owner[name]
        else:
            owner[name] = value
    elif value is ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def content_of(cell: CellType) -> Any:
    """Return the value in a closure's cell, or `ABSENT` if it is empty."""
    with suppress(ValueError):
        return cell.cell_contents
    return ABSENT


def closure_of(function: FunctionType) -> dict[str, CellType]:
    """Return the cells of a function's closure, by the names of their variables."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def outer_value(function: FunctionType, name: str) -> Any:
    """Return what a name means in a function's closure, or else among its globals."""
    cells = closure_of(function)
    return content_of(cells[name]) if name in cells else function.__globals__.get(name)


def _slot_value(member: MemberDescriptorType, owner: Any) -> Any:
    with suppress(AttributeError):
        return member.__get__(owner)
    return ABSENT


def _is_transparent(kind: type) -> bool:
    """Say whether all that a class adds to its objects lies in their attributes."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", "")
    is_written_in_python = str(file).endswith(".py") or is_users_class(kind)
    return (
        is_written_in_python
        or hasattr(kind, "__get__")
        or kind.__module__.partition(".")[0] in STATELESS_PACKAGES
    )


def _is_opaque(value: Any) -> bool:
    if isinstance(value, Iterator | io.IOBase):
        return True
    return not all(map(_is_transparent, type(value).__mro__))


class Snapshot:
    """The present state of all that can be reached from some objects.

    It follows closures, containers and attributes, and the globals that a user's functions name.

    Attributes:
        opaque: The names of what it can neither compare nor put back, such as an iterator.
    """

    def __init__(self, roots: Iterable[Any], skip: Iterable[Any] = ()) -> None:
        """Take the snapshot.

        Args:
            roots: Where to start, such as a module or a loss function.
            skip: Objects that are neither recorded nor followed.
        """
        self.opaque: list[str] = []
        self._locations: list[Location] = []
        # Each visited object is stored here, so that its id is not reused.
        self._visited = {id(value): value for value in skip}
        # By id, how often an object is reached other than by a function that only adds to it.
        self._uses: Counter[int] = Counter()
        self._pending = [
            ("torch's random numbers" if isinstance(root, torch.Generator) else "a value", root)
            for root in roots
        ]
        self._pending += SHARED_GENERATORS.items()
        while self._pending:
            name, value = self._pending.pop()
            self._uses[id(value)] += 1
            if not isinstance(value, IMMUTABLE) and id(value) not in self._visited:
                self._visited[id(value)] = value
                self._visit(name, value)

    def changes(self) -> list[Difference]:
        """Return all that has changed since the snapshot was taken."""
        return [change for location in self._locations for change in self._changes_at(location)]

    def is_log(self, holder: Any) -> bool:
        """Say whether an object is a list or a set that the code only ever adds to."""
        return isinstance(holder, list | set) and not self._uses[id(holder)]

    def restore(self) -> None:
        """Undo every change."""
        for location in self._locations:
            if self._changes_at(location):
                location.write(location.before)

    @staticmethod
    def _changes_at(location: Location) -> list[Difference]:
        before = location.before
        now = location.read()
        if location.by_value:
            is_unchanged = equal(before, now)
        elif isinstance(before, list):
            is_unchanged = len(before) == len(now) and all(map(_same, before, now))
        else:
            return [
                Difference(location.name or f"`{key}`", now.get(key), location.holder)
                for key in before | now
                if not _same(before.get(key, ABSENT), now.get(key, ABSENT))
            ]
        return [] if is_unchanged else [Difference(location.name, None, location.holder)]

    def _watch_value(
        self, name: str, holder: Any, read: Callable[[], Any], write: Callable[[Any], Any]
    ) -> None:
        """Record something that is compared by value, and leads nowhere further."""
        self._locations.append(Location(name, read(), read, write, True, holder))

    def _watch_items(
        self, name: str, holder: Any, read: Callable[[], Any], write: Callable[[Any], Any]
    ) -> None:
        """Record something that `read` gives as a list or a dict, and go on to its items."""
        before = read()
        self._locations.append(Location(name, before, read, write, False, holder))
        items = before.items() if isinstance(before, dict) else enumerate(before)
        self._pending += [(name or f"`{key}`", value) for key, value in items]

    def _watch_name(self, name: str, read: Callable[[], Any], owner: Any, attribute: str) -> None:
        """Record one variable, which is `owner`'s key or attribute, and go on to its value."""
        self._watch_items(
            "", owner, lambda: {name: read()}, lambda old: _assign(owner, attribute, old[name])
        )

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._visit_tensor(name, value)
        elif isinstance(value, np.ndarray):
            self._watch_value(name, value, value.copy, partial(np.copyto, value))
        elif isinstance(value, GENERATORS):
            write = partial(_set_generator_state, value)
            self._watch_value(name, value, partial(_generator_state, value), write)
        elif isinstance(value, dict | list | set | deque | bytearray):
            self._visit_attributes(value)
            shallow_copy = dict if isinstance(value, dict) else list
            self._watch_items(name, value, partial(shallow_copy, value), partial(_refill, value))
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
            self._visit_class(value)
        elif _is_opaque(value):
            self.opaque.append(name)
        elif not isinstance(value, ModuleType | logging.Logger):
            self._visit_attributes(value)

    def _visit_tensor(self, name: str, tensor: Tensor) -> None:
        memory = tensor.data  # an assignment to `.data` gives a tensor other memory

        def write(before: Tensor) -> None:
            tensor.data = memory.copy_(before)

        def read_gradient() -> Tensor | None:
            return copy.deepcopy(tensor.grad)

        def write_gradient(before: Tensor | None) -> None:
            tensor.grad = before

        self._watch_value(name, tensor, lambda: tensor.detach().clone(), write)
        if tensor.is_leaf and tensor.requires_grad:
            self._watch_value(f"{GRADIENT_OF}{name}", tensor, read_gradient, write_gradient)

    def _visit_class(self, kind: type) -> None:
        for base in filter(is_users_class, kind.__mro__):
            for key in vars(base):
                if key == "__call__" or not key.startswith("__"):
                    self._watch_name(key, partial(vars(base).get, key, ABSENT), base, key)

    def _visit_function(self, function: FunctionType) -> None:
        for name, cell in closure_of(function).items():
            self._watch_name(name, partial(content_of, cell), cell, "cell_contents")
        self._pending.append(("a default", (function.__defaults__, function.__kwdefaults__)))
        if not is_users(function.__globals__, fileless=True):
            return
        self._visit_attributes(function)
        code = function.__code__
        for name in bytecode.operands(code, *bytecode.READS, *bytecode.WRITES):
            self._watch_global(function.__globals__, name)
            module = function.__globals__.get(name)
            if isinstance(module, ModuleType) and is_users(module):
                for attribute in bytecode.names(code):  # any of them may be `module.attribute`
                    self._watch_global(vars(module), attribute)
        for name in bytecode.only_added_to(code):
            self._uses[id(outer_value(function, name))] -= 1

    def _watch_global(self, namespace: dict[str, Any], name: str) -> None:
        self._watch_name(name, partial(namespace.get, name, ABSENT), namespace, name)

    def _visit_attributes(self, value: Any) -> None:
        attributes = getattr(value, "__dict__", None)
        self._pending.append(("a class", type(value)))
        is_fedkins = type(value).__module__.partition(".")[0] in OUR_PACKAGES
        if is_fedkins and not isinstance(value, nn.Module):
            # The private attributes of fedkin's own objects lead to the whole federation.
            if attributes is not None:
                write = partial(_restore_public, attributes)
                self._watch_items("", attributes, partial(_public, attributes), write)
            return
        if isinstance(attributes, dict) and attributes is not value:
            self._watch_items("", attributes, attributes.copy, partial(_refill, attributes))
        for kind in type(value).__mro__:
            if "__slots__" not in vars(kind):
                continue
            for key, member in vars(kind).items():
                if isinstance(member, MemberDescriptorType):
                    self._watch_name(key, partial(_slot_value, member, value), value, key)
