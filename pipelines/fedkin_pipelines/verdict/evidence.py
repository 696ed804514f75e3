"""What one run's held-out predictions say of its metric: over the federation, and for each client."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedkin import tasks
from fedkin.tasks.measure import Measure
from fedkin.tasks.scores import COMMON
from fedkin.tasks.task import Task
from fedkin_pipelines.results import predictions
from fedkin_pipelines.results.folder import ResultsFolder, Summary
from fedkin_pipelines.results.predictions import Predictions
from fedkin_pipelines.verdict import merged
from fedkin_pipelines.verdict.intervals import Sample


def task_of(run: Summary) -> Task:
    return tasks.stored(run["labels"], run.get("task"), run["metric"])


def by_client(held: Predictions) -> Iterator[tuple[int, Predictions]]:
    """A client's rows lie together."""
    starts = np.flatnonzero(np.diff(held.clients, prepend=-2)).tolist()
    for start, end in zip(starts, [*starts[1:], None]):
        yield int(held.clients[start]), Predictions(*(part[start:end] for part in held))


def sample_of(measure: Measure, held: Predictions, tested: float) -> Sample:
    value, influence = measure.influence(held.predictions, held.labels)
    step = measure.step(held.labels) if measure.step and not np.isnan(value) else 0.0
    return Sample(value, tested, influence, held.units, step)


def pooled_sample(measure: Measure, held: Predictions, tested: float) -> Sample:
    if measure.merge == "sums":
        return sample_of(measure, held, tested)
    own = [sample_of(measure, part, tested) for _, part in by_client(held)]
    values, steps, rows = np.array(
        [(sample.value, sample.step, len(sample.units)) for sample in own]
    ).T
    shares = measure.shares(values, rows)
    influence = np.concatenate([share * sample.influence for share, sample in zip(shares, own)])
    return Sample(
        shares @ np.nan_to_num(values), tested, influence, held.units, float(max(shares * steps))
    )


@dataclass(frozen=True, eq=False)
class Evidence:
    results: ResultsFolder
    run: Summary
    personal: bool
    """Whether clients have test rows. Else it is of the shared model, on the common test set."""
    guessed: bool = False
    """Whether it is of the trivial predictor, on this run's rows."""

    @cached_property
    def task(self) -> Task:
        return task_of(self.run)

    @cached_property
    def trivial(self) -> "Evidence":
        return replace(self, guessed=True)

    @cached_property
    def clients(self) -> dict[str, dict[str, Any]]:
        table = self.results.clients(self.run["id"])
        wanted = [
            name for name in table.column_names if name not in ("label_counts", "trivial", "blend")
        ]
        return {row["client"]: row for row in table.select(wanted).to_pylist()}

    @property
    def has_predictions(self) -> bool:
        return "trivial" in self.run

    @property
    def has_trivial(self) -> bool:
        return self.has_predictions or ("sites" in self.run and bool(self._merged["trivial"]))

    @cached_property
    def _merged(self) -> dict[str, Any]:
        """What real sites have said in place of their predictions."""
        return merged.stored(self.results.path(self.run["id"], "clients").parent, self.run)

    def _of_sites(self, value: float | None, tested: float, own: dict[str, Any] | None) -> Sample:
        sample = Sample(np.nan if value is None else value, tested)
        return (
            sample._replace(step=own["step"], sums=merged.sums_of(self._merged, own))
            if own
            else sample
        )

    def held(self, newcomers: bool = False) -> Predictions:
        """It is read each time, since a sweep's predictions may not fit in memory together."""
        table, clients = (
            self.results.predictions(self.run["id"]),
            self.results.clients(self.run["id"]),
        )
        held = predictions.held(
            table, self.task, clients["client"], "test" if self.personal else COMMON
        )
        if self.personal and not newcomers and "newcomer" in clients.column_names:
            held = Predictions(
                *(part[~clients["newcomer"].to_numpy()[held.clients]] for part in held)
            )
        if not self.guessed:
            return held
        guesses = [*clients["trivial"].to_pylist(), self.run["trivial"]]
        parts = [
            self.task.constant(np.array(guesses[client]), own.predictions)
            for client, own in by_client(held)
        ]
        return held._replace(predictions=np.concatenate(parts))

    @cached_property
    def overall(self) -> Sample:
        tested = (
            sum(row["n_test"] for row in self.clients.values()) / self.run["rows"]
            if self.personal
            else 1.0
        )
        if "sites" in self.run and self.guessed:
            guess = self._merged["trivial"] or {"value": None, "name": ""}
            sample = self._of_sites(guess["value"], tested, self._merged["overall"])
            return sample._replace(sums=sample.sums and sample.sums._replace(name=guess["name"]))
        if "sites" in self.run and self.personal:
            return self._of_sites(self.run[self.task.metric], tested, self._merged["overall"])
        if not self.has_predictions:
            return Sample(
                self.run[f"{'' if self.personal else 'global_'}{self.task.metric}"], tested
            )
        return pooled_sample(self.task.measures[self.task.metric], self.held(), tested)

    @cached_property
    def each(self) -> dict[str, Sample]:
        """Of the clients that have a score."""
        metric, rows = self.task.metric, list(self.clients.values())
        tested = [row["n_test"] / size(row, "n") for row in rows]
        if self.has_predictions:
            measure, parts = self.task.measures[metric], by_client(self.held(newcomers=True))
            found = {
                i: sample_of(measure, own, tested[i])
                for i, own in parts
                if len(own.rows) >= measure.fewest
            }
        elif "sites" in self.run:
            able = [
                i
                for i, row in enumerate(rows)
                if row["n_test"] >= self.task.measures[metric].fewest
            ]
            theirs = self._merged["sites"]
            found = {
                i: self._of_sites(rows[i][metric], tested[i], theirs.get(rows[i]["client"]))
                for i in able
            }
        else:
            found = {
                i: Sample(row[metric], tested[i])
                for i, row in enumerate(rows)
                if row[metric] is not None
            }
        return {
            rows[i]["client"]: sample for i, sample in found.items() if not np.isnan(sample.value)
        }


def size(client: dict[str, Any], what: str) -> int:
    """A count over a client's three parts."""
    return sum(client[f"{what}_{part}"] for part in ("train", "validation", "test"))
