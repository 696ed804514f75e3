"""The client's side of compression: its updates become changes, which are encoded."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.aggregation import compression
from fedkin.aggregation.origins import UpdateOrigins, tensor_sizes
from fedkin.core import trees
from fedkin.core.conditions import Compress
from fedkin.core.weights import Weights

UNSENT = "fedkin.unsent"
"""The key in a client's stored state of what top-k has held back. The method never sees it."""


@dataclass
class Uplink:
    """Compresses all that one client uploads in one call.

    Attributes:
        settings: The config's `compress` section.
        origins: Finds the start of each update, since it is the change that is compressed.
        random: The stream for random rounding.
        unsent: What earlier compression has held back, which is updated in place. It is None
            without error feedback.
    """

    settings: Compress
    origins: UpdateOrigins
    random: np.random.Generator
    unsent: dict[str, Tensor] | None
    _arrived: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Each tensor that has gone up and what arrived of it, by its id. A tensor goes only once."""

    def transmit(self, tree: Any, to: Hashable) -> tuple[Any, int]:
        """Return what the server receives of `tree`, and the bytes that compression has saved.

        Only the parameters of `Weights` are compressed. All else goes as it is.
        """
        savings: list[int] = []

        def transmit_weights(sent: Weights) -> Weights:
            parameters = sent.parameters().items()
            new = sent.only(key for key, value in parameters if id(value) not in self._arrived)
            size = self._encode(new, to, position=len(savings))
            savings.append(trees.nbytes(new) - size)
            return sent.map(self._as_arrived)

        arrived = trees.map_tensors(lambda tensor: tensor, tree, transmit_weights)
        return arrived, sum(savings)

    def _as_arrived(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._arrived:
            return tensor
        return self._arrived[id(tensor)][1]

    def _encode(self, sent: Weights, to: Hashable, position: int) -> int:
        """Compress the change that `sent` holds, note what arrives, and return its bytes."""
        sizes = tensor_sizes(sent)
        if not sum(sizes):
            return 0
        start = self.origins.start_of(sent, to)
        # A model that was not trained from its start in this call still differs from that start by
        # all that was held back, so feeding that back would count it twice.
        unsent = self.unsent if self.unsent is not None and start.is_fresh else {}
        names = {key: f"{to} {position} {sent.layout.model} {key}" for key in sent}
        residual = Weights(
            {
                key: unsent[name] if name in unsent else torch.zeros_like(sent[key])
                for key, name in names.items()
            }
        )

        change = sent.vector() - start.vector + residual.vector()
        arrived, size = compression.transmit(self.settings, change, sizes, self.random)

        for key, value in residual.with_vector(change - arrived).items():
            unsent[names[key]] = value
        for key, value in sent.with_vector(start.vector + arrived).items():
            self._arrived[id(sent[key])] = (sent[key], value)
        return size
