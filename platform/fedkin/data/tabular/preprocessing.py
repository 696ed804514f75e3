"""How raw inputs become a model's. It is fitted on training rows, and travels with every export as JSON."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.names import fold
from fedkin.core.rows import VOCABULARY, Kind
from fedkin.data import tokens
from fedkin.data.settings import ENOUGH
from fedkin.data.tabular.columns import Column
from fedkin.storage import memory

WORD_BINS, FAR = 1024, 16


@dataclass(frozen=True, eq=False)
class People:
    """Whose rows some rows are. A person is a row, unless `split.by` groups them."""

    clients: np.ndarray
    groups: np.ndarray | None

    def count(
        self, kinds: np.ndarray, rows: np.ndarray | slice = slice(None), length: int = 0
    ) -> np.ndarray:
        """How many people have each of the `kinds` in those rows."""
        if self.groups is None:
            return np.bincount(kinds[rows], minlength=length)
        return np.bincount(
            np.unique(np.stack([kinds[rows], self.groups[rows]]), axis=1)[0], minlength=length
        )

    def shareable(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` whose mean tells no client about a few people of the others."""
        counts = self.count(self.clients, rows, 1)
        if counts.sum() - counts.max() >= ENOUGH:
            return rows
        return rows & (self.clients == counts.argmax()) & (counts.max() >= ENOUGH)


@dataclass(frozen=True)
class Preprocessing:
    kind: Kind
    shape: Sequence[int]
    """Of one input."""
    pixels: bool = False
    """Whether inputs are bytes that become [-1, 1]."""
    columns: Sequence[dict[str, Any]] = ()
    """For a table, each column's `Field` and statistics."""
    readers: Sequence[dict[str, Any] | None] = ()
    """What turns the one text column into ids, or the pretrained model whose processor sizes images."""
    ends: bool = False
    """Whether a long text's end is read, and not its start."""

    def described(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in asdict(self).items()
            if self.readers or key not in ("readers", "ends")
        }

    @classmethod
    def fit(cls, columns: Iterable[Column], people: People, tokens: int | None) -> "Preprocessing":
        """From counts, sums, sums of squares and sets of categories: what clients could pool without their rows."""
        return cls.of(
            [asdict(column.field) | _statistics(column, people) for column in columns], tokens
        )

    @classmethod
    def of(cls, fitted: Sequence[dict[str, Any]], tokens: int | None) -> "Preprocessing":
        if not (width := sum(map(_width, fitted))):
            raise InputError(
                f"No column has a value in {ENOUGH} or more training rows, so there is nothing to learn from."
            )
        return cls("tokens" if tokens else "features", [tokens or width], columns=fitted)

    def encode(self, columns: Sequence[Column]) -> np.ndarray:
        if self.readers:
            readers = [reader and tokens.stored(reader) for reader in self.readers]
            return tokens.encode(readers, columns[0].names, self.shape[-1], self.ends)[
                columns[0].values
            ]  # type: ignore[arg-type]
        rows, wide = len(columns[0].values), sorted(self.columns, key=_width, reverse=True)[:5]
        widest = ", ".join(f"{column['name']!r} ({_width(column):,})" for column in wide)
        remedy = f"The widest columns are {widest}. Name some in data.drop, or set data.limit."
        memory.require(
            4 * rows * self.shape[0], f"{rows:,} rows of {self.shape[0]:,} inputs", remedy
        )
        if self.kind == "features":
            features, start = np.zeros((rows, self.shape[0]), np.float32), 0
            for fitted, column in zip(self.columns, columns):
                _fill(features[:, start : (start := start + _width(fitted))], fitted, column)
            return features
        ids = np.zeros((rows, self.shape[0]), np.int32)
        for row, parts in zip(ids, zip(*map(_words, self.columns, columns))):
            words = [word for part in parts for word in part][: len(row)]
            row[: len(words)] = [1 + _hash(word) % (VOCABULARY - 1) for word in words]
        return ids

    def left_out(self, columns: Iterable[Column]) -> Iterator[str]:
        """A notice for each column of the training rows that loses much to `ENOUGH`."""
        for fitted, column in zip(self.columns, columns):
            if fitted.get("unused"):
                yield f"Column {column.name!r} has fewer than {ENOUGH} values in the training rows, and is no input."
            elif column.field.kind == "category" and (_places(fitted, column) < 0).mean() > 0.1:
                yield f"In column {column.name!r} many rows have a category of fewer than {ENOUGH}, which is no input."

    def strangers(self, columns: Sequence[Column]) -> Iterator[tuple[Column, np.ndarray, str]]:
        """Rows of a column that are unlike training's, and what they have."""
        for fitted, column in zip(self.columns, columns):
            if column.field.kind == "text" or not _width(fitted):
                continue
            if column.field.numeric:
                far = np.abs(_scaled(fitted, column)) > fitted.get("far", FAR)
                yield column, far, "a value far outside training's range"
            else:
                yield (
                    column,
                    (_places(fitted, column) < 0) & column.known,
                    "a value that was rare or unseen in training",
                )
            if (
                not (fitted.get("gaps") or "" in fitted.get("categories", ()))
                or not column.known.any()
            ):
                yield column, ~column.known, "no value"


def _statistics(column: Column, people: People) -> dict[str, Any]:
    if column.field.kind == "text":
        return {}
    if column.field.kind == "category":
        counts = zip(column.names, people.count(column.values))
        return {"categories": [name for name, count in counts if count >= (ENOUGH if name else 1)]}
    known = column.values[people.shareable(column.known)]
    if not len(known):
        return {"unused": True}
    mean, deviation = float(known.mean()), float(known.std())
    deviation = 1.0 if deviation <= 1e-12 * abs(mean) else deviation
    reach = max(known.max() - mean, mean - known.min(), deviation) / deviation
    far = 2 ** int(np.ceil(np.log2(reach)) + 1)  # coarse, since the extremes are single rows
    return {"mean": mean, "deviation": deviation, "gaps": not column.known.all(), "far": far}


def _width(fitted: dict[str, Any]) -> int:
    if fitted["kind"] in ("number", "date"):
        return 0 if fitted.get("unused") else 1 + fitted["gaps"] + fitted.get("limits", False)
    return len(fitted["categories"]) if fitted["kind"] == "category" else WORD_BINS


def _hash(word: str) -> int:
    return zlib.crc32(word.encode())


def _scaled(fitted: dict[str, Any], column: Column) -> np.ndarray:
    return (column.values - fitted["mean"]) / fitted["deviation"]


def _places(fitted: dict[str, Any], column: Column) -> np.ndarray:
    place = {category: position for position, category in enumerate(fitted["categories"])}
    return np.array([place.get(name, -1) for name in column.names])[column.values]


def _fill(features: np.ndarray, fitted: dict[str, Any], column: Column) -> None:
    """A missing number becomes the mean, with a flag; an unseen category is all zeros; text is a bag of words."""
    if column.field.kind == "category":
        places = _places(fitted, column)
        features[places >= 0, places[places >= 0]] = 1
    elif column.field.kind == "text":
        for row, words in zip(features, _words(fitted, column)):
            row[[_hash(word) % WORD_BINS for word in words]] = 1
    elif not fitted.get("unused"):
        flags = [~column.known] * fitted["gaps"] + [column.limits] * column.field.limits
        for place, values in enumerate(
            [np.nan_to_num(_scaled(fitted, column)).clip(-1e38, 1e38), *flags]
        ):
            features[:, place] = values


def _words(fitted: dict[str, Any], column: Column) -> list[list[str]]:
    """Each row's tokens. Other columns become one token each; a number is rounded to half a standard deviation."""
    if column.field.kind == "text":
        words = [
            re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", fold(text)) for text in column.names
        ]
        return [words[code] for code in column.values]
    if fitted.get("unused"):
        return [[]] * len(column.values)
    numeric = column.field.numeric
    values = (
        (2 * _scaled(fitted, column)).round() + 0.0
        if numeric
        else np.array(column.names, object)[column.values]
    )
    signs = np.array(list("=><"))[
        np.zeros(len(values), int) if column.limits is None else column.limits
    ]
    return [[f"{fold(column.name)}{sign}{value}"] for sign, value in zip(signs, values)]
