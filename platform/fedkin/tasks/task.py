"""What every task has. Methods do not know which they serve.

A model gives *logits*. `link` makes them comparable with the *targets* that training sees, and `predictions` puts those
in the form that measures and files take, beside the *labels* as the data gave them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.lazy import torch
from fedkin.core.settings import Training
from fedkin.tasks.measure import Measure

if TYPE_CHECKING:
    from torch import Tensor

SMALLEST_PROBABILITY = 1e-12
Columns = dict[str, Any]
Linker = Callable[[Sequence["Tensor"]], "Tensor"]
"""A predictor's rule, which links the logits of each of its models and mixes the results."""


class MetricTotals(NamedTuple):
    """One predictor's marks on some rows."""

    rows: int = 0
    values: Mapping[str, float] = {}
    stats: Mapping[str, list[float]] = {}
    """Of the measures that are merged by their sums."""

    def value(self, name: str) -> float:
        return self.values.get(name, np.nan)


@dataclass(frozen=True)
class Task:
    labels: tuple[str, ...]
    """A name for each of a model's outputs."""
    chosen: str | None = None
    """The config's `metric`."""

    name: ClassVar[str]
    own_metric: ClassVar[str]

    # What the labels are.
    has_classes: ClassVar[bool] = False
    """Whether a label, of a row or of a pixel, is the number of one of `labels`."""
    has_row_classes: ClassVar[bool] = False
    """Whether each row has exactly one class, so that the labels are [rows]."""
    has_masks: ClassVar[bool] = False
    """Whether each pixel has a class, so that the labels are [rows, height, width]."""
    has_flags: ClassVar[bool] = False
    """Whether the labels are [rows, outcomes], with 1 for yes, 0 for no and -1 for unknown."""
    has_measurement: ClassVar[bool] = False
    """Whether each row's label is a number, which models learn standardised."""
    has_times: ClassVar[bool] = False
    """Whether the labels are [rows, 2]: a time, and whether the event happened then."""
    predicts_tokens: ClassVar[bool] = False
    """Whether the labels are the tokens of the input text itself, shifted by one place."""
    has_label_columns: ClassVar[bool] = False
    """Whether the labels can be read from columns of a table, as real sites need."""
    counts_labels: ClassVar[bool] = False
    """Whether `counts` says how often each of `labels` occurs, which class weights need."""
    takes_positive: ClassVar[bool] = False
    """Whether `data.positive` may name the value that is the outcome."""
    fixed_labels: ClassVar[tuple[str, ...]] = ()
    """The names of a model's outputs, if they do not come from the data."""

    # How it is trained and predicted.
    has_probabilities: ClassVar[bool] = False
    """Whether `link` gives probabilities."""
    by_row: ClassVar[bool] = True
    """Whether a row's loss depends on that row alone."""
    strata_by_row: ClassVar[bool] = False
    """Whether a row's stratum depends on its own label alone, so that a site can tell it."""
    prediction_batch: ClassVar[int] = 256
    """The most rows that go through a model in one plain forward pass for prediction."""

    # How messages and reports speak of it.
    scores_are_shares: ClassVar[bool] = True
    """Whether each of its measures for which higher is better lies between 0 and 1."""
    question: ClassVar[str]
    """What is predicted: a sentence with the fields `classes`, `label`, `outcomes`, `by_time`."""
    trivial_words: ClassVar[str]
    """What the trivial predictor does."""
    event_words: ClassVar[str] = "the outcome"
    """What the rows have that `events` counts."""
    model_hint: ClassVar[str] = ""
    """What is added to the error when a model does not suit the task, with a leading space."""
    plot: ClassVar[str]
    """The kind of plot that shows its predictions, unless they are risks of one outcome."""

    threshold = None
    """The risk above which a row is flagged, once validation rows have chosen one."""

    @property
    def classes(self) -> int:
        """How many outputs a model needs."""
        return len(self.labels)

    @property
    def metric(self) -> str:
        return self.chosen or self.own_metric

    @property
    def sign(self) -> int:
        """1 if a higher metric is better, and else -1."""
        return self.measures[self.metric].sign

    @property
    def measures(self) -> Mapping[str, Measure]:
        """With `loss` among them."""
        raise NotImplementedError

    @property
    def brief(self) -> list[str]:
        """The measures that every evaluation takes. The last takes all."""
        return [
            name
            for name in dict.fromkeys(["accuracy", self.metric, "macro_f1", "loss"])
            if name in self.measures
        ]

    def output_shape(self, label_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of one row's logits."""
        return self.classes, *(label_shape if self.has_classes else ())

    def rows_at_once(self, input_shape: tuple[int, ...]) -> int:
        """Of how many rows the logits may be held together."""
        return sys.maxsize

    @staticmethod
    def strata(labels: np.ndarray) -> np.ndarray:
        """A small number for each row, on which label skew and `split.stratify` act."""
        raise NotImplementedError

    def fitted(self, labels: np.ndarray) -> Self:
        """With what it must know of the training rows' labels."""
        return self

    def configured(self, metric: str | None, train: Training, labels: np.ndarray) -> Self:
        """For one run, given the training rows' labels."""
        able = [name for name, measure in self.measures.items() if measure.sign and name != "loss"]
        if metric not in (None, *able):
            classes = f" with {self.classes} classes" * self.has_classes
            raise InputError(
                f"metric cannot be {metric} for {self.name}{classes}. It can be {', '.join(able)}."
            )
        return replace(self._trained_by(train, labels), chosen=metric)

    def _trained_by(self, train: Training, labels: np.ndarray) -> Self:
        if train.focal or train.class_weights:
            raise InputError(
                f"train.{'focal' if train.focal else 'class_weights'} is not for {self.name}."
            )
        return self

    def described(self) -> dict[str, Any]:
        """What `stored` needs, as JSON."""
        return {"name": self.name}

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return labels.astype(np.float32)

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row of one client's batch. The targets may be another model's `link`."""
        raise NotImplementedError

    def stacked_criterion(self, logits: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        """The same for batches end to end. `shares` [clients, batch] is 0 for padding."""
        return self.criterion(logits, targets)

    def link(self, logits: Tensor) -> Tensor:
        return logits

    def scored(self, linker: Linker, logits: Sequence[Tensor]) -> Tensor:
        """What `predictions` takes. It is what `linker` gives, with the precision that the task's measures need.

        A weighted mean of several such results is that of the blend of their predictors.
        """
        return linker(logits)

    def mended(self, linked: Tensor) -> Tensor:
        """After rounding or averaging, again what `link` could give."""
        return linked

    def confidence(self, logits: Tensor) -> Tensor:
        """How sure a model is, for a task that `has_probabilities`."""
        raise TypeError(
            f"A model has no confidence in {self.name}, so a Predictor can have no expert."
        )

    def exported(self, linked: Tensor, x: Tensor) -> Tensor:
        """The part that an export gives for these inputs."""
        return linked

    def in_units(self, linked: Any) -> Any:
        """As an export gives it, from a tensor or an array."""
        return linked

    def predictions(self, linked: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """[rows, k]"""
        return self.in_units(linked)

    def tuned(self, predictions: np.ndarray, labels: np.ndarray) -> Self:
        """With what one client's validation rows decide."""
        return self

    def mark(
        self, predictions: np.ndarray, labels: np.ndarray, names: Iterable[str]
    ) -> MetricTotals:
        if not len(labels):
            return MetricTotals()
        measures = self.measures
        stats = {name: measures[name].stat(predictions, labels) for name in names}
        values = {
            name: measures[name].value(predictions, labels, stat) for name, stat in stats.items()
        }
        return MetricTotals(
            len(labels),
            values,
            {k: x.tolist() for k, x in stats.items() if measures[k].merge == "sums"},
        )

    def by_class(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each class's hits and size, [2, classes]."""
        return np.zeros((2, 1), np.int64)

    def counts(self, labels: np.ndarray) -> np.ndarray | None:
        """How often each of `labels` occurs."""
        return None

    def events(self, labels: np.ndarray) -> int | None:
        """How many rows have the outcome."""
        return None

    def example_labels(self, rows: int) -> np.ndarray:
        """Return made-up labels for so many rows, in a task that `has_label_columns`."""
        raise NotImplementedError

    def trivial(self, labels: np.ndarray) -> np.ndarray:
        """The best that `link` could give without looking at a row, from training rows' labels."""
        raise NotImplementedError

    def constant(self, trivial: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """What `predictions` would be, had `link` always given `trivial`."""
        return self.in_units(np.tile(trivial, (len(predictions), 1)))

    def decided(self, values: np.ndarray) -> np.ndarray:
        """The answer for each row, from what an export gives."""
        return values[:, 0]

    def outputs(self, values: np.ndarray, prefix: str) -> Columns:
        """`prediction` and any probabilities, likewise."""
        return {"prediction": self.decided(values)}

    def columns(self, predictions: np.ndarray, labels: np.ndarray) -> Columns:
        """For predictions.parquet."""
        raise NotImplementedError

    def parsed(self, columns: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Predictions and labels, from `columns`."""
        raise NotImplementedError


def deciles(values: np.ndarray) -> np.ndarray:
    return (
        np.searchsorted(np.quantile(values, np.arange(1, 10) / 10), values)
        if len(values)
        else values.astype(int)
    )


@functools.cache
def on_device(values: tuple[Any, ...], device: torch.device) -> Tensor:
    return torch.tensor(values).to(device, non_blocking=True)
