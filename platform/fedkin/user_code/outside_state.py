"""Refuses a method that keeps state on `self`, in a global or in a closure.

Such state is shared by the clients of one process and by later runs, is missing on another actor, and is lost in a
resume. Each of those would give other numbers under one id. Lists and dicts that the code only fills are left alone,
and so is a tensor that it computes once.
"""

import argparse
import operator
import sys
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Number
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedkin.core import trees
from fedkin.core.errors import RunError
from fedkin.core.lending import LentWeights
from fedkin.core.weights import Weights
from fedkin.user_code import bytecode
from fedkin.user_code.code_origin import is_users
from fedkin.user_code.snapshot import ABSENT, SHARED_GENERATORS, Location, Snapshot, content_of

HOLDERS = (nn.Module, torch.optim.Optimizer, SimpleNamespace, argparse.Namespace)
"""The installed classes whose objects are looked into. Others, such as a logger's or a progress bar's, may change."""


def _holds_weights(value: Any) -> bool:
    return any(True for _ in trees.weights_in(value))


def _holds_tensors(value: Any) -> bool:
    return _holds_weights(value) or any(
        isinstance(leaf, Tensor | np.ndarray) for leaf in trees.leaves(value)
    )


class _Reach(Snapshot):
    """What a method's code reaches beside its arguments, as it was before the code ran."""

    def __init__(self, method: object, function: object, clients: Collection[int]) -> None:
        self._methods = [method, getattr(function, "__self__", method)]
        self._clients = clients
        self._read: set[int] = set()
        self._unread: set[int] = set()
        self._read_names: set[str] = set()
        self._lent: list[tuple[str, LentWeights, list[Tensor]]] = []
        super().__init__(
            [method, function], skip=[*SHARED_GENERATORS.values(), torch.default_generator]
        )

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, LentWeights):
            self._lent.append((name, value, list(value.settled().values())))
        elif isinstance(value, Weights):
            self._pending += [(name, tensor) for tensor in value.values()]
        else:
            super()._visit(name, value)

    def _visit_attributes(self, value: Any) -> None:
        is_users_object = is_users(sys.modules.get(type(value).__module__), fileless=True)
        is_method = any(value is method for method in self._methods)
        if is_users_object or is_method or isinstance(value, HOLDERS):
            super()._visit_attributes(value)

    def _visit_function(self, function: FunctionType) -> None:
        if not is_users(function.__globals__, fileless=True):
            return
        super()._visit_function(function)
        code = function.__code__
        cells: dict[str, CellType] = dict(zip(code.co_freevars, function.__closure__ or ()))
        read = bytecode.looked_at(code)
        self._read_names |= read
        for name in bytecode.operands(code, *bytecode.READS, "LOAD_DEREF"):
            value = content_of(cells[name]) if name in cells else function.__globals__.get(name)
            (self._read if name in read else self._unread).add(id(value))

    def kept(self) -> str | None:
        """Return the name of something in which the code has kept state, and put that back as it was."""
        for name, weights, before in self._lent:
            if any(old is not new for old, new in zip(before, weights.settled().values())):
                return name
        offences = [(place, name) for place in self._places for name in self._kept_at(place)]
        for place, _ in offences:
            place.write(place.before)
        return offences[0][1] if offences else None

    def _kept_at(self, place: Location) -> list[str]:
        changes = self._changes_at(place)
        if not changes or place.name.startswith("the gradient of"):
            return []
        if place.by_value:
            return [place.name]
        if id(place.holder) in self._unread - self._read or self.is_log(place.holder):
            return []
        now = place.read()
        if isinstance(now, list):
            return [place.name] if self._list_keeps(place, now) else []
        return [place.name or f"`{key}`" for key in now if self._entry_keeps(place, key, now[key])]

    def _list_keeps(self, place: Location, now: list[Any]) -> bool:
        """A list may grow by anything but weights, unless the code reads it back by its name."""
        if not isinstance(place.holder, list | deque):
            return False
        if id(place.holder) in self._read:
            return True
        has_only_grown = len(now) >= len(place.before) and all(map(operator.is_, place.before, now))
        return not has_only_grown or _holds_weights(now[len(place.before) :])

    def _entry_keeps(self, place: Location, key: Any, value: Any) -> bool:
        """An entry may be filled once, unless it holds weights or belongs to one client."""
        before = place.before.get(key, ABSENT)
        is_global = isinstance(place.holder, dict) and "__name__" in place.holder
        is_variable = is_global or isinstance(place.holder, CellType)
        if value is before or (is_variable and key not in self._read_names):
            return False
        if _holds_weights(value):
            return True
        was_filled = before is not ABSENT and before is not None
        if not was_filled and not (isinstance(key, int) and key in self._clients):
            return False
        if isinstance(
            value, bool
        ):  # elsewhere, a flag is mostly a module's mode or "has been said once"
            return any(
                place.holder is getattr(method, "__dict__", None) for method in self._methods
            )
        if isinstance(value, Number):
            return not isinstance(before, Number) or value != before
        return _holds_tensors(value)


@contextmanager
def no_outside_state(
    method: object, function: object, clients: Collection[int], who: str
) -> Iterator[None]:
    """Raise `RunError` if, within the block, `method` or a `function` of some `clients` keeps state outside."""
    reach = _Reach(method, function, clients)
    try:
        yield
    finally:
        name = reach.kept()
    if name is not None:
        raise RunError(
            f"{who} changed {name}, which lies on `self`, in a global or in a closure. Other clients and runs would see"
            " that, and other actors and a resumed run would not. Keep state in `client.state` or in what `round`"
            " returns, pass values as arguments of `fed.call`, and draw from `client.rng` or `fed.rng`."
        )
