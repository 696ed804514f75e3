"""An upload as a change from what its client received. Methods do not say which that is, so it is found."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedkin.core import trees
from fedkin.core.trees import weights_in
from fedkin.core.weights import Weights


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

    return [
        other.only(sent)
        for other in list(filter(fits, weights_in(received))) or filter(fits, [initial])
    ]


def base(sent: Weights, among: Sequence[Weights], place: int | None) -> Tensor:
    return torch.zeros_like(sent.vector()) if place is None else among[place].vector()


class Start(NamedTuple):
    place: int | None
    """Among `starts`. None if the upload is a change already."""
    vector: Tensor
    is_fresh: bool
    """Whether the change is all of this turn's making."""


class UploadOrigins:
    """What one client has received and trained in one call."""

    def __init__(self, received: Any, initial: Weights) -> None:
        self._received, self._initial = received, initial
        self._began, self._made = list[Any](), list[Any]()

    def trained(self, began: Any, made: Any) -> None:
        self._began.append(began)
        self._made.append(made)

    def of(self, sent: Weights, to: Hashable) -> Start:
        """The k-th model for the mean named k, and else one that was trained from; of several, the nearest.

        What did not come out of training as it is, and lies nearer to zero than to those, is a change.
        """
        began, made = (set(map(id, trees.leaves(own))) for own in (self._began, self._made))
        among, vector = starts(sent, self._received, self._initial), sent.vector()
        used = [
            place
            for place, own in enumerate(among)
            if not began.isdisjoint(map(id, own.parameters().values()))
        ]
        places = [to] if isinstance(to, int) and 0 <= to < len(among) else used or range(len(among))
        gaps: dict[int | None, float] = {
            place: float((vector - among[place].vector()).norm()) for place in places
        }
        if not gaps or made.isdisjoint(map(id, sent.parameters().values())):
            gaps[None] = float(vector.norm())
        place = min(gaps, key=gaps.__getitem__)
        return Start(
            place, base(sent, among, place), place in used or (place is None and bool(among))
        )
