"""predictions.parquet: a row for each held-out row, from which every figure of a run can be computed again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.data.population import EVERYONE
from fedkin.runtime.outcome import Predicted
from fedkin.tasks.task import Task
from fedkin_pipelines.planning.run_spec import RunSpec


class Held(NamedTuple):
    """The rows of one part, in the file's order."""

    rows: np.ndarray
    clients: np.ndarray
    """Places in clients.parquet, and -1 in the common test set."""
    units: np.ndarray
    """Rows with one number, such as a patient's, are not independent."""
    predictions: np.ndarray
    labels: np.ndarray


def table_of(spec: RunSpec, parts: Sequence[Predicted]) -> pa.Table:
    dataset, sizes = spec.federated.dataset, [len(part.rows) for part in parts]
    index, predictions, labels = map(np.concatenate, zip(*((x.rows, x.predictions, x.labels) for x in parts)))
    rows, names = spec.federated.origins[index], spec.setup.population.names
    owners = np.repeat(np.arange(len(parts)), sizes)
    columns = {
        "row": rows if dataset.origins is None else dataset.origins[rows],
        "client": pa.array([None if x.client == EVERYONE else names[x.client] for x in parts], pa.string()).take(
            owners
        ),
        "part": pa.array([part.part for part in parts]).take(owners),
    }
    if dataset.groups is not None:  # the source's own test set may have none
        groups = np.append(
            dataset.groups, dataset.groups.max() + 1 + np.arange(len(dataset.labels) - len(dataset.groups))
        )
        columns["group"] = groups[rows]
    return pa.table(columns | spec.setup.task.columns(predictions, labels))


def held(table: pa.Table, task: Task, clients: pa.ChunkedArray, part: str) -> Held:
    table = table.filter(pc.equal(table["part"], part))
    places = pc.index_in(table["client"], clients).fill_null(-1).to_numpy()
    columns = {name: table[name].to_numpy() for name in table.column_names if name not in ("client", "part")}
    return Held(columns["row"], places, columns.get("group", columns["row"]), *task.parsed(columns))
