"""A network that the server trains in plain PyTorch, with an optimiser that it keeps from round to round."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedkin.core import trees
from fedkin.core.errors import RunError
from fedkin.core.weights import Weights
from fedkin.inspection.handling import set_mode, tensors_of

Losses = Callable[[nn.Module], Iterable[Tensor]]
Optimizer = Callable[[list[Tensor]], torch.optim.Optimizer]


@dataclass(frozen=True)
class Learner:
    """Weights with their optimiser's state. It may be part of a method's state."""

    weights: Weights
    moments: dict[int, Any] = field(default_factory=dict)


def fit(
    module: nn.Module,
    start: Learner,
    losses: Losses,
    make: Optimizer,
    clip: float | None,
    schedule: Callable[[int], float] | None,
) -> Learner:
    tensors = tensors_of(module)
    trained = [tensors[key] for key in sorted(start.weights.parameters())]
    optimizer = make(trained)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(start.moments)})
    scheduler = schedule and torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    set_mode(module, True)
    for loss in losses(module):
        optimizer.zero_grad()
        loss.backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(trained, clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
    tensors = tensors_of(module)  # training may have replaced a buffer
    end = Learner(
        Weights({key: tensors[key] for key in start.weights}, start.weights.layout),
        optimizer.state_dict()["state"],
    )
    if not trees.is_finite(end := trees.map_tensors(lambda value: value.detach().cpu(), end)):
        raise RunError(
            f"The server's training of {start.weights.layout.model} gave values that are not finite."
        )
    return end
