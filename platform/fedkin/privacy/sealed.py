"""Objects that a method may pass on but not look into, since that would void the stated ε.

Any look raises `ConditionRefused`, so a dry run finds it before training.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

from fedkin.core.conditions import ConditionRefused
from fedkin.core.rows import Rows
from fedkin.engine.requests import Trained

ROW = "privacy.unit=row"
CLIENT = "privacy.unit=client"
TRAINS_BY_SCORES = "it trains by scores, which have no noise"

_READING_METHODS = (
    "__iter__",
    "__len__",
    "__getitem__",
    "__contains__",
    "keys",
    "values",
    "items",
    "get",
    "__array__",
)


def _refusal(condition: str, why: str) -> Callable[..., NoReturn]:
    """Return a method that refuses whenever it is called."""

    def refuse(*_: Any) -> NoReturn:
        raise ConditionRefused(condition, why)

    return refuse


@cache
def _unreadable(container: type, why: str) -> type:
    """Return a subclass of a container whose instances are true, and show nothing else."""
    methods: dict[str, Any] = dict.fromkeys(_READING_METHODS, _refusal(CLIENT, why))
    methods["__bool__"] = lambda _: True
    return type(container.__name__, (container,), methods)


SealedCohort = _unreadable(list, "its server looks at who was drawn, which must stay secret")
"""Stands for the clients of a round. `Federation.call` alone opens it."""


def without_senders(replies: Any) -> Any:
    """Return a copy of `Replies` that has their means, and does not show who has replied."""
    why = "its server looks at who has replied"
    kind: type = type(replies)
    sealed: Any = dict.__new__(_unreadable(kind, why))
    vars(sealed).update(vars(replies), sizes=_unreadable(dict, why)())
    return sealed


class SealedRows(Rows):
    """A client's rows, of which only the number is known. `Client.train` alone opens them."""

    inside: Rows

    def __init__(self, rows: Rows) -> None:
        object.__setattr__(self, "inside", rows)

    def __len__(self) -> int:
        return len(self.inside)

    index = targets = property(
        _refusal(ROW, "its clients use their rows other than by plain training on all of them")
    )


class SealedTrained(Trained):
    """The result of DP-SGD, whose weights have noise and may be read, while its loss has none."""

    def __init__(self, trained: Trained) -> None:
        object.__setattr__(self, "carry", trained.carry)

    terms = property(_refusal(ROW, "its clients use their training loss, which has no noise"))


class SealedScore:
    """A score that `Federation.log` alone opens."""

    def __init__(self, inside: float | None) -> None:
        self.inside = inside

    __bool__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _refusal("privacy", TRAINS_BY_SCORES)
