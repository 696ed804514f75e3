"""Walks over trees, which is what states and messages are.

A tree is made of dataclasses, lists, tuples and dicts. Its leaves are tensors, numbers and strings,
and the tensors of `Weights`.
"""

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

from fedkin.core.devices import in_one_copy
from fedkin.core.errors import RunError
from fedkin.core.weights import Weights

NUMBER_BYTES = 4
"""The traffic that a plain number counts as."""


def is_record(value: object) -> bool:
    """Return whether a value is an instance of a dataclass."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def fields_of(record: Any) -> dict[str, Any]:
    """Return the fields of a dataclass instance by name, without copying them."""
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def record_of(kind: type, fields: dict[str, Any]) -> Any:
    """Return an instance of a dataclass, frozen or not, without running its constructor."""
    record: object = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def leaves(tree: Any, bounded: bool = False) -> Iterator[Any]:
    """Yield all leaves but None. `bounded` leaves out the buffers that need not be finite."""
    if isinstance(tree, Weights):
        if bounded and tree.layout.unbounded:
            tree = tree.without(tree.layout.unbounded)
        yield from tree.values()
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
    """Yield every `Weights` in a tree."""
    if isinstance(tree, Weights):
        yield tree
    elif is_record(tree):
        yield from weights_in(fields_of(tree))
    elif isinstance(tree, dict):
        yield from weights_in(list(tree.values()))
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from weights_in(item)


def map_tensors(
    function: Callable[[Tensor], Tensor],
    tree: Any,
    on_weights: Callable[[Weights], Weights] | None = None,
) -> Any:
    """Return a tree of the same form, with a function applied to each tensor.

    Args:
        function: Gives the new tensor for each tensor.
        tree: The tree, which is not changed.
        on_weights: If it is given, it takes each `Weights` as a whole, in place of `function`.
    """
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Weights):
        if on_weights:
            return on_weights(tree)
        return Weights({key: function(value) for key, value in tree.items()}, tree.layout)
    if isinstance(tree, dict):
        return {key: map_tensors(function, value, on_weights) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        build = getattr(tree, "_make", type(tree))  # a named tuple is built by `_make`
        return build(map_tensors(function, item, on_weights) for item in tree)
    if is_record(tree):
        return record_of(type(tree), map_tensors(function, fields_of(tree), on_weights))
    return tree


def owned(tree: Any) -> Any:
    """Return the tree with tensors that own their memory. A slice would keep its stack alive."""
    return map_tensors(_with_own_memory, tree)


def on_cpu(tree: Any) -> Any:
    """Return the tree with all its tensors on the CPU. Those on a GPU come back in one copy."""
    away = {id(leaf): leaf for leaf in _off_the_cpu(tree)}
    if not away:
        return tree
    arrived = in_one_copy(away)
    return map_tensors(lambda tensor: arrived.get(id(tensor), tensor), tree)


def device_bytes(tree: Any) -> int:
    """Return the bytes of a tree's tensors that are not on the CPU."""
    return sum(leaf.nbytes for leaf in _off_the_cpu(tree))


def _off_the_cpu(tree: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_cpu)


def _with_own_memory(tensor: Tensor) -> Tensor:
    if tensor.untyped_storage().nbytes() == tensor.nbytes and tensor.is_contiguous():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def nbytes(tree: Any, skip: Container[int] = ()) -> int:
    """Return the bytes that a tree counts as in traffic.

    Args:
        tree: The tree. A tensor counts as its elements, and a number as `NUMBER_BYTES`.
        skip: The `id`s of tensors and arrays that are left out.

    Raises:
        RunError: If the size of a leaf is not known.
    """
    total = 0
    for leaf in leaves(tree):
        if isinstance(leaf, Tensor | np.ndarray):
            if id(leaf) not in skip:
                total += leaf.nbytes
        elif isinstance(leaf, str):
            total += len(leaf.encode())
        elif isinstance(leaf, bytes):
            total += len(leaf)
        elif isinstance(leaf, set | frozenset | range):
            total += nbytes(list(leaf))
        elif isinstance(leaf, torch.nn.Module):
            total += nbytes(leaf.state_dict(), skip)
        elif isinstance(leaf, SimpleNamespace):
            total += nbytes(vars(leaf), skip)
        elif isinstance(leaf, Number | np.generic | Enum) or callable(leaf):
            total += NUMBER_BYTES
        else:
            raise RunError(
                f"The bytes of a {type(leaf).__name__} cannot be counted. Make it a dataclass."
            )
    return total


def is_finite(tree: Any, skip: Container[int] = ()) -> bool:
    """Return whether a tree is finite throughout, apart from tensors whose `id` is in `skip`."""
    on_device = []
    for leaf in leaves(tree, bounded=True):
        if isinstance(leaf, Tensor):
            if id(leaf) in skip:
                continue
            if not leaf.is_cpu:
                on_device.append(leaf)
            elif not _is_finite_tensor(leaf):
                return False
        elif isinstance(leaf, float | np.floating | np.ndarray) and not np.isfinite(leaf).all():
            return False
    # One sum of them all waits for the device only once.
    if not on_device or _is_finite_tensor(torch.stack([leaf.sum() for leaf in on_device])):
        return True
    return all(map(_is_finite_tensor, on_device))


def _is_finite_tensor(tensor: Tensor) -> bool:
    # A finite sum proves it in one pass. A sum that overflows gets the exact test.
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())
