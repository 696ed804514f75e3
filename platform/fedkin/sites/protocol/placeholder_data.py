"""A population in which rows that are elsewhere are stood in for: their number is true, and nothing else."""

from dataclasses import asdict, dataclass, replace

import numpy as np
import torch

from fedkin.core.rows import Inputs
from fedkin.core.seeding import rng
from fedkin.data.dataset import Dataset
from fedkin.data.federating.federate import FederatedData
from fedkin.data.population import ClientRows, Part, Population
from fedkin.data.tabular.columns import Column
from fedkin.data.tabular.preprocessing import Preprocessing
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.agreement import Agreement
from fedkin.tasks.task import Task

PARTS: tuple[Part, ...] = ("train", "validation", "test")
MADE_UP = 16


@dataclass(frozen=True, eq=False)
class LocalRows:
    site: str
    columns: list[Column]
    labels: np.ndarray
    parts: dict[Part, np.ndarray]
    groups: np.ndarray | None
    origins: np.ndarray | None


def task_of(agreed: Agreement) -> Task:
    more: dict[str, float] = {} if agreed.positive is None else {"positive": agreed.positive}
    more |= dict(zip(("mean", "deviation"), agreed.scale or ()))
    return agreed.task(tuple(agreed.labels), **more)  # type: ignore[arg-type]


def balanced_labels(agreed: Agreement) -> np.ndarray:
    """Labels with the counts of all sites' training rows."""
    assert agreed.balance is not None
    if not agreed.task.has_flags:
        return np.repeat(np.arange(len(agreed.labels)), agreed.balance)
    (no, yes), rows = (
        np.reshape(agreed.balance, (2, -1)),
        np.arange(2 * max(agreed.balance))[:, None],
    )
    return np.select([rows < no, rows < no + yes], [0, 1], -1)


def federated(agreed: Agreement, own: LocalRows | None = None) -> FederatedData:
    """A site's own rows come first, and then a few that are made up."""
    fields = [column.field for column in own.columns] if own else agreed.fields
    columns = [asdict(field) | fitted for field, fitted in zip(fields, agreed.columns, strict=True)]
    preprocessing, task = Preprocessing.of(columns, None), task_of(agreed)
    x = rng("stand in").standard_normal((MADE_UP, *preprocessing.shape), np.float32)
    labels, first = task.example_labels(MADE_UP), len(own.labels) if own else 0
    if own:
        x, labels = (
            np.concatenate([preprocessing.encode(own.columns), x]),
            np.concatenate([own.labels, labels]),
        )
    shares = {
        part: ClientRows.of(
            [
                own.parts[part]
                if own and name == own.site
                else first + (np.arange(sizes[k]) + 5 * i) % MADE_UP
                for i, (name, sizes) in enumerate(zip(agreed.names, agreed.sizes, strict=True))
            ]
        )
        for k, part in enumerate(PARTS)
    }
    none, inputs = np.zeros(0, np.int64), Inputs(torch.from_numpy(x), "features")
    population = Population(
        inputs,
        torch.from_numpy(task.targets(labels)),
        task.classes,
        agreed.names,
        shares,
        none,
        none,
        [],
    )
    population = replace(population, measured=None if task.has_classes else labels)
    dataset = Dataset(
        x, "features", labels, agreed.labels, learns=agreed.task.name, positive=agreed.positive
    )
    dataset = replace(
        dataset,
        known_digest=wire.name_of(agreed.members, replace(agreed.data, pool=None), agreed.pool),
    )
    dataset = replace(dataset, groups=own.groups, origins=own.origins) if own else dataset
    return FederatedData(population, preprocessing, task, [], dataset, np.arange(len(labels)), {})


def made_up(population: Population, rows: int) -> Population:
    """Every client has so many made-up rows in each part, and no real one."""
    end = len(population.labels) - len(population.pool)
    index = (
        end - MADE_UP + (np.arange(rows) + 5 * np.arange(len(population.names))[:, None]) % MADE_UP
    )
    return replace(population, shares=dict.fromkeys(PARTS, ClientRows.of(list(index))))
