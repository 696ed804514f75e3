"""From a sheet's text to numbers, categories and free text."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fedkin.core.errors import InputError
from fedkin.data.tabular.sheets import Cells, Sheet, fold

ColumnKind = Literal["number", "category", "text"]
MISSING = {"", "na", "n/a", "n.a.", "nan", "null", "none", "nil", "?", "-", "--", "–", "—", ".", "missing", "<na>"}
MISSING |= {"#n/a", "#na", "#value!", "#div/0!", "#ref!", "#num!", "#null!", "#name?", "\\n", "(null)", "(blank)"}
BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
MAX_CATEGORIES, MOSTLY = 2_000, 0.8


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{grouping} '’]\d{{3}})+|\d+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?", re.ASCII)


NUMBERS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _bare(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).lower().replace("−", "-").lstrip("'")
    text = f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text
    return re.sub(r"^(-?)[$€£¥] ?| ?[$€£¥%]$", lambda found: found[1] or "", text)


def number(text: str, decimal: str) -> float | None:
    """NaN for a missing value, and None for what is not a number with that decimal mark."""
    if text.isascii() and text.isdigit():
        return float(text)
    lower = text.lower()
    if lower in MISSING or lower in BOOLEANS:
        return BOOLEANS.get(lower, np.nan)
    if lower.lstrip("+-") in ("inf", "infinity"):
        return np.inf
    if not NUMBERS[decimal].fullmatch(bare := _bare(text)):
        return None
    digits = re.sub(rf"[^\d{decimal}e+-]", "", bare).replace(",", ".")
    return float(digits) / 100 if text.endswith("%") else float(digits)


def _marks(cells: Cells) -> set[str]:
    """The decimal marks that some cell of a column of numbers leaves no doubt about."""
    readings = [{mark for mark in NUMBERS if number(text, mark) is not None} for text in cells.texts[:2000]]
    if sum(map(bool, readings)) < MOSTLY * len(readings):
        return set()
    return {mark for marks in readings if len(marks) == 1 for mark in marks}


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    kind: ColumnKind
    values: np.ndarray
    """Floats with NaN for a missing one, or folded text with "" for a missing one."""

    def __getitem__(self, rows: np.ndarray) -> "Column":
        return Column(self.name, self.kind, self.values[rows])

    def content(self) -> Any:
        return [fold(self.name), self.kind, self.values if self.kind == "number" else self.values.tolist()]


class Parser:
    """Types the columns of one sheet. What one column leaves open about decimal marks, the others may settle."""

    def __init__(self, sheet: Sheet, decimal: str | None, fallback: str | None = None) -> None:
        self.sheet, self.given = sheet, decimal
        self._marks = {cells.name: _marks(cells) for cells in sheet.columns.values()}
        found = set().union(*self._marks.values())
        self.decimal = decimal or (min(found) if len(found) == 1 else fallback)

    def numbers(self, cells: Cells) -> list[float | None]:
        own = self._marks[cells.name]
        mark = self.given or (min(own) if len(own) == 1 else self.decimal)
        values = [number(text, mark or ".") for text in cells.texts]
        if mark is None and None not in values:
            for code, text in enumerate(cells.texts):
                if "," in text:
                    raise InputError(
                        f"{self.sheet.where(cells, code)}: the comma in {text!r} could mark decimals or thousands."
                        " Set data.decimal to ',' or '.'."
                    )
        return values

    def column(self, cells: Cells, kind: ColumnKind | None = None) -> Column:
        """Without a `kind`, a column that mostly holds numbers must hold only numbers."""
        if kind == "text":
            return Column(cells.name, kind, np.array([fold(text) for text in cells.texts], object)[cells.codes])
        if kind != "category":
            values = self.numbers(cells)
            if kind or self._mostly_numbers(cells, values):
                return Column(cells.name, "number", self._checked(cells, values)[cells.codes])
        texts = ["" if text.lower() in MISSING else _canonical(text, self.decimal) for text in cells.texts]
        if kind is None and len(set(texts)) > MAX_CATEGORIES:
            raise InputError(
                f"Column {cells.name!r} has {len(set(texts)):,} different values; the limit for categories is"
                f" {MAX_CATEGORIES:,}. Name it in data.drop, or in data.text if it is free text."
            )
        return Column(cells.name, "category", np.array(texts, object)[cells.codes])

    def _mostly_numbers(self, cells: Cells, values: list[float | None]) -> bool:
        if len(self._marks[cells.name]) > 1:
            return True
        rows = np.bincount(cells.codes, minlength=len(values))
        words = sum(count for count, value in zip(rows, values) if value is None)
        given = [(count, text) for count, text, value in zip(rows, cells.texts, values) if value is not None]
        numbers = sum(count for count, text in given if text.lower() not in MISSING and text.lower() not in BOOLEANS)
        return not words or numbers >= MOSTLY * (numbers + words)

    def _checked(self, cells: Cells, values: list[float | None]) -> np.ndarray:
        for code, value in enumerate(values):
            if value is None or np.isinf(value):
                raise InputError(
                    f"{self.sheet.where(cells, code)}: {cells.texts[code]!r} is not a finite number like the rest of"
                    " the column. Correct or empty the cell, or name the column in data.categorical or data.drop."
                )
        return np.array(values, np.float64) + 0.0  # -0.0 becomes 0.0


def _canonical(text: str, decimal: str | None) -> str:
    """Folded, with 2.0 and 2 as one category."""
    whole, mark, rest = text.partition(decimal or ".")
    return whole if mark and whole.isdigit() and rest and not rest.strip("0") else fold(text)
