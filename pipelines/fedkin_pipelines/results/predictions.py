"""predictions.parquet: a row for each held-out row, from which every figure of a run can be computed again."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.tasks.task import Task


class Predictions(NamedTuple):
    """The rows of one part, in the file's order."""

    rows: np.ndarray
    clients: np.ndarray
    """Places in clients.parquet, and -1 in the common test set."""
    units: np.ndarray
    """Rows with one number, such as a patient's, are not independent."""
    predictions: np.ndarray
    labels: np.ndarray


def held(table: pa.Table, task: Task, clients: pa.ChunkedArray, part: str) -> Predictions:
    table = table.filter(pc.equal(table["part"], part))
    places = pc.index_in(table["client"], clients).fill_null(-1).to_numpy()
    columns = {
        name: table[name].to_numpy()
        for name in table.column_names
        if name not in ("client", "part")
    }
    return Predictions(
        columns["row"], places, columns.get("group", columns["row"]), *task.parsed(columns)
    )
