"""What crosses between the server and the hosts of the clients."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedkin import trees
from fedkin.engine.slots import SlotSum
from fedkin.weights import Weights


class Each(dict[int, Any]):
    """An argument of which each client gets its own: `Each({client: value})`."""


@dataclass(frozen=True)
class Order:
    """A function for clients to run. Where `each` names a position, every client brings its own argument."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    each: tuple[int, ...]
    round: int
    evaluating: bool = False
    final: bool = False
    """In scoring: these are the predictors that the run reports."""


@dataclass
class Answer:
    """One host's answer, or several merged."""

    exact: bool = False
    """Keep uploads apart, so that the server can add them in the order of ids."""
    values: dict[int, Any] = field(default_factory=dict)
    sums: dict[Hashable, SlotSum] = field(default_factory=dict)
    uploads: list[tuple[int, Hashable, Weights, float]] = field(default_factory=list)
    notes: dict[str, dict[int, float]] = field(default_factory=dict)
    bytes_up: int = 0
    stateful: list[int] = field(default_factory=list)
    engines: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)

    def add(self, client: int, to: Hashable, weights: Weights, share: float) -> None:
        if self.exact:
            self.uploads.append((client, to, trees.owned(weights), share))
        else:
            self.sums.setdefault(to, SlotSum(weights.layout)).add(weights, share)

    def merge(self, other: Answer) -> Answer:
        """Take `other` in, and return self."""
        self.values |= other.values
        for key, total in other.sums.items():
            self.sums.setdefault(key, SlotSum(total.layout)).merge(total)
        for name, values in other.notes.items():
            self.notes.setdefault(name, {}).update(values)
        self.uploads += other.uploads
        self.bytes_up += other.bytes_up
        self.stateful += other.stateful
        self.engines |= other.engines
        self.notices += other.notices
        return self

    def means(self) -> dict[Any, Weights]:
        self.exact = False
        for upload in sorted(self.uploads, key=lambda upload: upload[0]):
            self.add(*upload)
        self.uploads = []
        return {key: self.sums[key].mean() for key in sorted(self.sums, key=str)}


class Hosts(Protocol):
    """The server's way to its hosts: Ray actors, or objects in the same process."""

    def __len__(self) -> int: ...

    def ask(self, operation: str, common: Any, own: Mapping[int, Any]) -> Answer:
        """Call `Host.<operation>(common, own[host])` on each host in `own`, and merge the answers in that order."""
