"""A table's column once its kind is known: its description, `Field`, and its values, `Column`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import xxhash

from fedkin.core.names import fold

HASHED_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class Field:
    """A column's name and kind, and how its cells are written. Exports store these fields."""

    name: str
    kind: Literal["number", "date", "category", "text"]
    style: str | None = None
    """The decimal mark, or the order of day and month, that the column had in training."""
    unit: str = ""
    """The unit that may follow a number."""
    limits: bool = False
    """Whether the column has cells like `<0.01`."""
    straight: bool = True
    """Whether curly quotes and long dashes in categories count as plain ones.

    In exports of format 1 they do not."""

    @property
    def numeric(self) -> bool:
        """Whether the column's values are floats, as those of numbers and dates are."""
        return self.kind in ("number", "date")


@dataclass(frozen=True, eq=False)
class Column:
    """The parsed values of one column."""

    field: Field
    values: np.ndarray
    """One value for each row: a float, with NaN if it is missing, or else a place in `names`."""
    names: Sequence[str] = ()
    """The different categories or texts, sorted, with "" for a missing value.

    Categories are folded, and texts are as they were saved."""
    limits: np.ndarray | None = None
    """It is -1 for a cell like `<0.01` and 1 for one like `>200`, if the field has limits."""

    @classmethod
    def of_texts(cls, field: Field, texts: Sequence[str], codes: np.ndarray) -> Column:
        """Make the column in which row i has `texts[codes[i]]`. The texts may repeat."""
        names = sorted(set(texts))
        place_of = {name: place for place, name in enumerate(names)}
        places = np.array([place_of[text] for text in texts], np.int32)
        return cls(field, places[codes], names)

    @classmethod
    def joined(cls, parts: Sequence[Column]) -> Column:
        """Join the same column of several files. It keeps a style only if they agree on one."""
        if len(parts) == 1:
            return parts[0]
        styles = {part.field.style for part in parts} - {None}
        field = replace(parts[0].field, style=styles.pop() if len(styles) == 1 else None)
        if field.numeric:
            values = np.concatenate([part.values for part in parts])
            limits = [part.limits for part in parts if part.limits is not None]
            return cls(field, values, (), np.concatenate(limits) if limits else None)
        starts = np.cumsum([0, *(len(part.names) for part in parts)])
        codes = np.concatenate([part.values + start for part, start in zip(parts, starts)])
        return cls.of_texts(field, [name for part in parts for name in part.names], codes)

    @property
    def name(self) -> str:
        """The column's name."""
        return self.field.name

    @property
    def known(self) -> np.ndarray:
        """Whether each row has a value."""
        if self.field.numeric:
            return ~np.isnan(self.values)
        if "" in self.names[:1]:
            return self.values > 0
        return np.ones(len(self.values), bool)

    def __getitem__(self, rows: np.ndarray | slice) -> Column:
        limits = None if self.limits is None else self.limits[rows]
        return replace(self, values=self.values[rows], limits=limits)

    def folded(self) -> Column:
        """Return the column with its free text folded, as categories already are."""
        if self.field.kind != "text":
            return self
        return self.of_texts(self.field, list(map(fold, self.names)), self.values)

    def content(self) -> list[Any]:
        """Return what a data set's digest covers of the column, whichever way it was saved."""
        column = self.folded()
        digest = xxhash.xxh3_128()
        for start in range(0, len(column.values), HASHED_AT_ONCE):
            block = column.values[start : start + HASHED_AT_ONCE] + 0.0  # This makes 0.0 of -0.0.
            digest.update(block.data)
        names = list(column.names)
        return [fold(self.name), self.field.kind, digest.hexdigest(), names, self.limits]

    def show(self, value: Any) -> str:
        """Format one of the column's values for a message."""
        if self.field.kind == "date":
            return str(np.datetime64(int(np.floor(value)), "D"))
        if self.field.numeric:
            return f"{value + 0.0:.6g}"
        return repr(self.names[int(value)][:40])
