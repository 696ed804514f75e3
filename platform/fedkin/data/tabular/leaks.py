"""Inputs that give the outcome away. Each column is tried alone against the outcome, on a sample of the rows.

A column that is the outcome in another form is refused. One that only predicts it all but perfectly may be a true
cause, and gets a notice.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedkin.core.seeding import rng
from fedkin.data.settings import ENOUGH, Data
from fedkin.data.tabular.columns import Column
from fedkin.data.tabular.survey import Unfit
from fedkin.tasks.task import Task

MOST_CELLS = 5_000_000
SAMPLED_ROWS = (1000, 20_000)
"""The fewest and the most rows that are tried. Between those, a wide table has fewer."""
FEWEST_ROWS = 30
FEW_LEVELS = 20
ERRORS_LEFT = 0.03
"""A column gives the classes away if it leaves only this share of the errors of always guessing the commonest."""
EVIDENCE = 14.0
"""Chance explains a finding at most once in e to this power, for each column that is tried."""
SAME_ORDER = 0.998
"""The correlation of ranks at which a column gives a measurement away."""
SAME_QUANTITY = 0.9995
"""The correlation at which it is that measurement in other units, or its logarithm, given that it keeps its order."""


class Leak(NamedTuple):
    column: str
    how: str
    is_copy: bool = False


def told(leaks: Sequence[Leak], settings: Data) -> list[str]:
    """Refuses the copies of the outcome, and gives a notice that names the other leaks."""
    leaks = [leak for leak in leaks if not settings.trusts(leak.column)]
    copies = [leak for leak in leaks if leak.is_copy]
    if not leaks:
        return []
    first, *others = copies or leaks
    message = f"Column {first.column!r} gives the outcome away: {first.how}."
    if others:
        message += f" So do(es) {', '.join(repr(leak.column) for leak in others[:20])}."
    message += (
        " Name such a column in data.drop, or in data.trust if it is known before the outcome is."
    )
    if copies:
        raise Unfit(message)
    return [message]


def find_leaks(
    columns: Sequence[Column], task: type[Task], labels: np.ndarray, groups: np.ndarray | None
) -> list[Leak]:
    """At most one for each column. A table's only input is no copy, since it is plainly meant to be learned from."""
    rows = np.arange(len(labels)) if groups is None else np.unique(groups, return_index=True)[1]
    if len(rows) < FEWEST_ROWS or task.predicts_tokens:
        return []
    tries = len(columns) * (labels.shape[1] if labels.ndim > 1 else 1)
    count = min(len(rows), int(np.clip(MOST_CELLS // max(tries, 1), *SAMPLED_ROWS)))
    rows = rng("leaks").choice(
        rows, count, replace=False
    )  # Shuffled, so that ties fall in no telling order.
    evidence = EVIDENCE + np.log(max(tries, 1))
    labels = labels[rows]
    leaks = []
    for column in columns:
        if column.field.kind == "text":
            continue
        findings = list(_findings(_Sample(column[rows], evidence), task, labels))
        if findings:
            how, is_copy = max(findings, key=lambda finding: finding[1])
            leaks.append(Leak(column.name, how, is_copy and len(columns) > 1))
    return leaks


@dataclass(frozen=True)
class _Sample:
    """The sampled rows of one column."""

    column: Column
    evidence: float

    @cached_property
    def known(self) -> np.ndarray:
        return self.column.known

    @cached_property
    def values(self) -> np.ndarray:
        return self.column.values[self.known]

    @cached_property
    def levels(self) -> np.ndarray:
        """The place of each known value among the sorted distinct ones."""
        return np.unique(self.values, return_inverse=True)[1]

    @property
    def has_few_levels(self) -> bool:
        count = self.levels.max() + 1
        return count <= len(self.levels) / (2 if self.column.field.numeric else 10) and (
            count <= FEW_LEVELS or not self.column.field.numeric
        )


Findings = Iterator[tuple[str, bool]]
"""Each way in which a column gives the outcome away, and whether that makes it a copy."""


def _findings(sample: _Sample, task: type[Task], labels: np.ndarray) -> Findings:
    if task.has_classes:
        yield from _of_classes(sample, labels, "the label")
    elif task.has_measurement:
        yield from _of_measurement(sample, labels, "the label")
    elif task.has_times:
        yield from _of_classes(sample, labels[:, 1].astype(np.int64), "the event")
        yield from _of_measurement(sample, labels[:, 0], "the time")
        yield from _of_other_endpoint(sample, labels[:, 0])
    else:
        for flags in labels.T:
            is_known = flags >= 0
            labelled = (
                sample if is_known.all() else _Sample(sample.column[is_known], sample.evidence)
            )
            yield from _of_classes(labelled, flags[is_known].astype(np.int64), "one of the labels")


def _of_classes(sample: _Sample, classes: np.ndarray, outcome: str) -> Findings:
    if not sample.known.all():
        if _tells(
            _errors_by_level(sample.known.astype(np.int64), classes), classes, sample.evidence
        ):
            yield f"whether it is empty tells {outcome}", True
        elif _marks_a_class(sample.known, classes, sample.evidence):
            yield f"it is filled for only one value of {outcome}", False
    classes = classes[sample.known]
    if len(classes) < FEWEST_ROWS:
        return
    errors = _errors_by_level(sample.levels, classes)
    is_one_to_one = not errors and sample.levels.max() + 1 == np.count_nonzero(np.bincount(classes))
    if (
        is_one_to_one
        and sample.levels.max() < len(classes) / 2
        and _tells(errors, classes, sample.evidence)
    ):
        yield f"it is a copy of {outcome}, perhaps in other words", True
    elif sample.has_few_levels and _tells(errors, classes, sample.evidence):
        yield f"its value all but settles {outcome}", False
    elif sample.column.field.numeric and _tells(
        _errors_by_range(sample.values, classes), classes, sample.evidence
    ):
        yield f"its size all but settles {outcome}", False


def _of_measurement(sample: _Sample, measured: np.ndarray, outcome: str) -> Findings:
    measured = measured[sample.known]
    if len(measured) < FEWEST_ROWS or not sample.levels.any() or not np.ptp(measured):
        return
    if sample.column.field.numeric and sample.levels.max() >= ENOUGH:
        places = np.unique(measured, return_inverse=True)[1]
        if abs(order := _correlation(_ranks(sample.levels), _ranks(places))) >= SAME_ORDER:
            if _is_same_quantity(sample.values, measured, np.sign(order)):
                yield f"it is {outcome}, perhaps in other units", True
            yield f"it puts the rows in the order of {outcome}", False
    if sample.has_few_levels and _tells(
        _errors_by_range(measured, sample.levels), sample.levels, sample.evidence
    ):
        yield f"its values are bands of {outcome}", False


def _of_other_endpoint(sample: _Sample, times: np.ndarray) -> Findings:
    """The time to another event is the same for all who had neither, and so tells the end of their follow-up."""
    equal = sample.values[sample.values == times[sample.known]]
    if (
        sample.column.field.numeric
        and len(equal) >= len(times) / 2
        and len(np.unique(equal)) >= FEW_LEVELS
    ):
        yield "it equals the time in most rows", False


def _tells(errors: int, classes: np.ndarray, evidence: float) -> bool:
    """Whether so few errors are both next to none, and beyond chance."""
    counts = np.bincount(classes)
    counts = counts[counts > 0]
    errors_of_guessing = len(classes) - counts.max(initial=0)
    entropy = -(counts * np.log(counts / len(classes))).sum()
    return (
        errors_of_guessing >= ENOUGH
        and errors <= ERRORS_LEFT * errors_of_guessing
        and entropy >= evidence
    )


def _errors_by_level(levels: np.ndarray, classes: np.ndarray) -> int:
    """The errors of giving each level its commonest class."""
    width = classes.max() + 1
    pairs, counts = np.unique(levels * width + classes, return_counts=True)
    starts = np.flatnonzero(np.diff(pairs // width, prepend=-1))
    return len(classes) - int(np.maximum.reduceat(counts, starts).sum())


def _errors_by_range(values: np.ndarray, classes: np.ndarray) -> int:
    """The errors of giving each class one range of the values."""
    ordered = classes[values.argsort(kind="stable")]
    counts = np.bincount(ordered)
    by_place = (np.bincount(ordered, np.arange(len(ordered))) / np.maximum(counts, 1)).argsort()
    return int(np.count_nonzero(np.repeat(by_place, counts[by_place]) != ordered))


def _marks_a_class(filled: np.ndarray, classes: np.ndarray, evidence: float) -> bool:
    """Whether the filled rows all have one class and are most of its rows, as a cause of death is for the dead."""
    if not filled.any():
        return False
    counts = np.bincount(classes[filled])
    marked = counts.max()
    size = int(np.count_nonzero(classes == counts.argmax()))
    is_beyond_chance = -marked * np.log(size / len(classes)) >= evidence
    is_pure = marked >= 0.99 * counts.sum() and size <= 0.9 * len(classes)
    return bool(is_pure and marked >= size / 2 and is_beyond_chance)


def _ranks(levels: np.ndarray) -> np.ndarray:
    counts = np.bincount(levels)
    return (counts.cumsum() - counts / 2)[levels]


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1])


def _is_same_quantity(values: np.ndarray, measured: np.ndarray, direction: float) -> bool:
    """Rounding may tie rows, but never swaps them. Two measurements of one thing do."""
    ordered = measured[np.lexsort((measured, direction * values))]
    if np.mean(np.diff(ordered) < 0) > 0.01:
        return False
    pairs = [(values, measured)]
    pairs += [
        (np.log(first), second)
        for first, second in ((values, measured), (measured, values))
        if first.min() > 0
    ]
    return any(abs(_correlation(*pair)) >= SAME_QUANTITY for pair in pairs)
