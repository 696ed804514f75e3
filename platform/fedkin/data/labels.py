"""What labels mean, wherever they come from: classes or a measurement, and which class is the outcome."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import FLAGS, NUMBER, fold, place_of
from fedkin.data import sentinels
from fedkin.tasks.task import Task

FEW_CLASSES, FEW_ROWS = 20, 5
CHOICE = "Set data.task to regression, or to classification if its values are codes."
LARGEST = 1e30


def doubts(what: str, codes: np.ndarray, names: Sequence[str]) -> list[str]:
    """Refuses classes that look like a measurement, and gives a notice where that is less sure."""
    if len(names) <= FEW_CLASSES or codes.ndim > 1 or not all(map(NUMBER.fullmatch, names)):
        return []
    values, counts = np.array(names, float), np.bincount(codes)
    counted = values[0] in (0, 1) and (np.diff(values) == 1).all()
    if counted and counts.max() <= 10 * counts.min():
        return []
    if (values != values.round()).any() or (not counted and (counts < FEW_ROWS).mean() >= 0.1):
        raise InputError(
            f"{what} looks like a measurement: it has {len(names):,} different numbers. {CHOICE}"
        )
    return [f"{what} is taken as {len(names):,} classes, and may be a measurement. {CHOICE}"]


def refuse_sentinel(column: str, code: str | None) -> None:
    """Stops at a code for missing in an outcome, which would be learned and scored as a real value."""
    if code is not None:
        raise InputError(
            f"The outcome {column!r} has {code}, which looks like a code for a missing value. Leave those rows out, in"
            f" a table with data.recode: {{{column}: {{{code}: null}}}}. If it is meant, name {column!r} in data.trust."
        )


def sentinel_class(names: Sequence[str]) -> str | None:
    """The class that looks like a code for missing, if classes are numbers."""
    return (
        sentinels.among_classes(np.array(names, float))
        if all(map(NUMBER.fullmatch, names))
        else None
    )


def positive(given: Any, codes: np.ndarray, names: Sequence[str]) -> int:
    """The class that is the outcome."""
    if given is None:
        truths = [FLAGS.get(fold(name)) for name in names]
        if set(truths) == {0, 1}:
            return truths.index(1)
        return 1 if all(map(NUMBER.fullmatch, names)) else int(np.bincount(codes).argmin())
    if (place := place_of(given, names)) is None:
        raise unknown("label in data.positive", given, names)
    return place


def measured(task: type[Task], y: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """An array as the labels of a task without classes, and the names of a model's outputs."""
    shapes = {
        "regression": "[rows]",
        "multilabel": "[rows, outcomes]",
        "survival": "[rows, 2]: the time and the event",
    }
    y = y[:, None] if task.has_flags and y.ndim == 1 else y
    fits = y.ndim == (1 if task.has_measurement else 2) and (not task.has_times or y.shape[1] == 2)
    if y.dtype.kind not in "biuf" or not fits:
        raise InputError(
            f"The labels of {task.name} are numbers {shapes[task.name]}, not {y.dtype} of shape {y.shape}."
        )
    y = y.astype(float)
    if task.has_flags:
        no = 0 if (y == 0).any() else -1
        _require((np.isin(y, (no, 1)) | np.isnan(y)).all(1), "must be 1, 0, or NaN for unknown")
        return np.where(np.isnan(y), -1, y > 0).astype(np.int8), list(map(str, range(y.shape[1])))
    _require((np.abs(y) < LARGEST).reshape(len(y), -1).all(1), "must be finite")
    if task.has_times:
        _require(
            (y[:, 0] >= 0) & np.isin(y[:, 1], (0, 1)),
            "must be a time from 0, and then 1 for an event or 0",
        )
    return y, list(task.fixed_labels) or ["y"]


def _require(fine: Any, words: str) -> None:
    if not fine.all():
        raise InputError(f"The label of row {fine.argmin()} {words}.")
