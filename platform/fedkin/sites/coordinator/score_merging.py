"""Makes a run's metrics from the sites' replies to a scoring."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedkin.data.population import Part, Population
from fedkin.sites.protocol.masked_sums import MaskedSum
from fedkin.sites.protocol.messages import ScoreReply
from fedkin.sites.protocol.score_sums import ScoreSums
from fedkin.tasks.scores import ClientMetrics
from fedkin.tasks.task import MetricTotals, Task


class ScoreMerger:
    """The replies to one scoring, by client, from the sites that were present at it."""

    def __init__(
        self, task: Task, population: Population, replies: Mapping[int, ScoreReply]
    ) -> None:
        self._task = task
        self._population = population
        self._replies = replies
        self._masked = {population.names[client]: reply.hidden for client, reply in replies.items()}

    def client_metrics(self, asked: Sequence[int]) -> dict[int, ClientMetrics]:
        """Return the metrics of all who were asked, which are empty for one that did not reply.

        Counts are known only in total. One client is given the totals and the others zeros, so
        that the sum over clients comes out right.
        """
        test = self._totals_by_client("test")
        validation = self._totals_by_client("validation")
        by_class = self._class_counts()
        metrics = {}
        for client in asked:
            reply = self._replies.get(client)
            metrics[client] = ClientMetrics(
                test.get(client, MetricTotals()),
                validation.get(client, MetricTotals()),
                MetricTotals(),
                by_class if client == asked[0] else np.zeros_like(by_class),
                reply.cluster if reply else None,
            )
        return metrics

    def shared_model_metrics(self) -> MetricTotals:
        """Return the shared model's metrics over the test rows of all sites that report."""
        sums = self._sums("test")
        values = {}
        for name, measure in self._task.measures.items():
            total = self._total(sums.of_shared_model(name))
            if total is not None:
                values[name] = float(measure.result(total))
        rows = sum(len(self._population.index(client, "test")) for client in sums.clients)
        return MetricTotals(rows, values)

    def _sums(self, part: Part) -> ScoreSums:
        return ScoreSums(self._population, list(self._replies), part)

    def _total(self, request: MaskedSum) -> np.ndarray | None:
        total = request.total(self._masked)
        return None if total is None else np.array(total, float)

    def _totals_by_client(self, part: Part) -> dict[int, MetricTotals]:
        sums = self._sums(part)
        totals = {name: self._total(sums.of_measure(name)) for name in self._task.measures}
        statistics = {name: total for name, total in totals.items() if total is not None}
        by_client = {}
        for client in sums.clients:
            values = dict.fromkeys(statistics, np.nan)
            for name, value in self._replies[client].values[part].items():
                values[name] = np.nan if value is None else value
            share = 1 if client == sums.clients[0] else 0
            stats = {name: (share * total).tolist() for name, total in statistics.items()}
            rows = len(self._population.index(client, part))
            by_client[client] = MetricTotals(rows, values, stats)
        return by_client

    def _class_counts(self) -> np.ndarray:
        """Return each class's hits and rows over all sites, with shape [2, classes]."""
        zeros = self._task.by_class(np.zeros((0, self._task.classes)), np.zeros(0, int))
        counts = self._total(self._sums("test").of_classes())
        return zeros if counts is None else counts.reshape(zeros.shape)
