"""`Measure`, the form that every metric takes, and the pieces from which metrics are built.

Each row contributes some *terms*. Their sum over the rows is the *statistic*, and the measure's
value is a function of that. So sites can pool a measure, and each row's influence on it is known.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

RowTerms = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A function from predictions and labels to each row's terms, [rows, k]."""


def ratio(stat: np.ndarray) -> np.ndarray:
    """Return the mean of those ratios in a statistic that are defined, or NaN if none is.

    Args:
        stat: An array [..., 2 * n], whose last axis has n numerators and then n denominators.
    """
    half = stat.shape[-1] // 2
    numerators = stat[..., :half]
    denominators = stat[..., half:]
    defined = denominators > 0
    count = defined.sum(-1)
    ratios = numerators * defined / (denominators + ~defined)
    return ratios.sum(-1) / np.where(count, count, np.nan)


def mean_of(values: np.ndarray) -> np.ndarray:
    """Return the terms, [rows, 2], whose `ratio` is the mean of the values."""
    terms = np.ones((len(values), 2))
    terms[:, 0] = values
    return terms


def share_of_pairs(won: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the terms whose `ratio` is the share of pairs of rows that are in the right order.

    A pair has two rows, so what a row wins beyond the average counts twice.

    Args:
        won: How many of each row's pairs are in the right order, [rows, 1].
        pairs: How many pairs each row is in, [rows, 1].
    """
    expected = pairs * won.sum(0) / np.maximum(pairs.sum(0), 1)
    return np.hstack([2 * won - expected, pairs])


def one_row(labels: np.ndarray) -> float:
    """Return the `Measure.step` of a plain share of the rows."""
    return 1 / len(labels)


@dataclass(frozen=True)
class Measure:
    """A metric, as a function of sums over rows."""

    words: str
    """Its name in reports."""
    meaning: str
    """An explanation for a reader who has not met it."""
    terms: RowTerms
    """What each row adds to the statistic."""
    result: Callable[[np.ndarray], np.ndarray] = ratio
    """The function from statistics [..., k] to values, which are NaN where they are undefined."""
    merge: Literal["sums", "rows", "clients"] = "sums"
    """How clients are merged: by summing their statistics, or by averaging their values with
    each row or each client counting equally."""
    sign: int = 1
    """It is 1 if higher is better, -1 if lower is, and 0 if nothing should be chosen by it."""
    step: Callable[[np.ndarray], float] | None = None
    """For a measure that moves in steps between 0 and 1, a function from the labels to about how
    far one row can move it."""
    fewest: int = 1
    """The number of test rows that a client needs for a verdict by this measure."""
    centred: RowTerms | None = None
    """The terms about the rows' own mean. They lose no digits, but cannot be added to the terms
    of other rows."""

    def stat(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the statistic of some rows, [k], which can be added to that of other rows."""
        return self.terms(predictions, labels).sum(0)

    def value(
        self, predictions: np.ndarray, labels: np.ndarray, stat: np.ndarray | None = None
    ) -> float:
        """Return the measure of these rows alone. Passing their `stat` saves work."""
        if not len(labels):
            return np.nan
        if stat is None or self.centred:
            stat = self._precise_terms(predictions, labels).sum(0)
        return float(self.result(stat))

    def influence(self, predictions: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the value, and how far it falls without each row: the jackknife."""
        terms = self._precise_terms(predictions, labels)
        left_out = np.vstack([np.zeros(terms.shape[1]), terms])  # No row, and then each in turn.
        values = self.result(terms.sum(0) - left_out)
        falls = values[0] - values[1:]
        return float(values[0]), np.where(np.isfinite(falls), falls, 0)

    def _precise_terms(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        terms = self.centred or self.terms
        return terms(predictions, labels)

    def shares(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return each client's weight in the mean of the clients' values.

        Args:
            values: Each client's value. A client whose value is NaN gets no weight.
            rows: Each client's number of rows.
        """
        sizes = 1 if self.merge == "clients" else rows
        weights = np.where(np.isnan(values), 0, sizes)
        return weights / (weights.sum() or np.nan)

    def through(
        self,
        convert_predictions: Callable[[np.ndarray], np.ndarray],
        convert_labels: Callable[[np.ndarray], np.ndarray],
    ) -> Measure:
        """Return the same measure for predictions and labels that must first be converted."""

        def terms(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
            return self.terms(convert_predictions(predictions), convert_labels(labels))

        step = self.step
        if step is None:
            return replace(self, terms=terms)
        return replace(self, terms=terms, step=lambda labels: step(convert_labels(labels)))
