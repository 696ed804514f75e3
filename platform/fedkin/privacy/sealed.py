"""What a method may pass on but not look into, since that would void the stated ε."""

from collections.abc import Callable
from typing import Any, NoReturn

from fedkin.core.conditions import ConditionRefused
from fedkin.core.rows import Rows
from fedkin.engine.requests import Trained

ROW, CLIENT = "privacy.unit=row", "privacy.unit=client"
LOOKS = (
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


def refuse(condition: str, why: str) -> Callable[..., NoReturn]:
    def refusing(*_: Any) -> NoReturn:
        raise ConditionRefused(condition, why)

    return refusing


def unreadable(kind: type, why: str) -> type:
    """A container that is true, and shows nothing."""
    return type(
        kind.__name__,
        (kind,),
        dict.fromkeys(LOOKS, refuse(CLIENT, why)) | {"__bool__": lambda _: True},
    )


Cohort = unreadable(list, "its server looks at who was drawn, which must stay secret")
_reads_rows = refuse(ROW, "its clients use their rows other than by plain training on all of them")


class SealedRows(Rows):
    """A client's rows, of which only the number is known. `Client.train` alone opens them."""

    def __init__(self, rows: Rows) -> None:
        object.__setattr__(self, "inside", rows)

    inside: Rows
    index = targets = property(_reads_rows)

    def __len__(self) -> int:
        return len(self.inside)


class ForLog:
    """A score that `Federation.log` alone opens."""

    def __init__(self, inside: float | None) -> None:
        self.inside = inside

    __bool__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = refuse(
        "privacy", "it trains by scores, which have no noise"
    )


class SealedTrained(Trained):
    def __init__(self, trained: Trained) -> None:
        object.__setattr__(self, "carry", trained.carry)

    terms = property(refuse(ROW, "its clients use their training loss, which has no noise"))
