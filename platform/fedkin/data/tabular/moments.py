"""A column's mean and deviation from sums over sites, as real sites find them."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

STEPS_PER_DEVIATION = 4
"""A site's mean and deviation are rounded to between a quarter and an eighth of that deviation."""

Moments = list[Fraction]
"""A count, a sum and a sum of squares. As fractions, they add up without losing any variance."""
Scale = tuple[float, float]
"""A mean and a standard deviation."""


def exact(values: np.ndarray) -> Moments:
    """Return the moments of some values."""
    if not len(values):
        return [Fraction(0)] * 3
    return of_scale(len(values), float(values.mean()), float(values.std()))


def rounded(values: np.ndarray) -> Moments:
    """Return moments that are good enough to scale an input, and too coarse to show one value.

    From exact moments, two splits would give the value of a block's only person who has one.
    """
    if not len(values) or not np.ptp(values):
        return exact(values)
    deviation = float(values.std())
    step = 2.0 ** math.floor(math.log2(deviation)) / STEPS_PER_DEVIATION
    mean = float(values.mean())
    return of_scale(len(values), round(mean / step) * step, round(deviation / step) * step)


def of_scale(count: int, mean: float, deviation: float) -> Moments:
    """Return the moments of so many values with this mean and standard deviation."""
    squares = Fraction(mean) ** 2 + Fraction(deviation) ** 2
    return [Fraction(count), count * Fraction(mean), count * squares]


def mean_and_deviation(moments: Sequence[Fraction]) -> Scale:
    """Return the mean and the standard deviation of at least one value."""
    count, total, squares = moments
    mean = total / count
    return float(mean), math.sqrt(max(float(squares / count - mean**2), 0))


def scale_of(moments: Sequence[Fraction]) -> Scale:
    """Return what `mean_and_deviation` does, but with a deviation of 1 for equal values."""
    mean, deviation = mean_and_deviation(moments)
    is_constant = deviation <= max(1e-12 * abs(mean), 1e-36)
    return mean, 1.0 if is_constant else deviation
