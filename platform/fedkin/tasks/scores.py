"""From clients' marks to a run's figures. A figure that is undefined is None."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedkin.tasks.tallies import NO_ROWS, by_class_each, tally_each
from fedkin.tasks.task import MetricTotals, Task

if TYPE_CHECKING:
    from fedkin.core.weights import Weights

WAITING_BYTES = 1 << 18
COMMON = "common"
"""The part on which a shared model is scored."""
PredictionsByPart = dict[str, np.ndarray]
"""Predictions by part."""


class ClientMetrics(NamedTuple):
    """One client's predictor on its held-out rows."""

    test: MetricTotals
    validation: MetricTotals
    transfer: MetricTotals
    by_class: np.ndarray
    cluster: int | None
    threshold: float | None = None
    held: PredictionsByPart | None = None

    @classmethod
    def of(
        cls,
        task: Task,
        linked: Mapping[str, np.ndarray],
        labels: Mapping[str, np.ndarray],
        final: bool,
    ) -> ClientMetrics:
        """From the rows of `test`, `validation` and perhaps `transfer`. Only the `final` marks have every measure."""
        return cls.of_held(
            task,
            {part: task.predictions(linked[part], labels[part]) for part in labels},
            labels,
            final,
        )

    @classmethod
    def of_held(
        cls, task: Task, held: PredictionsByPart, labels: Mapping[str, np.ndarray], final: bool
    ) -> ClientMetrics:
        return _marks(task, [ClientPredictions(held, labels)], final)[0]


class ClientPredictions(NamedTuple):
    """One client's predictions, and what they are measured against."""

    held: PredictionsByPart
    labels: Mapping[str, np.ndarray]
    cluster: int | None = None


def _marks(task: Task, clients: Sequence[ClientPredictions], final: bool) -> list[ClientMetrics]:
    def marked(
        task: Task, group: Sequence[ClientPredictions], part: str, names: Iterable[str]
    ) -> list[MetricTotals]:
        if part not in group[0].held:
            return [NO_ROWS] * len(group)
        return tally_each(
            task, [own.held[part] for own in group], [own.labels[part] for own in group], names
        )

    tuned = [
        task.tuned(x.held["validation"], x.labels["validation"]) if final else task for x in clients
    ]
    groups = (
        [(task, clients)]
        if all(own is task for own in tuned)
        else zip(tuned, ([own] for own in clients))
    )
    found = []
    for rule, group in groups:
        parts = [
            marked(rule, group, part, rule.measures if final else rule.brief)
            for part in ("test", "validation")
        ]
        parts.append(marked(rule, group, "transfer", rule.brief))
        counts = by_class_each(
            rule, [own.held["test"] for own in group], [own.labels["test"] for own in group]
        )
        for own, test, validation, transfer, by_class in zip(group, *parts, counts):
            held = {part: own.held[part] for part in ("test", "validation")} if final else None
            found.append(
                ClientMetrics(
                    test, validation, transfer, by_class, own.cluster, rule.threshold, held
                )
            )
    return found


class BatchScorer:
    """Marks clients in batches, which bound the memory that waiting predictions take."""

    def __init__(self, task: Task, final: bool) -> None:
        self.task, self.final, self._bytes = task, final, 0
        self._waiting, self._marks = dict[int, ClientPredictions](), dict[int, ClientMetrics]()

    def add(self, client: int, unmarked: ClientPredictions) -> None:
        self._waiting[client] = unmarked
        self._bytes += sum(part.nbytes for part in unmarked.held.values())
        if self._bytes > WAITING_BYTES:
            self.marks()

    def marks(self) -> dict[int, ClientMetrics]:
        """Of all so far."""
        self._marks |= zip(
            self._waiting,
            _marks(self.task, list(self._waiting.values()), self.final) if self._waiting else (),
        )
        self._waiting, self._bytes = {}, 0
        return self._marks


def defined(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _values(tallies: Sequence[MetricTotals], name: str) -> np.ndarray:
    values = np.array([tally.value(name) for tally in tallies])
    return values[~np.isnan(values)]


def pooled(task: Task, tallies: Sequence[MetricTotals], name: str) -> float | None:
    """Over all clients, as the measure is merged."""
    measure, tallies = task.measures[name], [tally for tally in tallies if name in tally.values]
    if not tallies:
        return None
    if measure.merge == "sums":
        return defined(float(measure.result(np.sum([tally.stats[name] for tally in tallies], 0))))
    values, rows = np.array([(tally.values[name], tally.rows) for tally in tallies]).T
    return defined(measure.shares(values, rows) @ np.nan_to_num(values))


def mean(values: np.ndarray) -> float | None:
    return defined(values.mean()) if len(values) else None


def worst_tenth(values: np.ndarray, sign: int = 1) -> float | None:
    return mean(sign * np.sort(sign * values)[: -(-len(values) // 10)])


@dataclass(frozen=True, eq=False)
class Scores:
    """One evaluation. A method returns it from `evaluate` as `Federation.score` gave it."""

    task: Task
    marks: dict[int, ClientMetrics]
    shared: MetricTotals = MetricTotals()
    shared_model: Weights | None = None
    shared_predictions: np.ndarray | None = None

    def figures(self, names: Iterable[str] | None = None) -> dict[str, float | None]:
        """Of some measures; by default, of those that every evaluation has."""
        task, parts, figures = self.task, ("test", "validation", "transfer"), {}
        test, validation, transfer = (
            [getattr(marks, part) for marks in self.marks.values()] for part in parts
        )
        for name in names or task.brief:
            figures[name] = pooled(task, test, name)
            if sign := task.measures[name].sign:
                figures[f"validation_{name}"] = pooled(task, validation, name)
            if sign and name != "loss":
                figures |= {
                    f"mean_{name}": mean(_values(test, name)),
                    f"worst_{name}": worst_tenth(_values(test, name), sign),
                    f"global_{name}": defined(self.shared.value(name)),
                }
            if name in ("accuracy", task.metric):
                figures[f"transfer_{name}"] = mean(_values(transfer, name))
        headline = _values(test, task.metric)
        return figures | {"fairness": defined(headline.var()) if len(headline) else None}

    def by_client(self) -> np.ndarray:
        """Each client's headline score, negated if lower is better; NaN where it has none."""
        values = np.array([marks.test.value(self.task.metric) for marks in self.marks.values()])
        return self.task.sign * values

    def recalls(self) -> np.ndarray:
        hits, rows = sum(marks.by_class for marks in self.marks.values())  # type: ignore[misc]
        return np.where(rows > 0, hits / np.maximum(rows, 1), np.nan)

    def clusters(self) -> dict[int, int]:
        return {
            client: marks.cluster
            for client, marks in self.marks.items()
            if marks.cluster is not None
        }


def merit(task: Task, figures: Mapping[str, Any]) -> tuple[float, float]:
    """What a round or a trial is chosen by: its validation score, then its validation loss. Higher is better."""
    score, loss = (figures.get(f"validation_{name}") for name in (task.metric, "loss"))
    return -math.inf if score is None else task.sign * score, -math.inf if loss is None else -loss


def forgetting(curve: Sequence[float]) -> dict[str, float | None]:
    """FedRef's ζ and ζ⁺ of the headline score over the evaluated rounds."""
    if len(curve) < 2:
        return {"zeta": None, "zeta_plus": None}
    gaps = np.array(curve) - curve[-1]
    return {"zeta": float(gaps.sum()), "zeta_plus": float(gaps.clip(min=0).sum())}


def real_forgetting(best_before: np.ndarray, now: np.ndarray) -> float | None:
    """The mean fall from the best earlier score, over clients or classes."""
    falls = (best_before - now).clip(min=0)
    return mean(falls[~np.isnan(falls)])
