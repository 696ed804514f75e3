"""torch's optimisers on stacked tensors. They work element by element, and all clients of a stack start together."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam

from fedkin.core.settings import Training


class StackedOptimizer:
    def __init__(self, settings: Training, mu: float, anchors: Mapping[str, Tensor]) -> None:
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
        if settings.optimizer != "sgd":
            adam(
                values,
                gradients,
                self._moment("first", weights),
                self._moment("second", weights),
                self._moment("largest", weights) if settings.amsgrad else [],
                [self._steps[key] for key in weights],
                decoupled_weight_decay=settings.optimizer == "adamw",
                amsgrad=settings.amsgrad,
                beta1=0.9,
                beta2=0.999,
                lr=settings.lr,
                weight_decay=settings.weight_decay,
                eps=1e-8,
                maximize=False,
            )
            return
        if settings.weight_decay:
            gradients = list(torch._foreach_add(gradients, values, alpha=settings.weight_decay))
        if settings.momentum:
            velocity = self._moment("first", weights)
            torch._foreach_mul_(velocity, settings.momentum)
            torch._foreach_add_(velocity, gradients)
            gradients = velocity
        torch._foreach_add_(values, gradients, alpha=-settings.lr)
