"""The contexts of a stack's clients, as a loss or step sees them when it runs for all at once."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from fedkin.core.lending import same_values
from fedkin.core.weights import Weights
from fedkin.engine.compile.plan import Plan
from fedkin.engine.refusals import NotRowWise
from fedkin.engine.requests import Train
from fedkin.engine.stacked.custom import row_wise
from fedkin.engine.stacked.custom.lazy_weights import StackedWeights
from fedkin.engine.stacked.stacking import stack_tensors


class _WeightsHandle:
    """Stands for each client's weights in a loss. They can be applied, but not looked at."""

    def __getattr__(self, *_: Any) -> NoReturn:
        raise NotRowWise("a look at weights")

    __getitem__ = __iter__ = __len__ = __getattr__


def is_shared(column: Sequence[Any]) -> bool:
    """Say whether all clients have the same value for one leaf of their contexts.

    Plain tensors are compared by value, since each client has a copy of its own.
    """
    first = column[0]
    if isinstance(first, Weights):
        return all(other[key] is value for other in column for key, value in first.items())
    if isinstance(first, Tensor):
        return all(other is first or _is_copy(other, first) for other in column)
    return all(
        other is first or (type(other) is type(first) and other == first) for other in column
    )


def _is_copy(value: Any, tensor: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.requires_grad or tensor.requires_grad:
        return False
    return same_values(value, tensor)


class StackedContexts:
    """Gives one value for each leaf of a stack's contexts, which stands for that of all clients."""

    def __init__(self, plan: Plan, requests: Sequence[Train], device: torch.device) -> None:
        self._plan = plan
        self._device = device
        self._has_loss = bool(requests[0].loss)
        self._columns = list(zip(*(request.context.leaves for request in requests)))
        """For each leaf, its value in each client's context."""
        self._is_shared = [is_shared(column) for column in self._columns]
        self._stacked: dict[int, dict[str, Tensor]] = {}
        self._leaves: dict[tuple[int, bool], list[Any]] = {}

    def tensors(self, index: int, width: int) -> dict[str, Tensor]:
        """Return the tensors [width, ...] of the leaf with this index, which is `Weights`."""
        if index not in self._stacked:
            self._stacked[index] = self._stack(index)
        return {key: value[:width] for key, value in self._stacked[index].items()}

    def leaves(self, width: int, in_loss: bool) -> list[Any]:
        """Return the leaves for the first `width` clients, as a loss or else a step sees them.

        Raises:
            NotRowWise: If no one value can stand for some leaf.
        """
        if (width, in_loss) not in self._leaves:
            self._leaves[width, in_loss] = [
                self._leaf(index, width, in_loss) for index in range(len(self._columns))
            ]
        return self._leaves[width, in_loss]

    def _stack(self, index: int) -> dict[str, Tensor]:
        column = self._columns[index]
        # A step's arithmetic needs no copies of what all share, but a pass is faster with them.
        copied = column[:1] if self._is_shared[index] and not self._has_loss else column
        tensors = {key: stack_tensors(self._plan, key, copied, self._device) for key in column[0]}
        return {key: value.expand(len(column), *value.shape[1:]) for key, value in tensors.items()}

    def _leaf(self, index: int, width: int, in_loss: bool) -> Any:
        column = self._columns[index]
        first = column[0]
        if isinstance(first, Weights) and in_loss:
            return _WeightsHandle()
        if isinstance(first, Weights):
            return StackedWeights(self.tensors(index, width), first.layout, width, self._device)
        if self._is_shared[index]:
            return first
        if in_loss or not all(isinstance(value, Real) for value in column):
            raise NotRowWise("a context of its own")
        numbers = torch.tensor(column[:width], dtype=torch.float32)
        return row_wise.guarded(numbers.to(self._device, non_blocking=True))
