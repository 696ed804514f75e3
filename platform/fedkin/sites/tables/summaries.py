"""What a site says of its table's training rows. Small counts leave only inside masked sums.

A column is named by its place in `Agreement.fields`.
"""

from collections.abc import Collection, Sequence
from fractions import Fraction

import numpy as np

from fedkin.data.settings import ENOUGH
from fedkin.data.tabular.columns import Column
from fedkin.data.tabular.preprocessing import People
from fedkin.sites.protocol import placeholder_data
from fedkin.sites.protocol.agreement import Agreement, LocalRows, Outline


def outline(rows: LocalRows, agreement: Agreement) -> Outline:
    """Describe a site's rows under one split, with no count below `ENOUGH`."""
    train = rows.parts["train"]
    events = placeholder_data.task_of(agreement).events(rows.labels)
    if events is not None and min(events, len(rows.labels) - events) < ENOUGH:
        events = None
    return Outline(
        sizes=(len(train), len(rows.parts["validation"]), len(rows.parts["test"])),
        events=events,
        categories=[_common_categories(rows, column) for column in rows.columns],
        gaps=[not column.known[train].all() for column in rows.columns],
        enough=[_people_with_value(rows, column) >= ENOUGH for column in rows.columns],
    )


def small_counts(rows: LocalRows, places: Sequence[int]) -> list[int]:
    """Return for each column how many people have a value, or 0 if that is `ENOUGH` or more."""
    counts = [_people_with_value(rows, rows.columns[place]) for place in places]
    return [count if count < ENOUGH else 0 for count in counts]


def moments(
    rows: LocalRows, agreement: Agreement, places: Sequence[int], everyone: Collection[int]
) -> list[Fraction]:
    """Return the count, the sum and the sum of squares of some columns, and of a measured label.

    Args:
        rows: The site's rows.
        agreement: It says whether the label is a measurement.
        places: The columns.
        everyone: The columns in which other sites have enough values to hide a few of this one's.
            Of any other column, a site with few values gives none.
    """
    train = rows.parts["train"]
    sums = []
    for place in places:
        column = rows.columns[place]
        may_give = place in everyone or _people_with_value(rows, column) >= ENOUGH
        cells = column[train if may_give else train[:0]]
        sums += _moments_of(cells.values[cells.known])
    if agreement.task.has_measurement:
        sums += _moments_of(rows.labels[train])
    return sums


def label_counts(rows: LocalRows, agreement: Agreement) -> list[int]:
    """Count the training rows' labels, in the order of `Agreement.balance`."""
    labels = rows.labels[rows.parts["train"]]
    if agreement.task.has_flags:
        return [*(labels == 0).sum(0).tolist(), *(labels == 1).sum(0).tolist()]
    return np.bincount(labels, minlength=len(agreement.labels)).tolist()


def _moments_of(values: np.ndarray) -> list[Fraction]:
    """Return the count, the sum and the sum of squares, such that no variance is rounded away."""
    count = len(values)
    mean = Fraction(float(values.mean()) if count else 0)
    centred_squares = Fraction(float(((values - float(mean)) ** 2).sum()))
    return [Fraction(count), count * mean, count * mean**2 + centred_squares]


def _common_categories(rows: LocalRows, column: Column) -> list[str]:
    if column.field.kind != "category":
        return []
    counts = _people_by_code(rows, column.values)
    return [name for name, count in zip(column.names, counts) if name and count >= ENOUGH]


def _people_with_value(rows: LocalRows, column: Column) -> int:
    _, with_value = _people_by_code(rows, column.known.astype(np.int64), 2)
    return int(with_value)


def _people_by_code(rows: LocalRows, codes: np.ndarray, length: int = 0) -> np.ndarray:
    """Count the people in training who have each code. `codes` has one for each row."""
    return People(codes, rows.groups).count(codes, rows.parts["train"], length)
