"""`fedkin data`: what was understood of the data, as text."""

from collections.abc import Iterator

import numpy as np

from fedkin.data.dataset import Dataset
from fedkin.data.federating.federate import FederatedData
from fedkin.data.tabular.columns import Column
from fedkin.tasks.task import Task
from fedkin_pipelines.report.number_formats import NONE
from fedkin_pipelines.report.tables.markup import aligned

CLIENTS, NAMES = 50, 8


def render(dataset: Dataset, federated: FederatedData) -> str:
    population, fitted = federated.population, federated.preprocessing
    shown = range(min(CLIENTS, len(population.names)))
    rows = {
        population.names[i]: federated.origins[
            np.concatenate([shares[i] for shares in population.shares.values()])
        ]
        for i in shown
    }
    task = dataset.task
    what = f"{task.classes:,} classes" if task.has_classes else task.name
    what += (
        f", of which {task.labels[dataset.positive]!r} is the outcome"
        if dataset.positive is not None
        else ""
    )
    title = (
        f"{len(dataset.labels):,} rows, {len(population.names):,} clients, {what};"
        f" a model gets {fitted.kind} of shape {tuple(fitted.shape)}"
    )
    clients = [["client", "rows", *population.shares, "labels"]]
    for i, (name, own) in zip(shown, rows.items()):
        labels = _labels(task, dataset.labels[own])
        sizes = [
            f"{size:,}"
            for size in (len(own), *(shares.sizes[i] for shares in population.shares.values()))
        ]
        clients.append([name + " (newcomer)" * (i in population.newcomers), *sizes, labels])
    first = f"The first {CLIENTS} clients" if len(population.names) > CLIENTS else "Clients"
    tables = [title, aligned(first, clients, ("client", "labels"))]
    if isinstance(dataset.inputs, list):
        columns = [["column", "kind", "missing", "values"]]
        columns += [[column.name, _kind(column), *_described(column)] for column in dataset.inputs]
        tables.insert(1, aligned("Columns", columns, ("column", "kind", "values")))
        each = [line for column in dataset.inputs for line in _by_client(column, rows)]
        header = ["column", "client", "missing", "values", "only here"]
        tables.append(aligned("Columns by client", [header, *each], set(header) - {"missing"}))
    return "\n\n".join(tables)


def _labels(task: Task, labels: np.ndarray) -> str:
    if (counts := task.counts(labels)) is not None:
        return _some([f"{label}: {count:,}" for label, count in zip(task.labels, counts) if count])
    if task.predicts_tokens:
        return f"{(labels >= 0).sum():,} tokens"
    values, events = labels.reshape(len(labels), -1)[:, 0], task.events(labels)
    return (
        "" if events is None else f"{events:,} events, times "
    ) + f"{values.min():.6g} to {values.max():.6g}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:NAMES]) + f", and {len(names) - NAMES:,} more" * (len(names) > NAMES)


def _kind(column: Column) -> str:
    field = column.field
    style = {",": "decimal comma", ".": None}.get(field.style or ".", field.style)
    return ", ".join(filter(None, [field.kind, style, field.unit, "with limits" * field.limits]))


def _described(column: Column) -> list[str]:
    known = column.values[column.known]
    missing = 1 - len(known) / len(column.values)
    if not len(known):
        values = NONE
    elif column.field.numeric:
        values = f"{column.show(known.min())} to {column.show(known.max())}"
    else:
        found = np.unique(known)
        values = (
            f"{len(found):,} different"
            if column.field.kind == "text"
            else _some(list(map(column.show, found)))
        )
    return ["<1%" if 0 < missing < 0.005 else f"{missing:.0%}", values]


def _by_client(column: Column, rows: dict[str, np.ndarray]) -> Iterator[list[str]]:
    everywhere = (
        np.bincount(column.values) if column.field.kind == "category" and len(rows) > 1 else None
    )
    for place, (name, own) in enumerate(rows.items()):
        part, only = column[own], []
        if everywhere is not None:
            counts = np.bincount(part.values[part.known], minlength=len(everywhere))
            only = list(map(column.show, np.flatnonzero((counts == everywhere) & (counts > 0))))
        yield ["" if place else column.name, name, *_described(part), _some(only)]
