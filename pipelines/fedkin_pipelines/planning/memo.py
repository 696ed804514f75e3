"""A cache for the things that the runs of one command share."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")


class Memo:
    """Computes each value once, and keeps it for as long as the command lasts."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value under `key`, and call `compute` for it if it is not there yet."""
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]
