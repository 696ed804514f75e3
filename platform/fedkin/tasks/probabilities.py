"""What the tasks share whose models give a probability for each of their labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import place_of
from fedkin.tasks.task import Columns, Task


@dataclass(frozen=True)
class Probabilities(Task):
    has_probabilities = True

    def outputs(self, values: np.ndarray, prefix: str) -> Columns:
        chances = {prefix + name: values[:, place] for place, name in enumerate(self.labels)}
        return super().outputs(values, prefix) | chances

    def _probabilities(self, columns: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.stack([columns[f"p_{name}"] for name in self.labels], 1)

    def _weights(self, given: Any) -> tuple[float, ...]:
        """`train.class_weights` as a factor for each label, from a list or by their names."""
        if not isinstance(given, Mapping):
            if len(given) != self.classes:
                raise InputError(
                    f"train.class_weights has {len(given)} values for {self.classes} classes."
                )
            return tuple(given)
        weights = [1.0] * self.classes
        for name, weight in given.items():
            if (place := place_of(name, self.labels)) is None:
                raise unknown("label in train.class_weights", name, self.labels)
            weights[place] = weight
        return tuple(weights)
