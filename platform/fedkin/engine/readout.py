"""A readout is a method's own rule from features to logits. Scoring and exports both run it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fedkin.core.weights import Weights
from fedkin.engine.context import Context, NetworkOps
from fedkin.inspection.head_split import View

Readout = Callable[[Tensor, Any], Tensor]
"""A function from features [rows, width] and `ops` to logits [rows, classes]."""

NetworkBuilder = Callable[[int, Weights, View], Callable[[Tensor], Tensor]]
"""Given a network's index, its weights and a view, it returns the function to apply."""


class ReadoutOps(NetworkOps):
    """The `Ops` of a readout. Its only part is the predictor's model."""

    parts = range(1)

    def __init__(self, weights: Weights, context: Context, build: NetworkBuilder) -> None:
        self._context = context
        self._networks = [weights, *context.leaves]
        self._build = build

    def _apply(self, index: int, view: View, x: Tensor) -> Tensor:
        network = self._build(index, self._networks[index], view)
        return network(x)
