"""A measure is a function of sums over rows. So sites can pool it, and each row's influence on it is known."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

RowTerms = Callable[[np.ndarray, np.ndarray], np.ndarray]


def ratio(stat: np.ndarray) -> np.ndarray:
    """The first half of the last axis over the second: the mean of those ratios that are defined, or NaN."""
    half = stat.shape[-1] // 2
    above, below = stat[..., :half], stat[..., half:]
    defined = below > 0
    count = defined.sum(-1)
    return (above * defined / (below + ~defined)).sum(-1) / np.where(count, count, np.nan)


def mean_of(values: np.ndarray) -> np.ndarray:
    """The terms whose `ratio` is the mean."""
    terms = np.ones((len(values), 2))
    terms[:, 0] = values
    return terms


def share_of_pairs(won: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The terms of a share of pairs, from each row's own. A pair has two rows, so a row's surplus counts twice."""
    return np.hstack([2 * won - pairs * won.sum(0) / np.maximum(pairs.sum(0), 1), pairs])


def one_row(labels: np.ndarray) -> float:
    return 1 / len(labels)


@dataclass(frozen=True)
class Measure:
    words: str
    meaning: str
    """For a reader who has not met it."""
    terms: RowTerms
    """From predictions and labels, what each row adds to the statistic: [rows, k]."""
    result: Callable[[np.ndarray], np.ndarray] = ratio
    """From statistics [..., k] to values, NaN where they are undefined."""
    merge: Literal["sums", "rows", "clients"] = "sums"
    """Over clients: the result of their summed statistics, or the mean of their own results by rows or by clients."""
    sign: int = 1
    """1 if higher is better, -1 if lower is, and 0 if nothing should be chosen by it."""
    step: Callable[[np.ndarray], float] | None = None
    """From the labels, about how far one row can move it, if it moves in steps. It then lies between 0 and 1."""
    fewest: int = 1
    """The test rows that a client needs for a verdict by it."""
    centred: RowTerms | None = None
    """The terms about the rows' own mean. They lose no digits, but cannot be added to those of other rows."""

    def stat(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self.terms(predictions, labels).sum(0)

    def value(
        self, predictions: np.ndarray, labels: np.ndarray, stat: np.ndarray | None = None
    ) -> float:
        """The measure of these rows alone. A caller that has their `stat` can give it, to save work."""
        if not len(labels):
            return np.nan
        if stat is None or self.centred:
            stat = (self.centred or self.terms)(predictions, labels).sum(0)
        return float(self.result(stat))

    def influence(self, predictions: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        """The value, and how far it falls without each row: the jackknife."""
        terms = (self.centred or self.terms)(predictions, labels)
        values = self.result(terms.sum(0) - np.vstack([np.zeros(terms.shape[1]), terms]))
        falls = values[0] - values[1:]
        return float(values[0]), np.where(np.isfinite(falls), falls, 0)

    def shares(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Each client's weight in the mean of the clients' own values. One without a value has none."""
        weights = np.where(np.isnan(values), 0, 1 if self.merge == "clients" else rows)
        return weights / (weights.sum() or np.nan)

    def through(
        self, predictions: Callable[[np.ndarray], np.ndarray], labels: Callable[..., np.ndarray]
    ) -> Measure:
        """The same measure of predictions and labels that are first put in its form."""
        step = self.step
        return replace(
            self,
            terms=lambda p, y: self.terms(predictions(p), labels(y)),
            step=step and (lambda y: step(labels(y))),
        )
