"""The common part of methods that work with prototypes, which are each class's mean features."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedkin import Batch, Client, Ops, Weights

Means = dict[int, Tensor]
"""A mean vector for each class that a client has."""
Table = tuple[Tensor, Tensor]
"""The prototypes P, [classes, width], and whether each is known yet, [classes]."""


def class_means(values: Tensor, labels: Tensor) -> Means:
    """Return the mean of the rows of `values`, [rows, width], for each class among the labels."""
    return {label: values[labels == label].mean(0) for label in labels.unique().tolist()}


async def measure(client: Client, model: Weights) -> Means:
    """Return the prototypes of the client's training rows under a model, in eval mode."""
    return class_means(await client.features(model), client.rows.labels)


def stacked(uploads: Iterable[Means]) -> tuple[Tensor, Tensor]:
    """Return all of the clients' means, [means, width], and their classes, [means]."""
    labels = []
    means = []
    for upload in uploads:
        for label, mean in upload.items():
            labels.append(label)
            means.append(mean)
    return torch.stack(means), torch.tensor(labels)


def empty(classes: int) -> Table:
    """Return a table in which no prototype is known. It takes its width from the first update."""
    return torch.zeros(classes, 1), torch.zeros(classes, dtype=torch.bool)


def updated(table: Table, means: Means) -> Table:
    """Return a copy of the table with these means in it. Any other class keeps its row."""
    prototypes, known = table
    labels = list(means)
    new_rows = torch.stack(list(means.values()))
    prototypes = prototypes.expand(-1, new_rows.shape[1]).clone()
    prototypes[labels] = new_rows
    known = known.clone()
    known[labels] = True
    return prototypes, known


def averaged(table: Table, uploads: Iterable[Means]) -> Table:
    """Return a copy of the table in which each class has the plain mean of those who sent one."""
    means, labels = stacked(uploads)
    return updated(table, class_means(means, labels))


def distance(z: Tensor, labels: Tensor, table: Table) -> Tensor:
    """Return MSE(z, P_y) for each row of features, which is 0 where P_y is not known."""
    prototypes, known = table
    return known[labels] * (z - prototypes[labels]).square().mean(1)


def loss_with_pull(batch: Batch, ops: Ops, strength: float) -> tuple[Tensor, Tensor]:
    """Return each row's task loss, and `strength` times its distance from the context's table."""
    z = ops.features(batch.x)
    task_loss = ops.criterion(ops.head(z), batch.y)
    return task_loss, strength * distance(z, batch.y, ops.context)
