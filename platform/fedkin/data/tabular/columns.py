"""A column once its kind is known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import xxhash

from fedkin.core.names import fold


@dataclass(frozen=True)
class Field:
    name: str
    kind: Literal["number", "date", "category", "text"]
    style: str | None = None
    """The decimal mark, or the order in dates, that it had in training."""
    unit: str = ""
    """What may follow a number."""
    limits: bool = False
    """Whether it has cells like `<0.01`."""
    straight: bool = True
    """Whether curly quotes and long dashes in categories count as plain ones. In export format 1 they do not."""

    @property
    def numeric(self) -> bool:
        return self.kind in ("number", "date")


@dataclass(frozen=True, eq=False)
class Column:
    field: Field
    values: np.ndarray
    """Floats with NaN for a missing one, or places in `names`."""
    names: Sequence[str] = ()
    """Sorted, with "" for a missing value. Categories are folded, and text is as it was saved."""
    limits: np.ndarray | None = None

    @classmethod
    def of_texts(cls, field: Field, texts: Sequence[str], codes: np.ndarray) -> Column:
        """Row i has `texts[codes[i]]`."""
        place = {name: place for place, name in enumerate(sorted(set(texts)))}
        return cls(field, np.array([place[text] for text in texts], np.int32)[codes], list(place))

    @classmethod
    def joined(cls, parts: Sequence[Column]) -> Column:
        if len(parts) == 1:
            return parts[0]
        styles = {part.field.style for part in parts} - {None}
        field = replace(parts[0].field, style=styles.pop() if len(styles) == 1 else None)
        if field.numeric:
            limits = [part.limits for part in parts if part.limits is not None]
            return cls(
                field,
                np.concatenate([part.values for part in parts]),
                (),
                np.concatenate(limits) if limits else None,
            )
        starts = np.cumsum([0, *(len(part.names) for part in parts)])
        codes = np.concatenate([part.values + start for part, start in zip(parts, starts)])
        return cls.of_texts(field, [name for part in parts for name in part.names], codes)

    @property
    def name(self) -> str:
        return self.field.name

    @property
    def known(self) -> np.ndarray:
        if self.field.numeric:
            return ~np.isnan(self.values)
        return self.values > 0 if "" in self.names[:1] else np.ones(len(self.values), bool)

    def __getitem__(self, rows: np.ndarray | slice) -> Column:
        return replace(
            self,
            values=self.values[rows],
            limits=None if self.limits is None else self.limits[rows],
        )

    def folded(self) -> Column:
        return (
            self.of_texts(self.field, list(map(fold, self.names)), self.values)
            if self.field.kind == "text"
            else self
        )

    def content(self) -> Any:
        self = self.folded()
        values = xxhash.xxh3_128()
        for start in range(0, len(self.values), 1 << 15):
            values.update((self.values[start : start + (1 << 15)] + 0.0).data)  # -0.0 is 0.0
        return [fold(self.name), self.field.kind, values.hexdigest(), list(self.names), self.limits]

    def show(self, value: Any) -> str:
        if self.field.kind == "date":
            return str(np.datetime64(int(np.floor(value)), "D"))
        return f"{value + 0.0:.6g}" if self.field.numeric else repr(self.names[int(value)][:40])
