"""One of several classes for each row. With two, one of them is the outcome, and its risk is measured too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedkin.core.lazy import F, torch
from fedkin.core.settings import Training
from fedkin.tasks import binary
from fedkin.tasks.measure import Measure, mean_of, one_row
from fedkin.tasks.probabilities import Probabilities
from fedkin.tasks.task import SMALLEST_PROBABILITY, Columns, Linker, on_device

if TYPE_CHECKING:
    from torch import Tensor


def chance_of(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The probability given to each true label, floored above zero."""
    return np.maximum(
        np.take_along_axis(probabilities, labels[:, None], 1)[:, 0], SMALLEST_PROBABILITY
    )


def _recalls(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    true = y[:, None] == np.unique(y)
    return np.hstack([true & (p.argmax(1) == y)[:, None], true]) * float(true.shape[1] > 1)


def _f1(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    rows, guess, classes = np.arange(len(y)), p.argmax(1), p.shape[1]
    terms = np.zeros((len(y), 2 * classes))
    terms[rows, y], terms[rows, classes + y] = 2 * (guess == y), 1
    terms[rows, classes + guess] += 1
    return terms


def _rarest_class(y: np.ndarray) -> float:
    counts = np.unique(y, return_counts=True)[1]
    return 1 / (len(counts) * counts.min())


MEASURES = {
    "accuracy": Measure(
        "accuracy",
        "the share of rows that get the right class",
        lambda p, y: mean_of(p.argmax(1) == y),
        step=one_row,
    ),
    "balanced_accuracy": Measure(
        "balanced accuracy",
        "the share of rows that get the right class, with each of a site's classes counting equally",
        _recalls,
        merge="rows",
        step=_rarest_class,
    ),
    "macro_f1": Measure(
        "macro F1",
        "precision and recall together, averaged over classes",
        _f1,
        merge="clients",
        step=one_row,
    ),
    "brier": replace(
        binary.MEASURES["brier"],
        terms=lambda p, y: mean_of(np.square(p, dtype=float).sum(1) - 2 * chance_of(p, y) + 1),
    ),
    "loss": Measure(
        "loss", "cross-entropy", lambda p, y: mean_of(-np.log(chance_of(p, y))), sign=-1
    ),
}


@dataclass(frozen=True)
class Classification(Probabilities):
    positive: int | None = None
    """Of two classes, the outcome."""
    threshold: float | None = None  # type: ignore[assignment]
    focal: float = 0.0
    class_weights: tuple[float, ...] | None = None

    name = "classification"
    own_metric = "accuracy"
    has_classes = True
    has_row_classes = True
    has_label_columns = True
    counts_labels = True
    takes_positive = True
    strata_by_row = True
    question = "Which of {classes:,} classes {label} is."
    trivial_words = "giving every row its site's commonest class and usual risk"
    plot = "classes"

    @cached_property
    def measures(self) -> Mapping[str, Measure]:
        if (positive := self.positive) is None:
            return MEASURES
        own = binary.MEASURES | binary.at_threshold(
            0.5 if self.threshold is None else self.threshold
        )
        forms = self.of_outcome, (lambda y: (y[:, None] == positive).astype(np.int8))
        return MEASURES | {name: measure.through(*forms) for name, measure in own.items()}

    def of_outcome(self, probabilities: np.ndarray) -> np.ndarray:
        """Each row's risk of the outcome and its log odds, [rows, 2], from the probabilities of the two classes."""
        assert self.positive is not None
        yes = probabilities[:, self.positive, None].astype(float)
        no = probabilities[:, 1 - self.positive, None]
        # An export's risk may have rounded to 1, which the other class's probability undoes.
        total = yes + no
        with np.errstate(invalid="ignore"):  # A row with no probability at all has no risk: NaN.
            return binary.with_log_odds(yes / total, no / total)

    @staticmethod
    def strata(labels: np.ndarray) -> np.ndarray:
        return labels

    def _trained_by(self, train: Training, labels: np.ndarray) -> Self:
        weights: Any = train.class_weights or None
        if weights == "balanced":
            counts = self.counts(labels)
            weights = np.where(
                counts, counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1), 1
            ).tolist()
        return replace(self, focal=train.focal, class_weights=weights and self._weights(weights))

    def described(self) -> dict[str, Any]:
        return {"name": self.name, "positive": self.positive}

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        weight = (
            None
            if self.class_weights is None
            else on_device(self.class_weights, logits.device).to(logits.dtype)
        )
        loss = F.cross_entropy(logits, targets, weight, reduction="none")
        if self.focal and not targets.is_floating_point():
            missed = -torch.expm1(-F.cross_entropy(logits, targets, reduction="none"))
            loss = loss * missed.clamp_min(SMALLEST_PROBABILITY) ** self.focal
        return loss.flatten(1).mean(1) if loss.dim() > 1 else loss

    def link(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def scored(self, linker: Linker, logits: Sequence[Tensor]) -> Tensor:
        if self.positive is None:
            return linker(logits)
        return linker(
            [binary.bounded(part.double() - part.amax(1, keepdim=True)) for part in logits]
        )

    def mended(self, linked: Tensor) -> Tensor:
        return linked.clamp_min(0) / linked.clamp_min(0).sum(1, keepdim=True)

    def confidence(self, logits: Tensor) -> Tensor:
        return logits.softmax(1).amax(1, keepdim=True)

    def tuned(self, predictions: np.ndarray, labels: np.ndarray) -> Self:
        if self.positive is None or not len(labels):
            return self
        return replace(
            self,
            threshold=binary.youden(self.of_outcome(predictions)[:, 0], labels == self.positive),
        )

    def by_class(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.stack([self.counts(labels[predictions.argmax(1) == labels]), self.counts(labels)])

    def counts(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels.ravel(), minlength=self.classes)

    def events(self, labels: np.ndarray) -> int | None:
        return None if self.positive is None else int((labels == self.positive).sum())

    def example_labels(self, rows: int) -> np.ndarray:
        return np.arange(rows) % self.classes

    def trivial(self, labels: np.ndarray) -> np.ndarray:
        return self.counts(labels) / max(labels.size, 1)

    def decided(self, values: np.ndarray) -> np.ndarray:
        return np.array(self.labels)[values.argmax(1)]

    def outputs(self, values: np.ndarray, prefix: str) -> Columns:
        if self.threshold is None:
            return super().outputs(values, prefix)
        return super().outputs(values, prefix) | {
            "flagged": self.of_outcome(values)[:, 0] > self.threshold
        }

    def columns(self, predictions: np.ndarray, labels: np.ndarray) -> Columns:
        columns = {"label": np.array(self.labels)[labels], **self.outputs(predictions, "p_")}
        if self.positive is not None:
            columns["log_odds"] = self.of_outcome(predictions)[:, 1]
        return columns

    def parsed(self, columns: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        number = {name: place for place, name in enumerate(self.labels)}
        return self._probabilities(columns), np.array(
            [number[name] for name in columns["label"]], np.int64
        )
