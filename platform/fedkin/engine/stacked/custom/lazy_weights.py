"""Arithmetic on many clients' weights.

It waits until a result is needed, so that a whole formula takes one sweep over memory.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedkin.core.devices import move
from fedkin.core.layout import Layout
from fedkin.core.weights import Scalar, Weights, add_each, divide_each, multiply_each, subtract_each
from fedkin.engine.kernels.formula import sweep
from fedkin.engine.refusals import NotRowWise, Unstackable, first_line, out_of_memory
from fedkin.engine.stacked.custom.row_wise import RowWise, guarded, unguarded
from fedkin.engine.stacked.results import sum_each_client
from fedkin.engine.torch_internals import FOREACH

SYMBOLS = {add_each: "+", subtract_each: "-", multiply_each: "*", divide_each: "/"}

MAX_OPERATIONS = 8
"""The size of a formula from which it is evaluated before it becomes part of another."""

LARGE_TENSOR = 1 << 15
"""The size of a tensor from which several sweeps cost more than a call of the kernel."""


class DeferredOperation(NamedTuple):
    """Arithmetic that has not been carried out yet."""

    symbol: str
    left: Formula
    right: Formula
    size: int
    """The number of operations, with those in its operands."""


Formula = DeferredOperation | dict[str, Tensor] | float


class StackedWeights(Weights):
    """Many clients' weights, as a custom step sees them.

    Anything that would mix the clients sends the step to the eager path.

    Args:
        tensors: The tensors, each [width, ...], or the formula that will give them.
        layout: One client's layout.
        width: The number of clients.
        device: The device of the tensors.
    """

    __slots__ = ("_device", "_formula", "_width")

    def __init__(
        self,
        tensors: dict[str, Tensor] | DeferredOperation,
        layout: Layout,
        width: int,
        device: torch.device,
    ) -> None:
        self._formula = tensors
        self.layout = layout
        self._width = width
        self._device = device

    # What the engine calls

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors, each [width, ...]. A method's code must not read them."""
        return self._tensors

    def evaluated(self) -> StackedWeights:
        """Return these weights with their arithmetic carried out."""
        return self._with(self._tensors)

    def narrow(self, width: int) -> StackedWeights:
        """Return views of the first `width` clients' weights."""
        tensors = {key: value[:width] for key, value in self._tensors.items()}
        return StackedWeights(tensors, self.layout, width, self._device)

    def adopt(self, other: Weights) -> StackedWeights:
        """Return other weights as stacked ones. Plain weights are the same for every client."""
        if isinstance(other, StackedWeights):
            return other
        tensors = {key: self._for_each_client(value) for key, value in other.items()}
        return StackedWeights(tensors, other.layout, self._width, self._device)

    def as_operand(self) -> Formula:
        """Return what stands for these weights in a larger formula."""
        return self._formula if _size(self._formula) < MAX_OPERATIONS else self._tensors

    # What `Weights` and a method's code call

    @property
    def _tensors(self) -> dict[str, Tensor]:  # type: ignore[override]
        if isinstance(self._formula, DeferredOperation):
            self._formula = _evaluate(self._formula, self.layout.buffers)
        return self._formula

    def __getitem__(self, key: str = "") -> Any:
        """Give out only a number for each client, which can be treated as one row for each."""
        if key in self._tensors and self._tensors[key].dim() == 1:
            return guarded(self._tensors[key])
        raise Unstackable("its step looks at whole tensors or their norm")

    values = items = __getitem__  # Without a key, it always refuses.
    _adopt = adopt

    def _with(self, tensors: dict[str, Tensor] | DeferredOperation) -> StackedWeights:
        return StackedWeights(tensors, self.layout, self._width, self._device)

    def _total(self) -> Tensor:
        buffers = self.layout.buffers
        sums = [sum_each_client(x) for key, x in self._tensors.items() if key not in buffers]
        return guarded(torch.stack(sums).sum(0))

    def _newer(self, others: Any) -> dict[str, Tensor]:
        return {}  # The stack keeps the buffers.

    def _map(self, function: Callable[..., Tensor], *others: Weights) -> Weights:
        try:
            return super()._map(torch.vmap(function), *others)
        except RuntimeError as error:
            if out_of_memory(error):
                raise
            raise Unstackable(
                f"torch cannot batch a function in its step ({first_line(error)})"
            ) from error

    def _update(self, operation: Callable[..., Any], *others: Weights | Scalar) -> Weights:
        others = tuple(map(self._stacked_operand, others))
        if operation not in SYMBOLS:
            return super()._update(operation, *others)
        (other,) = others
        left = self.as_operand()
        right = _formula_of(other)
        size = 1 + _size(left) + _size(right)
        return self._with(DeferredOperation(SYMBOLS[operation], left, right, size))

    def _stacked_operand(self, operand: Weights | Scalar) -> Weights | Scalar:
        """Return a plain number as it is, and anything else as stacked weights."""
        if isinstance(operand, Weights):
            return self.adopt(operand)
        if not isinstance(operand, RowWise):
            return operand
        numbers = self._for_each_client(operand)
        tensors = {}
        for key, value in self._tensors.items():
            other_axes = [1] * (value.dim() - 1)
            tensors[key] = numbers.view(-1, *other_axes).expand_as(value)
        return self._with(tensors)

    def _for_each_client(self, x: Tensor) -> Tensor:
        """Return a tensor with a first axis of clients."""
        if not isinstance(x, RowWise):
            return move(x, self._device).expand(self._width, *x.shape)
        numbers = unguarded(x)
        if numbers.shape != (self._width,):
            raise NotRowWise("weights that are made from a batch's rows")
        return numbers


def _size(formula: Formula) -> int:
    return formula.size if isinstance(formula, DeferredOperation) else 0


def _formula_of(value: Any) -> Formula:
    return value.as_operand() if isinstance(value, StackedWeights) else float(value)


def _evaluate(formula: DeferredOperation, buffers: frozenset[str]) -> dict[str, Tensor]:
    """Carry a formula out. The result has the keys and the buffers of its leftmost operand."""
    arrays: dict[int, dict[str, Tensor]] = {}
    numbers: list[float] = []
    expression = _in_c(formula, arrays, numbers)
    result = dict(next(iter(arrays.values())))

    remaining = []
    for key, value in result.items():
        if key in buffers:
            continue
        swept = None
        if formula.size > 1 and value.numel() >= LARGE_TENSOR:
            swept = sweep(expression, [tensors[key] for tensors in arrays.values()], numbers)
        if swept is None:
            remaining.append(key)
        else:
            result[key] = swept
    if remaining:
        result.update(zip(remaining, _stepwise(formula, remaining)))
    return result


def _in_c(formula: Formula, arrays: dict[int, dict[str, Tensor]], numbers: list[float]) -> str:
    """Return a formula as `sweep` reads it, and collect its operands in the order of first use."""
    if isinstance(formula, DeferredOperation):
        left = _in_c(formula.left, arrays, numbers)
        right = _in_c(formula.right, arrays, numbers)
        return f"({left}{formula.symbol}{right})"
    if isinstance(formula, dict):
        arrays[id(formula)] = formula
        return f"X({list(arrays).index(id(formula))})"
    numbers.append(formula)
    return f"c[{len(numbers) - 1}]"


def _stepwise(formula: Formula, keys: list[str]) -> Any:
    """Evaluate a formula for some tensors in torch, one operation at a time."""
    if isinstance(formula, DeferredOperation):
        left = _stepwise(formula.left, keys)
        right = _stepwise(formula.right, keys)
        return FOREACH[formula.symbol](left, right)
    if isinstance(formula, dict):
        return [formula[key] for key in keys]
    return formula
