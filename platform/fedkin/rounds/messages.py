"""What crosses between the server and the hosts of the clients."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from fedkin.core import trees
from fedkin.core.weights import Weights
from fedkin.engine.stacked.results import SlotSum
from fedkin.user_code import opened_files
from fedkin.user_code.opened_files import Digests

Own = TypeVar("Own")
ENTRIES = "the share who sent each entry of"
OWN_PASSES = "own_passes"
"""The name under which a client notes how often it has trained through its own rows."""
Arguments = Mapping[int, tuple[Any, ...]]
"""The clients of one call, each with its own arguments."""


class Each(dict[int, Any]):
    """An argument of which each client gets its own: `Each({client: value})`."""


def received(args: Iterable[Any], client: int) -> list[Any]:
    """A call's arguments as this client gets them."""
    return [arg[client] if isinstance(arg, Each) else arg for arg in args]


class Order(Generic[Own]):
    """What all hosts of one call are told. Each is also given something of its own."""


class CallOptions(NamedTuple):
    """What a run's conditions ask of one order."""

    serial: int = 0
    """The call's number in the run."""
    gather: bool = False
    """Whether the server needs each upload by itself."""
    void: bool = False
    """Whether the clients' state stays as it was."""
    on_training: bool = False
    """Whether predictors are marked on training rows, in place of test rows."""


class ClientWork(NamedTuple):
    """One client's counts."""

    down: int = 0
    up: int = 0
    rows: int = 0
    """Its own that it trained on, once for each epoch."""
    other_rows: int = 0
    private_steps: int = 0
    compressed: int = 0
    loss: float = 0.0

    def plus(self, later: ClientWork) -> ClientWork:
        return ClientWork._make(
            [*(a + b for a, b in zip(self[:-1], later)), later.loss or self.loss]
        )


@dataclass(frozen=True)
class FunctionOrder(Order[Arguments]):
    """A function for clients to run. Where `each` names a position, every client brings its own argument."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    each: tuple[int, ...]
    round: int
    evaluating: bool
    final: bool
    """Whether training is over, so that the predictors scored now are the run's."""
    variant: int | None = None
    """Which of the method's variants is being evaluated."""
    terms: CallOptions = CallOptions()
    occasion: str = ""
    """What tells this call from the round's others. It keys the clients' global random numbers."""


class CallOrder(FunctionOrder):
    """Bring back what it returns and sends, and keep the clients' state."""


class ScoreOrder(FunctionOrder):
    """Mark the predictors that it gives."""


class LayerStudyOrder(FunctionOrder):
    """Measure the layers of the predictors that it gives."""


@dataclass(frozen=True)
class SharedModelOrder(Order[np.ndarray]):
    """Give a shared model's predictions on some of the common test rows."""

    round: int
    weights: Weights


class SaveStateOrder(Order[list[int]]):
    """Give one pack with the state of the first so many of some clients, and their ids."""


@dataclass(frozen=True)
class LoadStateOrder(Order[list[int]]):
    """Take some clients' state from a pack."""

    pack: bytes


class DigestOrder(Order[list[int]]):
    """Give a hash of each client's state."""


class PredictorsOrder(Order[None]):
    """Give one pack of final predictors and their clients' ids, while any is left."""


def _compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@dataclass
class HostReply:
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
    work: dict[int, ClientWork] = field(default_factory=dict)
    """Only under conditions."""
    starts: dict[tuple[int, Hashable], int | None] = field(default_factory=dict)
    """Likewise, for a client's upload to a mean: the place of its start among what the client received."""
    dropped: int = 0
    """The clients whose update was not finite, where that does not end the run."""
    opened_files: Digests = field(default_factory=dict)
    """The files that users' code has read."""

    def add(self, client: int, to: Hashable, weights: Weights, share: float) -> None:
        if self.exact:
            copied = trees.map_tensors(
                _compact_copy, weights
            )  # its client may go on writing to what it has sent
            self.uploads.append((client, to, copied, share))
        else:
            self.sums.setdefault(to, SlotSum(weights.layout)).add(weights, share)

    def merge(self, other: HostReply) -> HostReply:
        """Take `other` in, and return self."""
        self.values |= other.values
        for key, total in other.sums.items():
            self.sums.setdefault(key, SlotSum(total.layout)).merge(total)
        for name, values in other.notes.items():
            self.notes.setdefault(name, {}).update(values)
        self.uploads += other.uploads
        self.bytes_up += other.bytes_up
        self.work |= other.work
        self.starts |= other.starts
        self.dropped += other.dropped
        self.stateful += other.stateful
        self.engines |= other.engines
        self.notices += other.notices
        opened_files.merge(self.opened_files, other.opened_files)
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

    def ask(self, order: Order[Own], own: Mapping[int, Own]) -> HostReply:
        """Have each host in `own` serve the order with what is its own, and merge the answers in that order."""
