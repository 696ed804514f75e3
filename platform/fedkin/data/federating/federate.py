"""From a `Dataset` to a `Population`: the pool first, then the partition, then each client's own split."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from fedkin.core.errors import InputError
from fedkin.core.rows import Inputs, turn
from fedkin.core.seeding import rng
from fedkin.data import prepared
from fedkin.data.dataset import Dataset, renumbered
from fedkin.data.federating import partitions, splits
from fedkin.data.folders import TEST, TRAIN, VALIDATION
from fedkin.data.population import ClientRows, DriftEvent, Population
from fedkin.data.settings import ENOUGH, Data, Partition, Split
from fedkin.data.tabular import leaks
from fedkin.data.tabular.preprocessing import People, Preprocessing
from fedkin.tasks.task import Task

AUTO_POOL = 2000


@dataclass(frozen=True, eq=False)
class FederatedData:
    population: Population
    preprocessing: Preprocessing
    task: Task
    notices: list[str]
    dataset: Dataset
    origins: np.ndarray
    """Which row of the data set each of the population's is."""
    rare: dict[str, list[str]]
    """Classes of too few people for other clients to learn their names, and the clients that have them."""


def _dealt_rows(dataset: Dataset, data: Data) -> int:
    return len(dataset.labels) - (
        0 if data.merge_test and dataset.clients is None else dataset.own_test
    )


def auto_pool(dataset: Dataset, data: Data) -> int:
    share = 1 if dataset.parts is None else (dataset.parts == TRAIN).mean()
    return min(
        AUTO_POOL,
        int(share * min(_dealt_rows(dataset, data), data.limit or len(dataset.labels))) // 5,
    )


def resolve(dataset: Dataset, partition: Partition) -> Partition:
    """The partition with its defaults for this data filled in."""
    kind = partition.kind or ("natural" if dataset.clients is not None else "dirichlet")
    if kind == "natural" and dataset.clients is None:
        raise InputError(
            "partition.kind is natural, but the data names no clients. Set data.client."
        )
    return replace(
        partition, kind=kind, alpha=partition.alpha or {"dirichlet": 0.1, "quantity": 1.0}.get(kind)
    )


def federate(
    dataset: Dataset,
    data: Data,
    partition: Partition,
    split: Split,
    seed: int,
    scored: int | None = None,
    faults: float = 0.0,
) -> FederatedData:
    """`split.public` must be a count here; `auto` depends on the other runs of a command."""
    partition, notices = resolve(dataset, partition), list(dataset.notices)
    notices += leaks.told(dataset.leaks, data)
    dealt = _dealt_rows(dataset, data)
    rows = np.arange(dealt)
    owners = dataset.clients if partition.kind == "natural" else None
    if owners is not None and partition.sample:
        rows = rows[
            np.isin(
                owners,
                rng(seed, "clients").permutation(len(dataset.client_names))[: partition.sample],
            )
        ]
    if data.limit and data.limit < len(rows):
        rows = np.sort(rng(seed, "limit").choice(rows, data.limit, replace=False))
    kept = np.concatenate([rows, np.arange(dealt, len(dataset.labels))])
    rows, whole = kept[: len(rows)], len(kept) == len(dataset.labels)
    owners = owners if owners is None or whole else owners[rows]

    every = rows if whole else np.arange(len(rows))
    units = every if dataset.groups is None else renumbered(dataset.groups[rows])[1]
    given = (
        np.full(len(rows), TRAIN, np.int8)
        if dataset.parts is None or data.merge_test
        else dataset.parts[rows]
    )
    if not (given == TRAIN).any():
        raise InputError("The data's own split has no training row.")
    if partition.drift and partition.drift.kind == "relabel" and not dataset.task.has_classes:
        raise InputError(
            f"partition.drift.kind=relabel shifts classes, and {dataset.task.name} has none."
        )

    pool = splits.pool(units, given, owners, int(split.public), seed)
    rest = np.delete(every, pool) if len(pool) else every
    strata = np.zeros(len(rows), np.int32)
    strata[rest] = dataset.task.strata(dataset.labels[rows[rest]])
    strata = splits.commonest(strata, units)
    common = np.arange(len(rows), len(kept))
    if owners is None:
        hands = _dealt(rest, units, given, strata, partition, seed, notices)
        names = list(map(str, range(partition.clients)))
    else:
        held, trained = (
            np.bincount(owners[own], minlength=owners.max() + 1)
            for own in (rest, rest[given[rest] == TRAIN])
        )
        if len(idle := np.flatnonzero((held > 0) & (trained == 0))):
            notices.append(
                f"{len(idle)} client(s), such as {dataset.client_names[idle[0]]!r}, have no training row and take no"
                " part. Their test rows count only towards the shared model's score."
            )
            rest, common = (
                rest[~np.isin(owners[rest], idle)],
                np.append(np.flatnonzero(given == TEST), common),
            )
        hands = _among(
            rest, partitions.by_owner(renumbered(owners[rest])[1], int((trained > 0).sum()))
        )
        names = [dataset.client_names[i] for i in np.flatnonzero(trained).tolist()]
    shares = splits.split(hands, units, given, strata, split, seed)
    del hands, strata
    newcomers = splits.newcomers(names, split.newcomers, seed)
    if split.test and not split.folds and TEST not in given and VALIDATION in given:
        notices.append(
            "The data's own split has no test rows, so split.test of its training rows are held out."
        )

    members = np.delete(np.arange(len(names)), newcomers)
    training = (
        holders := shares["train"].of_clients(members) if newcomers else shares["train"]
    ).index
    if not isinstance(dataset.inputs, list):
        stored = dataset.inputs if whole else dataset.inputs[kept]
        pixels = dataset.kind == "image" and np.dtype(stored.dtype) == np.uint8
        preprocessing = dataset.read_by or Preprocessing(
            dataset.kind, list(stored.shape[1:]), pixels
        )
    else:
        people, own = (
            People(holders.owners(), None if dataset.groups is None else units[training]),
            kept[training],
        )
        preprocessing = Preprocessing.fit(
            (column[own] for column in dataset.inputs), people, data.tokens
        )
        notices += preprocessing.left_out(column[own] for column in dataset.inputs)
        stored = prepared.encoded(dataset, preprocessing, kept)
    labels = dataset.labels if whole and not len(pool) else dataset.labels[kept]
    task, labels[pool] = dataset.task.fitted(labels[training]), 0
    inputs = Inputs(
        torch.from_numpy(stored) if isinstance(stored, np.ndarray) else stored, dataset.kind
    )
    targets = torch.from_numpy(task.targets(labels))
    if inputs.kind == "features" and len(pool):
        inputs = replace(inputs, spread=inputs.take(pool).std(0, correction=0))

    turning = partition.kind == "groups" and partition.by == "rotation"
    if (turning or (partition.drift and partition.drift.kind == "rotate")) and not _square(inputs):
        raise InputError("Rotation needs square images.")
    groups = np.arange(len(names)) % partition.groups if partition.kind == "groups" else None
    if turning and groups is not None:
        turns = (
            np.arange(len(kept)) % partition.groups
        )  # the common test set and the pool mix all turns
        turns[pool] = np.arange(len(pool)) % partition.groups
        for part in shares.values():
            turns[part.index] = part.spread(groups)
        inputs = replace(inputs, turns=torch.from_numpy(turns.astype(np.int8)))
        targets = turn(targets, torch.from_numpy(turns)) if inputs.are_masks(targets) else targets
    change, measured = _change(partition, len(names), seed), None if task.has_classes else labels
    sample, faulty = _scored(members, scored, faults, seed, notices)
    population = Population(
        inputs,
        targets,
        task.classes,
        names,
        shares,
        pool,
        common,
        newcomers,
        groups,
        change,
        measured,
        sample,
        faulty,
    )
    if split.test and not split.folds and (untested := int((shares["test"].sizes == 0).sum())):
        lack = (
            "no test row"
            if TEST in given
            else "a single row"
            if dataset.groups is None
            else "too few groups of rows"
        )
        notices.append(f"{untested} client(s) have {lack}: they train, and have no score.")
    if task.has_flags:
        known = np.logical_or.reduceat(
            labels[shares["train"].index] >= 0, shares["train"].bounds[:-1]
        )
        notices += [
            f"{names[own.argmin()]!r} has no training label for {name!r} ({(~own).sum()} such client(s))."
            " Its scores leave that outcome out, and alone it cannot learn it."
            for name, own in zip(task.labels, known.T)
            if not own.all()
        ]
    return FederatedData(
        population, preprocessing, task, notices, dataset, kept, _rare_classes(dataset)
    )


def _scored(
    members: np.ndarray, most: int | None, faults: float, seed: int, notices: list[str]
) -> tuple[list[int] | None, frozenset[int]]:
    """The members that are scored, unless that is all; and the faulty ones, which never are."""
    faulty = (
        rng(seed, "faulty").permutation(members)[: round(faults * len(members))]
        if faults
        else members[:0]
    )
    if faults and not 0 < len(faulty) < len(members):
        raise InputError(
            f"faulty.fraction={faults:g} makes {len(faulty)} of {len(members)} clients faulty."
        )
    honest = np.setdiff1d(members, faulty) if faults else members
    if faults:
        notices.append(
            f"{len(faulty):,} of {len(members):,} clients are faulty, and have no score and no predictor."
        )
    if most and most < len(honest):
        notices.append(
            f"Only {most:,} of {len(honest):,} clients are scored (train.eval_clients). Scores, their intervals and"
            " the stored predictors are of those alone."
        )
        honest = np.sort(rng("scored").permutation(honest)[:most])
    return honest.tolist() if len(honest) < len(members) else None, frozenset(faulty.tolist())


def _rare_classes(dataset: Dataset) -> dict[str, list[str]]:
    """A class that is named by its own number tells nothing."""
    if dataset.clients is None or not dataset.task.has_row_classes:
        return {}
    labels = dataset.labels[: len(dataset.clients)]
    counts = People(dataset.clients, dataset.groups).count(labels, length=len(dataset.label_names))
    return {
        name: [
            dataset.client_names[client] for client in np.unique(dataset.clients[labels == number])
        ]
        for number, name in enumerate(dataset.label_names)
        if counts[number] < ENOUGH and name != str(number)
    }


def _dealt(
    rest: np.ndarray,
    units: np.ndarray,
    given: np.ndarray,
    strata: np.ndarray,
    partition: Partition,
    seed: int,
    notices: list[str],
) -> ClientRows:
    """Whole units go to generated clients, each of which needs one to train on."""
    present, first, unit = rest, rest, rest
    if (units[1:] <= units[:-1]).any():  # else each row is its own unit, and needs no sort
        present, places, unit = np.unique(units[rest], return_index=True, return_inverse=True)
        first = rest[places]
    try:
        hands = partitions.deal(strata[present], partition, rng(seed, "partition"), notices)
    except InputError as error:
        raise InputError(
            f"{error}{' Each group of rows counts as one row.' * (len(present) < len(rest))}"
        ) from error
    hands = _with_training(hands, given[first] == TRAIN)
    if len(present) == len(rest):
        return _among(first, hands)
    owner = np.zeros(len(present), np.int64)
    owner[hands.index] = hands.owners()
    return _among(rest, partitions.by_owner(owner[unit], len(hands)))


def _among(rows: np.ndarray, places: ClientRows) -> ClientRows:
    return ClientRows(rows[places.index], places.bounds)


def _with_training(dealt: ClientRows, trains: np.ndarray) -> ClientRows:
    """A client without a unit that `trains` gets one from the client that has most."""
    if (counts := dealt.count(trains[dealt.index])).all():
        return dealt
    hands = list(dealt)
    for client in np.flatnonzero(counts == 0):
        if counts[donor := counts.argmax()] < 2:
            raise InputError(
                f"There are too few training rows for {len(hands):,} clients. Lower partition.clients."
            )
        spare = hands[donor][trains[hands[donor]]][0]
        hands[client], hands[donor] = (
            np.append(hands[client], spare),
            np.setdiff1d(hands[donor], spare),
        )
        counts[[client, donor]] += [1, -1]
    return ClientRows.of(hands)


def _square(inputs: Inputs) -> bool:
    return inputs.kind == "image" and inputs.stored.shape[-1] == inputs.stored.shape[-2]


def _change(partition: Partition, clients: int, seed: int) -> DriftEvent | None:
    if (drift := partition.drift) is None:
        return None
    count = max(2 if drift.kind == "swap" else 1, round(drift.fraction * clients))
    return DriftEvent(drift.kind, drift.at, rng(seed, "drift").permutation(clients)[:count])
