"""A `Sheet` from a file of any kind, or from a table in memory. Typed columns keep their types."""

import csv
import io
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold
from fedkin.data import file_types
from fedkin.data.tabular import delimited, statistical
from fedkin.data.tabular.sheets import HEADER_WITHIN, Sheet, SheetRequest
from fedkin.storage import memory

PARQUET, EXCEL = (".parquet", ".pq"), (".xlsx", ".xlsm", ".xls")
TEXT = (".csv", ".tsv", ".txt", ".tab")
COMPRESSED = tuple(suffix + packing for suffix in TEXT for packing in file_types.DECOMPRESSORS)
SUFFIXES = (*TEXT, *PARQUET, *EXCEL, *statistical.READERS, *COMPRESSED)


def is_table(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns")


def without_suffix(path: Path) -> Path:
    """`bonn`, from `bonn.csv` or `bonn.csv.gz`."""
    return (path.with_suffix("") if file_types.is_compressed(path) else path).with_suffix("")


def read(source: Any, request: SheetRequest) -> Sheet:
    """`source` is a path, a DataFrame of pandas or Polars, or an Arrow table."""
    try:
        if not isinstance(source, Path):
            return _frame(source, request)
        suffix = source.suffix.lower()
        if suffix in statistical.READERS:
            return statistical.read(source, request)
        return (_parquet if suffix in PARQUET else _excel if suffix in EXCEL else delimited.read)(
            source, request
        )
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise InputError(
            f"Cannot read {source if isinstance(source, Path) else 'the table'}: {error}"
        ) from error


def _frame(frame: Any, request: SheetRequest) -> Sheet:
    def of_pandas(place: int) -> Any:
        series = frame.iloc[:, place]
        try:
            return pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # numbers and words in one column
            return series.astype(object).where(series.notna(), None).tolist()

    table = None if hasattr(frame, "iloc") else pa.table(frame)
    header = list(map(str, frame.columns if table is None else table.column_names))
    arrays = map(of_pandas if table is None else table.column, request.chosen(header, "the table"))
    lines = 1 + np.arange(len(frame if table is None else table))
    return request.sheet("the table", header, arrays, lines, has_nulls=True)


def _parquet(path: Path, request: SheetRequest) -> Sheet:
    file_types.require(path, "a Parquet file")
    with pa.OSFile(os.fsencode(path)) as stream, pyarrow.parquet.ParquetFile(stream) as file:
        header, rows = file.schema_arrow.names, file.metadata.num_rows
        names = [header[place] for place in request.chosen(header, path.name)]
        if len(set(names)) < len(names):
            raise InputError(f"{path.name} has two columns named {max(names, key=names.count)!r}.")
        memory.require(
            8 * rows * len(names),
            f"The {rows:,} rows of {path}",
            "Name columns in data.drop, or cut it.",
        )
        table = file.read(names)
    return request.sheet(
        path.name, header, map(table.column, names), 1 + np.arange(rows), has_nulls=True
    )


def _excel(path: Path, request: SheetRequest) -> Sheet:
    file_types.require(path, "an Excel workbook")
    try:
        import openpyxl
    except ImportError as error:
        raise InputError("Reading Excel needs the `excel` extra: pip install openpyxl") from error
    try:
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except Exception as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}") from error

    def rows_of(title: str) -> Iterator[tuple[Any, ...]]:
        book[title].reset_dimensions()
        return iter(book[title].iter_rows(values_only=True))

    name, titles, notices = request.settings.sheet, [page.title for page in book.worksheets], []
    if name is not None and name not in titles and not request.only:
        raise unknown(f"sheet of {path.name}", name, titles)
    ranks = {
        x: request.header_in(list(itertools.islice(rows_of(x), HEADER_WITHIN))) for x in titles
    }
    best = max(rank[0] for rank in ranks.values())
    title, *others = (
        [name]
        if name and name in titles
        else [title for title in titles if ranks[title][0] == best]
    )

    def names_in(title: str) -> set[str]:
        header = next(itertools.islice(rows_of(title), -ranks[title][2], None), ())
        return {fold(request.name(str(cell))) for cell in header if cell is not None}

    alike = [
        other
        for other in others
        if 2 * len(names_in(other) & names_in(title)) > len(names_in(title))
    ]
    if alike and best and not request.only:
        raise InputError(
            f"The sheets {title!r} and {alike[0]!r} of {path.name} both hold such a table. Choose one with data.sheet."
            " If they are sites, or parts of the split, save each as a file of that name in one folder."
        )
    if others and best:
        notices.append(
            f"Only sheet {title!r} of {path.name} is read, not {others[0]!r}. data.sheet chooses."
        )
    first, *rows = list(itertools.islice(rows_of(title), -ranks[title][2], None)) or [()]
    while rows and all(cell is None for cell in rows[-1]):
        rows.pop()
    header = ["" if cell is None else str(cell) for cell in first]
    arrays = (
        [row[at] if at < len(row) else None for row in rows]
        for at in request.chosen(header, path.name)
    )
    return request.sheet(
        path.name, header, arrays, 2 - ranks[title][2] + np.arange(len(rows)), notices=notices
    )
