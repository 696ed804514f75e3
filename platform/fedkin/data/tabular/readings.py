"""Texts as numbers or as dates, in each style that they may be written in."""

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
    "",
    "na",
    "n/a",
    "n.a.",
    "nan",
    "null",
    "none",
    "nil",
    "?",
    "-",
    "--",
    "–",
    "—",
    ".",
    "missing",
    "<na>",
}
MISSING |= {
    "#n/a",
    "#na",
    "#value!",
    "#div/0!",
    "#ref!",
    "#num!",
    "#null!",
    "#name?",
    "\\n",
    "(null)",
    "(blank)",
}
WORDS = {"none", "nil", "missing", "-"}
"""Those of `MISSING` that can also be a finding."""
BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
MONTHS = (
    "january february march april may june july august september october november december".split()
)  # noqa: SIM905
MONTH_NUMBERS = {
    name[:length]: place + 1 for place, name in enumerate(MONTHS) for length in (3, 4, 9)
}
MICROSECONDS_A_DAY = 86_400e6

LETTERS = r"a-z\x{c0}-\x{1fff}\x{3040}-\x{d7ff}"
"""Nearly `\\pL`, which takes 15 ms to compile for each column."""
AFFIXED = (
    r"^'?(?P<limit>[<>≤≥]?)=? ?(?P<open>\(?)(?P<sign>[-+]?)[$€£¥]? ?(?P<inner>-?)"
    r"(?P<digits>[\d.,](?:[\d.,'’ ]*[\d.,])?(?:e[-+]?\d+)?|inf|infinity)"
    rf" ?(?P<percent>%?)[$€£¥]?(?P<unit>[{LETTERS}°/][{LETTERS}°/\d^ ]{{0,11}})?(?P<close>\)?)$"
)
DATE = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<a>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?P<mark>[-/. 年]) ?"
    r"(?P<b>\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., 月]+(?P<c>\d{1,4})[.日]?"
    r"(?:[t ,]+(?P<hour>[012]?\d):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<side>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?$"
)


@dataclass(frozen=True, eq=False)
class Reading:
    """One file's column as numbers, or as days since 1970."""

    values: dict[str, np.ndarray]
    """For each style, with NaN where a cell is missing or is not in that style. A column with no text has style ""."""
    filled: np.ndarray
    limits: np.ndarray | None = None
    """-1 for a cell like `<0.01`, and 1 for one like `>200`."""
    units: np.ndarray | None = None
    percents: np.ndarray | None = None
    short_years: bool = False

    def __getitem__(self, rows: np.ndarray) -> Reading:
        limits, units, percents = (
            None if x is None else x[rows] for x in (self.limits, self.units, self.percents)
        )
        values = {style: values[rows] for style, values in self.values.items()}
        return Reading(values, self.filled[rows], limits, units, percents, self.short_years)

    def beside(self, typed: Reading) -> Reading:
        """With the cells of the column that are not text."""
        values = {
            style: np.where(typed.filled, typed.values[""], own)
            for style, own in self.values.items()
        }
        return replace(self, values=values, filled=self.filled | typed.filled)

    @cached_property
    def readable(self) -> np.ndarray:
        return reduce(np.logical_or, (~np.isnan(values) for values in self.values.values()))

    @property
    def plain(self) -> bool:
        return (
            self.limits is None
            and self.units is None
            and np.array_equal(self.readable, self.filled)
        )

    @cached_property
    def style(self) -> str | None:
        """The one that reads more cells than the other."""
        if len(self.values) == 1:
            return next(iter(self.values)) or None
        gaps = {style: np.isnan(values).sum() for style, values in self.values.items()}
        return min(gaps, key=gaps.__getitem__) if len(set(gaps.values())) > 1 else None

    def ambiguous(self) -> np.ndarray:
        first, *rest = self.values.values()
        return self.readable & (first != rest[0]) if rest else np.zeros(len(first), bool)


def floats(array: Any) -> np.ndarray:
    """With NaN for null."""
    return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _mask(array: Any) -> np.ndarray:
    return array.fill_null(False).to_numpy(zero_copy_only=False)


def _among(texts: Any, names: Any) -> np.ndarray:
    return _mask(pc.is_in(texts, pa.array(list(names), pa.string())))


def _looked_up(texts: Any, table: dict[str, Any]) -> np.ndarray:
    return floats(pc.take(pa.array(table.values()), pc.index_in(texts, pa.array(table))))


def _where(pattern: str, texts: Any) -> Any:
    return pc.if_else(pc.match_substring_regex(texts, f"^(?:{pattern})$"), texts, None)


def _normal(texts: Any) -> Any:
    texts = pc.replace_substring_regex(
        texts, r"(\d)([⁰¹²³⁴-⁹])", r"\1^\2"
    )  # or 10³ would become 103
    texts = pc.replace_substring(pc.utf8_lower(pc.utf8_normalize(texts, "NFKC")), "−", "-")
    return pc.utf8_trim_whitespace(
        pc.replace_substring_regex(pc.replace_substring(texts, "\u200b", ""), r"\s+", " ")
    )


def _groups(texts: Any, pattern: str) -> dict[str, Any]:
    found = pc.extract_regex(texts, pattern)
    return {field.name: pc.struct_field(found, field.name) for field in found.type}


def numbers(texts: pa.Array) -> Reading:
    texts = _normal(texts)
    part, values = _groups(texts, AFFIXED), {}
    limits = np.nan_to_num(_looked_up(part["limit"], {"<": -1, "≤": -1, ">": 1, "≥": 1})).astype(
        np.int8
    )
    opened, closed, minus, inner = (
        _among(part[name], "()-") for name in ("open", "close", "sign", "inner")
    )
    factor = np.where(opened != closed, np.nan, np.where(opened | minus | inner, -1.0, 1.0))
    percents = _among(part["percent"], "%")
    for mark, other in (".,", ",."):
        whole = rf"[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}|\d+"
        digits = _where(
            rf"(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?|inf|infinity",
            part["digits"],
        )
        digits = pc.replace_substring_regex(digits, rf"[{other} '’]", "")
        found = floats(_where(r"[^.]*\.?[^.]*", pc.replace_substring(digits, ",", "."))) * factor
        found = found / np.where(percents, 100, 1)
        values[mark] = np.where(_among(texts, BOOLEANS), _looked_up(texts, BOOLEANS), found)
    units = part["unit"].fill_null("").to_numpy(zero_copy_only=False)
    marks: list[Any] = [x if any(x) else None for x in (limits, units, percents)]
    return Reading(values, ~_among(texts, MISSING), marks[0], marks[1], marks[2])


def bare_numbers(texts: pa.ChunkedArray) -> Reading | None:
    """The quick way for many different numbers with nothing around them, if the first cells show their mark."""
    head = texts[:256].combine_chunks().fill_null("")
    mark = numbers(head).style if len(texts) > 1024 and len(head.unique()) > 32 else None
    if mark is None or (mark == "," and pc.any(pc.match_substring(texts, ".")).as_py()):
        return None
    texts = pc.replace_substring(texts, ",", ".") if mark == "," else texts
    missing = pa.array({spell(text) for text in MISSING for spell in (str, str.upper, str.title)})
    for gaps in (False, True):
        with contextlib.suppress(pa.ArrowInvalid):
            texts = pc.if_else(pc.is_in(texts, missing), None, texts) if gaps else texts
            floats(texts[:256])  # a cast that fails for every cell is slow
            with ThreadPoolExecutor(pa.cpu_count()) as pool:
                values = np.concatenate(list(pool.map(floats, texts.chunks)))
            return Reading({mark: values}, ~np.isnan(values))
    return None


def dates(texts: pa.Array) -> Reading:
    """Where the year is last, the day may come first or the month. Full stops and named months leave no doubt."""
    texts = _normal(texts)
    part = _groups(texts, DATE)
    at = {name: floats(_where(r"\d+(?:\.\d+)?", found)) for name, found in part.items()}
    width = {name: floats(pc.utf8_length(part[name])) for name in "abc"}
    named = {name: _looked_up(part[name], MONTH_NUMBERS) for name in "ab"}
    a, b, c = np.fmax(at["a"], named["a"]), np.fmax(at["b"], named["b"]), at["c"]
    year_first, month_first, day_first = at["a"] >= 1000, named["a"] > 0, named["b"] > 0
    worded, dotted = month_first | day_first, _among(part["mark"], ".")
    padded = (width["a"] == 2) & (width["b"] == 2)
    short = (
        ~year_first & (width["c"] == 2) & (worded | _among(part["mark"], "/") | (dotted & padded))
    )
    year = np.select([year_first, short, c >= 1000], [a, 1969 + (c - 69) % 100, c], np.nan)
    year[(_among(part["mark"], " ") & ~worded) | (month_first & day_first)] = np.nan

    hour, minute, second, hours, minutes = (
        np.nan_to_num(at[x]) for x in ("hour", "minute", "second", "hours", "minutes")
    )
    hour = np.where(
        _among(part["half"], ["am", "pm"]), hour % 12 + 12 * _among(part["half"], ["pm"]), hour
    )
    zone = (hours * 60 + minutes) * np.where(_among(part["side"], "-"), -1, 1)
    clock = (((hour * 60 + minute - zone) * 60 + second) * 1e6).round()
    values = {}
    for style in ("day-first", "month-first"):
        swapped = month_first | ((style == "month-first") & ~year_first & ~day_first & ~dotted)
        days = _days(year, np.where(swapped, a, b), np.select([year_first, swapped], [c, b], a))
        values[style] = (days * MICROSECONDS_A_DAY + clock) / MICROSECONDS_A_DAY
    return Reading(values, ~_among(texts, MISSING), short_years=bool(short.any()))


def _days(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    months = np.nan_to_num((year - 1970) * 12 + month - 1).astype(np.int64)
    start, end = (
        (months + more).astype("datetime64[M]").astype("datetime64[D]").astype(float)
        for more in (0, 1)
    )
    return np.where(
        (year > 0) & (month >= 1) & (month <= 12) & (day >= 1) & (start + day <= end),
        start + day - 1,
        np.nan,
    )
