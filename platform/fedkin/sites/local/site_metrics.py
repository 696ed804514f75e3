"""What leaves a site of its scores.

A site reports its own value of each measure by which models are compared. All counts, whether by
class, by threshold or by band of risk, leave only in a secure sum. A part with few rows reports
nothing.
"""

import numpy as np

from fedkin.data.settings import ENOUGH
from fedkin.sites.protocol import score_terms, sums
from fedkin.sites.protocol.sums import Vector
from fedkin.tasks.scores import ClientMetrics, defined
from fedkin.tasks.task import MetricTotals, Task

OwnScores = dict[str, dict[str, float | None]]
"""A site's own scores, by part and by measure."""


def to_report(task: Task, metrics: ClientMetrics) -> tuple[OwnScores, Vector]:
    """Return a site's own scores in one scoring, and its part of the sums over all sites."""
    scores = OwnScores()
    vector = Vector()
    for part in score_terms.HELD_OUT:
        totals: MetricTotals = getattr(metrics, part)
        if totals.rows < ENOUGH:
            continue
        scores[part] = {
            name: defined(value)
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
