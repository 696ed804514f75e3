"""The loss and the measures of classification and segmentation. Methods do not know which they serve."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

SMALLEST_PROBABILITY = 1e-12


class Tally(NamedTuple):
    """One predictor's marks on some rows. Each measure is a mean over the rows, and NaN if there are none."""

    rows: int = 0
    accuracy: float = np.nan
    loss: float = np.nan
    macro_f1: float = np.nan
    dice: float = np.nan


@dataclass(frozen=True)
class Task:
    name: Literal["classification", "segmentation"]
    classes: int
    focal: float = 0.0
    class_weights: tuple[float, ...] | None = None

    @property
    def metric(self) -> str:
        """The headline measure."""
        return "dice" if self.name == "segmentation" else "accuracy"

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row, from logits [rows, classes, ...] and class numbers or probabilities."""
        weight = None if self.class_weights is None else _on_device(self.class_weights, logits.device)
        loss = F.cross_entropy(logits, targets, weight, reduction="none")
        if self.focal and not targets.is_floating_point():
            missed = -torch.expm1(-F.cross_entropy(logits, targets, reduction="none"))
            loss = loss * missed.clamp_min(SMALLEST_PROBABILITY) ** self.focal
        return loss.flatten(1).mean(1) if loss.dim() > 1 else loss

    def mark(self, probabilities: Tensor, labels: Tensor) -> tuple[Tally, np.ndarray]:
        """The tally, and each class's hits and size as [2, classes]. Segmentation counts pixels."""
        if not len(labels):
            return Tally(), np.zeros((2, self.classes), np.int64)
        p, truth = probabilities.numpy(), labels.numpy()
        guess = p.argmax(1)
        hits, size, guessed = (
            np.bincount(x.ravel(), minlength=self.classes) for x in (truth[guess == truth], truth, guess)
        )
        present = size + guessed > 0
        tally = Tally(
            rows=len(truth),
            accuracy=float(hits.sum() / truth.size),
            loss=float(-np.log(chance_of(p, truth)).mean()),
            macro_f1=float((2 * hits[present] / (size + guessed)[present]).mean()),
            dice=dice(guess, truth, self.classes) if self.name == "segmentation" else np.nan,
        )
        return tally, np.stack([hits, size])


@functools.cache
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values).to(device, non_blocking=True)


def chance_of(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The probability given to each true label, floored above zero."""
    return np.maximum(np.take_along_axis(probabilities, truth[:, None], 1)[:, 0], SMALLEST_PROBABILITY)


def dice(guess: np.ndarray, truth: np.ndarray, classes: int) -> float:
    """The mean over images [images, height, width] and foreground classes; 1 where both masks are empty."""
    scores = []
    for label in range(1, classes):
        a, b = guess == label, truth == label
        sizes = a.sum((1, 2)) + b.sum((1, 2))
        scores.append(np.where(sizes > 0, 2 * (a & b).sum((1, 2)) / np.maximum(sizes, 1), 1.0))
    return float(np.mean(scores))
