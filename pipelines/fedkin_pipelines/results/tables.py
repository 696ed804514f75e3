"""Writes and reads the tables of a results folder, and makes text safe for a spreadsheet."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from fedkin.storage import files, formats
from fedkin.storage.stores import Place
from fedkin_pipelines.config import schema


def _column(values: list[Any]) -> pa.Array:
    """Return values as a column, with nulls for NaN. Mixed or nested values become JSON texts."""
    values = [
        None if isinstance(value, float) and not math.isfinite(value) else value for value in values
    ]
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError):  # a method may log anything
        array = None
    if array is None or "struct" in str(array.type):
        return pa.array(
            [None if value is None else json.dumps(schema.plain(value)) for value in values]
        )
    return array.cast(pa.float64()) if pa.types.is_null(array.type) else array


def table_of(rows: Sequence[dict[str, Any]], first: Sequence[str] = ()) -> pa.Table:
    """Return rows as a table. The `first` columns always exist, and a missing value is null."""
    names = dict.fromkeys([*first, *(name for row in rows for name in row)])
    return pa.table({str(name): _column([row.get(name) for row in rows]) for name in names})


def write_table(path: Place, table: pa.Table) -> None:
    """Write a table atomically as Parquet, with checksums and the format's version."""
    sink = pa.BufferOutputStream()
    marked = table.replace_schema_metadata({"fedkin.format": str(formats.RESULTS.version)})
    pyarrow.parquet.write_table(marked, sink, write_page_checksum=True)
    files.write(path, sink.getvalue().to_pybytes())


def damaged(path: Place) -> files.Unreadable:
    """Return the error for a file of a results folder that cannot be read."""
    return files.Unreadable(
        f"{path} is missing, damaged or not fedkin's. Run the experiment again to make it anew."
    )


def read_result(path: Place, format: formats.Format, *keys: str) -> dict[str, Any]:
    """Read a JSON file of a results folder. Raise `Unreadable` unless it has these keys."""
    try:
        return files.read_versioned(path, format, *keys)
    except files.Unreadable as error:
        raise damaged(path) from error


def read_table(path: Place) -> pa.Table:
    """Read a Parquet file of a results folder. Raise `Unreadable` if it is missing or damaged."""
    try:
        with path.open("rb") as file:
            # A thread that reads ahead may still hold the file at exit, which aborts the process.
            parquet = pyarrow.parquet.ParquetFile(
                file, page_checksum_verification=True, pre_buffer=False
            )
            return parquet.read(use_threads=False)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise damaged(path) from error


def inert(cell: Any) -> Any:
    """Put a quote before a text that a spreadsheet would run as a formula. Numbers stay numbers."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    is_number = re.fullmatch(r"[-+]?[\d.]*(e[-+]?\d+)?", cell)
    return cell if is_number else f"'{cell}"
