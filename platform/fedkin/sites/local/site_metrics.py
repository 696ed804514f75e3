"""What leaves a site of its scores.

A site reports its own value of each measure by which models are compared. All counts, whether by
class, by threshold or by band of risk, leave only in a secure sum. A part with few people reports
nothing, and a score that is not a ratio of counts is rounded.
"""

from collections.abc import Sequence

import numpy as np

from fedkin.data.population import Part
from fedkin.sites.protocol import score_terms, sums
from fedkin.sites.protocol.sums import Vector
from fedkin.tasks.measure import Measure
from fedkin.tasks.scores import ClientMetrics, defined
from fedkin.tasks.task import MetricTotals, Task

SCORE_DIGITS = 4
OwnScores = dict[str, dict[str, float | None]]
"""A site's own scores, by part and by measure."""


def blurred(value: float, digits: int = SCORE_DIGITS) -> float | None:
    """Return a figure to so many significant digits, or None if it is not finite.

    With all their digits, a few scores of one small test set can be solved for its labels.
    """
    return defined(float(f"{value:.{digits}g}"))


def told_score(measure: Measure, value: float) -> float | None:
    """Return a site's own score as it may leave. A ratio of counts has no digits to hide."""
    return defined(value) if measure.step else blurred(value)


def to_report(
    task: Task, metrics: ClientMetrics, parts: Sequence[Part]
) -> tuple[OwnScores, Vector]:
    """Return a site's own scores on some parts, and its part of the sums over all sites."""
    scores = OwnScores()
    vector = Vector()
    for part in parts:
        totals: MetricTotals = getattr(metrics, part)
        scores[part] = {
            name: told_score(task.measures[name], value)
            for name, value in totals.values.items()
            if task.measures[name].sign
        }
        for name, statistics in totals.stats.items():
            vector |= sums.of_statistics(score_terms.of_measure(part, name), statistics)
    if "test" in scores:
        vector |= sums.of_statistics(score_terms.CLASSES, metrics.by_class.ravel().tolist())
    return scores, vector


def of_shared_model(
    task: Task, metrics: ClientMetrics, predictions: np.ndarray, labels: np.ndarray
) -> Vector:
    """Return a site's part of those measures of the shared model that can be had from sums."""
    vector = Vector()
    for name in metrics.test.values:
        measure = task.measures[name]
        if measure.sign and measure.merge in ("sums", "clients"):
            statistics = measure.stat(predictions, labels).tolist()
            vector |= sums.of_statistics(score_terms.of_shared_model(name), statistics)
    return vector
