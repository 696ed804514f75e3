"""A method's own rule from features to logits. Scoring and an export both run it here."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fedkin.core.weights import Weights
from fedkin.engine.context import Context, Passes
from fedkin.inspection.head_split import View

Readout = Callable[[Tensor, Any], Tensor]
Applied = Callable[[int, Weights, View], Callable[[Tensor], Tensor]]
"""For some weights and their place, the function of a view."""


class Reader(Passes):
    """The `Ops` of a readout. Its one part is the predictor's model."""

    parts = range(1)

    def __init__(self, weights: Weights, context: Context, applied: Applied) -> None:
        self._context, self._networks, self._applied = context, [weights, *context.leaves], applied

    def _apply(self, place: int, view: View, x: Tensor) -> Tensor:
        return self._applied(place, self._networks[place], view)(x)
