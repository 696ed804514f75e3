"""`Sheet`, one file's table as it was saved, and `SheetRequest`, which says what to read of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold, tidy
from fedkin.data.settings import Data
from fedkin.data.tabular.cells import Cells

MAX_COLUMNS = 20_000
HEADER_WITHIN = 100
"""The header is looked for in so many rows at the top of a file, since a title may precede it."""


class MissingColumn(InputError):
    """A table lacks a column that is needed. `column` is the name that was asked for."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


@dataclass(frozen=True)
class Sheet:
    """The columns that were read from one file, and where each row stands in it."""

    file: str
    """The file's name in messages."""
    columns: dict[str, Cells]
    """The columns that were read, by their folded names after `data.rename`."""
    lines: np.ndarray
    """Each row's number as the user sees it in the file."""
    header: list[str]
    """The name of every column in the file, read or not."""
    notices: list[str] = field(default_factory=list)
    semicolons: bool = False
    """Whether semicolons separate its cells, which suggests decimal commas."""
    has_nulls: bool = False
    """Whether its format has a missing value of its own, and so needs no word for one."""

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: np.ndarray) -> Sheet:
        """Return the sheet with only the rows that a mask chooses."""
        columns = {key: cells[rows] for key, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[rows])

    def column(self, name: str) -> Cells:
        """Return the cells of a column, whatever the case of its name.

        Raises:
            MissingColumn: If there is no such column.
        """
        if fold(name) not in self.columns:
            error = unknown("column", name, filter(None, self.header))
            raise MissingColumn(
                f"{self.file} lacks a column that is needed. {error}"
                " If the file calls it something else, rename it there or with data.rename.",
                name,
            )
        return self.columns[fold(name)]

    def where(self, cells: Cells, rows: np.ndarray) -> str:
        """Name the file, row and column of the first cell that the mask `rows` chooses."""
        return f"{self.file}, row {self.lines[rows.argmax()]}, column {cells.name!r}"

    @staticmethod
    def text(cells: Cells, rows: np.ndarray) -> str:
        """Return the start of the text of the first cell that the mask `rows` chooses."""
        is_first = np.arange(len(rows)) == rows.argmax()
        texts, _ = cells[is_first].spellings
        return texts[0][:80]

    def refuse(self, cells: Cells, rows: np.ndarray, why: str) -> None:
        """Raise an `InputError` that quotes the first cell in the mask `rows`, if it has any."""
        if rows.any():
            raise InputError(f"{self.where(cells, rows)}: {self.text(cells, rows)!r} {why}")

    def recoded(self, settings: Data) -> tuple[Sheet, set[tuple[str, str]]]:
        """Apply `data.recode`.

        Returns:
            The new sheet, and each pair of a column and an old value that occurred in it.
        """
        columns = dict(self.columns)
        matches: set[tuple[str, str]] = set()
        for name, changes in (settings.recode or {}).items():
            key = fold(name)
            if key in columns:
                columns[key], olds = columns[key].recoded(changes, settings.is_categorical(name))
                matches |= {(name, old) for old in olds}
        return replace(self, columns=columns), matches

    def blank(self) -> np.ndarray:
        """Return whether each row is empty in every column."""
        is_blank = np.ones(len(self), bool)
        for cells in self.columns.values():
            if is_blank.any():
                texts = pc.utf8_trim_whitespace(cells[is_blank].as_text())
                is_blank[is_blank] = pc.equal(texts, "").to_numpy()
        return is_blank


class HeaderGuess(NamedTuple):
    """How well one row would serve as a file's header.

    Attributes:
        matches: How many of the needed names it has.
        width: The number of its last cell that is not empty.
        position: Its place among the file's rows, from 0.
    """

    matches: int
    width: int
    position: int

    def rank(self) -> tuple[int, int, int]:
        """Return the key by which the best guess is the greatest. Of equals, the first row wins."""
        return self.matches, self.width, -self.position


@dataclass(frozen=True)
class SheetRequest:
    """Which columns are wanted of a file. The reader of every format takes one."""

    settings: Data
    needed: Collection[str]
    """The columns that the file must have. Its header is recognised by them."""
    only: bool = False
    """Whether to read only the needed columns, as `predict` does."""
    inputs: Collection[str] | None = None
    """The folded names of the other columns to read, or None for all."""

    @cached_property
    def _dropped(self) -> set[str]:
        return set(map(fold, self.settings.drop))

    @cached_property
    def _renamed(self) -> dict[str, str]:
        return {fold(old): tidy(new) for old, new in (self.settings.rename or {}).items()}

    @cached_property
    def _needed(self) -> set[str]:
        return set(map(fold, self.needed))

    def name(self, saved: str) -> str:
        """Return the name by which the config knows a column, from its name in the file."""
        return self._renamed.get(fold(saved), tidy(saved))

    def wants(self, name: str) -> bool:
        """Return whether the column of this name is to be read."""
        if name.startswith("__index_level_"):  # That is an index that pandas has saved.
            return False
        key = fold(name)
        if key in self._needed:
            return True
        if self.only or key in self._dropped:
            return False
        return self.inputs is None or key in self.inputs

    def header_in(self, rows: Sequence[Sequence[Any]]) -> HeaderGuess:
        """Find the header among a file's first rows: the widest with the most needed names."""
        guesses = [HeaderGuess(0, 0, 0)]
        for position, row in enumerate(rows):
            names = ["" if cell is None else fold(self.name(str(cell))) for cell in row]
            width = max((number for number, name in enumerate(names, 1) if name), default=0)
            guesses.append(HeaderGuess(len(self._needed.intersection(names)), width, position))
        return max(guesses, key=HeaderGuess.rank)

    def chosen(self, header: Sequence[str], file: str) -> dict[int, str]:
        """Return the names of the columns to read, by their places in the header.

        Raises:
            InputError: If the file has too many columns.
        """
        if len(header) > MAX_COLUMNS:
            raise InputError(f"{file} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.")
        names = map(self.name, _named(header))
        return {place: name for place, name in enumerate(names) if self.wants(name)}

    def sheet(
        self,
        file: str,
        header: Sequence[str],
        arrays: Iterable[Any],
        lines: np.ndarray,
        **details: Any,
    ) -> Sheet:
        """Assemble and check a sheet. Rows that repeat the header are left out.

        Args:
            file: The file's name in messages.
            header: The name of every column in the file.
            arrays: The values of each `chosen` column, as `Cells.of` takes them.
            lines: Each row's number in the file.
            **details: Further fields of the `Sheet`.

        Raises:
            InputError: If the file lacks a needed column, has one twice, or has no rows.
        """
        columns = self._columns(file, header, arrays)
        sheet = Sheet(file, columns, lines, _named(header), **details)
        for name in self.needed:
            sheet.column(name)
        is_header = _repeats_header(sheet, header, self.chosen(header, file))
        if is_header.all() or not len(lines):
            raise InputError(f"{file} has no rows under its header.")
        if not is_header.any():
            return sheet
        if self.only:
            sheet.notices.append(
                f"{file} repeats its header in row {lines[is_header][0]}, which is not counted as"
                " a row."
            )
        return sheet[~is_header]

    def _columns(self, file: str, header: Sequence[str], arrays: Iterable[Any]) -> dict[str, Cells]:
        """Make the cells of each chosen column, but for those with neither a name nor a value."""
        columns: dict[str, Cells] = {}
        for (place, name), values in zip(self.chosen(header, file).items(), arrays):
            try:
                cells = Cells.of(name, values)
            except pa.ArrowException as error:
                raise InputError(
                    f"Column {name!r} of {file} holds {values.type}, which is not a plain value."
                    " Name it in data.drop."
                ) from error
            if fold(name) in columns:
                raise InputError(f"{file} has two columns named {name!r}.")
            if tidy(header[place]) or self.only or cells.has_values:
                columns[fold(name)] = cells
        return columns


def _repeats_header(sheet: Sheet, header: Sequence[str], chosen: Mapping[int, str]) -> np.ndarray:
    """Return whether each row is the header again. With one column, that cannot be told."""
    is_header = np.full(len(sheet), len(sheet.columns) > 1)
    for place, name in chosen.items():
        if not is_header.any() or fold(name) not in sheet.columns:
            continue
        text = sheet.columns[fold(name)].text
        if text is None:
            return np.zeros(len(sheet), bool)
        is_header &= pc.equal(text, header[place]).fill_null(False).to_numpy()
    return is_header


def _named(header: Sequence[str]) -> list[str]:
    """Tidy the names in a header, and name each nameless column by its number."""
    return [tidy(name) or f"column {number}" for number, name in enumerate(header, 1)]
