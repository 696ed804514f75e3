"""CSV, TSV, Parquet and Excel files as named columns of text."""

import csv
import io
import itertools
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fedkin.core.errors import InputError, unknown
from fedkin.data import file_types
from fedkin.data.settings import Data

SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls")
MAX_COLUMNS, HEADER_WITHIN = 20_000, 100


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").split())


def fold(text: str) -> str:
    """What two spellings of one name have in common."""
    return tidy(unicodedata.normalize("NFKC", text)).casefold().removesuffix(".")


@dataclass(frozen=True)
class Cells:
    """One column: its distinct texts, and which of them each row has."""

    name: str
    texts: list[str]
    codes: np.ndarray


@dataclass(frozen=True)
class Sheet:
    columns: dict[str, Cells]
    """By folded name."""
    files: list[str]
    file_of: np.ndarray
    lines: np.ndarray

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, name: str) -> Cells:
        if fold(name) not in self.columns:
            raise unknown(f"column of {self.files[0]}", name, (cells.name for cells in self.columns.values()))
        return self.columns[fold(name)]

    def where(self, cells: Cells, code: int) -> str:
        """The first place where a column has one of its texts."""
        row = int((cells.codes == code).argmax())
        return f"{self.files[self.file_of[row]]}, row {self.lines[row]}, column {cells.name!r}"

    def keep(self, rows: np.ndarray) -> "Sheet":
        columns = {}
        for key, cells in self.columns.items():
            used, codes = np.unique(cells.codes[rows], return_inverse=True)
            columns[key] = Cells(cells.name, [cells.texts[code] for code in used], codes)
        return Sheet(columns, self.files, self.file_of[rows], self.lines[rows])


def read(path: Path, wanted: Collection[str], settings: Data) -> Sheet:
    """The header is the first row that has one of the `wanted` names; what stands above it is a title."""
    suffix, folded = path.suffix.lower(), set(map(fold, wanted))
    try:
        if suffix in (".parquet", ".pq"):
            file_types.require(path, "a Parquet file")
            return from_arrow(pyarrow.parquet.read_table(path), path.name)
        if suffix in (".xlsx", ".xlsm", ".xls"):
            file_types.require(path, "an Excel workbook")
            return _excel(path, folded, settings.sheet)
        return _delimited(file_types.read_text(path, settings.encoding), path.name, folded)
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path} as a table: {error}") from error


def _header_in(rows: Sequence[Sequence[str]], wanted: set[str]) -> tuple[int, int, int]:
    """How many wanted names the likeliest header has, its width, and its position negated: larger is better."""
    ranked = [
        (len(wanted.intersection(map(fold, row))), sum(bool(cell.strip()) for cell in row), -position)
        for position, row in enumerate(rows)
    ]
    return max(ranked, default=(0, 0, 0))


def _delimited(text: str, file: str, wanted: set[str]) -> Sheet:
    lines = list(itertools.islice(io.StringIO(text), HEADER_WITHIN))
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))
    tried = {}
    for mark in ",;\t|":
        reader = csv.reader(lines, delimiter=mark, skipinitialspace=mark != "\t")
        tried[mark] = [(row, reader.line_num) for row in reader]
    mark = max(tried, key=lambda mark: _header_in([row for row, _ in tried[mark]], wanted))
    header, above = tried[mark][-_header_in([row for row, _ in tried[mark]], wanted)[2]] if lines else ([], 0)
    _check_width(len(header), file)
    body = text[sum(map(len, lines[:above])) :]
    if not header or not body.strip():
        raise InputError(f"{file} has no rows under its header.")
    names = [str(position) for position in range(len(header))]
    try:
        if f'{mark} "' in body:
            raise pa.ArrowInvalid("a space before a quote")
        table = pyarrow.csv.read_csv(
            io.BytesIO(body.encode()),
            pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 24),
            pyarrow.csv.ParseOptions(delimiter=mark, newlines_in_values=True, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        if body.count('"') % 2:
            raise pa.ArrowInvalid("a quote may be left open")
    except pa.ArrowInvalid:  # the slower reader is more tolerant, and knows which line is at fault
        return _from_rows(header, _records(body, mark, len(header), file, above), file, above + 1)
    return _sheet(header, table.columns, file, above + 1)


def _records(body: str, mark: str, width: int, file: str, above: int) -> Iterable[list[str]]:
    reader = csv.reader(io.StringIO(body), delimiter=mark, skipinitialspace=mark != "\t")
    line = above + 1
    for row in reader:
        filled = any(cell.strip() for cell in row)
        if filled and (len(row) < width or any(cell.strip() for cell in row[width:])):
            raise InputError(
                f"{file}, line {line}, has {len(row)} cell(s) where the header has {width}: {mark.join(row)[:80]!r}."
                " Remove notes from the table, and quote cells that hold the separator."
            )
        if row and row[-1].count("\n") > 1 and reader.line_num >= body.count("\n") and body.count('"') % 2:
            raise InputError(f"{file}, line {line}, opens a quote that is never closed.")
        line = above + reader.line_num + 1
        yield row


def _excel(path: Path, wanted: set[str], name: str | None) -> Sheet:
    try:
        import openpyxl
    except ImportError as error:
        raise InputError("Reading Excel needs the `excel` extra: pip install openpyxl") from error
    try:
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except Exception as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}") from error
    if name is not None and name not in book.sheetnames:
        raise unknown(f"sheet of {path.name}", name, book.sheetnames)

    def rows_of(sheet: Any) -> Iterable[list[str]]:
        sheet.reset_dimensions()
        return (["" if cell is None else str(cell) for cell in row] for row in sheet.iter_rows(values_only=True))

    def header_of(sheet: Any) -> tuple[int, int, int]:
        return _header_in(list(itertools.islice(rows_of(sheet), HEADER_WITHIN)), wanted)

    sheet = book[name] if name else max(book.worksheets, key=lambda sheet: header_of(sheet)[0])
    position = -header_of(sheet)[2]
    rows = iter(itertools.islice(rows_of(sheet), position, None))
    return _from_rows(next(rows, []), rows, path.name, position + 2)


def _from_rows(header: list[str], rows: Iterable[list[str]], file: str, first_line: int) -> Sheet:
    _check_width(len(header), file)
    padded = [(row + [""] * len(header))[: len(header)] for row in rows]
    return _sheet(header, [pa.array(column, pa.string()) for column in zip(*padded)], file, first_line)


def from_arrow(table: pa.Table, file: str) -> Sheet:
    _check_width(table.num_columns, file)
    columns = {}
    for position, (name, column) in enumerate(zip(table.column_names, table.columns)):
        if not name.startswith("__index_level_"):
            try:
                columns[position] = column.cast(pa.string()).fill_null("")
            except pa.ArrowException as error:
                raise InputError(
                    f"Column {name!r} of {file} holds {column.type}, which is not a plain value."
                ) from error
    return _sheet([table.column_names[i] for i in columns], list(columns.values()), file, 1, skip_blank=False)


def _check_width(count: int, file: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{file} has {count:,} columns; the limit is {MAX_COLUMNS:,}.")


def _sheet(header: list[str], arrays: Sequence[Any], file: str, first_line: int, skip_blank: bool = True) -> Sheet:
    columns: dict[str, Cells] = {}
    count = len(arrays[0]) if arrays else 0
    blank, repeated = np.full(count, skip_blank), np.full(count, skip_blank)
    for position, (name, array) in enumerate(zip(header, arrays)):
        encoded = pc.dictionary_encode(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
        texts, codes = [tidy(text) for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()
        blank &= np.array([not text for text in texts], bool)[codes]
        repeated &= (np.array(texts, object) == tidy(name))[codes]
        if tidy(name) or any(texts):
            name = tidy(name) or f"column {position + 1}"
            if fold(name) in columns:
                raise InputError(f"{file} has two columns named {name!r}.")
            columns[fold(name)] = Cells(name, texts, codes)
    if (blank | repeated).all():
        raise InputError(f"{file} has no rows under its header.")
    return Sheet(columns, [file], np.zeros(count, np.int64), first_line + np.arange(count)).keep(~(blank | repeated))


def join(sheets: Sequence[Sheet]) -> Sheet:
    """Sheets with the same columns, in any order, end to end."""
    first = sheets[0]
    for sheet in sheets:
        if odd := sorted(sheet.columns.keys() ^ first.columns.keys()):
            raise InputError(f"{first.files[0]} and {sheet.files[0]} differ in these columns: {', '.join(odd)}.")
    columns = {}
    for key, cells in first.columns.items():
        parts = [sheet.columns[key] for sheet in sheets]
        starts = np.cumsum([0, *(len(part.texts) for part in parts)])
        codes = np.concatenate([part.codes + start for part, start in zip(parts, starts)])
        columns[key] = Cells(cells.name, [text for part in parts for text in part.texts], codes)
    file_of = np.repeat(np.arange(len(sheets)), list(map(len, sheets)))
    return Sheet(columns, [s.files[0] for s in sheets], file_of, np.concatenate([sheet.lines for sheet in sheets]))
