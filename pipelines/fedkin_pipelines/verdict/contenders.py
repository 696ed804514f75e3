"""Which runs are one method's with one set of settings, and which meet the same federation."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedkin.tasks import scores
from fedkin_pipelines.config import schema
from fedkin_pipelines.results.folder import ResultsFolder, Summary
from fedkin_pipelines.verdict.evidence import Evidence
from fedkin_pipelines.verdict.intervals import estimate

FEDERATION = ("data.", "partition.", "split.", "metric.")
IGNORED = ("name.", "seed.", "split.fold.", "cluster.", "tracking.", "method.name.")


def settings(run: Summary, federation: bool) -> dict[str, Any]:
    """What the user fixed. Tuned values are left out, since seeds of one contender may choose differently."""
    skipped = (*IGNORED, *(f"{key}." for key in schema.flatten(run["tuned"])))
    flat = {k: v for k, v in schema.flatten(run["config"]).items() if not f"{k}.".startswith(skipped)}
    return {k: v for k, v in flat.items() if f"{k}.".startswith(FEDERATION) == federation}


def text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return "+".join(text(item.get("name")) for item in value)
    return value.rpartition("/")[2] if isinstance(value, str) else json.dumps(value)


def differences(own: dict[str, Any], others: list[dict[str, Any]]) -> list[str]:
    keys = [key for key in own if any(other.get(key) != own[key] for other in others) and own[key] is not None]
    return [f"{key.removesuffix('.name').rpartition('.')[2]}={text(own[key])}" for key in keys]


def likeness(run: Summary, other: Summary) -> int:
    own = settings(run, False)
    return sum(own.get(key) == value for key, value in settings(other, False).items())


@dataclass(eq=False)
class Contender:
    """One method with one set of settings, over its seeds and folds."""

    label: str
    runs: list[Summary]
    score: str
    splits: dict[str, Evidence]
    """Of the runs that have a score, by their partition."""
    standing: str = ""

    @property
    def method(self) -> str:
        return self.runs[0]["method"]

    def values(self, name: str) -> np.ndarray:
        return np.array([run[name] for run in self.runs if run.get(name) is not None], float)

    def mean(self, name: str) -> float | None:
        return scores.mean(self.values(name))

    @cached_property
    def interval(self) -> float | None:
        """Half the width of the score's interval."""
        samples = [split.overall for split in self.splits.values()]
        return scores.defined(estimate(samples).margin()) if samples else None

    @property
    def traffic(self) -> float:
        return (self.mean("bytes_up") or 0) + (self.mean("bytes_down") or 0)


def of(results: ResultsFolder, runs: list[Summary], score: str) -> list[Contender]:
    """In the order of the sweep."""
    groups: dict[str, list[Summary]] = {}
    for run in runs:
        code = None if "model" in run["tuned"] else run.get("code")
        groups.setdefault(json.dumps([run["method"], settings(run, False), code]), []).append(run)
    found = []
    for group in groups.values():
        first = group[0]
        rivals = [settings(other[0], False) for other in groups.values() if other[0]["method"] == first["method"]]
        own = settings(first, False)
        twin = [f"code={first.get('code')}"] * (rivals.count(own) > 1)  # two live objects may have one name
        scored = (run for run in group if run.get(score) is not None)
        splits = {run["partition_digest"]: Evidence(results, run, score == run["metric"]) for run in scored}
        found.append(Contender(" ".join([first["method"], *differences(own, rivals), *twin]), group, score, splits))
    return found
