"""Who holds which rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedkin.core.rows import Inputs, Rows, turn

Part = Literal["train", "validation", "test"]
EVERYONE = -1
"""The id of a trainer that holds every client's training rows. It is no client, so its traffic is not counted."""


@dataclass(frozen=True, eq=False)
class ClientRows:
    """Each client's row numbers, end to end."""

    index: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[np.ndarray]) -> ClientRows:
        return cls(np.concatenate(parts).astype(np.int64), np.cumsum([0, *map(len, parts)]))

    @classmethod
    def sized(cls, index: np.ndarray, sizes: np.ndarray) -> ClientRows:
        return cls(index, np.concatenate([[0], np.cumsum(sizes)]))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.index[start:end] for start, end in itertools.pairwise(self.bounds.tolist()))

    def __getitem__(self, client: int) -> np.ndarray:
        return self.index[self.bounds[client] : self.bounds[client + 1]]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """For each row, its client's value."""
        return np.repeat(values, self.sizes)

    def owners(self) -> np.ndarray:
        return self.spread(np.arange(len(self), dtype=np.int32))

    def count(self, chosen: np.ndarray) -> np.ndarray:
        """Each client's rows among those that a mask chooses."""
        return np.diff(np.flatnonzero(chosen).searchsorted(self.bounds))

    def where(self, chosen: np.ndarray) -> ClientRows:
        return self if chosen.all() else ClientRows.sized(self.index[chosen], self.count(chosen))

    def sorted_by(self, keys: np.ndarray) -> ClientRows:
        """Each client's rows, stably."""
        return ClientRows(self.index[np.lexsort((keys, self.owners()))], self.bounds)

    def blocks(self, clients: int) -> Iterator[ClientRows]:
        """Views of so many clients at a time."""
        for start in range(0, len(self), clients):
            bounds = self.bounds[start : start + clients + 1]
            yield ClientRows(self.index[bounds[0] : bounds[-1]], bounds - bounds[0])

    @classmethod
    def joined(cls, blocks: Sequence[ClientRows]) -> ClientRows:
        return cls.sized(
            np.concatenate([x.index for x in blocks]), np.concatenate([x.sizes for x in blocks])
        )

    def of_clients(self, clients: Sequence[int] | np.ndarray) -> ClientRows:
        sizes = self.sizes[clients]
        moves = np.repeat(self.bounds[clients] - sizes.cumsum() + sizes, sizes)
        return ClientRows.sized(self.index[moves + np.arange(len(moves))], sizes)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)


@dataclass(frozen=True, eq=False)
class DriftEvent:
    """Concept drift: what happens to the rows of `clients` from the start of round `at`."""

    kind: Literal["rotate", "relabel", "swap"]
    at: int
    clients: np.ndarray


@dataclass(frozen=True, eq=False)
class Population:
    inputs: Inputs
    labels: Tensor
    """As training sees them. The pool's are blanked, so that no method can depend on them."""
    classes: int
    names: list[str]
    shares: dict[Part, ClientRows]
    pool: np.ndarray
    common_test: np.ndarray
    """The source's own test set."""
    newcomers: list[int]
    groups: np.ndarray | None = None
    """Each client's planted group."""
    change: DriftEvent | None = None
    measured: np.ndarray | None = None
    """The labels as the data gave them, unless they are classes."""
    sample: list[int] | None = None
    """The members that are scored, unless that is all."""
    faulty: frozenset[int] = frozenset()
    recalled: Mapping[str, Any] = field(default_factory=dict)
    """By the names of models that have a frozen front, what it gives for the rows."""

    @cached_property
    def members(self) -> list[int]:
        """The clients that take part in training."""
        return np.delete(np.arange(len(self.names)), self.newcomers).tolist()

    @property
    def scored(self) -> list[int]:
        return self.members if self.sample is None else self.sample

    @property
    def reported(self) -> list[int]:
        """The clients that have a row in a run's table, in its order."""
        return sorted([*self.scored, *self.newcomers])

    def index(self, client: int, part: Part) -> np.ndarray:
        shares = self.shares[part]
        if client != EVERYONE:
            return shares[client]
        return shares.of_clients(self.members).index if self.newcomers else shares.index

    def rows(self, client: int, part: Part) -> Rows:
        return self.labelled(self.index(client, part))

    def labelled(self, index: np.ndarray) -> Rows:
        targets = self.truth(index) if self.measured is None else self.labels.numpy()[index]
        return Rows(index, torch.from_numpy(targets))

    def truth(self, index: np.ndarray) -> np.ndarray:
        """What predictions are measured against."""
        return (
            self.labels.numpy()[index].astype(np.int64, copy=False)
            if self.measured is None
            else self.measured[index]
        )

    def common(self) -> np.ndarray:
        """The rows on which a shared model is scored."""
        return (
            self.common_test
            if len(self.common_test)
            else self.shares["test"].of_clients(self.scored).index
        )

    def at(self, round: int) -> Population:
        return self._changed if self.change and round >= self.change.at else self

    @cached_property
    def _changed(self) -> Population:
        assert self.change
        chosen = self.change.clients
        if self.change.kind == "swap":
            source = np.arange(len(self.names))
            source[chosen] = np.roll(chosen, 1)
            shares = {part: old.of_clients(source) for part, old in self.shares.items()}
            return replace(
                self,
                shares=shares,
                groups=None if self.groups is None else self.groups[source],
                change=None,
            )
        rows = np.concatenate([shares.of_clients(chosen).index for shares in self.shares.values()])
        labels, inputs = self.labels.clone(), self.inputs
        if self.change.kind == "relabel":
            labels[rows] = ((labels[rows].long() + 1) % self.classes).to(labels.dtype)
        else:
            turns = (
                torch.zeros(len(labels), dtype=torch.int8)
                if inputs.turns is None
                else inputs.turns.clone()
            )
            turns[rows] = (turns[rows] + 1) % 4
            inputs = replace(inputs, turns=turns)
            if inputs.are_masks(labels):
                labels[rows] = turn(labels[rows], torch.ones(len(rows)))
        return replace(self, inputs=inputs, labels=labels, change=None)
