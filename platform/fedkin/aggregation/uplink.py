"""The client's side of compression."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.aggregation import changes, compression
from fedkin.aggregation.changes import UploadOrigins
from fedkin.core import trees
from fedkin.core.conditions import Compress
from fedkin.core.weights import Weights

UNSENT = "fedkin.unsent"
"""The key in a client's stored state, which its method never sees, of what top-k has held back."""


@dataclass
class Uplink:
    """For one client in one call."""

    settings: Compress
    origins: UploadOrigins
    random: np.random.Generator
    unsent: dict[str, Tensor] | None
    """None without error feedback."""
    _arrived: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By its id, each tensor that has gone up and what became of it. It goes only once."""

    def across(self, tree: Any, to: Hashable) -> tuple[Any, int]:
        """What the server gets of it, and the bytes saved. All but the parameters of `Weights` goes as it is."""
        saved: list[int] = []

        def one(sent: Weights) -> Weights:
            new = sent.only(
                key for key, value in sent.parameters().items() if id(value) not in self._arrived
            )
            saved.append(trees.nbytes(new) - self._encode(new, to, len(saved)))
            return sent.map(lambda value: self._arrived.get(id(value), (value, value))[1])

        return trees.map_tensors(lambda tensor: tensor, tree, one), sum(saved)

    def _encode(self, sent: Weights, to: Hashable, place: int) -> int:
        if not sum(sizes := changes.sizes_of(sent)):
            return 0
        start, names = (
            self.origins.of(sent, to),
            {key: f"{to} {place} {sent.layout.model} {key}" for key in sent},
        )
        # A model that was trained on from elsewhere still differs from its start by all that was held back.
        unsent = self.unsent if self.unsent is not None and start.is_fresh else {}
        held = Weights(
            {
                key: unsent[name] if name in unsent else torch.zeros_like(sent[key])
                for key, name in names.items()
            }
        )
        change = sent.vector() - start.vector + held.vector()
        arrived, size = compression.across(self.settings, change, sizes, self.random)
        unsent |= {names[key]: value for key, value in held.with_vector(change - arrived).items()}
        self._arrived |= {
            id(sent[key]): (sent[key], x)
            for key, x in sent.with_vector(start.vector + arrived).items()
        }
        return size
