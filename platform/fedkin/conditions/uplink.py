"""The client's side of compression."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fedkin.conditions import changes, compression
from fedkin.conditions.settings import Compress
from fedkin.core import trees
from fedkin.core.weights import Weights

UNSENT = "fedkin.unsent"
"""The key in a client's stored state, which its method never sees, of what top-k has held back."""


@dataclass
class Uplink:
    """For one client in one call."""

    settings: Compress
    received: Any
    initial: Weights
    random: np.random.Generator
    unsent: dict[str, Tensor] | None
    """None without error feedback."""

    def across(self, tree: Any, to: Hashable) -> tuple[Any, int]:
        """What the server gets of it, and the bytes saved. All but the parameters of `Weights` goes as it is."""
        saved: list[int] = []

        def one(sent: Weights) -> Weights:
            arrived, size = self._across(sent, f"{to} {len(saved)}")
            saved.append(trees.nbytes(sent.parameters()) - size)
            return arrived

        return trees.map_tensors(lambda tensor: tensor, tree, one), sum(saved)

    def _across(self, sent: Weights, to: str) -> tuple[Weights, int]:
        if not sum(sizes := changes.sizes_of(sent)):
            return sent, 0
        among = changes.starts(sent, self.received, self.initial)
        start, key = changes.base(sent, among, changes.nearest(sent, among)), f"{to}: {sent.layout.model} {sizes}"
        change = sent.vector() - start + (self.unsent or {}).get(key, 0.0)
        arrived, size = compression.across(self.settings, change, sizes, self.random)
        if self.unsent is not None:
            self.unsent[key] = change - arrived
        return sent.with_vector(start + arrived), size
