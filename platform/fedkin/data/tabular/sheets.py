"""One file's table: which of its columns are read, under which names, and where each row stands."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold, tidy
from fedkin.data.settings import Data
from fedkin.data.tabular.cells import Cells

MAX_COLUMNS, HEADER_WITHIN = 20_000, 100


class MissingColumn(InputError):
    """A table lacks a column that is needed. `column` is the name that was asked for."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


@dataclass(frozen=True)
class Sheet:
    file: str
    columns: dict[str, Cells]
    """Those that were read, by folded name."""
    lines: np.ndarray
    header: list[str]
    """Every column's name in the file."""
    notices: list[str] = field(default_factory=list)
    semicolons: bool = False
    has_nulls: bool = False
    """Whether its format has a missing value of its own, and so needs no word for one."""

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: np.ndarray) -> Sheet:
        return replace(
            self,
            columns={key: cells[rows] for key, cells in self.columns.items()},
            lines=self.lines[rows],
        )

    def column(self, name: str) -> Cells:
        if fold(name) not in self.columns:
            error = unknown(f"column of {self.file}", name, filter(None, self.header))
            raise MissingColumn(f"{error} data.rename gives a column another name.", name)
        return self.columns[fold(name)]

    def where(self, cells: Cells, rows: np.ndarray) -> str:
        """The place of the first of some rows."""
        return f"{self.file}, row {self.lines[rows.argmax()]}, column {cells.name!r}"

    @staticmethod
    def text(cells: Cells, rows: np.ndarray) -> str:
        return cells[np.arange(len(rows)) == rows.argmax()].spellings[0][0][:80]

    def refuse(self, cells: Cells, rows: np.ndarray, why: str) -> None:
        """Raise for the first of some rows, if there is one."""
        if rows.any():
            raise InputError(f"{self.where(cells, rows)}: {self.text(cells, rows)!r} {why}")

    def recoded(self, settings: Data) -> tuple[Sheet, set[tuple[str, str]]]:
        """After `data.recode`, and the columns and old values that it found."""
        columns, found = dict(self.columns), set[tuple[str, str]]()
        for name, changes in (settings.recode or {}).items():
            if fold(name) in columns:
                are_codes = fold(name) in map(fold, settings.categorical)
                columns[fold(name)], olds = columns[fold(name)].recoded(changes, are_codes)
                found |= {(name, old) for old in olds}
        return replace(self, columns=columns), found

    def blank(self) -> np.ndarray:
        rows = np.ones(len(self), bool)
        for cells in self.columns.values():
            if rows.any():
                rows[rows] = pc.equal(pc.utf8_trim_whitespace(cells[rows].as_text()), "").to_numpy()
        return rows


@dataclass(frozen=True)
class SheetRequest:
    """What is wanted of a file."""

    settings: Data
    needed: Collection[str]
    """Names by which its header is known."""
    only: bool = False
    """Whether to read just those, as `predict` does."""
    inputs: Collection[str] | None = None
    """The folded names of the other columns to read, unless that is all."""

    def wants(self, name: str) -> bool:
        other = (
            not self.only
            and fold(name) not in self._dropped
            and (self.inputs is None or fold(name) in self.inputs)
        )
        return (other or fold(name) in self._needed) and not name.startswith("__index_level_")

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
        return self._renamed.get(fold(saved), tidy(saved))

    def header_in(self, rows: Sequence[Sequence[Any]]) -> tuple[int, int, int]:
        """The first row with the most needed names and the furthest cell: those two, and its position negated."""
        ranked = [(0, 0, 0)]
        for position, row in enumerate(rows):
            names = ["" if cell is None else fold(self.name(str(cell))) for cell in row]
            width = max((place + 1 for place, name in enumerate(names) if name), default=0)
            ranked.append((len(self._needed.intersection(names)), width, -position))
        return max(ranked)

    def chosen(self, header: Sequence[str], file: str) -> dict[int, str]:
        """The columns to read, by position."""
        if len(header) > MAX_COLUMNS:
            raise InputError(f"{file} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.")
        return {
            place: name
            for place, name in enumerate(map(self.name, _named(header)))
            if self.wants(name)
        }

    def sheet(
        self,
        file: str,
        header: Sequence[str],
        arrays: Iterable[Any],
        lines: np.ndarray,
        **more: Any,
    ) -> Sheet:
        """From the values of the `chosen` columns."""
        columns: dict[str, Cells] = {}
        for (place, name), values in zip(self.chosen(header, file).items(), arrays):
            try:
                cells = Cells.of(name, values)
            except pa.ArrowException as error:
                raise InputError(
                    f"Column {name!r} of {file} holds {values.type}, which is not a plain value. Name it in data.drop."
                ) from error
            if fold(name) in columns:
                raise InputError(f"{file} has two columns named {name!r}.")
            if tidy(header[place]) or self.only or cells.has_values:
                columns[fold(name)] = cells
        sheet = Sheet(file, columns, lines, _named(header), **more)
        for name in self.needed:
            sheet.column(name)
        again = np.full(len(lines), len(columns) > 1)
        for place, name in self.chosen(header, file).items():
            if again.any() and fold(name) in columns:
                text = columns[fold(name)].text
                again &= (
                    text is not None and pc.equal(text, header[place]).fill_null(False).to_numpy()
                )
        if again.all() or not len(lines):
            raise InputError(f"{file} has no rows under its header.")
        if again.any() and self.only:
            sheet.notices.append(
                f"{file} repeats its header in row {lines[again][0]}, which is not counted as a row."
            )
        return sheet[~again] if again.any() else sheet


def _named(header: Sequence[str]) -> list[str]:
    return [tidy(name) or f"column {place + 1}" for place, name in enumerate(header)]
