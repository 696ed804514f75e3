"""`Task.mark` and `by_class` for many clients at once. With a few rows each, its time is all in the calls."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedkin.tasks import classification
from fedkin.tasks.task import MetricTotals, Task

NO_ROWS = MetricTotals()
BY_ROW = {classification.MEASURES[name].terms for name in ("accuracy", "macro_f1", "brier", "loss")}
"""The terms that a row has whatever rows are beside it."""


def tally_each(
    task: Task,
    predictions: Sequence[np.ndarray],
    labels: Sequence[np.ndarray],
    names: Iterable[str],
) -> list[MetricTotals]:
    found, measures = [NO_ROWS] * len(labels), {name: task.measures[name] for name in names}
    if not (places := [place for place, own in enumerate(labels) if len(own)]):
        return found
    pairs, sizes = (
        [(predictions[i], labels[i]) for i in places],
        np.array([len(labels[i]) for i in places]),
    )
    joined = (
        [np.concatenate(column) for column in zip(*pairs)]
        if any(x.terms in BY_ROW for x in measures.values())
        else []
    )
    values, sums = {}, {}
    stats: Any
    for name, measure in measures.items():
        if measure.terms in BY_ROW:
            stats = np.add.reduceat(measure.terms(*joined), sizes.cumsum() - sizes)
            values[name] = measure.result(stats).tolist()
        else:
            stats = [measure.stat(*pair) for pair in pairs]
            values[name] = [measure.value(*pair, stat) for pair, stat in zip(pairs, stats)]
        if measure.merge == "sums":
            sums[name] = [stat.tolist() for stat in stats]
    for i, (place, size) in enumerate(zip(places, sizes.tolist())):
        found[place] = MetricTotals(
            size, {k: x[i] for k, x in values.items()}, {k: x[i] for k, x in sums.items()}
        )
    return found


def by_class_each(
    task: Task, predictions: Sequence[np.ndarray], labels: Sequence[np.ndarray]
) -> Iterable[np.ndarray]:
    if type(task).by_class is not classification.Classification.by_class:
        return map(task.by_class, predictions, labels)
    truth, count = np.concatenate(labels), len(labels) * task.classes
    cells = np.repeat(np.arange(0, count, task.classes), list(map(len, labels))) + truth
    hits = cells[np.concatenate(predictions).argmax(1) == truth]
    return np.stack(
        [np.bincount(own, minlength=count).reshape(len(labels), -1) for own in (hits, cells)], 1
    )
