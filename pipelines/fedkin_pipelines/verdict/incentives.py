"""The share of clients who do better in a run than alone, by any margin."""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from fedkin.tasks.scores import mean
from fedkin_pipelines.results.folder import ResultsFolder, Summary
from fedkin_pipelines.verdict.evidence import task_of
from fedkin_pipelines.verdict.variants import settings


def share_above(scores: np.ndarray, *others: np.ndarray) -> float | None:
    """Incentivization: the share of scored clients who are strictly above all of their other scores."""
    return mean((scores > np.max(others, axis=0))[~np.isnan(scores)])


def column(results: ResultsFolder, run: Summary, name: str) -> np.ndarray:
    """A figure of each client who took part in training; NaN where there is none."""
    table = results.clients(run["id"])
    values = np.array(table[name].to_pylist(), float)
    return (
        values[~np.array(table["newcomer"].to_pylist())]
        if "newcomer" in table.column_names
        else values
    )


def _training(run: Summary) -> dict[str, Any]:
    return {
        key: value for key, value in settings(run, False).items() if not key.startswith("method.")
    }


def likeness(run: Summary, other: Summary) -> int:
    own = _training(run)
    return sum(own.get(key) == value for key, value in _training(other).items())


class Counterparts:
    """For any run, the one of these runs on the same partition and seed whose settings are most like its own."""

    def __init__(self, runs: Iterable[Summary]) -> None:
        self._runs = defaultdict[tuple[str, str], dict[str, Summary]](dict)
        for run in (run for run in runs if run["status"] == "finished"):
            self._runs[run["partition_digest"], run["metric"]].setdefault(
                json.dumps(_training(run)), run
            )

    def of(self, run: Summary) -> Summary | None:
        found = self._runs[run["partition_digest"], run["metric"]]
        return found.get(json.dumps(_training(run))) or max(
            found.values(), key=partial(likeness, run), default=None
        )


def add_incentives(results: ResultsFolder) -> None:
    """Add to each run the share of clients who do better than under `local`, and than under both that and `fedavg`."""

    def merits(run: Summary) -> np.ndarray:
        return task_of(run).sign * column(results, run, run["metric"])

    alone = Counterparts(run for run in results.runs if run["role"] == "alone")
    together = Counterparts(run for run in results.runs if run["method"] == "fedavg")
    for run in results.runs:
        run |= {"above_local": None, "incentivized": None}
        if run["status"] == "finished" and (local := alone.of(run)):
            run["above_local"] = share_above(merits(run), merits(local))
            if shared := together.of(run):
                run["incentivized"] = share_above(merits(run), merits(local), merits(shared))
