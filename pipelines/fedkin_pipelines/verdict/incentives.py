"""The share of clients who do better in a run than alone, by any margin."""

import numpy as np

from fedkin.tasks.scores import mean
from fedkin_pipelines.results.folder import ResultsFolder, Summary
from fedkin_pipelines.verdict.contenders import likeness
from fedkin_pipelines.verdict.evidence import task_of


def share_above(scores: np.ndarray, *others: np.ndarray) -> float | None:
    """Incentivization: the share of scored clients who are strictly above all of their other scores."""
    return mean((scores > np.max(others, axis=0))[~np.isnan(scores)])


def column(results: ResultsFolder, run: Summary, name: str) -> np.ndarray:
    """A figure of each client who took part in training; NaN where there is none."""
    table = results.clients(run["id"])
    values = np.array(table[name].to_pylist(), float)
    return values[~np.array(table["newcomer"].to_pylist())] if "newcomer" in table.column_names else values


def baseline(results: ResultsFolder, run: Summary, method: str) -> Summary | None:
    """That method's run on the same partition and seed, with the settings most like this run's."""
    wanted = (method, run["partition_digest"], run["metric"], "finished")
    found = [r for r in results.runs if (r["method"], r["partition_digest"], r["metric"], r["status"]) == wanted]
    return max(found, key=lambda other: likeness(run, other), default=None)


def add_incentives(results: ResultsFolder) -> None:
    """Add to each run the share of clients who do better than under `local`, and than under both that and `fedavg`."""

    def merits(run: Summary) -> np.ndarray:
        return task_of(run).sign * column(results, run, run["metric"])

    for run in results.runs:
        run |= {"above_local": None, "incentivized": None}
        if run["status"] == "finished" and (local := baseline(results, run, "local")):
            run["above_local"] = share_above(merits(run), merits(local))
            if shared := baseline(results, run, "fedavg"):
                run["incentivized"] = share_above(merits(run), merits(local), merits(shared))
