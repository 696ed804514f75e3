"""Judges whether a run was still getting better on its validation rows when it ended."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedkin.tasks.task import Task

LAST_SHARE = 1 / 3
"""Only this last share of the evaluations is looked at, but at least `FEWEST` of them."""
FEWEST = 4
STEADY = 0.9
"""A curve that merely wanders seldom has such a correlation with the rounds."""
LEAST_GAIN = 0.005
"""The least gain over those evaluations: in points of a score, or as a share of an error."""


def is_still_rising(task: Task, rounds: Sequence[Mapping[str, Any]]) -> bool | None:
    """Return whether the validation score rose steadily up to the last round.

    On few rows a score moves in jumps. So a steady fall of the loss counts too, unless the score
    falls or is perfect.

    Args:
        task: The task, whose headline metric is the score.
        rounds: The figures of each round.

    Returns:
        The answer, or None if there are too few evaluations to say.
    """
    names = ("round", f"validation_{task.metric}", "validation_loss")
    points = [
        [row[name] for name in names]
        for row in rounds
        if all(row.get(name) is not None for name in names)
    ]
    if len(points) < FEWEST:
        return None
    count = max(FEWEST, round(LAST_SHARE * len(points)))
    when, scores, losses = np.array(points[-count:], float).T
    if task.sign > 0 and scores[-1] >= 1:
        return False
    merits = scores if task.sign > 0 else _falls(scores)
    if _rises_steadily(when, merits):
        return True
    return _rises_steadily(when, _falls(losses)) and bool(merits[-1] >= merits[0] - LEAST_GAIN)


def _falls(errors: np.ndarray) -> np.ndarray:
    """Return how far each error lies below the first, as a share of that."""
    return 1 - errors / errors[0] if errors[0] else np.zeros(len(errors))


def _rises_steadily(when: np.ndarray, values: np.ndarray) -> bool:
    return bool(values[-1] - values[0] >= LEAST_GAIN and np.corrcoef(when, values)[0, 1] >= STEADY)
