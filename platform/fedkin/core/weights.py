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
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fedkin.core.layout import LOOSE, Layer, LayerChoice, Layout

Scalar = float | Tensor
COUNTER = "num_batches_tracked"


class Weights(Mapping[str, Tensor]):
    """Some or all of one model's tensors. Nothing here changes a tensor in place.

    Arithmetic, norms and `vector` cover parameters alone. The result keeps the buffers of the operand whose BatchNorm
    has seen more batches, and else the left one's. Only `mix` and the server's means combine buffers.
    `a | b` lays b over a.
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
        return self._tensors.keys()

    def values(self) -> ValuesView[Tensor]:
        return self._tensors.values()

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def __repr__(self) -> str:
        return f"Weights({self.layout.model}: {', '.join(self)})"

    def _with(self, tensors: dict[str, Tensor]) -> Weights:
        return type(self)(tensors, self.layout)

    def _adopt(self, other: Weights) -> Weights:
        """`other` in a form that can be combined with this."""
        return other

    def __or__(self, other: Weights) -> Weights:
        mine = other._adopt(self)
        return mine._overlaid(mine._adopt(other))

    def _overlaid(self, other: Weights) -> Weights:
        return self._with(self._tensors | other._tensors)

    def current(self) -> Weights:
        """Return these weights for fedkin to read at once. Lent ones then make no copies."""
        return self

    def _select(self, keys: Container[str]) -> Weights:
        return self._with({key: value for key, value in self._tensors.items() if key in keys})

    def keys_named(self, names: Iterable[str]) -> set[str]:
        """Return the keys of other `Weights`, or those that some names of tensors, layers and modules stand for."""
        return (
            set(names) if isinstance(names, Weights) else self.layout.keys_named(names, self.keys())
        )

    def only(self, keys: Iterable[str]) -> Weights:
        """Keep the tensors that other `Weights` have, or that some names stand for. An unknown name is an error."""
        return self._select(self.keys_named(keys))

    def without(self, keys: Iterable[str]) -> Weights:
        """Keep the tensors that `only` would drop."""
        return self._select(self.keys() - self.keys_named(keys))

    def of(self, layers: Iterable[Layer]) -> Weights:
        return self._select({key for layer in layers for key in layer.keys})

    def first(self, count: int) -> Weights:
        """Layers 1 to `count`."""
        self.layout.require_layers(count)
        return self.of(self.layout.layers[:count])

    def head(self, choice: LayerChoice = 1) -> Weights:
        return self.of(self.layout.choose(choice))

    def body(self, choice: LayerChoice = 1) -> Weights:
        """All but `head(choice)`."""
        return self.without(self.head(choice))

    def typed(self, *patterns: str) -> Weights:
        """The tensors of the modules of some classes, such as `BatchNorm`, `Conv*` or `norm`. There may be none."""
        return self.of(self.layout.typed(*patterns))

    def parameters(self) -> Weights:
        return self._select(self.keys() - self.layout.buffers)

    def vector(self) -> Tensor:
        """The parameters as one flat tensor, in the order of their names."""
        parts = [self[key].flatten() for key in sorted(self.parameters())]
        return torch.cat(parts) if parts else torch.zeros(0)

    def with_vector(self, vector: Tensor) -> Weights:
        """The inverse of `vector`."""
        keys = sorted(self.parameters())
        parts = vector.split([self[key].numel() for key in keys])
        return self._with(
            self._tensors | {key: part.view(self[key].shape) for key, part in zip(keys, parts)}
        )

    def norm(self) -> float:
        return float(self.vector().norm())

    def dot(self, other: Weights) -> Tensor:
        """The inner product of the parameters. Unlike `norm`, it keeps a step stacked."""
        return (self * other)._total()

    def _total(self) -> Tensor:
        return torch.stack([value.sum() for value in self.parameters().values()]).sum()

    def map(self, function: Callable[..., Tensor], *others: Weights) -> Weights:
        """Apply `function` to each parameter, together with its namesakes in `others`."""
        return self._beside(others)._map(function, *others)

    def _beside(self, others: Iterable[Weights | Scalar]) -> Weights:
        return reduce(
            lambda mine, x: x._adopt(mine) if isinstance(x, Weights) else mine, others, self
        )

    def _map(self, function: Callable[..., Tensor], *others: Weights) -> Weights:
        return self._update(lambda *columns: list(map(function, *columns)), *others)

    def __add__(self, other: Weights | Scalar) -> Weights:
        return self._beside([other])._update(torch._foreach_add, other)

    def __sub__(self, other: Weights | Scalar) -> Weights:
        return self._beside([other])._update(torch._foreach_sub, other)

    def __mul__(self, other: Weights | Scalar) -> Weights:
        return self._beside([other])._update(torch._foreach_mul, other)

    def __truediv__(self, other: Weights | Scalar) -> Weights:
        return self._beside([other])._update(torch._foreach_div, other)

    def __neg__(self) -> Weights:
        return self * -1.0

    __rmul__ = __mul__
    __array_ufunc__ = None  # so that a numpy number on the left defers to __rmul__

    def _update(self, operation: Callable[..., Any], *others: Weights | Scalar) -> Weights:
        keys = [key for key in self._tensors if key not in self.layout.buffers]
        if not keys:
            return self
        columns = [
            [x._tensors[key] for key in keys] if isinstance(x, Weights) else float(x)
            for x in (self, *others)
        ]
        return self._with(
            self._tensors | self._newer(others) | dict(zip(keys, operation(*columns)))
        )

    def _newer(self, others: Iterable[Weights | Scalar]) -> dict[str, Tensor]:
        """So that `w + (mean - w) * lr` has the mean's statistics."""
        counters = [
            key for key in self.layout.buffers if key.endswith(COUNTER) and key in self._tensors
        ]
        rivals = [
            x
            for x in others
            if isinstance(x, Weights) and any(x._tensors.get(k) is not self[k] for k in counters)
        ]
        if not rivals:
            return {}
        newest = max(
            [self, *rivals], key=lambda x: sum(int(x._tensors.get(key, 0)) for key in counters)
        )
        return {
            key: newest[key]
            for key in self.layout.buffers
            if key in newest and key in self._tensors
        }


def _is_whole(value: Tensor) -> bool:
    return not (value.is_floating_point() or value.is_complex())


def averageable(weights: Weights) -> Weights:
    """Return weights whose types can hold a sum and a mean. A model's buffers keep their types.

    Whole numbers and flags become float64, in which their sums are exact, and half precision becomes float32.
    """
    widened = {}
    for key, value in weights.items():
        if not isinstance(value, Tensor):
            raise TypeError(
                f"Weights hold tensors, and {key!r} is of the type {type(value).__name__}."
            )
        if value.dtype is torch.float32 or key in weights.layout.buffers:
            continue
        if _is_whole(value):
            widened[key] = value.double()
        elif value.element_size() < 4:
            widened[key] = value.float()
    return weights | Weights(widened, weights.layout) if widened else weights


class WeightedSum:
    """A running weighted mean. Each tensor is averaged over those who gave it.

    Only a model's buffers of whole numbers, such as BatchNorm's count of batches, take the maximum.
    A buffer that all give alike stays exactly as it is: rounding would spoil a mask or a table of positions.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.totals: dict[str, Tensor] = {}
        self.shares: dict[str, float] = {}
        self.alike: dict[str, Tensor | None] = {}

    def add(self, weights: Weights, share: float) -> None:
        if share > 0:
            for key, value in averageable(weights).items():
                self._add(key, value, share, share, value)

    def merge(self, other: WeightedSum) -> None:
        for key, value in other.totals.items():
            self._add(key, value, 1.0, other.shares[key], other.alike.get(key))

    def _add(
        self, key: str, value: Tensor, factor: float, share: float, alike: Tensor | None
    ) -> None:
        """`alike` is the tensor that all who make up `value` gave, if they agree."""
        total = self.totals.get(key)
        if total is not None and total.shape != value.shape:
            raise ValueError(
                f"{key!r} comes in different shapes, {tuple(total.shape)} and {tuple(value.shape)}, so it has no mean."
            )
        if key in self.layout.buffers:
            known = self.alike.setdefault(key, None if alike is None else alike.clone())
            if known is not None and (alike is None or not known.equal(alike)):
                self.alike[key] = None
        if _is_whole(value):
            self.totals[key] = value.clone() if total is None else torch.maximum(total, value)
        elif total is None:
            self.totals[key] = value * factor
        else:
            total.add_(value, alpha=factor)
        self.shares[key] = self.shares.get(key, 0.0) + share

    def mean(self) -> Weights:
        means = {
            k: (v / self.shares[k]).contiguous() if not _is_whole(v) else v
            for k, v in self.totals.items()
        }
        return Weights(
            means | {k: v.contiguous() for k, v in self.alike.items() if v is not None}, self.layout
        )


def mix(models: Sequence[Weights], shares: Iterable[float]) -> Weights:
    """The convex mixture of `models`, buffers included. The shares are scaled to sum to 1."""
    total = WeightedSum(models[0].layout)
    for model, share in zip(models, shares, strict=True):
        total.add(model.current(), float(share))
    return total.mean()
