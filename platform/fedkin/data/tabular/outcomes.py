"""A table's label columns, as each task reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.names import FLAGS, fold
from fedkin.data import labels
from fedkin.data.settings import Data
from fedkin.data.tabular import names
from fedkin.data.tabular.cells import whole
from fedkin.data.tabular.columns import Column, Field
from fedkin.data.tabular.readings import MISSING, WORDS
from fedkin.data.tabular.schema import field_of
from fedkin.data.tabular.sheets import Sheet
from fedkin.tasks.next_token import NEXT

NO_LABEL = MISSING - WORDS


class Outcome(NamedTuple):
    labels: np.ndarray
    names: list[str]
    columns: list[Column]
    """For the comparison of sites."""


def _measured(settings: Data) -> str | None:
    """The column that holds a number."""
    return settings.labels[0] if settings.learns == "regression" else settings.time


def _missing(sheets: Sequence[Sheet], name: str, settings: Data) -> list[np.ndarray]:
    if name == _measured(settings):
        return [~sheet.column(name).numbers.filled for sheet in sheets]
    numeric = settings.learns == "multilabel" or all(sheet.column(name).numbers.plain for sheet in sheets)
    spelled = (sheet.column(name).spellings for sheet in sheets)
    return [np.array([x.lower() in (MISSING if numeric else NO_LABEL) for x in xs])[codes] for xs, codes in spelled]


def _sites(sheets: Sequence[Sheet], column: str) -> dict[str, str]:
    spelled = (sheet.column(column).spellings for sheet in sheets)
    return {fold(texts[code]): texts[code] for texts, codes in spelled for code in np.unique(codes) if texts[code]}


def labelled(sheets: Sequence[Sheet], settings: Data, notices: list[str]) -> tuple[list[Sheet], np.ndarray | None]:
    """Without the rows that have no label, and if there are any, the others' numbers among all rows."""
    if not (columns := [*settings.labels, *filter(None, [settings.time])]):
        return list(sheets), None
    kept, lost, masks = [], [], []
    for sheet, *gaps in zip(sheets, *(_missing(sheets, name, settings) for name in columns)):
        missing = np.all(gaps, 0) if settings.learns == "multilabel" else np.any(gaps, 0)
        name = columns[int(np.sum(gaps, 1).argmax())]
        if missing.all():
            raise InputError(f"Column {name!r} of {sheet.file} is empty.")
        if missing.any() and (filled := ~(unlabelled := sheet[missing]).blank()).any():
            name = columns[int(np.array(gaps)[:, missing][:, filled.argmax()].argmax())]
            lost.append((filled.sum(), unlabelled.where(sheet.column(name), filled)))
        kept.append(sheet[~missing] if missing.any() else sheet)
        masks.append(missing)
    if lost:
        notices.append(
            f"{sum(count for count, _ in lost)} row(s) have no label and are left out, such as {lost[0][1]}."
        )
    if lost and settings.client:
        every, left = (_sites(own, settings.client) for own in (sheets, kept))
        notices += [
            f"The client {name!r} has no label, and takes no part." for key, name in every.items() if key not in left
        ]
    origins = np.flatnonzero(~np.concatenate(masks))
    return kept, origins if origins[-1] >= len(origins) else None


def fields(sheets: Sequence[Sheet], settings: Data) -> list[Field]:
    """The label's number, if it has one. It is read with the inputs, whose cells may settle its decimal mark."""
    if (name := _measured(settings)) is None:
        return []
    for sheet in sheets:
        reading = (cells := sheet.column(name)).numbers
        bounded = reading.limits is not None and reading.limits != 0
        why = f"is not an exact number, as {settings.learns} needs. data.recode can give it a value, or null."
        sheet.refuse(cells, ~reading.readable | bounded, why)
    found = field_of([sheet.column(name) for sheet in sheets], [])
    return [Field(found.name, "number", unit=found.unit)]


def read(sheets: Sequence[Sheet], settings: Data, numbers: list[Column], notices: list[str]) -> Outcome:
    """`numbers` are the columns of `fields`."""
    if settings.learns == "next-token":  # the text is its own label, once it is cut into tokens
        return Outcome(np.zeros(sum(map(len, sheets))), [NEXT], [])
    label = settings.labels[0]
    if settings.learns == "regression":
        return Outcome(numbers[0].values + 0.0, [label], numbers)
    if settings.learns == "multilabel":
        flags = np.stack([np.concatenate([_flags(sheet, name) for sheet in sheets]) for name in settings.labels], 1)
        for name, own in zip(settings.labels, flags.T):
            if len(np.unique(own[own >= 0])) < 2:
                notices.append(f"Column {name!r} lacks a yes or a no, so it has no part in AUROC and AUPRC.")
        return Outcome(flags, list(settings.labels), [])
    known = fold(label) in map(fold, settings.categorical)
    codes, classes = names.of_labels(sheets, label, known, notices)
    column = Column.of_texts(Field(label, "category"), classes, codes)
    if settings.learns != "survival":
        notices += [] if known or settings.task else labels.doubts(f"Column {label!r}", codes, classes)
        return Outcome(codes, classes, [column])
    early = np.split(numbers[0].values < 0, np.cumsum(list(map(len, sheets))))
    for sheet, rows in zip(sheets, early):
        sheet.refuse(sheet.column(numbers[0].name), rows, "is a time below 0.")
    events = _events(label, codes, classes, settings, notices)
    return Outcome(np.stack([numbers[0].values + 0.0, events], 1), ["risk"], [*numbers, column])


def _flags(sheet: Sheet, name: str) -> np.ndarray:
    texts, codes = sheet.column(name).spellings
    flags = np.array([-1 if x.lower() in MISSING else FLAGS.get(fold(whole(x, ".,")), 2) for x in texts], np.int8)[
        codes
    ]
    sheet.refuse(sheet.column(name), flags > 1, "is neither yes nor no. data.recode can make it 1, 0 or null.")
    return flags


def _events(label: str, codes: np.ndarray, classes: list[str], settings: Data, notices: list[str]) -> np.ndarray:
    if settings.positive is not None:
        event = labels.positive(settings.positive, codes, classes)
        if len(classes) > 2:
            notices.append(f"In column {label!r}, every value but {classes[event]!r} counts as censored.")
        return codes == event
    if not all(fold(name) in FLAGS for name in classes):
        raise InputError(
            f"Column {label!r} has {', '.join(map(repr, classes[:6]))}. Set data.positive to the one that is the event."
        )
    return np.array([FLAGS[fold(name)] for name in classes])[codes]
