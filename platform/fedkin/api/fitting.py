"""Trains a network on the server in plain PyTorch, with an optimiser that lasts between rounds."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedkin.core import trees
from fedkin.core.errors import RunError
from fedkin.core.weights import Weights
from fedkin.inspection.module_tools import set_mode, tensors_of

Losses = Callable[[nn.Module], Iterable[Tensor]]
"""Takes the module that is being trained, and yields a scalar loss for each step."""
Optimizer = Callable[[list[Tensor]], torch.optim.Optimizer]
"""Builds a torch optimiser for some parameters."""


@dataclass(frozen=True)
class Learner:
    """Weights with the state of their optimiser, which `Federation.fit` takes and returns.

    It may be part of a method's state.

    Attributes:
        weights: The network's weights.
        moments: The optimiser's state, such as Adam's moments. It is empty before the first step.
    """

    weights: Weights
    moments: dict[int, Any] = field(default_factory=dict)


def fit(
    module: nn.Module,
    start: Learner,
    losses: Losses,
    make_optimizer: Optimizer,
    clip: float | None,
    schedule: Callable[[int], float] | None,
) -> Learner:
    """Train a module that holds `start.weights` in place, as `Federation.fit` describes."""
    tensors = tensors_of(module)
    parameters = [tensors[key] for key in sorted(start.weights.parameters())]
    optimizer = make_optimizer(parameters)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(start.moments)})
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule) if schedule else None

    set_mode(module, True)
    for loss in losses(module):
        optimizer.zero_grad()
        loss.backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(parameters, clip)
        optimizer.step()
        if scheduler:
            scheduler.step()

    tensors = tensors_of(module)  # training may have replaced a buffer
    weights = Weights({key: tensors[key] for key in start.weights}, start.weights.layout)
    on_device = Learner(weights, optimizer.state_dict()["state"])
    result = trees.map_tensors(lambda value: value.detach().cpu(), on_device)
    if not trees.is_finite(result):
        raise RunError(
            f"The server's training of {weights.layout.model} gave values that are not finite."
        )
    return result
