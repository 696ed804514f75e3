"""torch's optimisers, through their functions. Their classes load the compiler, which takes seconds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedkin.core.settings import OptimiserSettings


def moments_of(settings: OptimiserSettings) -> tuple[str, ...]:
    """What Adam keeps for each weight."""
    return ("first", "second", "largest")[: 2 + settings.amsgrad]


def adam_step(
    settings: OptimiserSettings,
    values: list[Tensor],
    gradients: list[Tensor],
    steps: list[Tensor],
    first: list[Tensor],
    second: list[Tensor],
    largest: Sequence[Tensor] = (),
) -> None:
    adam(
        values,
        gradients,
        first,
        second,
        list(largest),
        steps,
        has_complex=any(map(torch.is_complex, values)),
        decoupled_weight_decay=settings.optimizer == "adamw",
        amsgrad=settings.amsgrad,
        beta1=0.9,
        beta2=0.999,
        lr=settings.lr,
        weight_decay=settings.weight_decay,
        eps=1e-8,
        maximize=False,
    )


class LocalOptimiser:
    """A fresh optimiser over some models' parameters, each model's gradient being clipped by itself."""

    def __init__(self, models: list[list[Tensor]], settings: OptimiserSettings) -> None:
        self.models, self.settings = models, settings
        self._every = [value for own in models for value in own]
        self._state: dict[Tensor, Any] = {}

    def zero_grad(self) -> None:
        for value in self._every:
            value.grad = None

    @torch.no_grad()
    def step(self) -> None:
        settings, state = self.settings, self._state
        if settings.clip_norm is not None:
            for own in self.models:
                nn.utils.clip_grad_norm_(own, settings.clip_norm)
        values = [value for value in self._every if value.grad is not None]
        gradients: list[Any] = [value.grad for value in values]
        sparse = any(gradient.is_sparse for gradient in gradients)
        if settings.optimizer == "sgd":
            velocities = [state.get(value) for value in values]
            options: dict[str, Any] = {
                "dampening": 0,
                "nesterov": False,
                "maximize": False,
                "lr": settings.lr,
            }
            options |= {"weight_decay": settings.weight_decay, "momentum": settings.momentum}
            sgd(values, gradients, velocities, sparse, **options)
            state.update(zip(values, velocities))
        elif sparse:
            raise RuntimeError("Adam does not support sparse gradients")
        elif values:
            for value in (value for value in values if value not in state):
                state[value] = (
                    torch.zeros(()),
                    *(torch.zeros_like(value) for _ in moments_of(settings)),
                )
            adam_step(
                settings, values, gradients, *map(list, zip(*(state[value] for value in values)))
            )
