"""CSV and its like."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedkin.core.errors import InputError
from fedkin.data import file_types
from fedkin.data.tabular.sheets import HEADER_WITHIN, Sheet, SheetRequest

NO_SEPARATOR = "\x1f"


def read(path: Path, request: SheetRequest) -> Sheet:
    file, (text, encoding) = path.name, file_types.read_text(path, request.settings.encoding)
    notices = []
    if encoding == "cp1252" and not request.settings.encoding:
        notices.append(
            f"{file} is not Unicode, and is read as Western European. For another script set data.encoding."
        )
    if re.match(r'\s*(\[\s*)*\{\s*"', text):
        raise InputError(f"{path} is JSON, not a table.")
    first = [line[0] for line in itertools.islice(re.finditer(r".*\n?", text), HEADER_WITHIN)]
    mark, header, above = _header("".join(first), request)
    start = sum(map(len, first[:above]))
    if not header or not re.compile(r"\S").search(text, start):
        raise InputError(f"{file} has no rows under its header.")
    places = list(request.chosen(header, file))
    if table := _quickly(text, _utf8(text, path), start, mark, len(header), places):
        arrays, lines = table.columns, above + 1 + np.arange(len(table))
    else:
        records = list(_records(text[start:].rstrip("\n"), mark, len(header), file, above, notices))
        lines = np.array([line for line, _ in records], np.int64)
        arrays = [pa.array([row[place] for _, row in records], pa.string()) for place in places]
    return request.sheet(file, header, arrays, lines, notices=notices, semicolons=mark == ";")


def _reader(text: str, mark: str, strict: bool = False) -> "csv._reader":  # type: ignore[name-defined]
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))
    return csv.reader(
        io.StringIO(text), delimiter=mark, skipinitialspace=mark != "\t", strict=strict
    )


def _header(start: str, request: SheetRequest) -> tuple[str, list[str], int]:
    """The separator, the names, and how many lines they and any title take."""
    tried = []
    for mark in ",;\t|":
        reader = _reader(start, mark)
        rows = [(row, reader.line_num) for row in reader] or [([], 0)]
        rank = request.header_in([row for row, _ in rows])
        header, above = rows[-rank[2]]
        tried.append((rank, mark if len(header) > 1 else NO_SEPARATOR, header, above))
    return max(tried, key=lambda found: found[0])[1:]


def _utf8(text: str, path: Path) -> pa.Buffer:
    """Without a copy, if the file holds just that."""
    if text.isascii() and len(text) == path.stat().st_size and not file_types.is_compressed(path):
        with pa.memory_map(os.fsencode(path)) as file:
            return file.read_buffer()
    return pa.py_buffer(text.encode())


def _quickly(
    text: str, raw: pa.Buffer, start: int, mark: str, width: int, places: list[int]
) -> pa.Table | None:
    """Arrow reads a file in which every line is one whole row."""
    if text.find('"', start) >= 0 and (
        text.find(f'{mark} "', start) >= 0 or text.count('"', start) % 2
    ):
        return None
    names = [str(place) for place in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(raw.slice(len(text[:start].encode()))),
            pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 22),
            pyarrow.csv.ParseOptions(delimiter=mark),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[place] for place in places],
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    end = len(text) - len(text[-100:]) + len(text[-100:].rstrip("\n"))
    return table if len(table) == text.count("\n", start, end) + 1 else None


def _records(
    body: str, mark: str, width: int, file: str, above: int, notices: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Slower, more tolerant, and knows which line is at fault. A line with nothing on it is no row of a wide table."""
    reader, lines, done = _reader(body, mark), body.split("\n"), 0
    for row in reader:
        line, own, done = above + done + 1, lines[done : reader.line_num], reader.line_num
        if len(own) > 1:
            _check_quotes(own, mark, width, f"{file}, line {line},", notices)
        filled = any(cell.strip() for cell in row)
        if filled and (len(row) < width or any(cell.strip() for cell in row[width:])):
            raise InputError(
                f"{file}, line {line}, has {len(row)} cell(s) where the header has {width}: {mark.join(row)[:80]!r}."
                " Remove notes from the table, and quote cells that hold the separator."
            )
        if len(row) > 1 or width == 1:
            yield line, row + [""] * (width - len(row))


def _check_quotes(lines: list[str], mark: str, width: int, where: str, notices: list[str]) -> None:
    """A row of several lines may be several rows between two stray quotes."""
    doubt = f"{where} opens a quote that takes in the next {len(lines) - 1:,} line(s)."
    remedy = 'If the quote is part of the text, put the cell in quotes and double it: """as new".'
    try:
        list(_reader("\n".join(lines).replace(f'" {mark}', f'"{mark}').rstrip(), mark, strict=True))
    except csv.Error as error:
        raise InputError(f"{doubt} It is never properly closed. {remedy}") from error
    if width > 1 and all(line.count(mark) == width - 1 for line in lines):
        if mark in "\t|" or len(lines) >= 10:
            raise InputError(f"{doubt} They look like rows. {remedy}")
        if not any("opens a quote" in notice for notice in notices):
            notices.append(f"{doubt} They look like rows, and are read as one cell. {remedy}")
