"""Reads a `Sheet` from a file of any format, or from a table in memory.

Columns keep their types where the format has any. Parquet and tables in memory are read here, and
the other formats by `delimited`, `excel` and `statistical`.
"""

import csv
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fedkin.core.errors import InputError
from fedkin.data import file_types
from fedkin.data.tabular import delimited, excel, statistical
from fedkin.data.tabular.sheets import Sheet, SheetRequest
from fedkin.storage import memory

PARQUET = (".parquet", ".pq")
EXCEL = (".xlsx", ".xlsm", ".xls")
TEXT = (".csv", ".tsv", ".txt", ".tab")
COMPRESSED = tuple(suffix + packing for suffix in TEXT for packing in file_types.DECOMPRESSORS)
SUFFIXES = (*TEXT, *PARQUET, *EXCEL, *statistical.READERS, *COMPRESSED)
"""The endings of the names of all files that are taken as tables."""
IN_MEMORY = "the table"
"""What messages call a table that has no file."""


def is_table(source: object) -> bool:
    """Return whether an object is a table in memory, such as a DataFrame."""
    return hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns")


def without_suffix(path: Path) -> Path:
    """Return `bonn` for both `bonn.csv` and `bonn.csv.gz`."""
    if file_types.is_compressed(path):
        path = path.with_suffix("")
    return path.with_suffix("")


def read(source: Any, request: SheetRequest) -> Sheet:
    """Read one table.

    Args:
        source: A path, a DataFrame of pandas or Polars, or an Arrow table.
        request: Which columns to read.

    Raises:
        InputError: If the table cannot be read, or lacks a needed column.
    """
    try:
        if isinstance(source, Path):
            return _read_file(source, request)
        return _read_frame(source, request)
    except (pa.ArrowException, OSError, csv.Error) as error:
        name = source if isinstance(source, Path) else IN_MEMORY
        raise InputError(f"Cannot read {name}: {error}") from error


def _read_file(path: Path, request: SheetRequest) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in statistical.READERS:
        return statistical.read(path, request)
    if suffix in PARQUET:
        return _read_parquet(path, request)
    if suffix in EXCEL:
        return excel.read(path, request)
    return delimited.read(path, request)


def _read_frame(frame: Any, request: SheetRequest) -> Sheet:
    if hasattr(frame, "iloc"):  # pandas goes column by column, since one may mix types.
        header = list(map(str, frame.columns))
        places = request.chosen(header, IN_MEMORY)
        arrays = (_pandas_values(frame.iloc[:, place]) for place in places)
    else:
        frame = pa.table(frame)
        header = list(map(str, frame.column_names))
        arrays = (frame.column(place) for place in request.chosen(header, IN_MEMORY))
    return request.sheet(IN_MEMORY, header, arrays, 1 + np.arange(len(frame)), has_nulls=True)


def _pandas_values(series: Any) -> Any:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # The column has both numbers and words.
        return series.astype(object).where(series.notna(), None).tolist()


def _read_parquet(path: Path, request: SheetRequest) -> Sheet:
    file_types.require(path, "a Parquet file")
    with pa.OSFile(os.fsencode(path)) as stream, pyarrow.parquet.ParquetFile(stream) as file:
        header = file.schema_arrow.names
        rows = file.metadata.num_rows
        names = [header[place] for place in request.chosen(header, path.name)]
        if len(set(names)) < len(names):
            raise InputError(f"{path.name} has two columns named {max(names, key=names.count)!r}.")
        memory.require(
            8 * rows * len(names),
            f"The {rows:,} rows of {path}",
            "Name columns in data.drop, or cut it.",
        )
        table = file.read(names)
    arrays = map(table.column, names)
    return request.sheet(path.name, header, arrays, 1 + np.arange(rows), has_nulls=True)
