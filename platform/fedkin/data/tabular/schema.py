"""Each column's kind and parsing. Training decides them once, and `fedkin data`, the export and `predict` follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold
from fedkin.data.settings import ENOUGH, Data
from fedkin.data.tabular.cells import STRAIGHT, Cells, whole
from fedkin.data.tabular.columns import Column, Field
from fedkin.data.tabular.readings import MISSING, WORDS, Reading
from fedkin.data.tabular.sheets import Sheet

MAX_CATEGORIES, FEW, MOSTLY, FLOAT32 = 2_000, 20, 0.8, 3.4e38
TRAVELS = ("decimal", "dates", "encoding", "sheet", "channels", "rename", "recode", "categorical")
"""The settings that an export keeps."""
STYLES = {
    "number": ("decimal", "could have a decimal mark or a thousands mark", "',' or '.'"),
    "date": ("dates", "could have the day first or the month", "day-first or month-first"),
}


@dataclass(frozen=True)
class Schema:
    fields: Sequence[Field]
    settings: Data

    @classmethod
    def stored(cls, columns: Sequence[Mapping[str, Any]], reading: Mapping[str, Any]) -> Schema:
        """As an export holds it."""
        keys, old = (
            [field.name for field in dataclasses.fields(Field)],
            dict[str, Any](straight=False),
        )
        return cls(
            [
                Field(**old | {key: column[key] for key in keys if key in column})
                for column in columns
            ],
            Data(**reading),
        )

    def unless(self, given: Mapping[str, Any]) -> Schema:
        """With settings that hold in place of training's answers."""
        if odd := given.keys() - set(TRAVELS):
            raise unknown("setting", min(odd), TRAVELS)
        given = {key: value for key, value in given.items() if value is not None}
        kinds = [kind for kind, (key, *_) in STYLES.items() if key in given]
        fields = [
            replace(field, style=None) if field.kind in kinds else field for field in self.fields
        ]
        try:
            return Schema(fields, replace(self.settings, **given))
        except ValueError as error:
            raise InputError(f"{error}.") from error

    def read(self, sheets: Sequence[Sheet]) -> list[Column]:
        """The sheets' rows, end to end."""
        parts = list(zip(*map(self._read, sheets)))
        for field, columns in zip(self.fields, parts):
            if field.kind == "number":
                _check_percents(sheets, columns)
        return list(map(Column.joined, parts))

    def _read(self, sheet: Sheet) -> list[Column]:
        styles = self._styles(sheet, "number") | self._styles(sheet, "date")
        marks = {styles[field.name] for field in self.fields if field.kind == "number"} | {
            self.settings.decimal
        }
        return [
            _measured(sheet, field, styles[field.name])
            if field.numeric
            else _named(sheet, field, "," in marks)
            for field in self.fields
        ]

    def _styles(self, sheet: Sheet, kind: str) -> dict[str, str | None]:
        """A column's own cells settle its style; else training's, unless the file is seen to be in another."""
        key, doubt, choices = STYLES[kind]
        found = {field: _reading(sheet, field) for field in self.fields if field.kind == kind}
        seen, given = (
            {reading.style for reading in found.values()} - {None},
            getattr(self.settings, key),
        )
        as_trained = all(reading.style in (None, field.style) for field, reading in found.items())
        of_file, styles = min(seen, key=str) if len(seen) == 1 else None, {}
        for field, reading in found.items():
            cells, style = sheet.column(field.name), reading.style
            if style is None:
                style = (field.style if as_trained else None) or of_file or field.style or given
                if (open_rows := reading.ambiguous()).any() and style is None:
                    dots = not sheet.semicolons and "," not in "".join(
                        cells[open_rows].spellings[0]
                    )
                    if kind == "date" or not dots:
                        sheet.refuse(cells, open_rows, f"{doubt}. Set data.{key} to {choices}.")
                    style = "."
                elif open_rows.any() and given not in (None, style):
                    sheet.notices.append(
                        f"{sheet.where(cells, open_rows)} is read with {style!r}, as the file's other columns are,"
                        f" although data.{key} is {given!r}."
                    )
            styles[field.name] = style
        return styles


def _reading(sheet: Sheet, field: Field) -> Reading:
    cells = sheet.column(field.name)
    return cells.dates if field.kind == "date" else cells.numbers


def _measured(sheet: Sheet, field: Field, style: str | None) -> Column:
    reading = _reading(sheet, field)
    values = reading.values.get(style or "", next(iter(reading.values.values())))
    fine = -FLOAT32 < values.min(initial=0) <= values.max(initial=0) < FLOAT32
    wrong = np.zeros(len(values), bool) if fine else reading.filled & ~(np.abs(values) < FLOAT32)
    if reading.units is not None:
        wrong |= (reading.units != "") & (reading.units != field.unit)
    if reading.limits is not None and not field.limits:
        wrong |= reading.limits != 0
    like = (
        "a date"
        if field.kind == "date"
        else f"a finite number{f' of {field.unit}' * bool(field.unit)}"
    )
    remedy = "Correct the cell or give it a value in data.recode, or name the column in data.categorical or data.drop."
    sheet.refuse(
        sheet.column(field.name), wrong, f"is not {like} like the rest of the column. {remedy}"
    )
    if reading.short_years:
        sheet.notices.append(
            f"Column {field.name!r} has years of two digits, which are taken as 1969 to 2068."
        )
    limits = np.zeros(len(values), np.int8) if reading.limits is None else reading.limits
    return Column(replace(field, style=style), values, (), limits if field.limits else None)


def _check_percents(sheets: Sequence[Sheet], columns: Sequence[Column]) -> None:
    """`45%` is 0.45, so a bare `45` beside it is in doubt."""
    marked = [_reading(sheet, column.field).percents for sheet, column in zip(sheets, columns)]
    if tops := [
        abs(column.values[rows]).max() for column, rows in zip(columns, marked) if np.any(rows)
    ]:
        why = "has no % sign, while other cells have one, and 45% is read as 0.45. Write the column in one way."
        for sheet, column in zip(sheets, columns):
            sheet.refuse(
                sheet.column(column.name), abs(column.values) > 2 * (max(tops) or 0.5), why
            )


def _named(sheet: Sheet, field: Field, commas: bool) -> Column:
    if field.kind == "text":
        return Column.of_texts(field, *sheet.column(field.name).texts)
    saved, codes = sheet.column(field.name).spellings
    texts = [
        "" if text.lower() in MISSING else whole(text, "," if commas else ".") for text in saved
    ]
    for old, new in zip(saved, texts):
        if old != new and (new or old.lower() in WORDS) and new in saved:
            sheet.notices.append(
                f"In column {field.name!r}, {old!r} and {repr(new) if new else 'an empty cell'} are taken as one"
                " category. If they differ, name the column in data.categorical and give one a name in data.recode."
            )
            break
    texts = [text.translate(STRAIGHT) for text in texts] if field.straight else texts
    return Column.of_texts(field, list(map(fold, texts)), codes)


def field_of(parts: Sequence[Cells], notices: list[str]) -> Field:
    """The kind of a column, from its cells in every file."""
    name = parts[0].name
    if all(cells.numbers.plain for cells in parts):
        return Field(name, "category" if _are_codes(parts) else "number")
    filled = sum(cells.dates.filled.sum() for cells in parts)
    if sum(cells.dates.readable.sum() for cells in parts) >= MOSTLY * filled:
        return Field(name, "date")
    pooled = _pooled(parts)
    reading, (texts, codes) = pooled.numbers, pooled.spellings

    def different(rows: np.ndarray) -> int:
        return len(np.unique(codes[rows]))

    units = np.full(len(codes), "", object) if reading.units is None else reading.units
    limits = np.zeros(len(codes), bool) if reading.limits is None else reading.limits != 0
    written = set(units[reading.readable]) - {""}
    unit = min(written) if len(written) == 1 and different(units != "") > FEW else ""
    fits = reading.readable & ((units == "") | (units == unit))
    digits = pc.match_substring_regex(pa.array(texts), r"^\PL{0,4}\pN").to_numpy(
        zero_copy_only=False
    )
    numbers, words = fits & digits[codes], reading.filled & ~fits
    few = different(numbers) <= min(FEW, numbers.sum() // 2)
    mostly = numbers.sum() >= MOSTLY * filled or different(numbers) >= MOSTLY * different(
        reading.filled
    )
    if (numbers & ~limits).any() and (not words.any() or (mostly and not few)):
        if (bounds := limits & numbers).any():
            notices.append(
                f"Column {name!r} has {bounds.sum():,} cell(s) like {texts[codes[bounds.argmax()]][:40]!r}."
                " Each is read as its number, with a flag. data.recode can give them another value."
            )
        return Field(
            name, "number", None, unit, bool(bounds.any())
        )  # reading it names any word's cell
    if (count := len({fold(text) for text in texts})) > MAX_CATEGORIES:
        raise InputError(
            f"Column {name!r} has {count:,} different values; the limit for categories is {MAX_CATEGORIES:,}."
            " Name it in data.drop, in split.by if it is a patient's id, or in data.text if it is free text."
        )
    if words.any() and (numbers.sum() > words.sum() or digits.sum() > max(FEW, count // 2)):
        notices.append(
            f"Column {name!r} is taken as {count} categories, since cells such as {texts[codes[words.argmax()]][:40]!r}"
            " are not numbers. data.categorical confirms it, and data.recode can give such cells a value."
        )
    _check_case(name, texts, codes)
    return Field(name, "category")


def _check_case(name: str, texts: Sequence[str], codes: np.ndarray) -> None:
    """Categories ignore case. Where nothing else sets them apart, as in `AA`, `Aa` and `aa`, all would be lost."""
    counts = np.bincount(codes, minlength=len(texts))
    common = sorted(
        {
            text
            for text, count in zip(texts, counts)
            if count >= ENOUGH and text.lower() not in MISSING
        }
    )
    if len(common) > 1 and len({text.lower() for text in common}) == 1:
        raise InputError(
            f"Column {name!r} has {', '.join(map(repr, common))}, which differ only in case and would be one category."
            " Give them names of their own in data.recode, or name the column in data.drop."
        )


def _pooled(parts: Sequence[Cells]) -> Cells:
    return Cells(
        parts[0].name,
        pa.chunked_array([chunk for cells in parts for chunk in cells.as_text().chunks]),
    )


def _are_codes(parts: Sequence[Cells]) -> bool:
    """Whole numbers whose spelling a number would lose: `007`, or more digits than a float has."""
    texts = [cells.text for cells in parts if cells.text is not None]
    if any(cells.numbers.style for cells in parts):
        return False
    coded = any(
        pc.any(pc.match_substring_regex(text.unique(), r"^\s*(0\d+|\d{16,})\s*$")).as_py()
        for text in texts
    )
    return coded and len(_pooled(parts).spellings[0]) <= MAX_CATEGORIES
