"""Arithmetic on many clients' weights. It waits until a result is needed, so that a whole formula is one sweep."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedkin.core.layout import Layout
from fedkin.core.weights import Scalar, Weights, add_each, divide_each, multiply_each, subtract_each
from fedkin.engine.kernels.formula import sweep
from fedkin.engine.refusals import NotRowWise, Unstackable, first_line, out_of_memory
from fedkin.engine.stacked.custom.row_wise import RowWise, guarded, unguarded

SIGNS = {add_each: "+", subtract_each: "-", multiply_each: "*", divide_each: "/"}
FUSED: dict[str, Callable[..., Any]] = {
    "+": torch._foreach_add,
    "-": torch._foreach_sub,
    "*": torch._foreach_mul,
    "/": torch._foreach_div,
}
"""The same operations, as one launch on a GPU for all tensors."""
MOST_OPERATIONS = 8
LARGE = 1 << 15  # elements from which a tensor's sweeps cost more than a call of the kernel


class Operation(NamedTuple):
    function: Callable[..., Any]
    left: Formula
    right: Formula
    size: int


Formula = Operation | dict[str, Tensor] | float


class StackedWeights(Weights):
    """Many clients' weights, as a custom step sees them. What would mix clients sends the step to the eager path."""

    __slots__ = ("_device", "_formula", "_width")

    def __init__(
        self,
        tensors: dict[str, Tensor] | Operation,
        layout: Layout,
        width: int,
        device: torch.device,
    ) -> None:
        self._formula, self.layout, self._width, self._device = tensors, layout, width, device

    def _with(self, tensors: dict[str, Tensor] | Operation) -> StackedWeights:
        return StackedWeights(tensors, self.layout, self._width, self._device)

    def adopt(self, other: Weights) -> StackedWeights:
        """Weights that the step closes over are the same for every client."""
        if isinstance(other, StackedWeights):
            return other
        return StackedWeights(
            {key: self._spread(x) for key, x in other.items()},
            other.layout,
            self._width,
            self._device,
        )

    def _spread(self, x: Tensor) -> Tensor:
        if not isinstance(x, RowWise):
            return x.to(self._device).expand(self._width, *x.shape)
        if (own := unguarded(x)).shape != (self._width,):
            raise NotRowWise("weights that are made from a batch's rows")
        return own

    _adopt = adopt

    @property
    def tensors(self) -> dict[str, Tensor]:
        """[clients, ...], for the engine alone."""
        return self._tensors

    def evaluated(self) -> StackedWeights:
        return self._with(self._tensors)

    @property
    def _tensors(self) -> dict[str, Tensor]:  # type: ignore[override]
        if isinstance(self._formula, Operation):
            self._formula = _evaluate(self._formula, self.layout.buffers)
        return self._formula

    def __getitem__(self, key: str = "") -> Any:
        """A number for each client can be treated as a row for each."""
        if key in self._tensors and self._tensors[key].dim() == 1:
            return guarded(self._tensors[key])
        raise Unstackable("its step looks at whole tensors or their norm")

    values = items = __getitem__

    def _total(self) -> Tensor:
        own = [x for key, x in self._tensors.items() if key not in self.layout.buffers]
        return guarded(
            torch.stack([x.sum(tuple(range(1, x.dim()))) if x.dim() > 1 else x for x in own]).sum(0)
        )

    def _newer(self, others: Any) -> dict[str, Tensor]:
        return {}  # the stack keeps the buffers

    def _like(self, x: Weights | Scalar) -> Weights | Scalar:
        if not isinstance(x, RowWise):
            return self.adopt(x) if isinstance(x, Weights) else x
        own = self._spread(x)
        return self._with(
            {k: own.view(-1, *[1] * (v.dim() - 1)).expand_as(v) for k, v in self._tensors.items()}
        )

    def _map(self, function: Callable[..., Tensor], *others: Weights) -> Weights:
        try:
            return super()._map(torch.vmap(function), *others)
        except RuntimeError as error:
            if out_of_memory(error):
                raise
            raise Unstackable(
                f"torch cannot batch a function in its step ({first_line(error)})"
            ) from error

    def operand(self) -> Formula:
        return self._formula if _size(self._formula) < MOST_OPERATIONS else self._tensors

    def narrow(self, width: int) -> StackedWeights:
        return StackedWeights(
            {key: value[:width] for key, value in self._tensors.items()},
            self.layout,
            width,
            self._device,
        )

    def _update(self, operation: Callable[..., Any], *others: Weights | Scalar) -> Weights:
        others = tuple(map(self._like, others))
        if operation not in SIGNS:
            return super()._update(operation, *others)
        left, right = _operand(self), _operand(*others)
        return self._with(Operation(operation, left, right, 1 + _size(left) + _size(right)))


def _size(formula: Formula) -> int:
    return formula.size if isinstance(formula, Operation) else 0


def _operand(value: Weights | Scalar) -> Formula:
    return value.operand() if isinstance(value, StackedWeights) else float(value)  # type: ignore[arg-type]


def _spell(formula: Formula, arrays: dict[int, dict[str, Tensor]], numbers: list[float]) -> str:
    """The formula in C. Its operands are collected in the order of their first use."""
    if isinstance(formula, Operation):
        left, right = _spell(formula.left, arrays, numbers), _spell(formula.right, arrays, numbers)
        return f"({left}{SIGNS[formula.function]}{right})"
    if isinstance(formula, dict):
        arrays[id(formula)] = formula
        return f"X({list(arrays).index(id(formula))})"
    numbers.append(formula)
    return f"c[{len(numbers) - 1}]"


def _stepwise(formula: Formula, keys: list[str]) -> Any:
    if isinstance(formula, Operation):
        return FUSED[SIGNS[formula.function]](
            _stepwise(formula.left, keys), _stepwise(formula.right, keys)
        )
    return [formula[key] for key in keys] if isinstance(formula, dict) else formula


def _evaluate(formula: Operation, buffers: frozenset[str]) -> dict[str, Tensor]:
    arrays: dict[int, dict[str, Tensor]] = {}
    numbers: list[float] = []
    text = _spell(formula, arrays, numbers)
    result, rest = dict(next(iter(arrays.values()))), []
    for key, value in result.items():
        if key in buffers:
            continue
        pays = formula.size > 1 and value.numel() >= LARGE
        if pays and (fused := sweep(text, [x[key] for x in arrays.values()], numbers)) is not None:
            result[key] = fused
        else:
            rest.append(key)
    return result | dict(zip(rest, _stepwise(formula, rest))) if rest else result
