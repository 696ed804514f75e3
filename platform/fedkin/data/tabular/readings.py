"""Parsers that read texts as numbers or as dates.

A text such as `1,234` or `03/04/2026` has two meanings. So each parser reads a column in every
*style* at once: with "." and with "," as the decimal mark, or day first and month first.
`schema` then chooses the style for each file.
"""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = {
    *("", "?", "-", "--", "–", "—", "."),
    *("na", "n/a", "n.a.", "nan", "null", "none", "nil", "missing", "<na>"),
    *("#n/a", "#na", "#value!", "#div/0!", "#ref!", "#num!", "#null!", "#name?"),
    *("\\n", "(null)", "(blank)"),
}
"""The texts, in lower case, that people, spreadsheets and databases write for a missing value."""
MAYBE_FINDINGS = {"none", "nil", "missing", "-"}
"""Those of `MISSING` that can also be a finding, as in "complications: none"."""
BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(MONTHS, 1) for length in (3, 4, 9)
}
"""Each month's number, by its name and by that name's short forms."""
MICROSECONDS_A_DAY = 86_400e6

LETTERS = r"a-z\x{c0}-\x{1fff}\x{3040}-\x{d7ff}"
"""Nearly the class `\\pL`, which would take 15 ms to compile for each column."""
AFFIXED_NUMBER = (
    r"^'?(?P<limit>[<>≤≥]?)=? ?(?P<open>\(?)(?P<sign>[-+]?)[$€£¥]? ?(?P<inner>-?)"
    r"(?P<digits>[\d.,](?:[\d.,'’ ]*[\d.,])?(?:e[-+]?\d+)?|inf|infinity)"
    rf" ?(?P<percent>%?)[$€£¥]?(?P<unit>[{LETTERS}°/][{LETTERS}°/\d^ ]{{0,11}})?(?P<close>\)?)$"
)
"""A number with what may surround it: a limit, an accountant's brackets, a currency or a unit."""
DATE = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<first>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?P<mark>[-/. 年]) ?"
    r"(?P<middle>\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., 月]+"
    r"(?P<last>\d{1,4})[.日]?"
    r"(?:[t ,]+(?P<hour>[012]?\d):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<zone_sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)
"""A date of three parts in any order, perhaps with a weekday, a time of day and a time zone."""
Groups = dict[str, Any]
"""What each named group of a pattern matched in each text. It is null where the text did not."""


@dataclass(frozen=True, eq=False)
class Reading:
    """One file's column as numbers, or as days since 1970. Each array has a value for each row."""

    values: dict[str, np.ndarray]
    """The values in each style, with NaN where a cell is missing or is not in that style.

    A column with no text has the one style ""."""
    filled: np.ndarray
    """Whether each cell holds anything, readable or not."""
    limits: np.ndarray | None = None
    """It is -1 for a cell like `<0.01` and 1 for one like `>200`, if there are any such."""
    units: np.ndarray | None = None
    """The unit that follows each number, if any has one."""
    percents: np.ndarray | None = None
    """Whether each number has a percent sign, if any has one."""
    short_years: bool = False
    """Whether any date has a year of two digits."""

    def __getitem__(self, rows: np.ndarray) -> Reading:
        return Reading(
            {style: values[rows] for style, values in self.values.items()},
            self.filled[rows],
            None if self.limits is None else self.limits[rows],
            None if self.units is None else self.units[rows],
            None if self.percents is None else self.percents[rows],
            self.short_years,
        )

    def with_typed(self, typed: Reading) -> Reading:
        """Return this reading of a column's text cells, with that of its typed cells put in."""
        values = {
            style: np.where(typed.filled, typed.values[""], parsed)
            for style, parsed in self.values.items()
        }
        return replace(self, values=values, filled=self.filled | typed.filled)

    @cached_property
    def readable(self) -> np.ndarray:
        """Whether each cell can be read in some style."""
        return reduce(np.logical_or, (~np.isnan(values) for values in self.values.values()))

    @property
    def plain(self) -> bool:
        """Whether every filled cell can be read, and none has a limit or a unit."""
        return (
            self.limits is None
            and self.units is None
            and np.array_equal(self.readable, self.filled)
        )

    @cached_property
    def style(self) -> str | None:
        """The style that reads more cells than the other, or None if the cells leave it open."""
        if len(self.values) == 1:
            return next(iter(self.values)) or None
        gaps = {style: np.isnan(values).sum() for style, values in self.values.items()}
        if len(set(gaps.values())) == 1:
            return None
        return min(gaps, key=gaps.__getitem__)

    def ambiguous(self) -> np.ndarray:
        """Return whether each cell means different things in the two styles."""
        first, *others = self.values.values()
        if not others:
            return np.zeros(len(first), bool)
        return self.readable & (first != others[0])


def floats(array: Any) -> np.ndarray:
    """Convert an Arrow array to NumPy's doubles, with NaN for null."""
    return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _among(texts: Any, choices: Any) -> np.ndarray:
    """Return whether each text is one of the choices. A string stands for its characters."""
    is_among = pc.is_in(texts, pa.array(list(choices), pa.string()))
    return is_among.fill_null(False).to_numpy(zero_copy_only=False)


def _looked_up(texts: Any, table: dict[str, Any]) -> np.ndarray:
    """Return each text's number in a table, or NaN."""
    return floats(pc.take(pa.array(table.values()), pc.index_in(texts, pa.array(table))))


def _matching(pattern: str, texts: Any) -> Any:
    """Keep the texts that match the pattern in full, and make the others null."""
    return pc.if_else(pc.match_substring_regex(texts, f"^(?:{pattern})$"), texts, None)


def _normalised(texts: Any) -> Any:
    """Return the texts in lower case, with plain digits, minus signs and spaces."""
    # Without this, normalising would make 103 of 10³.
    texts = pc.replace_substring_regex(texts, r"(\d)([⁰¹²³⁴-⁹])", r"\1^\2")
    texts = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
    texts = pc.replace_substring(texts, "−", "-")
    texts = pc.replace_substring(texts, "\u200b", "")
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, r"\s+", " "))


def _groups(texts: Any, pattern: str) -> Groups:
    matches = pc.extract_regex(texts, pattern)
    return {field.name: pc.struct_field(matches, field.name) for field in matches.type}


def numbers(texts: pa.Array) -> Reading:
    """Read texts as numbers, with either decimal mark. Yes and no are 1 and 0, and 45% is 0.45."""
    texts = _normalised(texts)
    groups = _groups(texts, AFFIXED_NUMBER)
    signs = _signs(groups)
    percents = _among(groups["percent"], "%")
    values = {}
    for decimal_mark, thousands_mark in (".,", ",."):
        parsed = _magnitudes(groups["digits"], decimal_mark, thousands_mark) * signs
        parsed = parsed / np.where(percents, 100, 1)
        booleans = _looked_up(texts, BOOLEANS)
        values[decimal_mark] = np.where(_among(texts, BOOLEANS), booleans, parsed)
    limits = _looked_up(groups["limit"], {"<": -1, "≤": -1, ">": 1, "≥": 1})
    units = groups["unit"].fill_null("").to_numpy(zero_copy_only=False)
    return Reading(
        values,
        filled=~_among(texts, MISSING),
        limits=_if_any(np.nan_to_num(limits).astype(np.int8)),
        units=_if_any(units),
        percents=_if_any(percents),
    )


def _if_any(values: np.ndarray) -> np.ndarray | None:
    return values if any(values) else None


def _signs(groups: Groups) -> np.ndarray:
    """Return -1 for a minus or brackets, NaN for a bracket that has no partner, and else 1."""
    is_opened = _among(groups["open"], "(")
    is_closed = _among(groups["close"], ")")
    is_negative = is_opened | _among(groups["sign"], "-") | _among(groups["inner"], "-")
    return np.where(is_opened != is_closed, np.nan, np.where(is_negative, -1.0, 1.0))


def _magnitudes(digits: Any, decimal_mark: str, thousands_mark: str) -> np.ndarray:
    """Read unsigned numbers in one style. A number whose digits are grouped wrongly is NaN."""
    separator = rf"[{thousands_mark} '’]"
    in_thousands = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+"
    in_lakhs = r"[1-9]\d?(?:,\d\d)+,\d{3}"
    whole_part = rf"{in_thousands}|{in_lakhs}|\d+"
    mantissa = rf"(?:{whole_part})(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+"
    digits = _matching(rf"(?:{mantissa})(?:e[-+]?\d+)?|inf|infinity", digits)
    digits = pc.replace_substring_regex(digits, separator, "")
    digits = pc.replace_substring(digits, ",", ".")
    return floats(_matching(r"[^.]*\.?[^.]*", digits))


def bare_numbers(texts: pa.ChunkedArray) -> Reading | None:
    """Read a long column of varied numbers with nothing around them, more quickly than `numbers`.

    Returns:
        None if the column is not of that sort, or its first cells do not show the decimal mark.
    """
    head = texts[:256].combine_chunks().fill_null("")
    if len(texts) <= 1024 or len(head.unique()) <= 32:
        return None
    mark = numbers(head).style
    if mark is None:
        return None
    if mark == ",":
        if pc.any(pc.match_substring(texts, ".")).as_py():
            return None
        texts = pc.replace_substring(texts, ",", ".")
    values = _cast_to_floats(texts)
    if values is None:
        values = _cast_to_floats(_with_nulls_for_missing(texts))
    return None if values is None else Reading({mark: values}, ~np.isnan(values))


def _cast_to_floats(texts: pa.ChunkedArray) -> np.ndarray | None:
    """Let Arrow parse the texts, on all cores. Return None if any is not a number."""
    with contextlib.suppress(pa.ArrowInvalid):
        floats(texts[:256])  # A cast that fails for every cell is slow, so a few go first.
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            return np.concatenate(list(pool.map(floats, texts.chunks)))
    return None


def _with_nulls_for_missing(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    spellings = {spell(text) for text in MISSING for spell in (str, str.upper, str.title)}
    return pc.if_else(pc.is_in(texts, pa.array(spellings)), None, texts)


def dates(texts: pa.Array) -> Reading:
    """Read texts as days since 1970, with the day first and with the month first.

    The two styles differ only where the year is last. Even there, full stops and named months
    leave no doubt.
    """
    texts = _normalised(texts)
    groups = _groups(texts, DATE)
    first_as_digits = _digits(groups["first"])
    first_as_month = _looked_up(groups["first"], MONTH_NUMBERS)
    middle_as_month = _looked_up(groups["middle"], MONTH_NUMBERS)
    first = np.fmax(first_as_digits, first_as_month)
    middle = np.fmax(_digits(groups["middle"]), middle_as_month)
    last = _digits(groups["last"])

    # What each text shows of the order of its parts.
    year_first = first_as_digits >= 1000
    month_first = first_as_month > 0
    day_first = middle_as_month > 0
    names_month = month_first | day_first
    is_dotted = _among(groups["mark"], ".")

    has_short_year = ~year_first & _may_have_short_year(groups, names_month, is_dotted)
    year = np.select(
        [year_first, has_short_year, last >= 1000], [first, 1969 + (last - 69) % 100, last], np.nan
    )
    is_only_numbers = _among(groups["mark"], " ") & ~names_month
    year[is_only_numbers | (month_first & day_first)] = np.nan

    microseconds = _time_of_day(groups)
    order_is_open = ~year_first & ~day_first & ~is_dotted
    values = {}
    for style, starts_with_month in (
        ("day-first", month_first),
        ("month-first", month_first | order_is_open),
    ):
        month = np.where(starts_with_month, first, middle)
        day = np.select([year_first, starts_with_month], [last, middle], first)
        days = _days_since_1970(year, month, day)
        values[style] = (days * MICROSECONDS_A_DAY + microseconds) / MICROSECONDS_A_DAY
    return Reading(values, ~_among(texts, MISSING), short_years=bool(has_short_year.any()))


def _digits(texts: Any) -> np.ndarray:
    return floats(_matching(r"\d+(?:\.\d+)?", texts))


def _has_two_characters(texts: Any) -> np.ndarray:
    return floats(pc.utf8_length(texts)) == 2


def _may_have_short_year(
    groups: Groups, names_month: np.ndarray, is_dotted: np.ndarray
) -> np.ndarray:
    """Return whether each text ends in two digits, and looks more like a date than like a code."""
    is_padded = _has_two_characters(groups["first"]) & _has_two_characters(groups["middle"])
    is_like_date = names_month | _among(groups["mark"], "/") | (is_dotted & is_padded)
    return _has_two_characters(groups["last"]) & is_like_date


def _time_of_day(groups: Groups) -> np.ndarray:
    """Return the microseconds since midnight in UTC, which are 0 for a date without a time."""

    def number(name: str) -> np.ndarray:
        return np.nan_to_num(_digits(groups[name]))

    hour = number("hour")
    hour_of_half = hour % 12 + 12 * _among(groups["half"], ["pm"])
    hour = np.where(_among(groups["half"], ["am", "pm"]), hour_of_half, hour)
    zone_sign = np.where(_among(groups["zone_sign"], "-"), -1, 1)
    zone_minutes = (number("zone_hours") * 60 + number("zone_minutes")) * zone_sign
    minutes = hour * 60 + number("minute") - zone_minutes
    return ((minutes * 60 + number("second")) * 1e6).round()


def _days_since_1970(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Return NaN for a date that the calendar does not have."""
    months = np.nan_to_num((year - 1970) * 12 + month - 1).astype(np.int64)
    start = _first_day(months)
    end = _first_day(months + 1)
    exists = (year > 0) & (month >= 1) & (month <= 12) & (day >= 1) & (start + day <= end)
    return np.where(exists, start + day - 1, np.nan)


def _first_day(months_since_1970: np.ndarray) -> np.ndarray:
    return months_since_1970.astype("datetime64[M]").astype("datetime64[D]").astype(float)
