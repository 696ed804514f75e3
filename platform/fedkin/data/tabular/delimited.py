"""Reads a `Sheet` from CSV and its like, with every cell as text.

Arrow reads a regular file quickly. Any other goes to Python's `csv`, which is slower, but is more
tolerant and knows which line is at fault.
"""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedkin.core.errors import InputError
from fedkin.data import file_types
from fedkin.data.tabular.sheets import HEADER_WITHIN, Sheet, SheetRequest

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
"""The separator of a file with one column. No text has it, so no line is split."""


class _CsvLayout(NamedTuple):
    """How a file is laid out.

    Attributes:
        separator: The character between cells.
        header: The names of the columns.
        lines_above: How many lines the header and any title take.
        start: The place in the text at which the first row starts.
    """

    separator: str
    header: list[str]
    lines_above: int
    start: int


def read(path: Path, request: SheetRequest) -> Sheet:
    """Read a file of delimited text, whose encoding, separator and header are found out.

    Raises:
        InputError: If it is no such file, or a line does not fit the header.
    """
    file = path.name
    text, encoding = file_types.read_text(path, request.settings.encoding)
    notices = []
    if encoding == "cp1252" and not request.settings.encoding:
        notices.append(
            f"{file} is not Unicode, and is read as Western European."
            " For another script set data.encoding."
        )
    if re.match(r'\s*(\[\s*)*\{\s*"', text):
        raise InputError(f"{path} is JSON, not a table.")
    layout = _find_layout(text, request)
    if not layout.header or not re.compile(r"\S").search(text, layout.start):
        raise InputError(f"{file} has no rows under its header.")

    places = list(request.chosen(layout.header, file))
    table = _read_with_arrow(text, path, layout, places)
    if table:
        arrays = table.columns
        lines = layout.lines_above + 1 + np.arange(len(table))
    else:
        records = list(_records(text, layout, file, notices))
        arrays = [pa.array([row[place] for _, row in records], pa.string()) for place in places]
        lines = np.array([line for line, _ in records], np.int64)
    return request.sheet(
        file, layout.header, arrays, lines, notices=notices, semicolons=layout.separator == ";"
    )


def _csv_reader(text: str, separator: str, strict: bool = False) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))
    return csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=separator != "\t", strict=strict
    )


def _find_layout(text: str, request: SheetRequest) -> _CsvLayout:
    """Try each separator on the first lines, and take the one that gives the best header."""
    lines = [line[0] for line in itertools.islice(re.finditer(r".*\n?", text), HEADER_WITHIN)]
    candidates = []
    for separator in SEPARATORS:
        reader = _csv_reader("".join(lines), separator)
        rows = [(row, reader.line_num) for row in reader] or [([], 0)]
        guess = request.header_in([row for row, _ in rows])
        header, lines_above = rows[guess.position]
        start = sum(map(len, lines[:lines_above]))
        layout = _CsvLayout(
            separator if len(header) > 1 else NO_SEPARATOR, header, lines_above, start
        )
        candidates.append((guess.rank(), layout))
    _, best = max(candidates, key=lambda candidate: candidate[0])
    return best


def _utf8(text: str, path: Path) -> pa.Buffer:
    """Return the text in UTF-8, without a copy if the file holds exactly that."""
    if text.isascii() and len(text) == path.stat().st_size and not file_types.is_compressed(path):
        with pa.memory_map(os.fsencode(path)) as file:
            return file.read_buffer()
    return pa.py_buffer(text.encode())


def _read_with_arrow(
    text: str, path: Path, layout: _CsvLayout, places: list[int]
) -> pa.Table | None:
    """Read the columns at some places, or return None unless every line is one whole row."""
    if _has_irregular_quotes(text, layout):
        return None
    names = [str(place) for place in range(len(layout.header))]
    body = _utf8(text, path).slice(len(text[: layout.start].encode()))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 22),
            pyarrow.csv.ParseOptions(delimiter=layout.separator),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[place] for place in places],
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    tail = text[-100:]  # Stripping the whole text would copy it.
    end = len(text) - len(tail) + len(tail.rstrip("\n"))
    line_count = text.count("\n", layout.start, end) + 1
    return table if len(table) == line_count else None


def _has_irregular_quotes(text: str, layout: _CsvLayout) -> bool:
    """Return whether a quote has no partner, or follows a separator and a space."""
    if text.find('"', layout.start) < 0:
        return False
    if text.find(f'{layout.separator} "', layout.start) >= 0:
        return True
    return text.count('"', layout.start) % 2 == 1


def _records(
    text: str, layout: _CsvLayout, file: str, notices: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and its cells. An empty line is a row only of a lone column."""
    body = text[layout.start :].rstrip("\n")
    width = len(layout.header)
    lines = body.split("\n")
    reader = _csv_reader(body, layout.separator)
    lines_read = 0
    for row in reader:
        number = layout.lines_above + lines_read + 1
        row_lines = lines[lines_read : reader.line_num]
        lines_read = reader.line_num
        if len(row_lines) > 1:
            _check_quotes(row_lines, layout.separator, width, f"{file}, line {number},", notices)
        is_filled = any(cell.strip() for cell in row)
        if is_filled and (len(row) < width or any(cell.strip() for cell in row[width:])):
            raise InputError(
                f"{file}, line {number}, has {len(row)} cell(s) where the header has {width}:"
                f" {layout.separator.join(row)[:80]!r}. Remove notes from the table, and quote"
                " cells that hold the separator."
            )
        if len(row) > 1 or width == 1:
            yield number, row + [""] * (width - len(row))


def _check_quotes(
    lines: list[str], separator: str, width: int, where: str, notices: list[str]
) -> None:
    """Check a row that takes several lines, which may be several rows between two stray quotes."""
    doubt = f"{where} opens a quote that takes in the next {len(lines) - 1:,} line(s)."
    remedy = 'If the quote is part of the text, put the cell in quotes and double it: """as new".'
    text = "\n".join(lines).replace(f'" {separator}', f'"{separator}').rstrip()
    try:
        list(_csv_reader(text, separator, strict=True))
    except csv.Error as error:
        raise InputError(f"{doubt} It is never properly closed. {remedy}") from error
    look_like_rows = width > 1 and all(line.count(separator) == width - 1 for line in lines)
    if not look_like_rows:
        return
    if separator in "\t|" or len(lines) >= 10:
        raise InputError(f"{doubt} They look like rows. {remedy}")
    if not any("opens a quote" in notice for notice in notices):
        notices.append(f"{doubt} They look like rows, and are read as one cell. {remedy}")
