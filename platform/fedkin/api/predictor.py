"""What a client ends up with. The same predictor is scored and exported."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from fedkin.core.weights import Weights
from fedkin.tasks.classification import Classification
from fedkin.tasks.task import Task

CLASSES = Classification(())


@dataclass(frozen=True, eq=False)
class Predictor:
    """One model, or a backbone with an expert that takes over as far as it is sure of itself."""

    weights: Weights
    expert: Weights | None = None
    temperature: float = 1.0
    cluster: int | None = None
    """The cluster that the method puts this client in, if it has clusters."""
    context: Any = None
    """Unless it is None, the method's `readout(z, ops)` makes the logits, and finds this in `ops.context`."""
    method: str = ""
    """In a blend of several runs, the one whose readout that is."""

    shares = (1.0,)

    @property
    def members(self) -> list["Predictor"]:
        return [self]

    @property
    def models(self) -> list[Weights]:
        return [self.weights] if self.expert is None else [self.weights, self.expert]

    def confidence(self, expert_logits: Tensor, task: Task = CLASSES) -> Tensor:
        return task.confidence(expert_logits / self.temperature)

    def probabilities(self, logits: Sequence[Tensor], task: Task = CLASSES) -> Tensor:
        """Probabilities [rows, classes, ...], or what else the task links to, from the logits of each of `models`."""
        if self.expert is None:
            return task.link(logits[0])
        c = self.confidence(logits[1], task)
        return c * task.link(logits[1]) + (1 - c) * task.link(logits[0])


@dataclass(frozen=True, eq=False)
class Blend:
    """A weighted mean of predictors' probabilities."""

    members: list[Predictor]
    shares: list[float]

    cluster = None

    @property
    def models(self) -> list[Weights]:
        return [model for member in self.members for model in member.models]

    def probabilities(self, logits: Sequence[Tensor], task: Task = CLASSES) -> Tensor:
        remaining = iter(logits)
        parts = [
            member.probabilities([next(remaining) for _ in member.models], task)
            for member in self.members
        ]
        return sum(
            (share * part for share, part in zip(self.shares[1:], parts[1:])),
            self.shares[0] * parts[0],
        )


def scored(predictor: Predictor | Blend, logits: Sequence[Tensor], task: Task) -> np.ndarray:
    """The predictor's probabilities in the form that `task.predictions` takes, which keeps the order of the logits."""
    return task.scored(partial(predictor.probabilities, task=task), logits).numpy()
