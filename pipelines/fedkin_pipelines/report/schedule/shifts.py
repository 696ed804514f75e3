"""Finds the clients whose score or data has shifted beyond the noise.

The latest firing is compared with the one before it, which shows a jump, and with the first, which
shows a slow drift. Two firings count as independent samples. Rows that they share make them agree
more than that, so the test then errs on the quiet side.
"""

import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from fedkin_pipelines.report.schedule.firings import Record, StoredFiring
from fedkin_pipelines.verdict.intervals import ROUNDING, Estimate

FEWEST_UNITS = 5
"""A mean of fewer rows, or people, than this is not compared."""


class Figure(NamedTuple):
    """A figure of one client in one firing."""

    value: float
    estimate: Estimate


class Shift(NamedTuple):
    """A figure of one client, in an earlier firing and in the latest."""

    client: str
    kind: Literal["score", "data"]
    what: str
    since: StoredFiring
    before: float
    after: float


Figures = dict[tuple[str, str], Figure]
"""A firing's figures, by their client and their name."""


def score_estimate(client: Record) -> Estimate:
    """Return a client's entry in a firing's scores as an estimate."""
    standard_error = client["standard_error"]
    if standard_error is None:
        return Estimate(client["score"])
    return Estimate(client["score"], standard_error, client["degrees_of_freedom"])


def of_scores(firings: list[StoredFiring]) -> list[Shift]:
    """Return the shifts of scores among firings that all have scores, the oldest first."""
    return _shifts("score", firings, _score_figures)


def of_data(firings: list[StoredFiring]) -> list[Shift]:
    """Return the shifts of data among firings that all have a profile, the oldest first."""
    return _shifts("data", firings, _data_figures)


def _score_figures(firing: StoredFiring) -> Figures:
    assert firing.scores
    return {
        (name, firing.scores["metric_words"]): Figure(client["score"], score_estimate(client))
        for name, client in firing.scores["clients"].items()
    }


def _data_figures(firing: StoredFiring) -> Figures:
    assert firing.profile
    shares = set(firing.profile["shares"])
    figures = {}
    for client, moments in firing.profile["clients"].items():
        for what, (units, mean, variance) in moments.items():
            if units < FEWEST_UNITS:
                continue
            if what in shares:  # Agresti and Caffo's interval holds near 0 and 1 too.
                share = (mean * units + 1) / (units + 2)
                estimate = Estimate(share, math.sqrt(share * (1 - share) / (units + 2)), units + 1)
            else:
                estimate = Estimate(mean, math.sqrt(variance / units), units - 1)
            figures[client, what] = Figure(mean, estimate)
    return figures


def _shifts(
    kind: Literal["score", "data"],
    firings: list[StoredFiring],
    figures_of: Callable[[StoredFiring], Figures],
) -> list[Shift]:
    """Return each shifted figure once, with Bonferroni's correction for all comparisons."""
    pairs = list(_pairs(firings, figures_of))
    found: dict[tuple[str, str], Shift] = {}
    for key, since, before, after in pairs:
        if key not in found and _differ(before, after, len(pairs)):
            found[key] = Shift(key[0], kind, key[1], since, before.value, after.value)
    return sorted(found.values(), key=lambda shift: shift.client)


def _pairs(
    firings: list[StoredFiring], figures_of: Callable[[StoredFiring], Figures]
) -> Iterator[tuple[tuple[str, str], StoredFiring, Figure, Figure]]:
    if len(firings) < 2:
        return
    latest = figures_of(firings[-1])
    for earlier in dict.fromkeys([firings[-2], firings[0]]):
        for key, figure in figures_of(earlier).items():
            if key in latest:
                yield key, earlier, figure, latest[key]


def _differ(before: Figure, after: Figure, comparisons: int) -> bool:
    """Say whether two figures differ by Welch's t-test."""
    if math.isclose(before.value, after.value, rel_tol=ROUNDING):
        return False
    estimates = (before.estimate, after.estimate)
    variance = sum(each.standard_error**2 for each in estimates)
    if variance in (0, math.inf):
        return variance == 0
    degrees = 1 / sum(
        (each.standard_error**2 / variance) ** 2 / each.degrees_of_freedom for each in estimates
    )
    difference = Estimate(after.estimate.mean - before.estimate.mean, math.sqrt(variance), degrees)
    return bool(difference.significant_sign(comparisons))
