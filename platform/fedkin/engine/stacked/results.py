"""A trained stack's results. A client's weights are taken out only if its code looks at them.

Weights that are merely sent are summed where they lie, as one product for the whole stack.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedkin.core.devices import to_cpu
from fedkin.core.weights import WeightedSum, Weights

if TYPE_CHECKING:  # Every run imports this module, so it must not need torch's internals.
    from fedkin.engine.kernels.dense import LowRank


def sum_each_client(stacked: Tensor) -> Tensor:
    """Return the sum of each client's elements, [clients]."""
    return stacked.sum(tuple(range(1, stacked.dim()))) if stacked.dim() > 1 else stacked


class StackResult:
    """The trained weights of all clients of one stack.

    Args:
        starts: The weights that each client started from.
        tensors: The tensors that training changed, each [clients, ...].
        low_rank: The changed matrices that are kept in low-rank form instead.

    Attributes:
        nbytes: The size of one client's weights.
        is_complete: Whether every tensor is among the changed ones.
    """

    def __init__(
        self, starts: Sequence[Weights], tensors: dict[str, Tensor], low_rank: dict[str, LowRank]
    ) -> None:
        self.starts = starts
        self.tensors = tensors
        self.low_rank = low_rank
        self.nbytes = sum(value.nbytes for value in starts[0].values())
        self.is_complete = len(tensors) + len(low_rank) == len(starts[0])

    def surely_finite(self) -> list[bool]:
        """Say for each client whether its weights are known to be finite.

        False only calls for a closer look, since a sum may overflow where no element does.
        """
        unbounded = self.starts[0].layout.unbounded
        sums = [sum_each_client(x) for key, x in self.tensors.items() if key not in unbounded]
        bounds = [matrix.bounds() for matrix in self.low_rank.values()]
        return torch.stack(sums + bounds).isfinite().all(0).tolist()

    @cached_property
    def _on_cpu(self) -> dict[str, Tensor]:
        return to_cpu(self.tensors)

    def tensors_of(self, slot: int) -> dict[str, Tensor]:
        """Return all of one client's tensors, on the CPU. They may be slices of the stack."""
        tensors = dict(self.starts[slot].items())
        tensors |= {key: value[slot] for key, value in self._on_cpu.items()}
        tensors |= {key: matrix.matrix_of(slot) for key, matrix in self.low_rank.items()}
        return tensors

    def weighted_sum(self, shares: Mapping[int, float]) -> dict[str, tuple[Tensor, Tensor | None]]:
        """Sum some clients' weights, as `WeightedSum` would.

        Args:
            shares: The weight of each client that takes part, by its slot.

        Returns:
            For each tensor its weighted sum, on the CPU. Beside that is the tensor itself if it is
            a buffer in which these clients agree, and otherwise None.
        """
        factors = torch.tensor([shares.get(slot, 0.0) for slot in range(len(self.starts))])
        sums = {key: matrix.weighted_sum(factors) for key, matrix in self.low_rank.items()}

        buffer_keys = self.starts[0].layout.buffers
        buffers = to_cpu({key: x for key, x in self.tensors.items() if key in buffer_keys})
        slots = sorted(shares)
        agreed = {}
        for key, stacked in buffers.items():
            values = stacked[slots]
            if (values == values[0]).all():
                agreed[key] = values[0]
            if values.is_floating_point():
                sums[key] = torch.tensordot(factors[slots].to(values), values, 1)
            else:
                sums[key] = values.amax(0)

        parameters = {key: x for key, x in self.tensors.items() if key not in buffer_keys}
        if parameters:
            factors = factors.to(next(iter(parameters.values())).device)
        sums |= to_cpu({key: torch.tensordot(factors.to(x), x, 1) for key, x in parameters.items()})
        return {key: (sums[key], agreed.get(key)) for key in self.starts[0]}


class Slot(Weights):
    """One client's trained weights, which stay in their stack until a tensor is first read."""

    __slots__ = ("slot", "stack_result")

    def __init__(self, stack_result: StackResult, slot: int) -> None:
        self.stack_result = stack_result
        self.slot = slot
        self.layout = stack_result.starts[slot].layout

    def __getattr__(self, name: str) -> Any:
        if name != "_tensors":
            raise AttributeError(name)
        self._tensors = self.stack_result.tensors_of(self.slot)
        return self._tensors

    def _with(self, tensors: dict[str, Tensor]) -> Weights:
        return Weights(tensors, self.layout)


class SlotSum(WeightedSum):
    """A weighted sum that collects the slots of one stack, and adds them all at once.

    Call `settle` before the sum is read.
    """

    _pending_stack: StackResult | None = None
    _pending_shares: dict[int, float]

    def add(self, weights: Weights, share: float) -> None:
        """Add `weights`, with `share` as their weight in the mean."""
        if not (isinstance(weights, Slot) and weights.stack_result.is_complete and share > 0):
            super().add(weights, share)
            return
        if weights.stack_result is not self._pending_stack:
            self.settle()
            self._pending_stack = weights.stack_result
            self._pending_shares = {}
        self._pending_shares[weights.slot] = self._pending_shares.get(weights.slot, 0.0) + share

    def settle(self) -> None:
        """Add the slots that have been collected so far."""
        if self._pending_stack is None:
            return
        share = sum(self._pending_shares.values())
        for key, (total, agreed) in self._pending_stack.weighted_sum(self._pending_shares).items():
            self._add(key, total, 1.0, share, agreed)
        self._pending_stack = None
