"""How raw inputs become a model's. It is fitted on training rows, and travels with every export as JSON."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.rows import VOCABULARY, Kind
from fedkin.data.tabular.columns import Column
from fedkin.data.tabular.sheets import fold

WORD_BINS, MAX_VALUES = 1024, 1 << 31


@dataclass(frozen=True)
class Preprocessing:
    kind: Kind
    shape: Sequence[int]
    """Of one input."""
    pixels: bool = False
    """Whether inputs are bytes that become [-1, 1]."""
    columns: Sequence[dict[str, Any]] = ()
    """For a table, each column's name, kind and statistics."""

    @classmethod
    def fit(cls, columns: Sequence[Column], tokens: int | None) -> "Preprocessing":
        """From counts, sums, sums of squares and sets of categories: what clients could pool without their rows."""
        fitted = [{"name": column.name, "kind": column.kind} | _statistics(column) for column in columns]
        if tokens:
            return cls("tokens", [tokens], columns=fitted)
        return cls("features", [sum(map(_width, fitted))], columns=fitted)

    def encode(self, columns: Sequence[Column]) -> np.ndarray:
        if (size := len(columns[0].values) * self.shape[0]) > MAX_VALUES:
            raise InputError(f"The encoded table would have {size:,} values; the limit is {MAX_VALUES:,}.")
        if self.kind == "features":
            return np.concatenate(list(map(_features, self.columns, columns)), 1, dtype=np.float32)
        ids = np.zeros((len(columns[0].values), self.shape[0]), np.int32)
        for row, parts in zip(ids, zip(*map(_words, self.columns, columns))):
            words = [word for part in parts for word in part][: len(row)]
            row[: len(words)] = [1 + _hash(word) % (VOCABULARY - 1) for word in words]
        return ids


def _statistics(column: Column) -> dict[str, Any]:
    if column.kind != "number":
        return {"categories": sorted(set(column.values))} if column.kind == "category" else {}
    known = column.values[~np.isnan(column.values)]
    mean, deviation = (float(known.mean()), float(known.std())) if len(known) else (0.0, 0.0)
    constant = deviation <= 1e-12 * abs(mean)
    return {"mean": mean, "deviation": 1.0 if constant else deviation, "gaps": len(known) < len(column.values)}


def _width(fitted: dict[str, Any]) -> int:
    if fitted["kind"] == "number":
        return 1 + fitted["gaps"]
    return len(fitted["categories"]) if fitted["kind"] == "category" else WORD_BINS


def _hash(word: str) -> int:
    return zlib.crc32(word.encode())


def _features(fitted: dict[str, Any], column: Column) -> np.ndarray:
    """A missing number becomes the mean, with a flag; an unseen category is all zeros; text is a bag of words."""
    if column.kind == "number":
        scaled = np.nan_to_num((column.values - fitted["mean"]) / fitted["deviation"])
        return np.stack([scaled, np.isnan(column.values)], 1)[:, : _width(fitted)]
    features = np.zeros((len(column.values), _width(fitted)), np.float32)
    if column.kind == "category":
        place = {category: position for position, category in enumerate(fitted["categories"])}
        positions = np.array([place.get(value, -1) for value in column.values])
        features[positions >= 0, positions[positions >= 0]] = 1
    else:
        for row, words in zip(features, _words(fitted, column)):
            row[[_hash(word) % WORD_BINS for word in words]] = 1
    return features


def _words(fitted: dict[str, Any], column: Column) -> list[list[str]]:
    """Each row's tokens. Other columns become one token each; a number is rounded to half a standard deviation."""
    if column.kind == "text":
        return [re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", text) for text in column.values]
    values = column.values
    if column.kind == "number":
        values = (2 * (values - fitted["mean"]) / fitted["deviation"]).round() + 0.0
    return [[f"{fold(column.name)}={value}"] for value in values]
