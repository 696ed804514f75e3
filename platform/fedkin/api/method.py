"""What fedkin asks of a method."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Protocol

from fedkin.api.federation import Federation
from fedkin.tasks import TASKS
from fedkin.tasks.scores import Scores


class Method(Protocol):
    """A frozen dataclass whose fields are its hyperparameters. It never changes a state that it is given.

    It may also define `admit(fed, state) -> state`, which takes the place of `round` for newcomers;
    `refuses(task)`, which says why it cannot serve a task with these options; and any `Traits` as class attributes.
    """

    def start(self, fed: Federation) -> Any: ...

    def round(self, fed: Federation, state: Any) -> Any: ...

    def evaluate(self, fed: Federation, state: Any) -> Scores: ...


@dataclass(frozen=True)
class Traits:
    paper: str = ""
    mixed_models: bool = False
    """Whether clients may have different architectures."""
    min_pool: int | None = None
    """The fewest public rows that it can work with; None if it uses no pool."""
    min_layers: int = 1
    tasks: tuple[str, ...] = tuple(TASKS)
    trains_on_server: bool = False
    """Whether it calls `Federation.run`, for which the server is placed beside the clients and may get a GPU."""
    stages: tuple[str, str] | None = None
    """Names for `start` and for the rounds, which make `start` a cached stage of its own."""
    after_start: tuple[str, ...] = ()
    """The fields on which `start` does not depend."""


def traits_of(method: object) -> Traits:
    names = (field.name for field in dataclasses.fields(Traits))
    return Traits(**{name: getattr(method, name) for name in names if hasattr(method, name)})
