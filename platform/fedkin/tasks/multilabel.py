"""Several outcomes for each row, each 1 for yes, 0 for no or -1 for unknown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.lazy import F, torch
from fedkin.core.settings import Training
from fedkin.tasks import binary, classification
from fedkin.tasks.measure import Measure, one_row
from fedkin.tasks.probabilities import Probabilities
from fedkin.tasks.task import SMALLEST_PROBABILITY, Columns, Linker, on_device

if TYPE_CHECKING:
    from torch import Tensor


@binary.of_risks
def _f1(risks: np.ndarray, flags: np.ndarray) -> np.ndarray:
    said, true = (risks > 0.5) & (flags >= 0), flags > 0
    return np.hstack([2.0 * (said & true), said.astype(float) + true])


def _surprise(risks: np.ndarray, flags: np.ndarray) -> np.ndarray:
    return -np.log(np.where(flags > 0, risks, 1 - risks).clip(SMALLEST_PROBABILITY))


MEASURES = binary.MEASURES | {
    "accuracy": Measure(
        "accuracy",
        "the share of known outcomes that are called right",
        binary.over_cells(lambda risks, flags: 1.0 * ((risks > 0.5) == flags)),
        step=one_row,
    ),
    "macro_f1": replace(classification.MEASURES["macro_f1"], terms=_f1),
    "micro_f1": Measure(
        "micro F1",
        "precision and recall together, over all outcomes",
        lambda risks, flags: _f1(risks, flags).reshape(len(flags), 2, -1).sum(2),
        step=one_row,
    ),
    "loss": replace(classification.MEASURES["loss"], terms=binary.over_cells(_surprise)),
}


@dataclass(frozen=True)
class MultiLabel(Probabilities):
    weights: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The factors on each outcome's no, and on its yes."""

    name = "multilabel"
    own_metric = "auroc"
    measures = MEASURES
    has_flags = True
    has_label_columns = True
    counts_labels = True
    question = "Whether each of {outcomes} is present."
    trivial_words = "giving every row its site's usual risks"
    event_words = "at least one outcome"
    plot = "risks"

    @staticmethod
    def strata(labels: np.ndarray) -> np.ndarray:
        """A row's rarest outcome."""
        rarity = (labels > 0).sum(0).argsort(kind="stable").argsort()
        return np.where(labels > 0, rarity, len(rarity)).min(1)

    def _trained_by(self, train: Training, labels: np.ndarray) -> Self:
        if train.focal:
            raise InputError(f"train.focal is not for {self.name}.")
        if train.class_weights == "balanced":
            known = (labels >= 0).sum(0)
            no, yes = (
                tuple((known / 2 / np.maximum((labels == flag).sum(0), 1)).tolist())
                for flag in (0, 1)
            )
            return replace(self, weights=(no, yes))
        given = train.class_weights
        return (
            replace(self, weights=((1.0,) * self.classes, self._weights(given))) if given else self
        )

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        no, yes = (1.0, 1.0) if self.weights is None else on_device(self.weights, logits.device)
        loss = yes * targets * F.softplus(-logits) + no * (1 - targets) * F.softplus(logits)
        return (loss * (targets >= 0)).mean(1)

    def link(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def scored(self, linker: Linker, logits: Sequence[Tensor]) -> Tensor:
        """The probability of yes for each outcome, and then that of no."""
        margins = [binary.bounded(part) for part in logits]
        return torch.cat([linker(margins), linker([-part for part in margins])], 1)

    def predictions(self, linked: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return binary.with_log_odds(*np.split(linked, 2, 1))

    def mended(self, linked: Tensor) -> Tensor:
        return linked.clamp(0, 1)

    def confidence(self, logits: Tensor) -> Tensor:
        return torch.sigmoid(logits.abs())

    def counts(self, labels: np.ndarray) -> np.ndarray:
        return (labels > 0).sum(0)

    def events(self, labels: np.ndarray) -> int:
        return int((labels > 0).any(1).sum())

    def example_labels(self, rows: int) -> np.ndarray:
        return ((np.arange(rows)[:, None] + np.arange(self.classes)) % 2).astype(np.int8)

    def trivial(self, labels: np.ndarray) -> np.ndarray:
        return self.counts(labels) / np.maximum((labels >= 0).sum(0), 1)

    def decided(self, values: np.ndarray) -> np.ndarray:
        return (values > 0.5).astype(np.int8)

    def _named(self, values: np.ndarray) -> np.ndarray:
        names = np.array(self.labels)
        return np.array(["; ".join(names[row]) or "none" for row in values > 0.5], str)

    def outputs(self, values: np.ndarray, prefix: str) -> Columns:
        return super().outputs(values, prefix) | {"prediction": self._named(values)}

    def columns(self, predictions: np.ndarray, labels: np.ndarray) -> Columns:
        flags = {
            f"label_{name}": np.ma.masked_less(own, 0) for name, own in zip(self.labels, labels.T)
        }
        risks = predictions[:, : self.classes]
        log_odds = {
            f"log_odds_{name}": column
            for name, column in zip(self.labels, predictions.T[self.classes :])
        }
        return {"label": self._named(labels), **flags, **self.outputs(risks, "p_"), **log_odds}

    def parsed(self, columns: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        flags = np.stack([columns[f"label_{name}"] for name in self.labels], 1)
        risks = self._probabilities(columns)
        if f"log_odds_{self.labels[0]}" in columns:
            predictions = np.column_stack(
                [risks, *(columns[f"log_odds_{name}"] for name in self.labels)]
            )
        else:  # The first release stored only the risks.
            predictions = binary.with_log_odds(risks, 1 - risks)
        return predictions, np.nan_to_num(flags, nan=-1).astype(np.int8)
