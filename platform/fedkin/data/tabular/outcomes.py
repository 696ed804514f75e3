"""A table's label columns, as each task reads them."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from fedkin.core.errors import InputError
from fedkin.core.names import FLAGS, fold
from fedkin.data import labels, sentinels
from fedkin.data.settings import Data
from fedkin.data.tabular import names
from fedkin.data.tabular.cells import Cells, whole
from fedkin.data.tabular.columns import Column, Field
from fedkin.data.tabular.readings import MISSING, WORDS
from fedkin.data.tabular.schema import field_of
from fedkin.data.tabular.sheets import Sheet
from fedkin.data.tabular.survey import Unfit
from fedkin.tasks.next_token import NEXT

NO_LABEL = MISSING - WORDS
NO_EVENT = re.compile(
    r"\b(cens(?!us)|[cz]ensi|cnsr|(is)?(alive|censor)|living|survive|survivor|vivant|vivo\b|lebt|(no|non|not) \w)"
    r"|(\bsurvival|free)$"
)
"""Words in the name of a column whose 1 may well mean that the event did not happen."""


class TableLabels(NamedTuple):
    labels: np.ndarray
    names: list[str]
    columns: list[Column]
    """For the comparison of sites."""


def _measured(settings: Data) -> str | None:
    """The column that holds a number."""
    return settings.labels[0] if settings.task_type.has_measurement else settings.time


def _missing(sheets: Sequence[Sheet], name: str, settings: Data) -> list[np.ndarray]:
    if name == _measured(settings):
        return [~sheet.column(name).numbers.filled for sheet in sheets]
    numeric = settings.task_type.has_flags or all(
        sheet.column(name).numbers.plain for sheet in sheets
    )
    gaps = []
    for sheet in sheets:
        texts, codes = sheet.column(name).spellings
        markers = MISSING if numeric else _no_class(sheet, name, sheets, settings)
        gaps.append(np.array([text.lower() in markers for text in texts])[codes])
    return gaps


def _no_class(sheet: Sheet, name: str, sheets: Sequence[Sheet], settings: Data) -> set[str]:
    """The words that stand for a missing label in one file. Among codes such as `EU` and `AS`, `NA` may be another."""
    cells = sheet.column(name)
    if settings.task_type.has_times:
        return NO_LABEL
    if cells.declared:
        return {""}
    if settings.trusts(name):
        return NO_LABEL - {"na"}
    texts, codes = cells.spellings
    written = next((text for text in texts if text.lower() == "na"), None)
    if written is None or not any(
        _is_code_like(written, other.column(name).spellings[0]) for other in sheets
    ):
        return NO_LABEL
    if sheet.has_nulls:
        return NO_LABEL - {"na"}
    if not any(_marks_gaps(written, other) for other in sheet.columns.values()):
        why = (
            f"may be a class or a missing label. If it is a class, name {name!r} in data.trust. If it is missing, set"
            f" data.recode: {{{name}: {{{written}: null}}}}."
        )
        sheet.refuse(cells, codes == texts.index(written), why)
    return NO_LABEL


def _is_code_like(written: str, classes: Sequence[str]) -> bool:
    """Whether another class has two letters in the same case as `NA` is written."""
    shape = "".join("[A-Z]" if letter.isupper() else "[a-z]" for letter in written)
    return any(re.fullmatch(shape, text) and text.lower() not in ("na", "no") for text in classes)


def _marks_gaps(written: str, cells: Cells) -> bool:
    """Whether a column of numbers has the word, which shows that the file writes its missing values so."""
    return (
        cells.text is not None
        and bool(pc.any(pc.equal(cells.text, written)).as_py())
        and cells.numbers.plain
    )


def _sites(sheets: Sequence[Sheet], column: str) -> dict[str, str]:
    spelled = (sheet.column(column).spellings for sheet in sheets)
    return {
        fold(texts[code]): texts[code]
        for texts, codes in spelled
        for code in np.unique(codes)
        if texts[code]
    }


def labelled(
    sheets: Sequence[Sheet], settings: Data, notices: list[str]
) -> tuple[list[Sheet], np.ndarray | None]:
    """Without the rows that have no label, and if there are any, the others' numbers among all rows."""
    if not (columns := [*settings.labels, *filter(None, [settings.time])]):
        return list(sheets), None
    kept, lost, masks = [], [], []
    for sheet, *gaps in zip(sheets, *(_missing(sheets, name, settings) for name in columns)):
        missing = np.all(gaps, 0) if settings.task_type.has_flags else np.any(gaps, 0)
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
            f"The client {name!r} has no label, and takes no part."
            for key, name in every.items()
            if key not in left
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


def read(
    sheets: Sequence[Sheet],
    settings: Data,
    numbers: list[Column],
    notices: list[str],
    owners: np.ndarray,
) -> TableLabels:
    """`numbers` are the columns of `fields`, and `owners` has each row's client or file."""
    if settings.task_type.predicts_tokens:  # the text is its own label, once it is cut into tokens
        return TableLabels(np.zeros(sum(map(len, sheets))), [NEXT], [])
    label = settings.labels[0]
    for measured in numbers:
        if not settings.trusts(measured.name):
            labels.refuse_sentinel(measured.name, sentinels.among(measured.values))
    if settings.task_type.has_measurement:
        return TableLabels(numbers[0].values + 0.0, [label], numbers)
    if settings.task_type.has_flags:
        words = _words_for_flags(sheets, settings.labels)
        outcomes = [
            np.concatenate([_flags(sheet, name, words) for sheet in sheets])
            for name in settings.labels
        ]
        flags = np.stack(outcomes, 1)
        for name, own in zip(settings.labels, flags.T):
            if len(np.unique(own[own >= 0])) < 2:
                notices.append(
                    f"Column {name!r} lacks a yes or a no, so it has no part in AUROC and AUPRC."
                )
        return TableLabels(flags, list(settings.labels), [])
    known = fold(label) in map(fold, settings.categorical)
    codes, classes = names.of_labels(sheets, label, settings, owners, notices)
    if not known and not settings.trusts(label):
        labels.refuse_sentinel(label, labels.sentinel_class(classes))
    column = Column.of_texts(Field(label, "category"), classes, codes)
    if not settings.task_type.has_times:
        notices += (
            [] if known or settings.task else labels.doubts(f"Column {label!r}", codes, classes)
        )
        return TableLabels(codes, classes, [column])
    early = np.split(numbers[0].values < 0, np.cumsum(list(map(len, sheets))))
    for sheet, rows in zip(sheets, early):
        sheet.refuse(sheet.column(numbers[0].name), rows, "is a time below 0.")
    events = _events(label, codes, classes, settings, notices)
    return TableLabels(np.stack([numbers[0].values + 0.0, events], 1), ["risk"], [*numbers, column])


def _words_for_flags(sheets: Sequence[Sheet], columns: Sequence[str]) -> Mapping[str, int]:
    """-1 means no where nothing else does. Beside 0 it may mean unknown or uncertain, and is refused."""
    texts = (
        text for sheet in sheets for name in columns for text in sheet.column(name).spellings[0]
    )
    has_no = any(FLAGS.get(fold(whole(text, ".,"))) == 0 for text in texts)
    return FLAGS if has_no else FLAGS | {"-1": 0, "−1": 0, "+1": 1}


def _flags(sheet: Sheet, name: str, words: Mapping[str, int]) -> np.ndarray:
    texts, codes = sheet.column(name).spellings
    meanings = [
        -1 if text.lower() in MISSING else words.get(fold(whole(text, ".,")), 2) for text in texts
    ]
    flags = np.array(meanings, np.int8)[codes]
    sheet.refuse(
        sheet.column(name),
        flags > 1,
        "is neither yes nor no. data.recode can make it 1, 0 or null.",
    )
    return flags


def _events(
    label: str, codes: np.ndarray, classes: list[str], settings: Data, notices: list[str]
) -> np.ndarray:
    flags = [FLAGS.get(fold(name)) for name in classes]
    given = None if settings.positive is None else fold(str(settings.positive))
    if None not in flags and given in FLAGS:  # A site may have no event at all.
        return np.array(flags)[codes] == FLAGS[given]
    if given is not None:
        event = labels.positive(settings.positive, codes, classes)
        if len(classes) > 2:
            notices.append(
                f"In column {label!r}, every value but {classes[event]!r} counts as censored."
            )
        return codes == event
    if None in flags:
        raise InputError(
            f"Column {label!r} has {', '.join(map(repr, classes[:6]))}. Set data.positive to the one that is the event."
        )
    saved_names = [old for old, new in (settings.rename or {}).items() if fold(new) == fold(label)]
    for name in filter(_says_no_event, [label, *saved_names]):
        raise Unfit(
            f"By its name, column {name!r} may mark the rows without the event. Set data.positive to the value that"
            " is the event: 0 if 1 means censored or alive, and else 1."
        )
    return np.array(flags)[codes]


def _says_no_event(name: str) -> bool:
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return bool(NO_EVENT.search(" ".join(words).lower()))
