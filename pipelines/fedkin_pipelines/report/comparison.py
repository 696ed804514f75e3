"""Groups runs into federations and contenders, and says which differences stand above the noise."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import stats

from fedkin.tasks import measures
from fedkin_pipelines.config import schema
from fedkin_pipelines.results.folder import ResultsFolder, Summary

FEDERATION = ("data.", "partition.", "split.")
IGNORED = ("name", "seed", "cluster.", "tracking.", "method.name")
LEVEL = 0.95


def _settings(run: Summary, federation: bool) -> dict[str, Any]:
    """What the user fixed. Tuned values are left out, since seeds of one contender may choose differently."""
    tuned = tuple(f"{key}." for key in schema.flatten(run["tuned"]))
    flat = {k: v for k, v in schema.flatten(run["config"]).items() if not f"{k}.".startswith(tuned)}
    return {k: v for k, v in flat.items() if k.startswith(FEDERATION) == federation and not k.startswith(IGNORED)}


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return "+".join(_text(item.get("name")) for item in value)
    return value.rpartition("/")[2] if isinstance(value, str) else json.dumps(value)


def _differences(own: dict[str, Any], others: list[dict[str, Any]]) -> list[str]:
    keys = [key for key in own if any(other.get(key) != own[key] for other in others) and own[key] is not None]
    return [f"{key.removesuffix('.name').rpartition('.')[2]}={_text(own[key])}" for key in keys]


def column(results: ResultsFolder, run: Summary, name: str) -> np.ndarray:
    """A figure of each client who took part in training; NaN where there is none."""
    table = results.clients(run["id"])
    values = np.array(table[name].to_pylist(), float)
    return values[~np.array(table["newcomer"].to_pylist())] if "newcomer" in table.column_names else values


def baseline(results: ResultsFolder, run: Summary, method: str) -> Summary | None:
    """That method's run on the same partition and seed, with the settings most like this run's."""
    own = _settings(run, False)
    found = [r for r in results.runs if (r["method"], r["partition_digest"]) == (method, run["partition_digest"])]
    found = [other for other in found if other["status"] == "finished"]
    return max(found, key=lambda other: sum(own.get(k) == v for k, v in _settings(other, False).items()), default=None)


def add_incentives(results: ResultsFolder) -> None:
    """Add to each run the share of clients above their `local` score, and above both that and `fedavg`'s."""
    for run in results.runs:
        run |= {"above_local": None, "incentivized": None}
        if run["status"] == "finished" and (local := baseline(results, run, "local")):
            own, alone = (column(results, x, run["metric"]) for x in (run, local))
            run["above_local"] = measures.share_above(own, alone)
            if shared := baseline(results, run, "fedavg"):
                run["incentivized"] = measures.share_above(own, alone, column(results, shared, run["metric"]))


@dataclass(eq=False)
class Contender:
    """One method with one set of settings, over its seeds."""

    label: str
    runs: list[Summary]
    score: str
    standing: str = ""

    def values(self, name: str) -> np.ndarray:
        return np.array([run[name] for run in self.runs if run.get(name) is not None], float)

    def mean(self, name: str) -> float | None:
        return measures.mean(self.values(name))

    @property
    def interval(self) -> float | None:
        """Half the width of Student's interval for the mean over seeds."""
        values = self.values(self.score)
        return float(stats.t.ppf((1 + LEVEL) / 2, len(values) - 1) * stats.sem(values)) if len(values) > 1 else None

    @property
    def traffic(self) -> float:
        return (self.mean("bytes_up") or 0) + (self.mean("bytes_down") or 0)


@dataclass(eq=False)
class Contest:
    results: ResultsFolder
    title: str
    runs: list[Summary]
    contenders: list[Contender] = field(init=False)

    def __post_init__(self) -> None:
        self.metric = self.runs[0]["metric"]
        # Without clients' own test rows, only shared models have a score.
        personal = any(run.get(self.metric) is not None for run in self.runs)
        self.score = self.metric if personal else f"global_{self.metric}"
        groups: dict[str, list[Summary]] = {}
        for run in self.runs:
            code = None if "model" in run["tuned"] else run.get("code")
            groups.setdefault(json.dumps([run["method"], _settings(run, False), code]), []).append(run)
        self.contenders = []
        for runs in groups.values():
            rivals = [
                _settings(other[0], False) for other in groups.values() if other[0]["method"] == runs[0]["method"]
            ]
            own = _settings(runs[0], False)
            twin = [f"code={runs[0].get('code')}"] * (rivals.count(own) > 1)  # two live objects may have one name
            label = " ".join([runs[0]["method"], *_differences(own, rivals), *twin])
            self.contenders.append(Contender(label, runs, self.score))
        self.contenders.sort(key=lambda contender: -(contender.mean(self.score) or 0))
        for contender in self.scored:
            close = contender is not self.leader and self._within_noise(contender)
            contender.standing = "best" if contender is self.leader else "within noise" if close else ""

    @property
    def scored(self) -> list[Contender]:
        return [contender for contender in self.contenders if contender.mean(self.score) is not None]

    @cached_property
    def on_validation(self) -> bool:
        return bool(self.scored) and all(c.mean(f"validation_{self.metric}") is not None for c in self.scored)

    @cached_property
    def leader(self) -> Contender:
        """Chosen on validation rows where there are any. Otherwise it is merely the first in the table."""
        name = f"validation_{self.metric}" if self.on_validation else self.score
        return max(self.scored, key=lambda contender: contender.mean(name) or 0)

    def _within_noise(self, other: Contender) -> bool:
        """A paired t-test over seeds; with one seed, the sampling error of the test rows."""
        a, b = (
            {run["seed"]: run[self.score] for run in c.runs if run.get(self.score) is not None}
            for c in (self.leader, other)
        )
        gaps = np.array([a[seed] - b[seed] for seed in a.keys() & b.keys()])
        if len(gaps) > 1:
            return bool(gaps.mean() <= stats.t.ppf((1 + LEVEL) / 2, len(gaps) - 1) * stats.sem(gaps))
        p, q = float(self.leader.values(self.score).mean()), float(other.values(self.score).mean())
        rows = column(self.results, self.leader.runs[0], "n_test").sum() or self.leader.runs[0]["common_test_rows"]
        return bool(p - q <= stats.norm.ppf((1 + LEVEL) / 2) * np.sqrt((p * (1 - p) + q * (1 - q)) / rows))


def federations(results: ResultsFolder) -> list[Contest]:
    groups: dict[str, list[Summary]] = {}
    for run in results.runs:
        if run["status"] == "finished":
            groups.setdefault(json.dumps([run["data_digest"], _settings(run, True)]), []).append(run)
    every = [_settings(runs[0], True) for runs in groups.values()]
    found = []
    for own, runs in zip(every, groups.values()):
        kind = own["partition.kind"] + (
            f" {own['partition.alpha']:g}" if own["partition.kind"] in ("dirichlet", "quantity") else ""
        )
        shown = ("source=", "kind=", "alpha=", "clients=")
        more = [text for text in _differences(own, every) if not text.startswith(shown)]
        title = ", ".join([_text(own["data.source"]), kind, f"{runs[0]['clients']:,} clients", *more])
        found.append(Contest(results, title, runs))
    return found


def ranks(every: list[Contest]) -> dict[str, Any] | None:
    """Mean ranks of the contenders that all federations have, with Friedman's test."""
    scores = [{c.label: c.mean(federation.score) for c in federation.scored} for federation in every]
    labels = [label for label in (scores[0] if scores else ()) if all(label in block for block in scores)]
    if len(scores) < 2 or len(labels) < 2:
        return None
    mean, statistic, p = measures.mean_ranks(np.array([[block[label] for label in labels] for block in scores]))
    return {"ranks": sorted(zip(labels, mean.tolist()), key=lambda pair: pair[1]), "statistic": statistic, "p": p}
