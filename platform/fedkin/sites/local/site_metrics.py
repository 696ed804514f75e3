"""What leaves a site of its scores.

A site reports its own value of each measure by which models are compared. All counts, whether by
class, by threshold or by band of risk, leave only as masked sums. A part with few rows reports
nothing.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fedkin.data.population import Population
from fedkin.sites.protocol.masked_sums import MaskedSum, MaskedValues, Masks
from fedkin.sites.protocol.score_sums import HELD_OUT, ScoreSums
from fedkin.tasks.scores import ClientMetrics, defined
from fedkin.tasks.task import MetricTotals, Task


def to_report(
    task: Task,
    population: Population,
    present: Sequence[int],
    client: int,
    metrics: ClientMetrics,
    shared_predictions: np.ndarray | None,
    masks: Masks,
) -> tuple[dict[str, dict[str, float | None]], MaskedValues]:
    """Return what a site may report of one scoring.

    Args:
        task: The run's task.
        population: The site's own rows, and placeholders for those of the others.
        present: The clients that are scored together.
        client: The site's id as a client.
        metrics: Its predictor's metrics.
        shared_predictions: The shared model's predictions on its test rows, if there is one.
        masks: The site's masks for this order.

    Returns:
        The site's own scores by part and by measure, and its part of the masked sums.
    """
    measures = task.measures
    scores = {}
    masked = MaskedValues()
    for part in HELD_OUT:
        sums = ScoreSums(population, present, part)
        if client not in sums.clients:
            continue
        totals: MetricTotals = getattr(metrics, part)
        scores[str(part)] = {
            name: defined(value) for name, value in totals.values.items() if measures[name].sign
        }
        may_count = _hides_counts(population, sums)
        for name, statistics in totals.stats.items():
            if measures[name].sign or may_count:
                masked |= sums.of_measure(name).mask(masks, statistics)
        if part == "test" and may_count:
            masked |= sums.of_classes().mask(masks, metrics.by_class.ravel().tolist())
        if part == "test" and shared_predictions is not None:
            labels = population.truth(population.index(client, part))
            for name, request in _shared_model_sums(task, totals, sums, may_count):
                statistics = measures[name].stat(shared_predictions, labels).tolist()
                masked |= request.mask(masks, statistics)
    return scores, masked


def _hides_counts(population: Population, sums: ScoreSums) -> bool:
    """Return whether a sum of counts gives away no site's own.

    Counts need other sites to hide among, and all of them. They are alike in every round, so two
    totals would show the counts of a site that is missing from one.
    """
    everyone = ScoreSums(population, population.members, sums.part).clients
    return len(sums.clients) > 1 and set(sums.clients) == set(everyone)


def _shared_model_sums(
    task: Task, totals: MetricTotals, sums: ScoreSums, may_count: bool
) -> Iterator[tuple[str, MaskedSum]]:
    """Yield the measures of the shared model that can be had from sums, each with its sum."""
    merges = ("sums", "clients") if may_count else ("sums",)
    measures = task.measures
    for name in totals.values:
        if measures[name].sign and measures[name].merge in merges:
            yield name, sums.of_shared_model(name)
