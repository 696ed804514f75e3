"""`Task.mark` and `Task.by_class` for many clients at once.

When each client has only a few rows, those two spend all their time in the overhead of calls. The
functions here give the same results from one pass over all clients' rows, where a task allows it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedkin.tasks import classification
from fedkin.tasks.task import MetricTotals, Task

NO_ROWS = MetricTotals()
INDEPENDENT_TERMS = {
    classification.MEASURES[name].terms for name in ("accuracy", "macro_f1", "brier", "loss")
}
"""The functions that give a row the same terms whatever rows are beside it."""


def tally_each(
    task: Task,
    predictions: Sequence[np.ndarray],
    labels: Sequence[np.ndarray],
    names: Iterable[str],
) -> list[MetricTotals]:
    """Take the named measures of each client's predictions.

    Args:
        task: The task whose measures they are.
        predictions: One array for each client.
        labels: One array for each client. It may be empty.
        names: The measures to take.

    Returns:
        What `Task.mark` would give for each client, in the same order.
    """
    totals = [NO_ROWS] * len(labels)
    measures = {name: task.measures[name] for name in names}
    clients = [client for client, truth in enumerate(labels) if len(truth)]
    if not clients:
        return totals
    pairs = [(predictions[client], labels[client]) for client in clients]
    sizes = np.array([len(labels[client]) for client in clients])
    joined = []
    if any(measure.terms in INDEPENDENT_TERMS for measure in measures.values()):
        joined = [np.concatenate(arrays) for arrays in zip(*pairs)]

    values = {}
    sums = {}
    stats: Any
    for name, measure in measures.items():
        if measure.terms in INDEPENDENT_TERMS:
            stats = np.add.reduceat(measure.terms(*joined), sizes.cumsum() - sizes)
            values[name] = measure.result(stats).tolist()
        else:
            stats = [measure.stat(*pair) for pair in pairs]
            values[name] = [measure.value(*pair, stat) for pair, stat in zip(pairs, stats)]
        if measure.merge == "sums":
            sums[name] = [stat.tolist() for stat in stats]

    for place, (client, size) in enumerate(zip(clients, sizes.tolist())):
        totals[client] = MetricTotals(
            size,
            {name: by_client[place] for name, by_client in values.items()},
            {name: by_client[place] for name, by_client in sums.items()},
        )
    return totals


def by_class_each(
    task: Task, predictions: Sequence[np.ndarray], labels: Sequence[np.ndarray]
) -> Iterable[np.ndarray]:
    """Return what `Task.by_class` would give for each client's predictions and labels."""
    if not task.has_row_classes:
        return map(task.by_class, predictions, labels)
    truth = np.concatenate(labels)
    # Each pair of a client and a class is one cell of a table, so one count serves all clients.
    cell_count = len(labels) * task.classes
    first_cells = np.arange(0, cell_count, task.classes)
    cells = np.repeat(first_cells, list(map(len, labels))) + truth
    is_right = np.concatenate(predictions).argmax(1) == truth
    hits = np.bincount(cells[is_right], minlength=cell_count).reshape(len(labels), -1)
    rows = np.bincount(cells, minlength=cell_count).reshape(len(labels), -1)
    return np.stack([hits, rows], 1)
