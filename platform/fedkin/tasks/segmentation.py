"""A class for each pixel. An image's prediction is kept as counts of pixels, from which its measures follow."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedkin.tasks import classification
from fedkin.tasks.classification import Classification, chance_of
from fedkin.tasks.measure import Measure, mean_of
from fedkin.tasks.task import SMALLEST_PROBABILITY, Columns, deciles

COUNTS = ("hits", "pixels", "predicted")


def _counts(predictions: np.ndarray) -> list[np.ndarray]:
    """A prediction is each of `COUNTS` for each class, and then the loss."""
    return np.split(predictions[:, :-1], len(COUNTS), 1)


def _dice(predictions: np.ndarray) -> np.ndarray:
    """The mean over foreground classes; 1 where both masks are empty."""
    hits, pixels, predicted = (part[:, 1:] for part in _counts(predictions))
    return np.where(pixels + predicted, 2 * hits / np.maximum(pixels + predicted, 1), 1.0).mean(1)


def _accuracy(predictions: np.ndarray, _: np.ndarray) -> np.ndarray:
    return np.stack([part.sum(1) for part in _counts(predictions)[:2]], 1)


def _f1(predictions: np.ndarray, _: np.ndarray) -> np.ndarray:
    hits, pixels, predicted = _counts(predictions)
    return np.hstack([2 * hits, pixels + predicted])


MEASURES = {
    "dice": Measure(
        "Dice",
        "the overlap of the predicted and the true region; 1 is perfect",
        lambda p, _: mean_of(_dice(p)),
    ),
    "accuracy": Measure("accuracy", "the share of pixels that get the right class", _accuracy),
    "macro_f1": replace(classification.MEASURES["macro_f1"], terms=_f1, step=None),
    "loss": replace(classification.MEASURES["loss"], terms=lambda p, _: mean_of(p[:, -1])),
}


@dataclass(frozen=True)
class Segmentation(Classification):
    name = "segmentation"
    own_metric = "dice"
    measures = MEASURES
    has_row_classes = False
    has_masks = True
    has_label_columns = False
    takes_positive = False
    strata_by_row = False
    question = "Which of {classes:,} classes each pixel of an image is."
    trivial_words = "giving every pixel its site's commonest class"
    model_hint = " Segmentation needs a model such as `unet`."
    plot = "masks"

    @staticmethod
    def strata(labels: np.ndarray) -> np.ndarray:
        return deciles((labels > 0).sum((1, 2)))

    def predictions(self, linked: np.ndarray, labels: np.ndarray) -> np.ndarray:
        found = np.zeros((len(labels), len(COUNTS) * self.classes + 1))
        for row, guess, truth in zip(found, linked.argmax(1), labels):
            row[:-1] = np.concatenate(
                [self.counts(x) for x in (truth[guess == truth], truth, guess)]
            )
        found[:, -1] = -np.log(chance_of(linked, labels)).mean((1, 2))
        return found

    def by_class(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.stack(_counts(predictions)[:2]).sum(1).astype(np.int64)

    def constant(self, trivial: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        pixels, guess = _counts(predictions)[1], np.arange(self.classes) == trivial.argmax()
        total = pixels.sum(1, keepdims=True)
        loss = -pixels @ np.log(trivial.clip(SMALLEST_PROBABILITY))[:, None] / total
        return np.hstack([pixels * guess, pixels, total * guess, loss])

    def decided(self, values: np.ndarray) -> np.ndarray:
        return values.argmax(1)

    def columns(self, predictions: np.ndarray, labels: np.ndarray) -> Columns:
        counts = dict(zip(self._names(), predictions[:, :-1].T.astype(np.int64)))
        return {"dice": _dice(predictions), "loss": predictions[:, -1], **counts}

    def parsed(self, columns: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return np.stack([columns[name] for name in (*self._names(), "loss")], 1), np.zeros(
            len(columns["loss"])
        )

    def _names(self) -> list[str]:
        return [f"{count}_{label}" for count in COUNTS for label in self.labels]
