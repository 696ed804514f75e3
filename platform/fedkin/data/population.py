"""Who holds which rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedkin.core.rows import Inputs, Rows, turn

Part = Literal["train", "validation", "test"]
EVERYONE = -1
"""The id of a trainer that holds every client's training rows. It is no client, so its traffic is not counted."""


@dataclass(frozen=True, eq=False)
class Shares:
    """Each client's row numbers, end to end."""

    index: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[np.ndarray]) -> Shares:
        return cls(np.concatenate(parts).astype(np.int64), np.cumsum([0, *map(len, parts)]))

    def __getitem__(self, client: int) -> np.ndarray:
        return self.index[self.bounds[client] : self.bounds[client + 1]]

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)


@dataclass(frozen=True, eq=False)
class Change:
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
    shares: dict[Part, Shares]
    pool: np.ndarray
    common_test: np.ndarray
    """The source's own test set."""
    newcomers: list[int]
    groups: np.ndarray | None = None
    """Each client's planted group."""
    change: Change | None = None
    measured: np.ndarray | None = None
    """The labels as the data gave them, unless they are classes."""

    @cached_property
    def members(self) -> list[int]:
        """The clients that take part in training."""
        return np.setdiff1d(np.arange(len(self.names)), self.newcomers).tolist()

    def index(self, client: int, part: Part) -> np.ndarray:
        shares = self.shares[part]
        return np.concatenate([shares[i] for i in self.members]) if client == EVERYONE else shares[client]

    def rows(self, client: int, part: Part) -> Rows:
        return self.labelled(self.index(client, part))

    def labelled(self, index: np.ndarray) -> Rows:
        targets = self.truth(index) if self.measured is None else self.labels.numpy()[index]
        return Rows(index, torch.from_numpy(targets))

    def truth(self, index: np.ndarray) -> np.ndarray:
        """What predictions are measured against."""
        return self.labels.numpy()[index].astype(np.int64) if self.measured is None else self.measured[index]

    def common(self) -> np.ndarray:
        """The rows on which a shared model is scored."""
        return self.common_test if len(self.common_test) else self.index(EVERYONE, "test")

    def at(self, round: int) -> Population:
        return self._changed if self.change and round >= self.change.at else self

    @cached_property
    def _changed(self) -> Population:
        assert self.change
        chosen = self.change.clients
        if self.change.kind == "swap":
            source = np.arange(len(self.names))
            source[chosen] = np.roll(chosen, 1)
            shares = {part: Shares.of([old[i] for i in source.tolist()]) for part, old in self.shares.items()}
            return replace(
                self, shares=shares, groups=None if self.groups is None else self.groups[source], change=None
            )
        rows = np.concatenate([shares[i] for shares in self.shares.values() for i in chosen])
        labels, inputs = self.labels.clone(), self.inputs
        if self.change.kind == "relabel":
            labels[rows] = ((labels[rows].long() + 1) % self.classes).to(labels.dtype)
        else:
            turns = torch.zeros(len(labels), dtype=torch.int8) if inputs.turns is None else inputs.turns.clone()
            turns[rows] = (turns[rows] + 1) % 4
            inputs = replace(inputs, turns=turns)
            if labels.dim() == 3:
                labels[rows] = turn(labels[rows], torch.ones(len(rows)))
        return replace(self, inputs=inputs, labels=labels, change=None)
