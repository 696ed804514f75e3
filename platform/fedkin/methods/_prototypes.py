"""The common part of methods that work with each class's mean features."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedkin import Batch, Client, Ops, Weights

Means = dict[int, Tensor]
Table = tuple[Tensor, Tensor]
"""A row for each class, and whether it is known."""


def class_means(values: Tensor, labels: Tensor) -> Means:
    return {label: values[labels == label].mean(0) for label in labels.unique().tolist()}


async def of(client: Client, weights: Weights) -> Means:
    """P_ic, in eval mode."""
    return class_means(await client.features(weights), client.rows.labels)


def pairs(uploads: Iterable[Means]) -> tuple[Tensor, Tensor]:
    """All of the clients' means, and their classes."""
    labels, means = zip(*(pair for upload in uploads for pair in upload.items()))
    return torch.stack(means), torch.tensor(labels)


def empty(classes: int) -> Table:
    return torch.zeros(classes, 1), torch.zeros(classes, dtype=torch.bool)


def updated(table: Table, means: Means) -> Table:
    """A class without a new mean keeps its row."""
    rows, known = table[0].expand(-1, len(next(iter(means.values())))).clone(), table[1].clone()
    rows[list(means)], known[list(means)] = torch.stack(list(means.values())), True
    return rows, known


def averaged(table: Table, uploads: Iterable[Means]) -> Table:
    """Each class gets the plain mean of those who sent one."""
    return updated(table, class_means(*pairs(uploads)))


def distance(z: Tensor, labels: Tensor, table: Table) -> Tensor:
    """MSE(z, P_y) for each row; 0 where there is no P_y."""
    rows, known = table
    return known[labels] * (z - rows[labels]).square().mean(1)


def pulled(batch: Batch, ops: Ops, strength: float) -> tuple[Tensor, Tensor]:
    """The task's loss, and the pull of features to the table that is the context."""
    z = ops.features(batch.x)
    return ops.criterion(ops.head(z), batch.y), strength * distance(z, batch.y, ops.context)
