"""Refuses a method that keeps state on `self`, in a global or in a closure.

Such state is shared by the clients of one process and by later runs, is missing on another actor,
and is lost in a resume. Each of those would give other numbers under one id. Lists and dicts that
the code only fills are left alone, and so is a tensor that it computes once.
"""

import argparse
import operator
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
from fedkin.user_code.code_origin import is_users, is_users_class
from fedkin.user_code.snapshot import (
    ABSENT,
    GRADIENT_OF,
    SHARED_GENERATORS,
    Location,
    Snapshot,
    outer_value,
)

HOLDERS = (nn.Module, torch.optim.Optimizer, SimpleNamespace, argparse.Namespace)
"""The installed classes whose objects are looked into. Others, such as a logger, may change."""


@contextmanager
def no_outside_state(
    method: object, function: object, clients: Collection[int], who: str
) -> Iterator[None]:
    """Check that a method's code keeps no outside state within a block, and undo any that it kept.

    Args:
        method: The method.
        function: The function of the method's that runs in the block.
        clients: The ids of the clients that it runs for.
        who: The subject of the error's sentence.

    Raises:
        RunError: The code kept such state.
    """
    snapshot = _MethodSnapshot(method, function, clients)
    try:
        yield
    finally:
        name = snapshot.undo_kept_state()
    if name is not None:
        raise RunError(
            f"{who} changed {name}, which lies on `self`, in a global or in a closure. Other"
            " clients and runs would see that, and other actors and a resumed run would not. Keep"
            " state in `client.state` or in what `round` returns, pass values as arguments of"
            " `fed.call`, and draw from `client.rng` or `fed.rng`."
        )


def _holds_weights(value: Any) -> bool:
    return any(True for _ in trees.weights_in(value))


def _holds_tensors(value: Any) -> bool:
    return _holds_weights(value) or any(
        isinstance(leaf, Tensor | np.ndarray) for leaf in trees.leaves(value)
    )


class _MethodSnapshot(Snapshot):
    """What a method's code reaches beside its arguments, as it was before the code ran."""

    def __init__(self, method: object, function: object, clients: Collection[int]) -> None:
        self._methods = [method, getattr(function, "__self__", method)]
        self._clients = clients
        # The code reads some outer variables, and only records something in the others.
        self._read_names: set[str] = set()
        self._read_ids: set[int] = set()
        self._recorded_in_ids: set[int] = set()
        self._lent: list[tuple[str, LentWeights, list[Tensor]]] = []
        super().__init__(
            [method, function], skip=[*SHARED_GENERATORS.values(), torch.default_generator]
        )

    def undo_kept_state(self) -> str | None:
        """Put back whatever the code has kept state in, and return the name of one such thing."""
        for name, weights, before in self._lent:
            if any(old is not new for old, new in zip(before, weights.settled().values())):
                return name
        offences = [
            (location, name) for location in self._locations for name in self._kept_at(location)
        ]
        for location, _ in offences:
            location.write(location.before)
        return next((name for _, name in offences), None)

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, LentWeights):
            self._lent.append((name, value, list(value.settled().values())))
        elif isinstance(value, Weights):
            self._pending += [(name, tensor) for tensor in value.values()]
        else:
            super()._visit(name, value)

    def _visit_attributes(self, value: Any) -> None:
        is_method = any(value is method for method in self._methods)
        if is_users_class(type(value)) or is_method or isinstance(value, HOLDERS):
            super()._visit_attributes(value)

    def _visit_function(self, function: FunctionType) -> None:
        if not is_users(function.__globals__, fileless=True):
            return
        super()._visit_function(function)
        read_names = bytecode.looked_at(function.__code__)
        self._read_names |= read_names
        for name in bytecode.operands(function.__code__, *bytecode.OUTER_READS):
            ids = self._read_ids if name in read_names else self._recorded_in_ids
            ids.add(id(outer_value(function, name)))

    def _kept_at(self, location: Location) -> list[str]:
        """Return the names of those changes at a location that count as state."""
        if not self._changes_at(location) or location.name.startswith(GRADIENT_OF):
            return []
        if location.by_value:
            return [location.name]
        is_never_read = id(location.holder) in self._recorded_in_ids - self._read_ids
        if is_never_read or self.is_log(location.holder):
            return []
        now = location.read()
        if isinstance(now, list):
            return [location.name] if self._list_is_state(location, now) else []
        return [
            location.name or f"`{key}`"
            for key, value in now.items()
            if self._entry_is_state(location, key, value)
        ]

    def _list_is_state(self, location: Location, now: list[Any]) -> bool:
        """A list may grow by anything but weights, unless the code reads it back by its name."""
        if not isinstance(location.holder, list | deque):
            return False
        if id(location.holder) in self._read_ids:
            return True
        before = location.before
        has_only_grown = len(now) >= len(before) and all(map(operator.is_, before, now))
        return not has_only_grown or _holds_weights(now[len(before) :])

    def _entry_is_state(self, location: Location, key: Any, value: Any) -> bool:
        """An entry may be filled once, unless it holds weights or belongs to one client."""
        holder = location.holder
        before = location.before.get(key, ABSENT)
        is_global = isinstance(holder, dict) and "__name__" in holder
        is_variable = is_global or isinstance(holder, CellType)
        if value is before or (is_variable and key not in self._read_names):
            return False
        if _holds_weights(value):
            return True
        was_filled = before is not ABSENT and before is not None
        is_a_clients = isinstance(key, int) and key in self._clients
        if not was_filled and not is_a_clients:
            return False
        if isinstance(value, bool):
            # Except on the method itself, a flag is mostly a module's mode or "was said once".
            return any(holder is getattr(method, "__dict__", None) for method in self._methods)
        if isinstance(value, Number):
            return not isinstance(before, Number) or value != before
        return _holds_tensors(value)
