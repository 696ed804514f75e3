"""What is learned. A task owns the label's type, the loss, the link from outputs to predictions, and the measures."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedkin.tasks.classification import Classification
from fedkin.tasks.multilabel import MultiLabel
from fedkin.tasks.next_token import NextToken
from fedkin.tasks.regression import Regression
from fedkin.tasks.segmentation import Segmentation
from fedkin.tasks.survival import Survival
from fedkin.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    kind.name: kind
    for kind in (Classification, Segmentation, Regression, MultiLabel, Survival, NextToken)
}


def stored(
    labels: Sequence[str], described: Mapping[str, Any] | None, metric: str | None = None
) -> Task:
    """From `Task.described`. Files of format 1 have none, and their metric tells masks from classes."""
    fields = dict(described or {"name": "segmentation" if metric == "dice" else "classification"})
    return TASKS[fields.pop("name")](tuple(labels), metric, **fields)
