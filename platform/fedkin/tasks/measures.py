"""From clients' marks to a run's figures. A figure that is undefined is None."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedkin.core.weights import Weights
from fedkin.tasks.task import Tally, Task


class Marks(NamedTuple):
    """One client's predictor on its held-out rows."""

    test: Tally
    validation: Tally
    transfer: Tally
    by_class: np.ndarray
    """Hits and rows of each class in the test rows."""
    cluster: int | None


def defined(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _values(tallies: Sequence[Tally], measure: str) -> np.ndarray:
    return np.array([getattr(tally, measure) for tally in tallies if tally.rows])


def pooled(tallies: Sequence[Tally], measure: str) -> float | None:
    """The mean over all rows."""
    rows = _values(tallies, "rows")
    return defined(np.average(_values(tallies, measure), weights=rows)) if len(rows) else None


def mean(values: np.ndarray) -> float | None:
    return defined(values.mean()) if len(values) else None


def worst_tenth(values: np.ndarray) -> float | None:
    return mean(np.sort(values)[: -(-len(values) // 10)])


@dataclass(frozen=True, eq=False)
class Scores:
    """One evaluation. A method returns it from `evaluate` as `Federation.score` gave it."""

    task: Task
    marks: dict[int, Marks]
    shared: Sequence[Tally] = ()
    shared_model: Weights | None = None

    def figures(self) -> dict[str, float | None]:
        parts = ("test", "validation", "transfer")
        test, validation, transfer = ([getattr(marks, part) for marks in self.marks.values()] for part in parts)
        figures = {"loss": pooled(test, "loss"), "validation_loss": pooled(validation, "loss")}
        for name in dict.fromkeys(["accuracy", self.task.metric]):
            values = _values(test, name)
            figures |= {
                name: pooled(test, name),
                f"mean_{name}": mean(values),
                f"worst_{name}": worst_tenth(values),
                f"global_{name}": pooled(self.shared, name),
                f"validation_{name}": pooled(validation, name),
                f"transfer_{name}": mean(_values(transfer, name)),
            }
        headline = _values(test, self.task.metric)
        fairness = defined(headline.var()) if len(headline) else None
        return figures | {"macro_f1": mean(_values(test, "macro_f1")), "fairness": fairness}

    def by_client(self) -> np.ndarray:
        """Each client's headline score; NaN where it has no test rows."""
        return np.array([getattr(marks.test, self.task.metric) for marks in self.marks.values()])

    def recalls(self) -> np.ndarray:
        hits, rows = sum(marks.by_class for marks in self.marks.values())  # type: ignore[misc]
        return np.where(rows > 0, hits / np.maximum(rows, 1), np.nan)

    def clusters(self) -> dict[int, int]:
        return {client: marks.cluster for client, marks in self.marks.items() if marks.cluster is not None}


def forgetting(curve: Sequence[float]) -> dict[str, float | None]:
    """FedRef's ζ and ζ⁺ of the headline score over the evaluated rounds."""
    if len(curve) < 2:
        return {"zeta": None, "zeta_plus": None}
    gaps = np.array(curve) - curve[-1]
    return {"zeta": float(gaps.sum()), "zeta_plus": float(gaps.clip(min=0).sum())}


def real_forgetting(best_before: np.ndarray, now: np.ndarray) -> float | None:
    """The mean fall from the best earlier score, over clients or classes."""
    falls = (best_before - now).clip(min=0)
    return mean(falls[~np.isnan(falls)])


def share_above(scores: np.ndarray, *others: np.ndarray) -> float | None:
    """Incentivization: the share of scored clients who are strictly above all of their other scores."""
    return mean((scores > np.max(others, axis=0))[~np.isnan(scores)])


def mean_ranks(blocks: np.ndarray) -> tuple[np.ndarray, float | None, float | None]:
    """From scores [blocks, methods]: each method's mean rank (1 is best), Friedman's χ² and its p-value."""
    from scipy import stats

    ranks = stats.rankdata(-blocks, axis=1).mean(0)
    if blocks.shape[1] < 3 or len(blocks) < 2 or not np.ptp(blocks, axis=1).any():
        return ranks, None, None
    test = stats.friedmanchisquare(*blocks.T)
    return ranks, float(test.statistic), float(test.pvalue)
