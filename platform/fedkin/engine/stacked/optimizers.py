"""torch's optimisers on stacked tensors. They work element by element, and all clients of a stack start together."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from fedkin.core.settings import OptimiserSettings
from fedkin.engine.optimiser import adam_step, moments_of


def _clipped(names: list[str], gradients: list[Tensor], most: float) -> list[Tensor]:
    """As `clip_grad_norm_` does, for each client and each part."""
    parts = [
        head if found and head.isdecimal() else ""
        for head, found, _ in (name.partition("/") for name in names)
    ]
    squares: dict[str, Tensor | int] = defaultdict(int)
    for part, gradient in zip(parts, gradients):
        squares[part] += gradient.square().reshape(len(gradient), -1).sum(1)
    factors = {part: (most / (total**0.5 + 1e-6)).clamp(max=1) for part, total in squares.items()}
    return [x * factors[part].view(-1, *[1] * (x.dim() - 1)) for part, x in zip(parts, gradients)]


class StackedOptimizer:
    def __init__(
        self, settings: OptimiserSettings, mu: float, anchors: Mapping[str, Tensor]
    ) -> None:
        self.settings, self.mu, self.anchors = settings, mu, anchors
        self._moments: dict[tuple[str, str], Tensor] = {}
        self._steps: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))

    def _moment(self, name: str, weights: Mapping[str, Tensor]) -> list[Tensor]:
        for key, weight in weights.items():
            if (name, key) not in self._moments:
                self._moments[name, key] = torch.zeros_like(weight)
        return [self._moments[name, key][: len(weight)] for key, weight in weights.items()]

    def step(self, weights: Mapping[str, Tensor], gradients: list[Tensor]) -> None:
        """Update `weights` in place. The stack may have narrowed since the last step."""
        settings, values = self.settings, list(weights.values())
        if not values:
            return
        for position, (key, weight) in enumerate(weights.items()):
            if key in self.anchors:
                pull = weight - self.anchors[key][: len(weight)]
                gradients[position] = gradients[position].add(pull, alpha=self.mu)
        if settings.clip_norm is not None:
            gradients = _clipped(list(weights), gradients, settings.clip_norm)
        if settings.optimizer != "sgd":
            moments = [self._moment(name, weights) for name in moments_of(settings)]
            adam_step(settings, values, gradients, [self._steps[key] for key in weights], *moments)
            return
        if settings.weight_decay:
            gradients = list(torch._foreach_add(gradients, values, alpha=settings.weight_decay))
        if settings.momentum:
            velocity = self._moment("first", weights)
            torch._foreach_mul_(velocity, settings.momentum)
            torch._foreach_add_(velocity, gradients)
            gradients = velocity
        torch._foreach_add_(values, gradients, alpha=-settings.lr)
