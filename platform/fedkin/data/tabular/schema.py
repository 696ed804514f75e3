"""`Schema`, which parses a table's cells once the kind of each column is known.

Training decides the schema once, and `fedkin data`, the export and `predict` all follow it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold
from fedkin.data.settings import Data
from fedkin.data.tabular.cells import STRAIGHT, without_zero_decimals
from fedkin.data.tabular.columns import Column, Field
from fedkin.data.tabular.readings import MAYBE_FINDINGS, MISSING, Reading
from fedkin.data.tabular.sheets import Sheet

LARGEST_FLOAT32 = 3.4e38
EXPORTED_KEYS = (
    "decimal",
    "dates",
    "encoding",
    "sheet",
    "channels",
    "rename",
    "recode",
    "categorical",
)
"""The keys of the `data` section that an export keeps, so that it reads files as training did."""


class StyleSetting(NamedTuple):
    """The key of the `data` section that settles a style, and the words that ask for it."""

    key: str
    doubt: str
    choices: str


STYLE_SETTINGS = {
    "number": StyleSetting(
        "decimal", "could have a decimal mark or a thousands mark", "',' or '.'"
    ),
    "date": StyleSetting(
        "dates", "could have the day first or the month", "day-first or month-first"
    ),
}


@dataclass(frozen=True)
class Schema:
    """The columns to read from a table, and the settings by which they are read."""

    fields: Sequence[Field]
    settings: Data

    @classmethod
    def stored(cls, columns: Sequence[Mapping[str, Any]], reading: Mapping[str, Any]) -> Schema:
        """Rebuild a schema from an export.

        Args:
            columns: `Preprocessing.columns`, which has each column's field and statistics.
            reading: The exported keys of the `data` section.
        """
        return cls([_stored_field(column) for column in columns], Data(**reading))

    def overridden(self, overrides: Mapping[str, Any]) -> Schema:
        """Return the schema with some settings replaced, for a file that is saved in another way.

        Args:
            overrides: Keys of the `data` section. One that is None changes nothing.

        Raises:
            InputError: If a key is not one that an export keeps, or its value is wrong.
        """
        unknown_keys = overrides.keys() - set(EXPORTED_KEYS)
        if unknown_keys:
            raise unknown("setting", min(unknown_keys), EXPORTED_KEYS)
        overrides = {key: value for key, value in overrides.items() if value is not None}
        restyled = [kind for kind, setting in STYLE_SETTINGS.items() if setting.key in overrides]
        fields = [
            replace(field, style=None) if field.kind in restyled else field for field in self.fields
        ]
        try:
            return Schema(fields, replace(self.settings, **overrides))
        except ValueError as error:
            raise InputError(f"{error}.") from error

    def read(self, sheets: Sequence[Sheet]) -> list[Column]:
        """Parse a column for each field, with the sheets' rows end to end.

        Notices are added to the sheets.

        Raises:
            InputError: If a cell does not fit its column, or its style is in doubt.
        """
        by_field = list(zip(*map(self._read_sheet, sheets)))
        for field, columns in zip(self.fields, by_field):
            if field.kind == "number":
                _check_percents(sheets, columns)
        return list(map(Column.joined, by_field))

    def _read_sheet(self, sheet: Sheet) -> list[Column]:
        number_styles = self._styles(sheet, "number")
        styles = number_styles | self._styles(sheet, "date")
        has_decimal_commas = "," in (*number_styles.values(), self.settings.decimal)
        columns = []
        for field in self.fields:
            if field.numeric:
                columns.append(_numeric_column(sheet, field, styles[field.name]))
            elif field.kind == "text":
                columns.append(Column.of_texts(field, *sheet.column(field.name).texts))
            else:
                columns.append(_category_column(sheet, field, has_decimal_commas))
        return columns

    def _styles(self, sheet: Sheet, kind: str) -> dict[str, str | None]:
        """Choose the style of each column of one kind in one file, by the column's name.

        A column's own cells settle its style if they can. Otherwise it has the style that it had
        in training, unless the file's other columns show that this file is saved in another.
        """
        readings = {field: _reading(sheet, field) for field in self.fields if field.kind == kind}
        evident = {reading.style for reading in readings.values()} - {None}
        file_style = evident.pop() if len(evident) == 1 else None
        is_as_trained = all(
            reading.style in (None, field.style) for field, reading in readings.items()
        )
        styles: dict[str, str | None] = {}
        for field, reading in readings.items():
            if reading.style is not None:
                styles[field.name] = reading.style
            elif is_as_trained:
                styles[field.name] = self._open_style(sheet, field, field.style or file_style)
            else:
                styles[field.name] = self._open_style(sheet, field, file_style or field.style)
        return styles

    def _open_style(self, sheet: Sheet, field: Field, likely: str | None) -> str | None:
        """Choose the style of a column whose cells leave it open, given any that seems likely."""
        setting = STYLE_SETTINGS[field.kind]
        configured = getattr(self.settings, setting.key)
        style = likely or configured
        ambiguous = _reading(sheet, field).ambiguous()
        if not ambiguous.any():
            return style
        cells = sheet.column(field.name)
        if style is None:
            has_commas = "," in "".join(cells[ambiguous].spellings[0])
            if field.kind == "date" or sheet.semicolons or has_commas:
                why = f"{setting.doubt}. Set data.{setting.key} to {setting.choices}."
                sheet.refuse(cells, ambiguous, why)
            return "."
        if configured not in (None, style):
            sheet.notices.append(
                f"{sheet.where(cells, ambiguous)} is read with {style!r}, as the file's other"
                f" columns are, although data.{setting.key} is {configured!r}."
            )
        return style


def _stored_field(column: Mapping[str, Any]) -> Field:
    values: dict[str, Any] = {"straight": False}  # Exports of format 1 lack it.
    for field in dataclasses.fields(Field):
        if field.name in column:
            values[field.name] = column[field.name]
    return Field(**values)


def _reading(sheet: Sheet, field: Field) -> Reading:
    cells = sheet.column(field.name)
    return cells.dates if field.kind == "date" else cells.numbers


def _numeric_column(sheet: Sheet, field: Field, style: str | None) -> Column:
    reading = _reading(sheet, field)
    in_any_style = next(iter(reading.values.values()))
    values = reading.values.get(style or "", in_any_style)
    sheet.refuse(
        sheet.column(field.name),
        _misfits(reading, values, field),
        f"is not {_expected(field)} like the rest of the column. Correct the cell or give it a"
        " value in data.recode, or name the column in data.categorical or data.drop.",
    )
    if reading.short_years:
        sheet.notices.append(
            f"Column {field.name!r} has years of two digits, which are taken as 1969 to 2068."
        )
    limits = None
    if field.limits:
        limits = np.zeros(len(values), np.int8) if reading.limits is None else reading.limits
    return Column(replace(field, style=style), values, (), limits)


def _misfits(reading: Reading, values: np.ndarray, field: Field) -> np.ndarray:
    """Return whether each cell is unreadable or too large, or has a stray unit or limit."""
    if -LARGEST_FLOAT32 < values.min(initial=0) <= values.max(initial=0) < LARGEST_FLOAT32:
        is_wrong = np.zeros(len(values), bool)
    else:
        is_wrong = reading.filled & ~(np.abs(values) < LARGEST_FLOAT32)
    if reading.units is not None:
        is_wrong |= (reading.units != "") & (reading.units != field.unit)
    if reading.limits is not None and not field.limits:
        is_wrong |= reading.limits != 0
    return is_wrong


def _expected(field: Field) -> str:
    if field.kind == "date":
        return "a date"
    return f"a finite number of {field.unit}" if field.unit else "a finite number"


def _check_percents(sheets: Sequence[Sheet], columns: Sequence[Column]) -> None:
    """Refuse a bare `45` in a column that has `45%` in any file, since that is read as 0.45."""
    largest_percents = []
    for sheet, column in zip(sheets, columns):
        has_percent = _reading(sheet, column.field).percents
        if has_percent is not None and has_percent.any():
            largest_percents.append(abs(column.values[has_percent]).max())
    if not largest_percents:
        return
    limit = 2 * (max(largest_percents) or 0.5)
    for sheet, column in zip(sheets, columns):
        sheet.refuse(
            sheet.column(column.name),
            abs(column.values) > limit,
            "has no % sign, while other cells have one, and 45% is read as 0.45."
            " Write the column in one way.",
        )


def _category_column(sheet: Sheet, field: Field, has_decimal_commas: bool) -> Column:
    saved, codes = sheet.column(field.name).spellings
    mark = "," if has_decimal_commas else "."
    texts = ["" if text.lower() in MISSING else without_zero_decimals(text, mark) for text in saved]
    _note_merged_categories(sheet, field, saved, texts)
    if field.straight:
        texts = [text.translate(STRAIGHT) for text in texts]
    return Column.of_texts(field, list(map(fold, texts)), codes)


def _note_merged_categories(
    sheet: Sheet, field: Field, saved: Sequence[str], cleaned: Sequence[str]
) -> None:
    """Give a notice of the first spelling that became another which the column has too."""
    for old, new in zip(saved, cleaned):
        may_differ = bool(new) or old.lower() in MAYBE_FINDINGS
        if old != new and may_differ and new in saved:
            other = repr(new) if new else "an empty cell"
            sheet.notices.append(
                f"In column {field.name!r}, {old!r} and {other} are taken as one category. If they"
                " differ, name the column in data.categorical and give one a name in data.recode."
            )
            return
