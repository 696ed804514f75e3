"""One column of one file, as it was saved."""

from __future__ import annotations

import datetime
import unicodedata
from collections.abc import Mapping, Sequence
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
"""Undoes what a word processor does to quotes and dashes."""
MARKED = r"^[-+−]?\d*([.,'’ ]\d+)+$"


def whole(text: str, marks: str = ".") -> str:
    """`2.0` is the code `2`, as pandas writes it in a column with gaps."""
    for mark in marks:
        digits, _, rest = text.partition(mark)
        if digits.removeprefix("-").isdigit() and rest and not rest.strip("0"):
            return digits
    return text


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


@dataclass(frozen=True, eq=False)
class Cells:
    """Each row is in `text` or in `typed`, or is null in both. Typed cells become text only to be names."""

    name: str
    text: pa.ChunkedArray | None
    typed: pa.ChunkedArray | None = None
    """Numbers, or dates."""
    declared: bool = False
    """Whether the file lists the values that the column can have, so that each of them is meant as it is spelled."""

    @classmethod
    def of(cls, name: str, values: Any) -> Cells:
        """From an Arrow array, or from Python's values of any kinds. Raises Arrow's errors."""
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            return cls._of_mixed(name, values)
        array = pa.chunked_array([values]) if isinstance(values, pa.Array) else values
        declared = pa.types.is_dictionary(array.type)
        array = array.cast(array.type.value_type) if declared else array
        if (
            _is_number(array.type)
            or pa.types.is_timestamp(array.type)
            or pa.types.is_date(array.type)
        ):
            return cls(name, None, array)
        return cls(name, array.cast(pa.string()), declared=declared)

    @classmethod
    def _of_mixed(cls, name: str, values: Sequence[Any]) -> Cells:
        def is_number(value: Any) -> bool:
            return isinstance(value, float | np.number) or (
                type(value) is int and abs(value) < 1 << 63
            )

        def is_date(value: Any) -> bool:
            return type(value) is datetime.datetime and not value.microsecond and not value.tzinfo

        is_typed = is_number if any(map(is_number, values)) else is_date
        typed = [value if is_typed(value) else None for value in values]
        text = [None if value is None or is_typed(value) else str(value) for value in values]
        if all(value is None for value in typed):
            return cls(name, pa.chunked_array([text], pa.string()))
        fractions = any(isinstance(value, float | np.floating) for value in typed)
        kind = (
            pa.timestamp("s") if is_typed is is_date else pa.float64() if fractions else pa.int64()
        )
        typed = [None if value is None else float(value) for value in typed] if fractions else typed
        return cls(
            name,
            pa.chunked_array([text], pa.string()) if any(text) else None,
            pa.chunked_array([typed], kind),
        )

    def __getitem__(self, rows: np.ndarray) -> Cells:
        text, typed = (
            None if part is None else part.filter(rows) for part in (self.text, self.typed)
        )
        return replace(self, text=text, typed=typed)

    def as_saved(self) -> pa.ChunkedArray:
        return self.typed if self.text is None else self.as_text()

    def as_text(self) -> pa.ChunkedArray:
        typed = self.typed
        if typed is not None and pa.types.is_floating(typed.type):
            typed = pc.if_else(pc.is_nan(typed), None, typed)
        parts = [part.cast(pa.string()) for part in (self.text, typed) if part is not None]
        return pc.coalesce(*parts, "")

    @property
    def has_values(self) -> bool:
        def some(part: pa.ChunkedArray, rows: int) -> bool:
            head = part[:rows]
            filled = (
                pc.match_substring_regex(head, r"\S")
                if part is self.text
                else pc.invert(pc.is_null(head, nan_is_null=True))
            )
            return bool(pc.any(filled).as_py())

        return any(
            some(part, rows)
            for part in (self.text, self.typed)
            if part is not None
            for rows in (64, len(part))
        )

    @cached_property
    def spellings(self) -> tuple[list[str], np.ndarray]:
        """The different texts, and which of them each row has."""
        if (
            self.text is None
            and pa.types.is_integer((typed := self.as_saved()).type)
            and not typed.null_count
        ):
            numbers, codes = _distinct(typed)
            return list(map(str, numbers.to_pylist())), codes
        texts, codes = _distinct(self.as_text())
        return [tidy(text) for text in texts.to_pylist()], codes

    @property
    def texts(self) -> tuple[list[str], np.ndarray]:
        """As `spellings`, with their case and spaces. How a system saves line ends and accents makes no difference."""
        texts, codes = _distinct(self.as_text())
        return [
            unicodedata.normalize("NFC", text).replace("\r\n", "\n") for text in texts.to_pylist()
        ], codes

    @cached_property
    def numbers(self) -> Reading:
        if self.typed is None and (quick := readings.bare_numbers(self.text)):
            return quick
        return self._reading(
            readings.numbers, self.typed is not None and _is_number(self.typed.type), self.typed
        )

    @cached_property
    def dates(self) -> Reading:
        if self.typed is None or _is_number(self.typed.type):
            return self._reading(readings.dates, False, None)
        microseconds = (
            self.typed.cast(pa.timestamp("us"), safe=False)
            .cast(pa.int64())
            .cast(pa.float64(), safe=False)
        )
        return self._reading(
            readings.dates, True, pc.divide(microseconds, readings.MICROSECONDS_A_DAY)
        )

    def _reading(self, read: Any, fits: bool, typed: Any) -> Reading:
        """`fits` says that the typed cells are of the kind that `read` reads; `typed` then has their values."""
        found = None
        if self.typed is not None:
            values = readings.floats(typed) if fits else np.full(len(self.typed), np.nan)
            filled = (
                ~np.isnan(values) if fits else ~pc.is_null(self.typed, nan_is_null=True).to_numpy()
            )
            found = Reading({"": values}, filled)
        if self.text is None:
            assert found
            return found
        texts, codes = _distinct(self.text.fill_null(""))
        return read(texts)[codes].beside(found) if found else read(texts)[codes]

    def _as_numbers(self, wanted: Mapping[float, str]) -> list[str | None]:
        """For each spelling with a decimal or thousands mark, which of the `wanted` it means."""
        spelled, style = pa.array(self.spellings[0], pa.string()), self.numbers.style
        read = readings.numbers(
            pc.if_else(pc.match_substring_regex(spelled, MARKED), spelled, "")
        ).values
        styles = [read[style].tolist()] if style else [values.tolist() for values in read.values()]
        return [next((wanted[x] for x in values if x in wanted), None) for values in zip(*styles)]

    def recoded(self, changes: Mapping[str, Any], are_codes: bool) -> tuple[Cells, set[str]]:
        """With new values for old ones, and which of the old ones were there. Among codes, `2.1` is not `2.10`."""
        texts, codes = self.spellings
        old_of = {fold(old): old for old in changes}
        numbers = {
            float(old): old
            for old in changes
            if NUMBER.fullmatch(old) and not (are_codes and "." in old)
        }
        alike = self._as_numbers(numbers) if numbers else [None] * len(texts)
        old_of = {fold(whole(old)): old for old in numbers.values()} | old_of
        olds = [
            text if text in changes else old_of.get(fold(text), old)
            for text, old in zip(texts, alike)
        ]
        changed = np.array([old is not None for old in olds], bool)[codes]
        new = Cells._of_mixed(self.name, [None if old is None else changes[old] for old in olds])
        text, typed = (None if part is None else part.take(codes) for part in (new.text, new.typed))
        if typed is not None and self.typed is not None and not _is_number(self.typed.type):
            text, typed = Cells(self.name, text, typed).as_text(), None
        merged = [_merged(changed, *parts) for parts in ((text, self.text), (typed, self.typed))]
        return replace(self, text=merged[0], typed=merged[1]), {
            old for old in olds if old is not None
        }


def _merged(changed: np.ndarray, new: Any, old: Any) -> Any:
    if new is None and old is None:
        return None
    if new is not None and old is not None and new.type != old.type:
        new, old = (part.cast(pa.float64(), safe=False) for part in (new, old))
    return pc.if_else(changed, new, old)


def _distinct(texts: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    encoded = pc.dictionary_encode(texts).combine_chunks()
    return encoded.dictionary, encoded.indices.to_numpy()
