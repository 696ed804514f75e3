"""Model weights as immutable values, with arithmetic and selection by layer."""

from __future__ import annotations

from collections.abc import (
    Callable,
    Container,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from typing import Any

import torch
from torch import Tensor

from fedkin.core import uploads
from fedkin.core.layout import LOOSE, Layer, LayerChoice, Layout

Scalar = float | Tensor
ListOperation = Callable[[list[Tensor], list[Tensor] | float], list[Tensor]]
"""Arithmetic between a list of tensors and either another such list or one number."""

COUNTER = "num_batches_tracked"
"""The name of the buffer in which BatchNorm counts the batches that it has seen."""


def _on_lists(operation: Callable[[Tensor, Any], Tensor]) -> ListOperation:
    def apply(left: list[Tensor], right: list[Tensor] | float) -> list[Tensor]:
        if isinstance(right, list):
            return list(map(operation, left, right))
        return [operation(tensor, right) for tensor in left]

    return apply


def _divide(tensor: Tensor, divisor: Tensor | float) -> Tensor:
    """Divide with the same rounding everywhere. A GPU would multiply by a number's inverse."""
    if not tensor.is_cpu and tensor.dtype is torch.float32 and not isinstance(divisor, Tensor):
        divisor = tensor.new_full((), divisor)
    return torch.div(tensor, divisor)


add_each = _on_lists(torch.add)
subtract_each = _on_lists(torch.sub)
multiply_each = _on_lists(torch.mul)
divide_each = _on_lists(_divide)


class Weights(Mapping[str, Tensor]):
    """Some or all of one model's tensors, by the names that its `state_dict` gives them.

    Nothing here changes a tensor in place. `+`, `-`, `*` and `/` take other weights or a number,
    and `a | b` lays the tensors of `b` over those of `a`.

    Arithmetic, norms and `vector` cover the parameters alone. The result of arithmetic keeps the
    buffers of the operand whose BatchNorm has seen more batches, and otherwise those of the left
    operand. Only `mix` and the server's means combine buffers.

    Args:
        tensors: The tensors, by name.
        layout: The layers of the model that they belong to. By default they belong to no model.
    """

    __slots__ = ("_tensors", "layout")

    def __init__(self, tensors: dict[str, Tensor], layout: Layout = LOOSE) -> None:
        self._tensors = tensors
        self.layout = layout

    def __getitem__(self, key: str) -> Tensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def keys(self) -> KeysView[str]:
        """Return the names of the tensors."""
        return self._tensors.keys()

    def values(self) -> ValuesView[Tensor]:
        """Return the tensors."""
        return self._tensors.values()

    def items(self) -> ItemsView[str, Tensor]:
        """Return each tensor with its name."""
        return self._tensors.items()

    def __repr__(self) -> str:
        return f"Weights({self.layout.model}: {', '.join(self)})"

    def _with(self, tensors: dict[str, Tensor]) -> Weights:
        """Return weights of the same kind and layout that hold these tensors."""
        return type(self)(tensors, self.layout)

    def _adopt(self, other: Weights) -> Weights:
        """Return `other` in a form that can be combined with these weights."""
        return other

    def _beside(self, others: Iterable[Weights | Scalar]) -> Weights:
        """Return these weights in a form that can be combined with all of `others`."""
        adopted = self
        for other in others:
            if isinstance(other, Weights):
                adopted = other._adopt(adopted)
        return adopted

    def __or__(self, other: Weights) -> Weights:
        under = other._adopt(self)
        return under._overlaid(under._adopt(other))

    def _overlaid(self, other: Weights) -> Weights:
        return self._with(self._tensors | other._tensors)

    def current(self) -> Weights:
        """Return these weights for fedkin to read at once. Lent weights then make no copies."""
        return self

    def readable(self) -> Weights:
        """Return these weights as a method's code would read them, for fedkin to read at once."""
        return self

    def _select(self, keys: Container[str]) -> Weights:
        return self._with({key: value for key, value in self._tensors.items() if key in keys})

    def keys_named(self, names: Iterable[str]) -> set[str]:
        """Return the keys of the tensors that `names` stands for, as `only` reads it."""
        if isinstance(names, Weights):
            return set(names)
        return self.layout.keys_named(names, self.keys())

    def only(self, keys: Iterable[str]) -> Weights:
        """Keep some of the tensors.

        Args:
            keys: Other `Weights`, whose tensors' names are used; or names of tensors, layers and
                modules, patterns such as `*.bias`, or classes such as `type:BatchNorm`.

        Raises:
            InputError: If a name stands for no tensor.
        """
        return self._select(self.keys_named(keys))

    def without(self, keys: Iterable[str]) -> Weights:
        """Keep the tensors that `only` would drop."""
        return self._select(self.keys() - self.keys_named(keys))

    def of(self, layers: Iterable[Layer]) -> Weights:
        """Keep the tensors of some of the layers in `layout.layers`."""
        return self._select({key for layer in layers for key in layer.keys})

    def first(self, count: int) -> Weights:
        """Keep the tensors of the first `count` layers."""
        self.layout.require_layers(count)
        return self.of(self.layout.layers[:count])

    def head(self, choice: LayerChoice = 1) -> Weights:
        """Keep the tensors of the model's head.

        Args:
            choice: How many of the last layers form the head, or patterns for their names.
        """
        return self.of(self.layout.choose(choice))

    def body(self, choice: LayerChoice = 1) -> Weights:
        """Keep all tensors but those of `head(choice)`."""
        return self.without(self.head(choice))

    def typed(self, *patterns: str) -> Weights:
        """Keep the tensors of the modules of some classes. The result may be empty.

        Args:
            *patterns: Names of classes or patterns for them, such as `BatchNorm` or `Conv*`.
                `norm` stands for every normalisation.
        """
        return self.of(self.layout.typed(*patterns))

    def parameters(self) -> Weights:
        """Keep the parameters, and drop the buffers."""
        return self._select(self.keys() - self.layout.buffers)

    def vector(self) -> Tensor:
        """Return the parameters as one flat tensor, in the sorted order of their names."""
        parts = [self[key].flatten() for key in sorted(self.parameters())]
        return torch.cat(parts) if parts else torch.zeros(0)

    def with_vector(self, vector: Tensor) -> Weights:
        """Replace the parameters by the parts of a flat tensor. This is the inverse of `vector`."""
        keys = sorted(self.parameters())
        parts = vector.split([self[key].numel() for key in keys])
        parameters = {key: part.view(self[key].shape) for key, part in zip(keys, parts)}
        return self._with(self._tensors | parameters)

    def norm(self) -> float:
        """Return the Euclidean norm of all parameters together."""
        return float(self.vector().norm())

    def dot(self, other: Weights) -> Tensor:
        """Return the inner product of the parameters, as a scalar tensor.

        A custom `step` that uses this can still be stacked, while one that uses `norm` cannot.
        """
        return (self * other)._total()

    def _total(self) -> Tensor:
        return torch.stack([value.sum() for value in self.parameters().values()]).sum()

    def map(self, function: Callable[..., Tensor], *others: Weights) -> Weights:
        """Apply a function to each parameter.

        Args:
            function: Takes a parameter, and then the tensor of the same name in each of `others`.
                It returns the new parameter.
            *others: Weights that have at least the parameters of these.
        """
        return self._beside(others)._map(function, *others)

    def _map(self, function: Callable[..., Tensor], *others: Weights) -> Weights:
        return self._update(lambda *columns: list(map(function, *columns)), *others)

    def __add__(self, other: Weights | Scalar) -> Weights:
        return self._beside([other])._update(add_each, other)

    def __sub__(self, other: Weights | Scalar) -> Weights:
        return self._beside([other])._update(subtract_each, other)

    def __mul__(self, other: Weights | Scalar) -> Weights:
        return self._beside([other])._update(multiply_each, other)

    def __truediv__(self, other: Weights | Scalar) -> Weights:
        return self._beside([other])._update(divide_each, other)

    def __neg__(self) -> Weights:
        return self * -1.0

    __rmul__ = __mul__
    __array_ufunc__ = None  # so that a numpy number on the left defers to __rmul__

    def _update(self, operation: Callable[..., Any], *others: Weights | Scalar) -> Weights:
        """Replace the parameters by what `operation` makes of a list of them for each operand."""
        keys = [key for key in self._tensors if key not in self.layout.buffers]
        if not keys:
            return self
        operands = [_operand(operand, keys) for operand in (self, *others)]
        if uploads.are_in_use():
            operands = _on_one_device(keys, operands)
        buffers = self._newer(others)
        parameters = dict(zip(keys, operation(*operands)))
        return self._with(self._tensors | buffers | parameters)

    def _newer(self, others: Iterable[Weights | Scalar]) -> dict[str, Tensor]:
        """Return the buffers of the operand whose BatchNorm has seen the most batches.

        This is why `w + (mean - w) * lr` has the running statistics of the mean.
        """
        buffers = [key for key in self.layout.buffers if key in self._tensors]
        counters = [key for key in buffers if key.endswith(COUNTER)]
        if not counters:
            return {}
        rivals = [
            other
            for other in others
            if isinstance(other, Weights)
            and any(other._tensors.get(key) is not self[key] for key in counters)
        ]
        if not rivals:
            return {}

        def batches_seen(weights: Weights) -> int:
            return int(sum(weights._tensors.get(key, 0) for key in counters))

        newest = max([self, *rivals], key=batches_seen)
        return {key: newest[key] for key in buffers if key in newest}


def _operand(value: Weights | Scalar, keys: list[str]) -> list[Tensor] | float:
    if isinstance(value, Weights):
        return [value._tensors[key] for key in keys]
    return float(value)


def _on_one_device(
    keys: list[str], operands: list[list[Tensor] | float]
) -> list[list[Tensor] | float]:
    """Bring the tensors of each name to the GPU, if one of them is there already."""
    columns = [operand for operand in operands if isinstance(operand, list)]
    for position, key in enumerate(keys):
        away = [column[position].device for column in columns if not column[position].is_cpu]
        for column in columns if away else ():
            column[position] = uploads.placed(key, column[position], away[0])
    return operands


def _is_integral(value: Tensor) -> bool:
    return not (value.is_floating_point() or value.is_complex())


def averageable(weights: Weights) -> Weights:
    """Return weights whose types can hold a sum and a mean. A model's buffers keep their types.

    Whole numbers and flags become float64, in which their sums are exact. Half precision becomes
    float32.
    """
    widened = {}
    for key, value in weights.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                f"Weights hold tensors, and {key!r} is of the type {type(value).__name__}."
            )
        if value.dtype is torch.float32 or key in weights.layout.buffers:
            continue
        if _is_integral(value):
            widened[key] = value.double()
        elif value.element_size() < 4:
            widened[key] = value.float()
    if not widened:
        return weights
    return weights | Weights(widened, weights.layout)


class WeightedSum:
    """A running weighted mean, in which each tensor is averaged over those who gave it.

    A model's buffers of whole numbers, such as BatchNorm's count of batches, take the maximum.
    A buffer that all give alike stays exactly as it is, since rounding would spoil a mask or a
    table of positions.

    Attributes:
        totals: The weighted sum of each tensor.
        shares: For each tensor, the total weight of those who gave it.
        alike: For each buffer, the value that all have given, or None once two have differed.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.totals: dict[str, Tensor] = {}
        self.shares: dict[str, float] = {}
        self.alike: dict[str, Tensor | None] = {}

    def add(self, weights: Weights, share: float) -> None:
        """Add `weights`, with `share` as their weight in the mean."""
        if share > 0:
            for key, value in averageable(weights).items():
                self._add(key, value, share, share, value)

    def merge(self, other: WeightedSum) -> None:
        """Add all that has been added to `other`."""
        for key, value in other.totals.items():
            self._add(key, value, 1.0, other.shares[key], other.alike.get(key))

    def _add(
        self, key: str, value: Tensor, factor: float, share: float, alike: Tensor | None
    ) -> None:
        """Add `factor * value` to one total, and `share` to its weight.

        `alike` is the tensor that all who make up `value` gave, if they agree.
        """
        total = self.totals.get(key)
        if total is not None and total.shape != value.shape:
            raise ValueError(
                f"{key!r} comes in different shapes, {tuple(total.shape)} and {tuple(value.shape)},"
                " so it has no mean."
            )
        if key in self.layout.buffers:
            self._compare_buffer(key, alike)
        if _is_integral(value):
            self.totals[key] = value.clone() if total is None else torch.maximum(total, value)
        elif total is None:
            self.totals[key] = value * factor
        else:
            total.add_(value, alpha=factor)
        self.shares[key] = self.shares.get(key, 0.0) + share

    def _compare_buffer(self, key: str, alike: Tensor | None) -> None:
        if alike is None:
            self.alike[key] = None
        elif key not in self.alike:
            self.alike[key] = alike.clone()
        else:
            earlier = self.alike[key]
            if earlier is not None and not earlier.equal(alike):
                self.alike[key] = None

    def mean(self) -> Weights:
        """Return the weighted mean of all that has been added."""
        means = {
            key: total if _is_integral(total) else (total / self.shares[key]).contiguous()
            for key, total in self.totals.items()
        }
        agreed = {key: value.contiguous() for key, value in self.alike.items() if value is not None}
        return Weights(means | agreed, self.layout)


def mix(models: Sequence[Weights], shares: Iterable[float]) -> Weights:
    """Return the weighted mean of some models, buffers included.

    Args:
        models: Weights of one architecture. Each tensor is averaged over the models that have it.
        shares: A weight for each model. They are scaled to sum to 1.
    """
    total = WeightedSum(models[0].layout)
    for model, share in zip(models, shares, strict=True):
        total.add(model.readable(), float(share))
    return total.mean()
