"""`Cells`: one column of one file as it was saved, before its kind is known."""

from __future__ import annotations

import datetime
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.core.names import NUMBER, fold, tidy
from fedkin.data.tabular import readings
from fedkin.data.tabular.readings import Reading

STRAIGHT = str.maketrans("‘’‚“”„‐‑–—−", "'''\"\"\"-----")
"""A table for `str.translate` that undoes what a word processor does to quotes and dashes."""
MARKED_NUMBER = r"^[-+−]?\d*([.,'’ ]\d+)+$"
"""The pattern of a number with a decimal mark or a thousands mark."""


def without_zero_decimals(text: str, marks: str = ".") -> str:
    """Turn `2.0` into `2`, since pandas writes codes that way in a column with gaps.

    Args:
        text: A cell's text. Any other than such a number is returned as it is.
        marks: The characters that may be the decimal mark.
    """
    for mark in marks:
        digits, _, decimals = text.partition(mark)
        if digits.removeprefix("-").isdigit() and decimals and not decimals.strip("0"):
            return digits
    return text


@dataclass(frozen=True, eq=False)
class Cells:
    """One column's cells. Each row is in `text` or in `typed`, or is null in both.

    Typed cells become text only where they are to serve as names.
    """

    name: str
    text: pa.ChunkedArray | None
    """The cells that the file holds as text."""
    typed: pa.ChunkedArray | None = None
    """The cells that the file holds as numbers, or those that it holds as dates."""
    declared: bool = False
    """Whether the file lists the column's possible values, so that each is meant as spelled."""

    @classmethod
    def of(cls, name: str, values: Any) -> Cells:
        """Make a column from an Arrow array, or from a sequence of Python values of any types.

        Raises:
            pyarrow.ArrowException: If the values are not plain ones, as lists are not.
        """
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            return cls._of_mixed(name, values)
        array = pa.chunked_array([values]) if isinstance(values, pa.Array) else values
        declared = pa.types.is_dictionary(array.type)
        if declared:
            array = array.cast(array.type.value_type)
        if _is_number_type(array.type) or _is_date_type(array.type):
            return cls(name, None, array)
        return cls(name, array.cast(pa.string()), declared=declared)

    @classmethod
    def _of_mixed(cls, name: str, values: Sequence[Any]) -> Cells:
        """Keep the numbers typed, or if there are none the dates, and make text of the rest."""
        has_numbers = any(map(_is_number, values))
        is_typed = _is_number if has_numbers else _is_date
        typed = [value if is_typed(value) else None for value in values]
        text = [None if value is None or is_typed(value) else str(value) for value in values]
        if all(value is None for value in typed):
            return cls(name, pa.chunked_array([text], pa.string()))
        if not has_numbers:
            arrow_type = pa.timestamp("s")
        elif any(isinstance(value, float | np.floating) for value in typed):
            arrow_type = pa.float64()
            typed = [None if value is None else float(value) for value in typed]
        else:
            arrow_type = pa.int64()
        return cls(
            name,
            pa.chunked_array([text], pa.string()) if any(text) else None,
            pa.chunked_array([typed], arrow_type),
        )

    def __getitem__(self, rows: np.ndarray) -> Cells:
        """Return the cells of the rows that a mask chooses."""
        text = None if self.text is None else self.text.filter(rows)
        typed = None if self.typed is None else self.typed.filter(rows)
        return replace(self, text=text, typed=typed)

    def as_saved(self) -> pa.ChunkedArray:
        """Return the cells in one array, which is typed if all of them are."""
        return self.typed if self.text is None else self.as_text()

    def as_text(self) -> pa.ChunkedArray:
        """Return every cell as text, with "" for a missing one."""
        typed = self.typed
        if typed is not None and pa.types.is_floating(typed.type):
            typed = pc.if_else(pc.is_nan(typed), None, typed)
        parts = [part.cast(pa.string()) for part in (self.text, typed) if part is not None]
        return pc.coalesce(*parts, "")

    @property
    def has_values(self) -> bool:
        """Whether any cell holds more than white space."""
        return _any_cell(self.text, _has_text) or _any_cell(self.typed, _has_typed_value)

    @cached_property
    def spellings(self) -> tuple[list[str], np.ndarray]:
        """The different texts, with their spaces tidied, and the place among them of each row's."""
        if self.text is None:
            typed = self.as_saved()
            if pa.types.is_integer(typed.type) and not typed.null_count:
                numbers, codes = _distinct(typed)
                return list(map(str, numbers.to_pylist())), codes
        texts, codes = _distinct(self.as_text())
        return [tidy(text) for text in texts.to_pylist()], codes

    @property
    def texts(self) -> tuple[list[str], np.ndarray]:
        """The same as `spellings` for free text, which keeps its spaces.

        How a system saves line ends and accents makes no difference.
        """
        saved, codes = _distinct(self.as_text())
        texts = [unicodedata.normalize("NFC", text) for text in saved.to_pylist()]
        return [text.replace("\r\n", "\n") for text in texts], codes

    @cached_property
    def numbers(self) -> Reading:
        """The cells read as numbers."""
        if self.typed is None:
            return readings.bare_numbers(self.text) or self._reading(readings.numbers, None)
        return self._reading(readings.numbers, self.typed if self._has_typed_numbers else None)

    @cached_property
    def dates(self) -> Reading:
        """The cells read as days since 1970."""
        if self.typed is None or self._has_typed_numbers:
            return self._reading(readings.dates, None)
        stamps = self.typed.cast(pa.timestamp("us"), safe=False)
        microseconds = stamps.cast(pa.int64()).cast(pa.float64(), safe=False)
        return self._reading(readings.dates, pc.divide(microseconds, readings.MICROSECONDS_A_DAY))

    @property
    def _has_typed_numbers(self) -> bool:
        return self.typed is not None and _is_number_type(self.typed.type)

    def _reading(self, parse: Callable[[pa.Array], Reading], typed_values: Any) -> Reading:
        """Parse the text cells, and put the typed cells among them.

        Args:
            parse: The parser of texts.
            typed_values: The values of the typed cells, or None if those are not of the kind
                that `parse` reads. They then count as filled and unreadable.
        """
        typed = self._typed_reading(typed_values)
        if self.text is None:
            assert typed
            return typed
        texts, codes = _distinct(self.text.fill_null(""))
        reading = parse(texts)[codes]
        return reading.with_typed(typed) if typed else reading

    def _typed_reading(self, typed_values: Any) -> Reading | None:
        if self.typed is None:
            return None
        if typed_values is None:
            values = np.full(len(self.typed), np.nan)
            filled = ~pc.is_null(self.typed, nan_is_null=True).to_numpy()
        else:
            values = readings.floats(typed_values)
            filled = ~np.isnan(values)
        return Reading({"": values}, filled)

    def recoded(self, changes: Mapping[str, Any], are_codes: bool) -> tuple[Cells, set[str]]:
        """Replace values as `data.recode` says.

        Args:
            changes: The new value for each old one. None makes a cell missing.
            are_codes: Whether numbers in this column are codes, among which `2.1` is not `2.10`.

        Returns:
            The new cells, and those of the old values that occurred.
        """
        codes = self.spellings[1]
        matches = self._matching_keys(changes, are_codes)
        is_changed = np.array([key is not None for key in matches], bool)[codes]
        new = Cells._of_mixed(self.name, [None if key is None else changes[key] for key in matches])
        text = None if new.text is None else new.text.take(codes)
        typed = None if new.typed is None else new.typed.take(codes)
        if typed is not None and self.typed is not None and not self._has_typed_numbers:
            # One typed array cannot hold both the new numbers and the old dates.
            text = Cells(self.name, text, typed).as_text()
            typed = None
        cells = replace(
            self,
            text=_merged(is_changed, text, self.text),
            typed=_merged(is_changed, typed, self.typed),
        )
        return cells, {key for key in matches if key is not None}

    def _matching_keys(self, changes: Mapping[str, Any], are_codes: bool) -> list[str | None]:
        """Return the key of `changes` that each of the `spellings` means, or None.

        The same spelling goes first, then the same once folded, and then the same number.
        """
        texts = self.spellings[0]
        key_of_number = {
            float(key): key
            for key in changes
            if NUMBER.fullmatch(key) and not (are_codes and "." in key)
        }
        key_of_folded = {fold(without_zero_decimals(key)): key for key in key_of_number.values()}
        key_of_folded |= {fold(key): key for key in changes}
        by_number = self._keys_by_number(key_of_number) if key_of_number else [None] * len(texts)
        return [
            text if text in changes else key_of_folded.get(fold(text), number_key)
            for text, number_key in zip(texts, by_number)
        ]

    def _keys_by_number(self, key_of_number: Mapping[float, str]) -> list[str | None]:
        """Return the key for the number that each spelling with a mark in it means, or None."""
        texts = pa.array(self.spellings[0], pa.string())
        marked = pc.if_else(pc.match_substring_regex(texts, MARKED_NUMBER), texts, "")
        by_style = readings.numbers(marked).values
        styles = [self.numbers.style] if self.numbers.style else list(by_style)
        keys = []
        for meanings in zip(*(by_style[style].tolist() for style in styles)):
            matches = (key_of_number[number] for number in meanings if number in key_of_number)
            keys.append(next(matches, None))
        return keys


def _is_number_type(arrow_type: pa.DataType) -> bool:
    return (
        pa.types.is_integer(arrow_type)
        or pa.types.is_floating(arrow_type)
        or pa.types.is_decimal(arrow_type)
    )


def _is_date_type(arrow_type: pa.DataType) -> bool:
    return pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type)


def _is_number(value: Any) -> bool:
    return isinstance(value, float | np.number) or (type(value) is int and abs(value) < 1 << 63)


def _is_date(value: Any) -> bool:
    return type(value) is datetime.datetime and not value.microsecond and not value.tzinfo


def _has_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, r"\S")


def _has_typed_value(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.invert(pc.is_null(cells, nan_is_null=True))


def _any_cell(cells: pa.ChunkedArray | None, test: Callable[[Any], Any]) -> bool:
    """Return whether any cell passes a test. The first few mostly settle that, so they go first."""
    if cells is None:
        return False
    return any(pc.any(test(part)).as_py() for part in (cells[:64], cells))


def _merged(is_changed: np.ndarray, new: Any, old: Any) -> Any:
    """Take the new cells in the changed rows and the old ones elsewhere. Either may be None."""
    if new is None and old is None:
        return None
    if new is not None and old is not None and new.type != old.type:
        new = new.cast(pa.float64(), safe=False)
        old = old.cast(pa.float64(), safe=False)
    return pc.if_else(is_changed, new, old)


def _distinct(values: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Return the different values, and the place among them of each row's."""
    encoded = pc.dictionary_encode(values).combine_chunks()
    return encoded.dictionary, encoded.indices.to_numpy()
