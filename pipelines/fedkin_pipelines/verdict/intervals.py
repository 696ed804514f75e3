"""Intervals for a score, or for a paired difference, from splits that share their rows. See docs/verdict.md."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from fedkin_pipelines.verdict.merged import InfluenceSums, times_tested

LEVEL, ROUNDING = 0.95, 1e-6


class Sample(NamedTuple):
    """A figure on the test rows of one split."""

    value: float
    tested: float
    """The test rows' share of all rows."""
    influence: np.ndarray | None = None
    """How far it falls without each row. Results of format 1 cannot say."""
    units: np.ndarray = np.zeros(0)
    step: float = 0.0
    """About how far one row could move it."""
    sums: InfluenceSums | None = None
    """From real sites, in place of `influence` and `units`."""

    def minus(self, other: Sample) -> Sample:
        """On the same rows. A gap that is only rounding is none."""
        gap, rounding = self.value - other.value, ROUNDING * abs(self.value)
        influence = (
            None
            if self.influence is None or other.influence is None
            else self.influence - other.influence
        )
        sums = self.sums and other.sums and self.sums.minus(other.sums)
        return Sample(
            gap * (abs(gap) > rounding),
            self.tested,
            influence,
            self.units,
            max(self.step, rounding),
            sums,
        )


class Estimate(NamedTuple):
    mean: float
    error: float = np.inf
    freedom: float = 1.0

    def margin(self, comparisons: int = 1) -> float:
        """Half the width of an interval that holds together with so many others, after Bonferroni."""
        return float(-stdtrit(self.freedom, (1 - LEVEL) / 2 / comparisons) * self.error)

    def side(self, comparisons: int = 1) -> int:
        """1 if it is surely above 0, -1 if it is surely below, and else 0."""
        return int(np.sign(self.mean)) * (abs(self.mean) > self.margin(comparisons))


def _spread(sample: Sample) -> tuple[int, int, float, float]:
    """Its units and rows; the sum of the squares of the units' centred influence, and those squares' own spread."""
    if own := sample.sums:
        count, (second, fourth) = own.shared[own.split], own.spreads[own.name]
        return count, own.rows, second, max(0, fourth - second**2 / count)
    sums = np.bincount(np.unique(sample.units, return_inverse=True)[1], sample.influence)
    squares = (sums - sums.mean()) ** 2
    return len(sums), len(sample.units), squares.sum(), len(sums) * squares.var()


def _times(samples: Sequence[Sample]) -> tuple[float, float] | None:
    """How often a unit is tested, and how often again beside a given time; None if the samples cannot say."""
    if any(sample.influence is None for sample in samples):
        sums = [sample.sums for sample in samples if sample.sums]
        return times_tested(sums) if len(sums) == len(samples) else None
    times = np.unique(
        np.concatenate([np.unique(sample.units) for sample in samples]), return_counts=True
    )[1]
    return times.mean(), (times * (times - 1)).sum() / times.sum()


def _within(sample: Sample, spare: float) -> tuple[float, float]:
    """The jackknife's variance and its degrees of freedom, which are few if a few units make most of it.

    One more unit that disagrees is assumed, as in Agresti and Min's interval, since a small sample may have seen none.
    `spare` is this split's share of it.
    """
    count, rows, second, uneven = _spread(sample)
    if count < 2:
        return np.inf, 1.0
    variance = second * count / (count - 1) + spare * (sample.step * rows / count) ** 2
    uneven *= (count / (count - 1)) ** 2
    if not variance:  # two rows that happen to agree prove nothing
        return 0.0 if sample.value == 0 else np.inf, 1.0
    return variance, min(count - 1, 2 * variance**2 / uneven) if uneven else count - 1


def estimate(samples: Sequence[Sample]) -> Estimate:
    """The mean over splits. They share rows, so its variance falls only to Nadeau and Bengio's floor."""
    values, splits = np.array([sample.value for sample in samples]), len(samples)
    tested, between = (
        np.mean([sample.tested for sample in samples]),
        values.var(ddof=1) if splits > 1 else 0.0,
    )
    mean, kept = float(values.mean()), min(1, 1 / splits + tested / max(1 - tested, ROUNDING))
    if (found := _times(samples)) is None:
        return (
            Estimate(mean, float(np.sqrt(kept * between)), splits - 1)
            if between
            else Estimate(mean)
        )
    times, again = found
    within, freedom = np.mean([_within(sample, times / splits) for sample in samples], 0)
    if not 0 < within < np.inf:
        return Estimate(mean, within)
    overlap = again / max(splits - 1, 1)
    of_rows = within * max(kept, overlap + (1 - overlap) / splits)
    of_training = max(0, between - within * (1 - overlap)) / splits
    unsure = of_rows**2 / (freedom * splits / times) + of_training**2 / max(splits - 1, 1)
    return Estimate(
        mean, float(np.sqrt(of_rows + of_training)), float((of_rows + of_training) ** 2 / unsure)
    )
