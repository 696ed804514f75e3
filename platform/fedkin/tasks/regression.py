"""A measurement for each row. Models learn it standardised; measures and predictions are in its own units."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedkin.tasks.measure import Measure, mean_of, ratio
from fedkin.tasks.task import Columns, Task, deciles

if TYPE_CHECKING:
    from torch import Tensor


def _moments(centre: float, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    offsets = labels - centre
    return np.stack(
        [np.ones(len(labels)), offsets, offsets**2, (predictions[:, 0] - labels) ** 2], 1
    )


def _centred_moments(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return _moments(labels.mean(), predictions, labels)


def _r2(stat: np.ndarray) -> np.ndarray:
    rows, total, squares, errors = np.moveaxis(stat, -1, 0)
    spread = squares - total**2 / np.maximum(rows, 1)
    return 1 - errors / np.where(spread > 1e-12 * squares, spread, np.nan)


@dataclass(frozen=True)
class Regression(Task):
    mean: float = 0.0
    deviation: float = 1.0

    name = "regression"
    own_metric = "rmse"
    has_measurement = True
    has_label_columns = True
    scores_are_shares = False
    question = "The value of {label}."
    trivial_words = "giving every row its site's mean"
    plot = "measurements"
    strata = staticmethod(deciles)  # type: ignore[assignment]

    @cached_property
    def measures(self) -> Mapping[str, Measure]:
        def squared(p: np.ndarray, y: np.ndarray) -> np.ndarray:
            return mean_of((p[:, 0] - y) ** 2)

        typical = "the typical error of a prediction, in the outcome's own units; lower is better"
        explained = "the share of the outcome's variance that is explained; 1 is perfect"
        return {
            "rmse": Measure(
                "RMSE", typical, squared, lambda stat: np.sqrt(ratio(stat).clip(0)), sign=-1
            ),
            "mae": Measure(
                "MAE",
                typical.replace("typical", "mean"),
                lambda p, y: mean_of(abs(p[:, 0] - y)),
                sign=-1,
            ),
            # A few rows may have next to no variance.
            "r2": Measure(
                "R²",
                explained,
                partial(_moments, self.mean),
                _r2,
                fewest=20,
                centred=_centred_moments,
            ),
            "loss": Measure(
                "loss",
                "squared error",
                squared,
                lambda stat: ratio(stat) / self.deviation**2,
                sign=-1,
            ),
        }

    def fitted(self, labels: np.ndarray) -> Self:
        return replace(
            self,
            mean=float(labels.mean()),
            deviation=float(labels.std()) if np.ptp(labels) else 1.0,
        )

    def described(self) -> dict[str, Any]:
        return {"name": self.name, "mean": self.mean, "deviation": self.deviation}

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return ((labels - self.mean) / self.deviation).astype(np.float32)

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits[:, 0] - targets.reshape(-1)).square()

    def in_units(self, linked: Any) -> Any:
        return (
            linked.astype(float) if isinstance(linked, np.ndarray) else linked
        ) * self.deviation + self.mean

    def example_labels(self, rows: int) -> np.ndarray:
        return self.mean + self.deviation * np.sin(np.arange(rows))

    def trivial(self, labels: np.ndarray) -> np.ndarray:
        return (labels.mean(keepdims=True) - self.mean) / self.deviation

    def columns(self, predictions: np.ndarray, labels: np.ndarray) -> Columns:
        return {"label": labels, "prediction": predictions[:, 0]}

    def parsed(self, columns: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return columns["prediction"][:, None], columns["label"]
