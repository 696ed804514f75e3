"""The base class of the tasks whose models give a probability for each of their labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import place_of
from fedkin.tasks.task import Columns, Task


@dataclass(frozen=True)
class Probabilities(Task):
    """A task with one probability, one column and perhaps one weight for each label."""

    has_probabilities = True

    def outputs(self, values: np.ndarray, prefix: str) -> Columns:
        """Return the column `prediction`, and a column of probabilities for each label."""
        probabilities = {prefix + name: values[:, place] for place, name in enumerate(self.labels)}
        return super().outputs(values, prefix) | probabilities

    def _probabilities(self, columns: Mapping[str, np.ndarray]) -> np.ndarray:
        """Read the probabilities, [rows, labels], from the columns of predictions.parquet."""
        return np.stack([columns[f"p_{name}"] for name in self.labels], 1)

    def _weights(self, class_weights: Any) -> tuple[float, ...]:
        """Turn `train.class_weights`, a list or a mapping by name, into a factor for each label."""
        if not isinstance(class_weights, Mapping):
            if len(class_weights) != self.classes:
                raise InputError(
                    f"train.class_weights has {len(class_weights)} values"
                    f" for {self.classes} classes."
                )
            return tuple(class_weights)
        weights = [1.0] * self.classes
        for name, weight in class_weights.items():
            place = place_of(name, self.labels)
            if place is None:
                raise unknown("label in train.class_weights", name, self.labels)
            weights[place] = weight
        return tuple(weights)
