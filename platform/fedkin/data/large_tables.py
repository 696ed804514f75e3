"""Parquet that is too large to be read at once. The usual reader takes it a few columns at a time."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fedkin.core.errors import InputError
from fedkin.core.names import fold
from fedkin.data import prepared, tables
from fedkin.data.dataset import Dataset
from fedkin.data.settings import Data, Split
from fedkin.data.tabular.containers import PARQUET
from fedkin.data.tabular.sheets import SheetRequest
from fedkin.storage import files


def _columns(paths: Sequence[Path], request: SheetRequest) -> tuple[int, dict[str, bool]]:
    """The number of rows; and for each column, whether every file holds it as numbers."""
    rows, numeric = 0, dict[str, bool]()
    for path in paths:
        with pa.OSFile(os.fsencode(path)) as stream, pyarrow.parquet.ParquetFile(stream) as file:
            rows, types = rows + file.metadata.num_rows, file.schema_arrow.types
            for place, name in request.chosen(file.schema_arrow.names, path.name).items():
                plain = pa.types.is_floating(types[place]) or pa.types.is_integer(types[place])
                numeric[fold(name)] = numeric.get(fold(name), True) and plain
    return rows, numeric


def _part(
    source: Path, settings: Data, split: Split, folder: Path, task: tuple[int, list[str]]
) -> Any:
    """Its columns and its notices; and from the first, all else."""
    (number, inputs), columns = task, []
    dataset = tables.load(source, settings, split, inputs)
    assert isinstance(dataset.inputs, list)
    for place, column in enumerate(
        x for x in dataset.inputs if x.field.kind != "text" or not number
    ):
        np.save(folder / (name := f"column-{number}-{place}.npy"), column.values)
        columns.append(replace(column, values=name))  # type: ignore[arg-type]
    return columns, dataset.notices, None if number else replace(dataset, inputs=[])


def load(source: Path, settings: Data, split: Split, spread: prepared.Spread) -> Dataset | None:
    """None unless it is Parquet, and large."""
    paths, needed = (
        tables.files_of(source, settings, []).sources,
        [name for _, name in tables.roles_of(settings, split)],
    )
    if not settings.labels or any(path.suffix.lower() not in PARQUET for path in paths):
        return None
    try:
        rows, numeric = _columns(paths, SheetRequest(settings, needed))
    except (pa.ArrowException, OSError):  # the usual reader names the file
        return None
    if 8 * rows * len(numeric) <= prepared.LARGE:
        return None

    def make(folder: Path) -> Dataset:
        files.require_room(folder, 8 * rows * len(numeric), f"Preparing {source}")
        inputs, step = (
            sorted(numeric.keys() - set(map(fold, needed))),
            max(1, prepared.LARGE // (16 * rows)),
        )
        numbers = [
            name for name in inputs if numeric[name] and name not in map(fold, settings.categorical)
        ]
        # Text settles other text's decimal mark and order of dates, so it is read together.
        groups = [[name for name in inputs if name not in numbers]]
        groups += [numbers[start : start + step] for start in range(0, len(numbers), step)]
        parts = list(
            spread(
                partial(_part, source.absolute(), settings, split, folder), list(enumerate(groups))
            )
        )
        columns = sorted(
            (x for part in parts for x in part[0]),
            key=lambda x: (x.field.kind == "text", fold(x.name)),
        )
        if not columns:
            raise InputError(f"{source} has no column left to predict from.")
        return replace(
            parts[0][2],
            inputs=columns,
            notices=list(dict.fromkeys(x for part in parts for x in part[1])),
        )

    return prepared.PreparedData(
        source, paths, replace(settings, limit=None), split.by, split.column
    ).made(make)
