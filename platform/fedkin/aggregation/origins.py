"""Finds the weights from which an update started.

Compression, clipping and the robust rules work on the change that a client has made. A method
sends whole weights and does not say what they started from, so `train` records that here.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedkin.core import trees
from fedkin.core.weights import Weights


def tensor_sizes(weights: Weights) -> list[int]:
    """Return the number of elements of each tensor in `weights.vector()`, in its order."""
    return [weights[key].numel() for key in sorted(weights.parameters())]


def candidate_starts(sent: Weights, received: Any, initial: Weights) -> list[Weights]:
    """Return the weights that `sent` may have been trained from, cut down to its tensors.

    Args:
        sent: The weights that a client sends.
        received: The arguments of the call. All weights in them that fit `sent` are candidates.
        initial: The client's initial model, which is a candidate only if none of those fits.
    """
    shapes = {key: value.shape for key, value in sent.parameters().items()}

    def fits(other: Weights) -> bool:
        if other.layout.model != sent.layout.model:
            return False
        return all(key in other and other[key].shape == shape for key, shape in shapes.items())

    candidates = [other for other in trees.weights_in(received) if fits(other)]
    if not candidates and fits(initial):
        candidates = [initial]
    return [candidate.only(sent) for candidate in candidates]


def start_vector(sent: Weights, candidates: Sequence[Weights], position: int | None) -> Tensor:
    """Return the candidate at `position` as a vector, or zeros if `sent` is a change already."""
    if position is None:
        return torch.zeros_like(sent.vector())
    return candidates[position].vector()


class Start(NamedTuple):
    """Where an update started.

    Attributes:
        position: Its position among `candidate_starts`, or None if the update is a change already.
        vector: Its parameters, as one flat tensor.
        is_fresh: Whether the client has made all of the change during this call.
    """

    position: int | None
    vector: Tensor
    is_fresh: bool


class UpdateOrigins:
    """Remembers what one client has received and trained in one call.

    Args:
        received: The arguments of the call.
        initial: The client's initial model.
    """

    def __init__(self, received: Any, initial: Weights) -> None:
        self._received = received
        self._initial = initial
        self._training_inputs: list[Any] = []
        self._training_results: list[Any] = []

    def record_training(self, inputs: Any, results: Any) -> None:
        """Note the weights that one training started from or was anchored to, and its results."""
        self._training_inputs.append(inputs)
        self._training_results.append(results)

    def start_of(self, sent: Weights, to: Hashable) -> Start:
        """Return the start of the weights that the client sends to the mean `to`.

        An update to the mean named k starts from the k-th model that was received. Any other starts
        from a model that the client trained from. Distance decides only where that leaves several,
        or where the method has altered what `train` returned, which may have made it a change.
        """
        candidates = candidate_starts(sent, self._received, self._initial)
        trained_from = self._trained_from(candidates)
        positions: list[int | None]
        if isinstance(to, int) and 0 <= to < len(candidates):
            positions = [to]
        else:
            positions = list(trained_from or range(len(candidates)))
        if not positions or not _shares_a_parameter(sent, _leaf_ids(self._training_results)):
            positions.append(None)

        position = _nearest(sent, candidates, positions)
        is_fresh = bool(candidates) if position is None else position in trained_from
        return Start(position, start_vector(sent, candidates, position), is_fresh)

    def _trained_from(self, candidates: Sequence[Weights]) -> list[int]:
        inputs = _leaf_ids(self._training_inputs)
        return [
            position
            for position, candidate in enumerate(candidates)
            if _shares_a_parameter(candidate, inputs)
        ]


def _leaf_ids(tree: Any) -> set[int]:
    return set(map(id, trees.leaves(tree)))


def _shares_a_parameter(weights: Weights, tensor_ids: set[int]) -> bool:
    return not tensor_ids.isdisjoint(map(id, weights.parameters().values()))


def _nearest(
    sent: Weights, candidates: Sequence[Weights], positions: Sequence[int | None]
) -> int | None:
    """Return the position whose candidate is nearest to `sent`. None stands for zero."""
    if len(positions) == 1:
        return positions[0]
    vector = sent.vector()

    def distance(position: int | None) -> float:
        change = vector if position is None else vector - candidates[position].vector()
        return float(change.norm())

    return min(positions, key=distance)
