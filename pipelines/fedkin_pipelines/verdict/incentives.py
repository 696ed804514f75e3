"""Finds the share of clients who do better in a run than alone, by any margin."""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import numpy as np

from fedkin.tasks.scores import mean
from fedkin_pipelines.results.folder import ResultsFolder, Summary
from fedkin_pipelines.verdict.evidence import task_of
from fedkin_pipelines.verdict.run_settings import Settings, training_settings

REFERENCE_METHOD = "fedavg"
"""The usual federated method. Incentivization is defined against it."""


def add_incentives(results: ResultsFolder) -> None:
    """Add two shares of clients to each run's summary, in place.

    `above_local` is the share who do better than under `local`, and `incentivized` the share who do
    better than under both that and `fedavg`. Each is None if there is no run to compare with.
    """

    def merits(run: Summary) -> np.ndarray:
        return task_of(run).sign * client_values(results, run, run["metric"])

    local_runs = Counterparts(run for run in results.runs if run["role"] == "alone")
    reference_runs = Counterparts(run for run in results.runs if run["method"] == REFERENCE_METHOD)
    for run in results.runs:
        run["above_local"] = None
        run["incentivized"] = None
        local = local_runs.of(run) if run["status"] == "finished" else None
        if not local:
            continue
        run["above_local"] = share_above(merits(run), merits(local))
        reference = reference_runs.of(run)
        if reference:
            run["incentivized"] = share_above(merits(run), merits(local), merits(reference))


def share_above(scores: np.ndarray, *others: np.ndarray) -> float | None:
    """Return the share of scored clients whose score is strictly above all of their other scores.

    Args:
        scores: Each client's score, [clients], which is NaN if it has none. Higher is better.
        others: The same clients' scores in other runs.
    """
    is_above = scores > np.max(others, axis=0)
    return mean(is_above[~np.isnan(scores)])


def client_values(results: ResultsFolder, run: Summary, name: str) -> np.ndarray:
    """Return a column of a run's table of clients, without newcomers, and with NaN for gaps."""
    table = results.clients(run["id"])
    values = np.array(table[name].to_pylist(), float)
    if "newcomer" not in table.column_names:
        return values
    return values[~np.array(table["newcomer"].to_pylist())]


def likeness(run: Summary, other: Summary) -> int:
    """Count the settings of model and training in which two runs agree."""
    settings = _settings_beside_method(run)
    other_settings = _settings_beside_method(other)
    return sum(settings.get(key) == value for key, value in other_settings.items())


def _settings_beside_method(run: Summary) -> Settings:
    settings = training_settings(run)
    return {key: value for key, value in settings.items() if not key.startswith("method.")}


class Counterparts:
    """Some runs, among which the fairest one to compare another run with can be looked up."""

    def __init__(self, runs: Iterable[Summary]) -> None:
        self._runs = defaultdict[tuple[str, str], dict[str, Summary]](dict)
        """The finished runs by their split and metric, and then by their settings."""
        for run in runs:
            if run["status"] == "finished":
                on_split = self._runs[run["partition_digest"], run["metric"]]
                on_split.setdefault(json.dumps(_settings_beside_method(run)), run)

    def of(self, run: Summary) -> Summary | None:
        """Return the run on the same split whose settings are most like this one's, if any."""
        on_split = self._runs[run["partition_digest"], run["metric"]]
        exact_match = on_split.get(json.dumps(_settings_beside_method(run)))
        return exact_match or max(on_split.values(), key=partial(likeness, run), default=None)
