"""Permutation importance: how far a run's metric falls when one column is shuffled among each client's test rows."""

from dataclasses import replace

import numpy as np
import torch

from fedkin.core.rows import Inputs
from fedkin.core.seeding import rng
from fedkin.storage.files import Unreadable
from fedkin.storage.stores import Place
from fedkin.tasks.scores import mean, pooled
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results.folder import IMPORTANCE
from fedkin_pipelines.results.predictors import Predictors
from fedkin_pipelines.results.tables import read_table, table_of, write_table
from fedkin_pipelines.running import stored

MOST_COLUMNS, CLIENTS, ROWS, SHUFFLES = 100, 50, 4000, 5


def ensure(spec: RunSpec, folder: Place) -> None:
    try:
        read_table(folder / f"{IMPORTANCE}.parquet")
    except Unreadable:
        _write(spec, folder)


def _write(spec: RunSpec, folder: Place) -> None:
    """Only for a table that is not too wide, and from a seeded sample of the clients and their rows."""
    federated, population, task = (
        spec.federated,
        spec.setup.population.at(spec.config.train.rounds),
        spec.setup.task,
    )
    columns, random = federated.dataset.inputs, rng(spec.config.seed, "importance")
    able = [client for client in population.scored if len(population.index(client, "test")) > 1]
    kept = spec.config.train.keep_predictors or spec.members
    if not (isinstance(columns, list) and len(columns) <= MOST_COLUMNS and able and kept):
        return
    clients = sorted(random.permutation(able)[:CLIENTS].tolist())
    share = min(1, ROWS / population.shares["test"].sizes[clients].sum())
    own = [random.permutation(population.index(client, "test")) for client in clients]
    own = [index[: max(2, round(share * len(index)))] for index in own]
    labels, ends = (
        list(map(population.truth, own)),
        np.cumsum([SHUFFLES * len(index) for index in own]),
    )
    rows = dict(zip(clients, np.split(np.arange(ends[-1]), ends[:-1])))
    plain = federated.origins[np.concatenate([np.tile(index, SHUFFLES) for index in own])]
    shuffled = federated.origins[
        np.concatenate([random.permutation(x) for x in own for _ in range(SHUFFLES)])
    ]
    runs = [
        (
            replace(run.setup, train=replace(run.setup.train, engine="eager")),
            Predictors(folder.with_name(run.id)),
        )
        for run in spec.members or [spec]
    ]
    predictors = [
        {client: store[client] for client in store if client in rows} for _, store in runs
    ]
    table = read_table(folder / "clients.parquet")
    listed = table["blend"].to_pylist() if spec.members else [[1.0]] * len(table)
    blends = dict(zip(population.reported, listed))

    def score(moved: int | None) -> float:
        cells = [
            column[shuffled if place == moved else plain] for place, column in enumerate(columns)
        ]
        inputs = Inputs(
            torch.from_numpy(federated.preprocessing.encode(cells)), population.inputs.kind
        )
        each = [
            stored.linked(setup, own, inputs, rows) for (setup, _), own in zip(runs, predictors)
        ]
        found = {
            client: np.stack([own[client] for own in each], -1) @ blends[client]
            for client in clients
        }
        tallies = [
            [
                task.mark(task.predictions(part, y), y, [task.metric])
                for part in np.split(found[client], SHUFFLES)
            ]
            for client, y in zip(clients, labels)
        ]
        scores = mean(
            np.array([pooled(task, shuffle, task.metric) for shuffle in zip(*tallies)], float)
        )
        return np.nan if scores is None else task.sign * scores

    whole = score(None)
    falls = [
        {"column": column.name, "importance": whole - score(place)}
        for place, column in enumerate(columns)
    ]
    write_table(folder / f"{IMPORTANCE}.parquet", table_of(falls))
