"""From a `Dataset` to a `Population`: the pool first, then the partition, then each client's own split."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from fedkin.core.errors import InputError
from fedkin.core.rows import Inputs, turn
from fedkin.core.seeding import rng
from fedkin.data import partitions
from fedkin.data.dataset import Dataset
from fedkin.data.population import Change, Part, Population, Shares
from fedkin.data.settings import Data, Partition, Split
from fedkin.data.tabular.preprocessing import Preprocessing

AUTO_POOL = 2000


@dataclass(frozen=True, eq=False)
class Federated:
    population: Population
    preprocessing: Preprocessing
    label_names: list[str]
    notices: list[str]


def _dealt_rows(dataset: Dataset, data: Data) -> int:
    return len(dataset.labels) - (0 if data.merge_test and dataset.clients is None else dataset.own_test)


def auto_pool(dataset: Dataset, data: Data) -> int:
    return min(AUTO_POOL, min(_dealt_rows(dataset, data), data.limit or len(dataset.labels)) // 5)


def resolve(dataset: Dataset, partition: Partition) -> Partition:
    """The partition with its defaults for this data filled in."""
    kind = partition.kind or ("natural" if dataset.clients is not None else "dirichlet")
    if kind == "natural" and dataset.clients is None:
        raise InputError("partition.kind is natural, but the data names no clients. Set data.client.")
    return replace(partition, kind=kind, alpha=partition.alpha or {"dirichlet": 0.1, "quantity": 1.0}.get(kind))


def federate(dataset: Dataset, data: Data, partition: Partition, split: Split, seed: int) -> Federated:
    """`split.public` must be a count here; `auto` depends on the other runs of a command."""
    partition, notices = resolve(dataset, partition), list(dataset.notices)
    dealt = _dealt_rows(dataset, data)
    rows = np.arange(dealt)
    owners = dataset.clients if partition.kind == "natural" else None
    if owners is not None and partition.sample:
        rows = rows[np.isin(owners, rng(seed, "clients").permutation(len(dataset.client_names))[: partition.sample])]
    if data.limit and data.limit < len(rows):
        rows = np.sort(rng(seed, "limit").choice(rows, data.limit, replace=False))
    kept = np.concatenate([rows, np.arange(dealt, len(dataset.labels))])
    labels, owners = dataset.labels[kept], None if owners is None else owners[rows]

    pool = _pool(len(rows), int(split.public), owners, seed)
    rest = np.setdiff1d(np.arange(len(rows)), pool)
    if owners is None:
        hands = partitions.deal(_strata(labels[rest]), partition, rng(seed, "partition"), notices)
        names = list(map(str, range(partition.clients)))
    else:
        present, owner = np.unique(owners[rest], return_inverse=True)
        hands, names = partitions.by_owner(owner, len(present)), [dataset.client_names[i] for i in present]
    hands = [rest[hand] for hand in hands]
    shares, newcomers = _split(hands, split, rng(seed, "split")), _newcomers(len(names), split, seed)

    if isinstance(dataset.inputs, np.ndarray):
        stored = dataset.inputs if len(kept) == len(dataset.labels) else dataset.inputs[kept]
        pixels = dataset.kind == "image" and stored.dtype == np.uint8
        preprocessing = Preprocessing(dataset.kind, list(stored.shape[1:]), pixels)
    else:
        training = shares["train"].index[~np.isin(np.repeat(range(len(names)), shares["train"].sizes), newcomers)]
        preprocessing = Preprocessing.fit([column[kept[training]] for column in dataset.inputs], data.tokens)
        stored = preprocessing.encode([column[kept] for column in dataset.inputs])
    inputs, targets = Inputs(torch.from_numpy(stored), dataset.kind), torch.from_numpy(labels)
    targets[pool] = 0
    if inputs.kind == "features" and len(pool):
        inputs = replace(inputs, spread=inputs.take(pool).std(0, correction=0))

    turning = partition.kind == "groups" and partition.by == "rotation"
    if (turning or (partition.drift and partition.drift.kind == "rotate")) and not _square(inputs):
        raise InputError("Rotation needs square images.")
    groups = np.arange(len(names)) % partition.groups if partition.kind == "groups" else None
    if turning and groups is not None:
        turns = np.arange(len(kept)) % partition.groups  # the common test set and the pool mix all turns
        turns[pool] = np.arange(len(pool)) % partition.groups
        turns[np.concatenate(hands)] = np.repeat(groups, list(map(len, hands)))
        inputs = replace(inputs, turns=torch.from_numpy(turns.astype(np.int8)))
        targets = turn(targets, torch.from_numpy(turns)) if targets.dim() == 3 else targets
    common, change = np.arange(len(rows), len(kept)), _change(partition, len(names), seed)
    classes = len(dataset.label_names)
    population = Population(inputs, targets, classes, names, shares, pool, common, newcomers, groups, change)
    if split.test and (untested := int((shares["test"].sizes == 0).sum())):
        notices.append(f"{untested} client(s) have a single row: they train, and have no score.")
    return Federated(population, preprocessing, dataset.label_names, notices)


def _square(inputs: Inputs) -> bool:
    return inputs.kind == "image" and inputs.stored.shape[-1] == inputs.stored.shape[-2]


def _strata(labels: np.ndarray) -> np.ndarray:
    """What label skew acts on: the class, or for masks the decile of the foreground's area."""
    if labels.ndim == 1:
        return labels
    areas = (labels > 0).sum((1, 2))
    return np.searchsorted(np.quantile(areas, np.arange(1, 10) / 10), areas) if len(areas) else areas


def _pool(rows: int, count: int, owners: np.ndarray | None, seed: int) -> np.ndarray:
    order = rng(seed, "pool").permutation(rows)
    if owners is not None:  # every natural client keeps a row
        order = np.delete(order, np.unique(owners[order], return_index=True)[1])
    if count > min(len(order), rows - 1):
        raise InputError(f"split.public is {count:,}, and only {min(len(order), rows - 1):,} rows can be spared.")
    return order[:count]


def _split(hands: list[np.ndarray], split: Split, generator: np.random.Generator) -> dict[Part, Shares]:
    """Each part that is asked for gets a row if one is left, and training always keeps one."""
    parts: dict[Part, list[np.ndarray]] = {"train": [], "validation": [], "test": []}
    for hand in hands:
        hand, size = generator.permutation(hand), len(hand)
        test = min(size - 1, max(1, round(split.test * size))) if split.test else 0
        validation = min(size - 1 - test, max(1, round(split.validation * size))) if split.validation else 0
        parts["test"].append(hand[:test])
        parts["validation"].append(hand[test : test + validation])
        parts["train"].append(hand[test + validation :])
    return {part: Shares.of(rows) for part, rows in parts.items()}


def _newcomers(clients: int, split: Split, seed: int) -> list[int]:
    count = (
        int(split.newcomers)
        if split.newcomers >= 1 or not split.newcomers
        else max(1, round(split.newcomers * clients))
    )
    if count >= clients:
        raise InputError(f"split.newcomers would hold out {count} of {clients} clients, leaving none to train.")
    return sorted(rng(seed, "newcomers").permutation(clients)[:count].tolist())


def _change(partition: Partition, clients: int, seed: int) -> Change | None:
    if (drift := partition.drift) is None:
        return None
    count = max(2 if drift.kind == "swap" else 1, round(drift.fraction * clients))
    return Change(drift.kind, drift.at, rng(seed, "drift").permutation(clients)[:count])
