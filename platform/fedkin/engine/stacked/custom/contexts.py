"""The contexts of a stack's clients, as a loss or step sees them when it runs for all of them at once."""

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
from fedkin.engine.stacked.sizing import stack


class _Handle:
    """In a loss, each client's weights. They can be applied, and nothing else."""

    def __getattr__(self, *_: Any) -> NoReturn:
        raise NotRowWise("a look at weights")

    __getitem__ = __iter__ = __len__ = __getattr__


def is_shared(column: Sequence[Any]) -> bool:
    """Say whether all clients have one value. Each has a copy of its own of a plain tensor."""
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
    def __init__(self, plan: Plan, requests: Sequence[Train], device: torch.device) -> None:
        self._plan, self._device, self._applied = plan, device, bool(requests[0].loss)
        self._columns = list(zip(*(request.context.leaves for request in requests)))
        self._shared = list(map(is_shared, self._columns))
        self._stacks: dict[int, dict[str, Tensor]] = {}
        self._seen: dict[tuple[int, bool], list[Any]] = {}

    def tensors(self, place: int, width: int) -> dict[str, Tensor]:
        """Of a leaf that is `Weights`. Arithmetic needs no copies of what all share; a pass is faster with them."""
        if place not in self._stacks:
            column = self._columns[place]
            few = column[:1] if self._shared[place] and not self._applied else column
            found = {key: stack(self._plan, key, few, self._device) for key in column[0]}
            self._stacks[place] = {
                key: x.expand(len(column), *x.shape[1:]) for key, x in found.items()
            }
        return {key: value[:width] for key, value in self._stacks[place].items()}

    def leaves(self, width: int, in_loss: bool) -> list[Any]:
        if (width, in_loss) not in self._seen:
            self._seen[width, in_loss] = [
                self._leaf(place, width, in_loss) for place in range(len(self._columns))
            ]
        return self._seen[width, in_loss]

    def _leaf(self, place: int, width: int, in_loss: bool) -> Any:
        column = self._columns[place]
        if isinstance(first := column[0], Weights):
            return (
                _Handle()
                if in_loss
                else StackedWeights(self.tensors(place, width), first.layout, width, self._device)
            )
        if self._shared[place]:
            return first
        if in_loss or not all(isinstance(x, Real) for x in column):
            raise NotRowWise("a context of its own")
        return row_wise.guarded(
            torch.tensor(column[:width], dtype=torch.float32).to(self._device, non_blocking=True)
        )
