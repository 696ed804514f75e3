"""A trained stack's results. A client's weights are taken out only if its code looks at them.

Weights that are merely sent are summed where they lie, as one product for the whole stack. On a
GPU, a client's weights stay there.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedkin.core.devices import move, to_cpu
from fedkin.core.layout import Layout
from fedkin.core.rows import CPU
from fedkin.core.uploads import each_placed, placed
from fedkin.core.weights import WeightedSum, Weights, averageable

if TYPE_CHECKING:  # Every run imports this module, so it must not need torch's internals.
    from fedkin.engine.kernels.dense import LowRank


def sum_each_client(stacked: Tensor) -> Tensor:
    """Return the sum of each client's elements, [clients]."""
    return stacked.sum(tuple(range(1, stacked.dim()))) if stacked.dim() > 1 else stacked


def surely_finite(stacked: Iterable[Tensor]) -> list[bool]:
    """Say for each client whether some tensors [clients, ...] are known to be finite.

    False only calls for a closer look, since a sum may overflow where no element does.
    """
    return torch.stack([sum_each_client(x) for x in stacked]).isfinite().all(0).tolist()


def _weighted_sum(factors: Tensor, stacked: Tensor) -> Tensor:
    if stacked.is_cpu:
        return torch.tensordot(factors.to(stacked), stacked, 1)
    # A GPU may round a matrix product to TF32, which would cost the weights half their digits.
    return (stacked * factors.to(stacked).view(-1, *[1] * (stacked.dim() - 1))).sum(0)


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
        self.device = next((value.device for value in tensors.values()), CPU)
        self._distances: dict[tuple[str, ...], list[float]] = {}

    def surely_finite(self) -> list[bool]:
        """Say for each client whether its weights are known to be finite."""
        unbounded = self.starts[0].layout.unbounded
        bounded = [x for key, x in self.tensors.items() if key not in unbounded]
        return surely_finite([*bounded, *(matrix.bounds() for matrix in self.low_rank.values())])

    def distance_moved(self, slot: int, keys: Sequence[str]) -> float:
        """Return how far some of a client's tensors, none of low rank, are from their start.

        It is worked out for all clients at once, so that a GPU is waited for only once.
        """
        changed = tuple(key for key in keys if key in self.tensors)
        if not changed:
            return 0.0
        if changed not in self._distances:
            squares = [sum_each_client(self._changes(key).square_()) for key in changed]
            self._distances[changed] = torch.stack(squares).sum(0).sqrt().tolist()
        return self._distances[changed][slot]

    def _changes(self, key: str) -> Tensor:
        starts = each_placed(key, [start[key] for start in self.starts], self.device)
        is_shared = all(start is starts[0] for start in starts)
        return self.tensors[key] - (starts[0] if is_shared else torch.stack(list(starts)))

    def tensors_of(self, slot: int) -> dict[str, Tensor]:
        """Return all of one client's tensors. They may be slices of the stack."""
        tensors = dict(self.starts[slot].items())
        tensors |= {key: value[slot] for key, value in self.tensors.items()}
        tensors |= {key: matrix.matrix_of(slot) for key, matrix in self.low_rank.items()}
        return tensors

    def weighted_sum(self, shares: Mapping[int, float]) -> dict[str, tuple[Tensor, Tensor | None]]:
        """Sum some clients' weights, as `WeightedSum` would.

        Args:
            shares: The weight of each client that takes part, by its slot.

        Returns:
            For each tensor its weighted sum. Beside that is the tensor itself if it is a buffer in
            which these clients agree, and otherwise None. All of a buffer is on the CPU.
        """
        factors = torch.tensor([shares.get(slot, 0.0) for slot in range(len(self.starts))])
        sums = {key: matrix.weighted_sum(factors) for key, matrix in self.low_rank.items()}

        factors = move(factors, self.device)
        slots = move(torch.tensor(sorted(shares)), self.device)
        buffer_keys = self.starts[0].layout.buffers
        of_buffers = {}
        for key, stacked in self.tensors.items():
            if key not in buffer_keys:
                sums[key] = _weighted_sum(factors, stacked)
                continue
            values = stacked.index_select(0, slots)
            if values.is_floating_point():
                of_buffers[key, "sum"] = _weighted_sum(factors.index_select(0, slots), values)
            else:
                of_buffers[key, "sum"] = values.amax(0)
            of_buffers[key, "first"] = values[0]
            of_buffers[key, "agree"] = (values == values[0]).all()

        of_buffers = to_cpu(of_buffers)
        agreed = {}
        for key in buffer_keys & self.tensors.keys():
            sums[key] = of_buffers[key, "sum"]
            if of_buffers[key, "agree"]:
                agreed[key] = of_buffers[key, "first"]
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

    Args:
        layout: The layout of the weights.
        device: Where parameters are added up until then. Buffers are small, and are compared as
            well as added, so they go to the CPU at once.
    """

    _pending_stack: StackResult | None = None
    _pending_shares: dict[int, float]

    def __init__(self, layout: Layout, device: torch.device = CPU) -> None:
        super().__init__(layout)
        self._device = device

    def add(self, weights: Weights, share: float) -> None:
        """Add `weights`, with `share` as their weight in the mean."""
        if not (isinstance(weights, Slot) and weights.stack_result.is_complete and share > 0):
            super().add(self._placed(weights), share)
            return
        if weights.stack_result is not self._pending_stack:
            self._add_pending()
            self._pending_stack = weights.stack_result
            self._pending_shares = {}
        self._pending_shares[weights.slot] = self._pending_shares.get(weights.slot, 0.0) + share

    def settle(self) -> None:
        """Add the slots that have been collected so far, and bring the sum to the CPU."""
        self._add_pending()
        self.totals = to_cpu(self.totals)
        self._device = CPU

    def _placed(self, weights: Weights) -> Weights:
        if self._device.type == "cpu":
            return weights
        buffers = to_cpu({key: x for key, x in weights.items() if key in self.layout.buffers})
        tensors = {
            key: buffers[key] if key in buffers else placed(key, value, self._device)
            for key, value in averageable(weights).items()
        }
        return Weights(tensors, weights.layout)

    def _add_pending(self) -> None:
        if self._pending_stack is None:
            return
        share = sum(self._pending_shares.values())
        for key, (total, agreed) in self._pending_stack.weighted_sum(self._pending_shares).items():
            self._add(key, total, 1.0, share, agreed)
        self._pending_stack = None
