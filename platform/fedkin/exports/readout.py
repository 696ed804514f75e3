"""An exported predictor that has a method's own rule, as one module from inputs to logits."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fedkin.core.weights import Weights
from fedkin.engine.context import Context
from fedkin.engine.readout import Reader
from fedkin.inspection.head_split import View


class WithReadout(nn.Module):
    def __init__(
        self,
        method: Any,
        weights: Weights,
        context: Context,
        build: Callable[[Weights, View], nn.Module],
    ) -> None:
        super().__init__()
        self.body, self.applied = build(weights, "features"), nn.ModuleDict()
        self._readout, self._build, self._ops = (
            method.readout,
            build,
            Reader(weights, context, self._module),
        )

    def _module(self, place: int, weights: Weights, view: View) -> nn.Module:
        if (name := f"{view} {place}") not in self.applied:
            self.applied[name] = self._build(weights, view)
        return self.applied[name]

    def forward(self, x: Tensor) -> Tensor:
        return self._readout(self.body(x), self._ops)
