"""A variant's scores in one federation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedkin.core.roles import Role
from fedkin.tasks import scores
from fedkin_pipelines.results.folder import ResultsFolder, Summary
from fedkin_pipelines.verdict.evidence import Evidence
from fedkin_pipelines.verdict.intervals import estimate
from fedkin_pipelines.verdict.variants import Variant


@dataclass(eq=False)
class Contender:
    """One method with one set of settings, over its seeds and folds."""

    label: str
    runs: list[Summary]
    """Those that finished."""
    score: str
    splits: dict[str, Evidence]
    """Of the runs that have a score, by their partition."""
    standing: str = ""

    @classmethod
    def of(cls, results: ResultsFolder, variant: Variant, score: str) -> "Contender":
        runs = [run for run in variant.runs if run["status"] == "finished"]
        scored = (run for run in runs if run.get(score) is not None)
        splits = {
            run["partition_digest"]: Evidence.of(results, run, score == run["metric"])
            for run in scored
        }
        return cls(variant.name, runs, score, splits)

    @property
    def method(self) -> str:
        return self.runs[0]["method"]

    @property
    def role(self) -> Role:
        return self.runs[0]["role"]

    @property
    def is_blend(self) -> bool:
        return "blends" in self.runs[0]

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

    def described(self) -> dict[str, Any]:
        """As in verdict.json."""
        return {
            "method": self.label,
            "role": self.role,
            "score": self.mean(self.score),
            "interval": self.interval,
            "splits": len(self.splits),
            "standing": self.standing or "worse",
        }
