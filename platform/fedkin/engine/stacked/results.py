"""A trained stack's results. A client's weights are taken out only if its code looks at them.

Weights that are merely sent are summed where they lie, as one product for the whole stack.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedkin.core.devices import to_cpu
from fedkin.core.weights import WeightedSum, Weights
from fedkin.engine.kernels.dense import LowRank


class StackResult:
    def __init__(
        self, starts: Sequence[Weights], tensors: dict[str, Tensor], low_rank: dict[str, LowRank]
    ) -> None:
        """`tensors` [clients, ...] and `low_rank` hold all that training changed."""
        self.starts, self.tensors, self.low_rank = starts, tensors, low_rank
        self.nbytes = sum(value.nbytes for value in starts[0].values())
        self.whole = len(tensors) + len(low_rank) == len(starts[0])

    def surely_finite(self) -> list[bool]:
        """False only calls for a closer look: a sum or a bound may overflow where no element does."""
        bounded = [
            value
            for key, value in self.tensors.items()
            if key not in self.starts[0].layout.unbounded
        ]
        sums = [
            value.sum(tuple(range(1, value.dim()))) if value.dim() > 1 else value
            for value in bounded
        ]
        return (
            torch.stack(sums + [matrix.bounds() for matrix in self.low_rank.values()])
            .isfinite()
            .all(0)
            .tolist()
        )

    @cached_property
    def _on_cpu(self) -> dict[str, Tensor]:
        return to_cpu(self.tensors)

    def of(self, slot: int) -> dict[str, Tensor]:
        own = {key: value[slot] for key, value in self._on_cpu.items()}
        return (
            dict(self.starts[slot].items())
            | own
            | {key: matrix.of(slot) for key, matrix in self.low_rank.items()}
        )

    def weighted_sum(self, shares: Mapping[int, float]) -> dict[str, tuple[Tensor, Tensor | None]]:
        """Each tensor's sum; and for a buffer that these clients have alike, the buffer itself."""
        factors = torch.tensor([shares.get(slot, 0.0) for slot in range(len(self.starts))])
        sums, alike = (
            {key: matrix.weighted_sum(factors) for key, matrix in self.low_rank.items()},
            {},
        )
        buffers = to_cpu(
            {
                key: value
                for key, value in self.tensors.items()
                if key in self.starts[0].layout.buffers
            }
        )
        for key, value in buffers.items():
            value, own = value[sorted(shares)], factors[sorted(shares)]
            alike[key] = value[0] if (value == value[0]).all() else None
            sums[key] = (
                torch.tensordot(own.to(value), value, 1)
                if value.is_floating_point()
                else value.amax(0)
            )
        rest = {key: value for key, value in self.tensors.items() if key not in buffers}
        factors = factors.to(next(iter(rest.values()), factors).device)
        sums |= to_cpu(
            {key: torch.tensordot(factors.to(value), value, 1) for key, value in rest.items()}
        )
        return {key: (sums[key], alike.get(key)) for key in self.starts[0]}


class Slot(Weights):
    __slots__ = ("ends", "slot")

    def __init__(self, ends: StackResult, slot: int) -> None:
        self.ends, self.slot, self.layout = ends, slot, ends.starts[slot].layout

    def __getattr__(self, name: str) -> Any:
        if name != "_tensors":
            raise AttributeError(name)
        self._tensors = self.ends.of(self.slot)
        return self._tensors

    def _with(self, tensors: dict[str, Tensor]) -> Weights:
        return Weights(tensors, self.layout)


class SlotSum(WeightedSum):
    """A weighted sum that gathers the slots of one stack, and adds them together. `settle` it before it is read."""

    _ends: StackResult | None = None

    def add(self, weights: Weights, share: float) -> None:
        if not (isinstance(weights, Slot) and weights.ends.whole and share > 0):
            super().add(weights, share)
            return
        if weights.ends is not self._ends:
            self.settle()
            self._ends, self._waiting = weights.ends, dict[int, float]()
        self._waiting[weights.slot] = self._waiting.get(weights.slot, 0.0) + share

    def settle(self) -> None:
        if self._ends is not None:
            for key, (total, alike) in self._ends.weighted_sum(self._waiting).items():
                self._add(key, total, 1.0, sum(self._waiting.values()), alike)
            self._ends = None
