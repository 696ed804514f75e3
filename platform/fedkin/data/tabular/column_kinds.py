"""The decision whether a column holds numbers, dates or categories."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.core.errors import InputError
from fedkin.core.names import fold
from fedkin.data.settings import ENOUGH
from fedkin.data.tabular.cells import Cells
from fedkin.data.tabular.columns import Field
from fedkin.data.tabular.readings import MISSING

MAX_CATEGORIES = 2_000
FEW_VALUES = 20
"""A column with no more different numbers than this may well hold codes."""
MOSTLY = 0.8
"""The share of a column's cells that must be dates, or numbers, for it to be of that kind."""


def field_of(parts: Sequence[Cells], notices: list[str]) -> Field:
    """Decide the kind of a column.

    Args:
        parts: The column's cells in each file.
        notices: The list to which notices for the user are added.

    Raises:
        InputError: If the column has too many categories, or ones that differ only in case.
    """
    name = parts[0].name
    if all(cells.numbers.plain for cells in parts):
        return Field(name, "category" if _are_codes(parts) else "number")
    filled = sum(cells.dates.filled.sum() for cells in parts)
    if sum(cells.dates.readable.sum() for cells in parts) >= MOSTLY * filled:
        return Field(name, "date")
    column = _MixedColumn(_pooled(parts))
    if column.holds_numbers(filled):
        return column.as_numbers(notices)
    return column.as_categories(notices)


class _MixedColumn:
    """A column that has more than plain numbers: words, units, or limits such as `<0.01`.

    Attributes:
        unit: The unit of its numbers, if many of them have one and the same.
        has_digit: Whether each different text has a digit near its start.
        is_number: Whether each row is a number, with no unit or with that one.
        is_word: Whether each row holds something that cannot be read so.
        is_limit: Whether each row is written as a limit.
    """

    def __init__(self, cells: Cells) -> None:
        reading = cells.numbers
        self.name = cells.name
        self.texts, self.codes = cells.spellings
        self.is_filled = reading.filled

        rows = len(self.codes)
        units = np.full(rows, "", object) if reading.units is None else reading.units
        different_units = set(units[reading.readable]) - {""}
        has_unit = len(different_units) == 1 and self._count_different(units != "") > FEW_VALUES
        self.unit = different_units.pop() if has_unit else ""

        has_digit = pc.match_substring_regex(pa.array(self.texts), r"^\PL{0,4}\pN")
        self.has_digit = has_digit.to_numpy(zero_copy_only=False)
        is_readable = reading.readable & ((units == "") | (units == self.unit))
        self.is_number = is_readable & self.has_digit[self.codes]
        self.is_word = reading.filled & ~is_readable
        self.is_limit = np.zeros(rows, bool) if reading.limits is None else reading.limits != 0

    def holds_numbers(self, filled: int) -> bool:
        """Return whether the column is a measurement, in which any word is a mistake."""
        if not (self.is_number & ~self.is_limit).any():
            return False
        if not self.is_word.any():
            return True
        count = self.is_number.sum()
        different = self._count_different(self.is_number)
        if different <= min(FEW_VALUES, count // 2):
            return False
        if count >= MOSTLY * filled:
            return True
        return different >= MOSTLY * self._count_different(self.is_filled)

    def as_numbers(self, notices: list[str]) -> Field:
        """Return the field of a measurement. Parsing it will name the cell of any word."""
        limits = self.is_limit & self.is_number
        if limits.any():
            notices.append(
                f"Column {self.name!r} has {limits.sum():,} cell(s) like {self._example(limits)!r}."
                " Each is read as its number, with a flag. data.recode can give them another value."
            )
        return Field(self.name, "number", None, self.unit, bool(limits.any()))

    def as_categories(self, notices: list[str]) -> Field:
        """Return the field of categories, with a notice if many of them look like numbers."""
        count = len({fold(text) for text in self.texts})
        if count > MAX_CATEGORIES:
            raise InputError(
                f"Column {self.name!r} has {count:,} different values; the limit for categories is"
                f" {MAX_CATEGORIES:,}. Name it in data.drop, in split.by if it is a patient's id,"
                " or in data.text if it is free text."
            )
        has_more_numbers = self.is_number.sum() > self.is_word.sum()
        has_many_digits = self.has_digit.sum() > max(FEW_VALUES, count // 2)
        if self.is_word.any() and (has_more_numbers or has_many_digits):
            notices.append(
                f"Column {self.name!r} is taken as {count} categories, since cells such as"
                f" {self._example(self.is_word)!r} are not numbers. data.categorical confirms it,"
                " and data.recode can give such cells a value."
            )
        self._check_case()
        return Field(self.name, "category")

    def _check_case(self) -> None:
        """Refuse categories like `AA`, `Aa` and `aa`, which ignoring case would make one."""
        counts = np.bincount(self.codes, minlength=len(self.texts))
        common = {
            text
            for text, count in zip(self.texts, counts)
            if count >= ENOUGH and text.lower() not in MISSING
        }
        if len(common) > 1 and len({text.lower() for text in common}) == 1:
            raise InputError(
                f"Column {self.name!r} has {', '.join(map(repr, sorted(common)))}, which differ"
                " only in case and would be one category. Give them names of their own in"
                " data.recode, or name the column in data.drop."
            )

    def _count_different(self, rows: np.ndarray) -> int:
        return len(np.unique(self.codes[rows]))

    def _example(self, rows: np.ndarray) -> str:
        return self.texts[self.codes[rows.argmax()]][:40]


def _pooled(parts: Sequence[Cells]) -> Cells:
    """Join the cells of several files, as text."""
    chunks = [chunk for cells in parts for chunk in cells.as_text().chunks]
    return Cells(parts[0].name, pa.chunked_array(chunks))


def _are_codes(parts: Sequence[Cells]) -> bool:
    """Return whether these are whole numbers with a spelling that a float would lose.

    That is one with leading zeros, as in `007`, or with more digits than a float has.
    """
    if any(cells.numbers.style for cells in parts):
        return False
    has_code = any(
        pc.any(pc.match_substring_regex(cells.text.unique(), r"^\s*(0\d+|\d{16,})\s*$")).as_py()
        for cells in parts
        if cells.text is not None
    )
    return has_code and len(_pooled(parts).spellings[0]) <= MAX_CATEGORIES
