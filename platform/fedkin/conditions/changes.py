"""An upload as a change from what its client received. Methods do not say which that is, so it is found."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fedkin.core import trees
from fedkin.core.weights import Weights


def weights_in(tree: Any) -> Iterator[Weights]:
    if isinstance(tree, Weights):
        yield tree
    elif isinstance(tree, dict | list | tuple) or trees.is_record(tree):
        inner = trees.fields_of(tree) if trees.is_record(tree) else tree
        for item in inner.values() if isinstance(inner, dict) else inner:
            yield from weights_in(item)


def sizes_of(weights: Weights) -> list[int]:
    """Of the tensors in its `vector`."""
    return [weights[key].numel() for key in sorted(weights.parameters())]


def starts(sent: Weights, received: Any, initial: Weights) -> list[Weights]:
    """What `sent` may have been trained from: the like of it in what was received, or else in the initial model."""
    shapes = {key: value.shape for key, value in sent.parameters().items()}

    def fits(other: Weights) -> bool:
        return other.layout.model == sent.layout.model and all(
            k in other and other[k].shape == shapes[k] for k in shapes
        )

    return [other.only(sent) for other in list(filter(fits, weights_in(received))) or filter(fits, [initial])]


def nearest(sent: Weights, among: Sequence[Weights]) -> int | None:
    """The place of its start; None if it is nearer to zero, and so is a change already."""
    vector = sent.vector()
    gaps = [float(vector.norm()), *(float((vector - other.vector()).norm()) for other in among)]
    return place - 1 if (place := gaps.index(min(gaps))) else None


def base(sent: Weights, among: Sequence[Weights], place: int | None) -> Tensor:
    return torch.zeros_like(sent.vector()) if place is None else among[place].vector()
