"""For each federation: which contender is best, and which differences stand above the noise."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from fedkin.tasks import scores
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.verdict import variants
from fedkin_pipelines.verdict.contenders import Contender
from fedkin_pipelines.verdict.evidence import task_of
from fedkin_pipelines.verdict.intervals import Estimate, estimate

BEST, TIE, CLOSE, UNKNOWN, BETTER, WORSE = (
    "best",
    "tie",
    "within noise",
    "cannot tell",
    "better on test rows",
    "",
)
HIGHEST, LOWEST = "highest", "lowest"
"""Without validation rows nothing is best. The first in the table only has the highest score or the lowest error."""
SMALL = 0.05
"""A gap that may be no larger is within noise: in points, or for an error as a share of it."""


@dataclass(eq=False)
class Comparison:
    results: ResultsFolder
    setting: variants.FederationRuns

    def __post_init__(self) -> None:
        self.title, self.runs = (
            self.setting.title,
            [run for run in self.setting.runs if run["status"] == "finished"],
        )
        self.task = task_of(self.runs[0])
        self.metric, self.sign = self.task.metric, self.task.sign
        self.measure = self.task.measures[self.metric]
        self.personal = any(run.get(self.metric) is not None for run in self.runs)
        """Whether clients have scores of their own. Else only shared models have one."""
        self.score = self.metric if self.personal else f"global_{self.metric}"
        self.listed = [
            c
            for own in self.setting.variants
            if (c := Contender.of(self.results, own, self.score)).runs
        ]
        """In the order of the sweep."""
        self.contenders = sorted(
            self.listed, key=lambda contender: -self.merit(contender, self.score)
        )
        self.scored = [contender for contender in self.contenders if contender.splits]
        most = max((len(contender.splits) for contender in self.scored), default=0)
        self.whole = [contender for contender in self.listed if 0 < len(contender.splits) == most]
        """Those that may be chosen. One that failed on some splits has a score of its luckier ones."""
        self.splits = len({run["partition_digest"] for run in self.runs})
        self.seeds = len({run["seed"] for run in self.runs})
        self.on_validation = bool(self.scored) and all(
            len(c.values(f"validation_{self.metric}")) for c in self.scored
        )
        added = self._baseline_variants() if self.personal else []
        baselines = (Contender.of(self.results, own, self.score) for own in added)
        self.baselines = [contender for contender in baselines if contender.splits]
        """The further ways of working alone that the command added. They are measured against, and never chosen."""
        self.lacks_baseline = any(run["status"] != "finished" for own in added for run in own.runs)
        for contender in (*self.scored, *self.baselines):
            contender.standing = self._standing(contender)

    def _baseline_variants(self) -> list[variants.Variant]:
        splits = {run["partition_digest"] for run in self.runs}
        by_name: dict[str, variants.Variant] = {}
        for run in self.results.baselines:
            if run["partition_digest"] in splits and run["metric"] == self.metric:
                by_name.setdefault(
                    run["baseline"], variants.Variant([], {}, run["baseline"])
                ).runs.append(run)
        return list(by_name.values())

    def merit(self, contender: Contender, name: str) -> float:
        """A figure of the metric, such that higher is better."""
        return -np.inf if (value := contender.mean(name)) is None else self.sign * value

    def by_validation(self, contender: Contender) -> tuple[float, float]:
        return self.merit(contender, f"validation_{self.metric}"), -(
            contender.mean("validation_loss") or 0
        )

    @cached_property
    def leader(self) -> Contender:
        """Chosen on validation rows where there are any. Otherwise it is merely the first in the table."""
        return max(
            self.whole,
            key=self.by_validation if self.on_validation else lambda c: self.merit(c, self.score),
        )

    @property
    def comparisons(self) -> int:
        """Among the contenders and the trivial predictor.

        Only one split's validation rows choose without the test rows: those of one seed are another's test rows.
        """
        count = len(self.scored)
        return count if self.on_validation and self.splits == 1 else count * (count + 1) // 2

    def gap(self, other: Contender, first: Contender | None = None) -> Estimate:
        """The leader's score, or that of `first`, less another's, on the splits that both have."""
        own = (first or self.leader).splits
        gaps = [
            own[key].overall.minus(split.overall)
            for key, split in other.splits.items()
            if key in own
        ]
        return estimate(gaps) if gaps else Estimate(np.nan)

    def _standing(self, other: Contender) -> str:
        if other is not self.leader:
            return self._behind(self.leader, other, self.comparisons)
        if self.on_validation:
            return BEST
        return HIGHEST if self.sign > 0 else LOWEST

    def _behind(self, first: Contender, other: Contender, comparisons: int) -> str:
        """Return how one contender stands to the first, by an interval that is widened for so many comparisons."""
        gap = self.gap(other, first)
        if abs(gap.mean) < 1e-12:
            return TIE
        if np.isfinite(gap.mean) and (side := self.sign * gap.side(comparisons)):
            return WORSE if side > 0 else BETTER
        scale = 1 if self.sign > 0 else first.mean(self.score) or 0
        return CLOSE if abs(gap.mean) + gap.margin() <= SMALL * scale else UNKNOWN

    @cached_property
    def top(self) -> Contender:
        """The first on the test rows. That describes them, and chooses nothing."""
        return max(self.whole, key=lambda contender: self.merit(contender, self.score))

    def equals_top(self, other: Contender) -> bool:
        same = abs(self.merit(other, self.score) - self.merit(self.top, self.score)) < 1e-12
        return same and len(other.splits) == len(self.top.splits)

    def standing_to_top(self, other: Contender) -> str:
        count = len(self.scored)
        return self._behind(self.top, other, count * (count + 1) // 2)

    def standing(self, *standings: str) -> list[Contender]:
        return [contender for contender in self.scored if contender.standing in standings]

    @property
    def beyond_noise(self) -> bool:
        return 0 < len(self.standing(WORSE)) == len(self.scored) - 1

    @cached_property
    def trivial(self) -> float | None:
        """The score of guessing from each client's training labels alone."""
        splits = self.leader.splits.values() if self.scored else ()
        return scores.mean(
            np.array([split.trivial.overall.value for split in splits if split.has_trivial])
        )

    def beats_trivial(self, contender: Contender) -> bool:
        if self.trivial is None:
            return False
        own = self.leader.splits
        gaps = [
            x.overall.minus(own.get(key, x).trivial.overall) for key, x in contender.splits.items()
        ]
        return self.sign * estimate(gaps).side(self.comparisons) > 0

    @cached_property
    def above_trivial(self) -> list[Contender]:
        return list(filter(self.beats_trivial, self.scored))


def federations(results: ResultsFolder, by: Collection[str] = ()) -> list[Comparison]:
    """Those in which some run has finished."""
    settings = variants.grouped(results.runs, by)
    return [
        Comparison(results, own)
        for own in settings
        if any(run["status"] == "finished" for run in own.runs)
    ]


def ranks(every: list[Comparison]) -> dict[str, Any] | None:
    """Mean ranks of the contenders that all federations have, with Friedman's test."""
    blocks = [
        {c.label: federation.merit(c, federation.score) for c in federation.scored}
        for federation in every
    ]
    labels = [
        label for label in (blocks[0] if blocks else ()) if all(label in block for block in blocks)
    ]
    if len(blocks) < 2 or len(labels) < 2:
        return None
    mean, statistic, p = mean_ranks(
        np.array([[block[label] for label in labels] for block in blocks])
    )
    return {
        "ranks": sorted(zip(labels, mean.tolist()), key=lambda pair: pair[1]),
        "statistic": statistic,
        "p": p,
    }


def mean_ranks(blocks: np.ndarray) -> tuple[np.ndarray, float | None, float | None]:
    """From scores [blocks, methods]: each method's mean rank (1 is best), Friedman's χ² and its p-value."""
    ranks = scipy.stats.rankdata(-blocks, axis=1).mean(0)
    if blocks.shape[1] < 3 or len(blocks) < 2 or not np.ptp(blocks, axis=1).any():
        return ranks, None, None
    test = scipy.stats.friedmanchisquare(*blocks.T)
    return ranks, float(test.statistic), float(test.pvalue)
