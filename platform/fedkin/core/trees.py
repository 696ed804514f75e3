"""Walks over state and messages: weights, tensors, numbers and strings in dataclasses, lists, tuples and dicts."""

import cmath
import dataclasses
from collections.abc import Callable, Container, Iterator
from enum import Enum
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedkin.core.errors import RunError
from fedkin.core.weights import Weights

NUMBER_BYTES = 4


def is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def record_of(kind: type, fields: dict[str, Any]) -> Any:
    """A dataclass instance with exactly these fields, frozen or not, without running its constructor."""
    record: object = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def leaves(tree: Any, bounded: bool = False) -> Iterator[Any]:
    """`bounded` leaves out the buffers that need not be finite."""
    if isinstance(tree, Weights):
        yield from (
            tree.without(tree.layout.unbounded) if bounded and tree.layout.unbounded else tree
        ).values()
    elif isinstance(tree, dict):
        yield from leaves(list(tree.values()), bounded)
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from leaves(item, bounded)
    elif is_record(tree):
        yield from leaves(fields_of(tree), bounded)
    elif tree is not None:
        yield tree


def weights_in(tree: Any) -> Iterator[Weights]:
    if isinstance(tree, Weights):
        yield tree
    elif isinstance(tree, dict | list | tuple) or is_record(tree):
        inner = fields_of(tree) if is_record(tree) else tree
        for item in inner.values() if isinstance(inner, dict) else inner:
            yield from weights_in(item)


def map_tensors(
    function: Callable[[Tensor], Tensor],
    tree: Any,
    whole: Callable[[Weights], Weights] | None = None,
) -> Any:
    """With `whole`, that takes the `Weights`."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Weights):
        return (
            whole(tree)
            if whole
            else Weights({key: function(value) for key, value in tree.items()}, tree.layout)
        )
    if isinstance(tree, dict):
        return {key: map_tensors(function, value, whole) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(
            map_tensors(function, item, whole) for item in tree
        )
    return (
        record_of(type(tree), map_tensors(function, fields_of(tree), whole))
        if is_record(tree)
        else tree
    )


def owned(tree: Any) -> Any:
    """The tree with tensors that own their memory: a slice would keep its whole stack alive."""

    def own(tensor: Tensor) -> Tensor:
        whole = tensor.untyped_storage().nbytes() == tensor.nbytes and tensor.is_contiguous()
        return tensor if whole else tensor.clone(memory_format=torch.contiguous_format)

    return map_tensors(own, tree)


def nbytes(tree: Any, skip: Container[int] = ()) -> int:
    """Elements times element size, leaving out the tensors whose `id` is in `skip`. A number takes four bytes."""
    total = 0
    for leaf in leaves(tree):
        if isinstance(leaf, Tensor | np.ndarray):
            total += 0 if id(leaf) in skip else leaf.nbytes
        elif isinstance(leaf, str | bytes):
            total += len(leaf.encode() if isinstance(leaf, str) else leaf)
        elif isinstance(leaf, set | frozenset | range):
            total += nbytes(list(leaf))
        elif isinstance(leaf, torch.nn.Module | SimpleNamespace):
            total += nbytes(
                leaf.state_dict() if isinstance(leaf, torch.nn.Module) else vars(leaf), skip
            )
        elif isinstance(leaf, Number | np.generic | Enum) or callable(leaf):
            total += NUMBER_BYTES
        else:
            raise RunError(
                f"The bytes of a {type(leaf).__name__} cannot be counted. Make it a dataclass."
            )
    return total


def is_finite(tree: Any, skip: Container[int] = ()) -> bool:
    for leaf in leaves(tree, bounded=True):
        if isinstance(leaf, Tensor):
            # A finite sum proves it in one pass; one that overflows gets the exact test.
            if (
                id(leaf) not in skip
                and not cmath.isfinite(leaf.sum().item())
                and not leaf.isfinite().all()
            ):
                return False
        elif isinstance(leaf, float | np.floating | np.ndarray) and not np.isfinite(leaf).all():
            return False
    return True
