"""A sheet as a `Dataset`: its label, its clients, and a warning for each column that looks like a mistake."""

import re
from collections import Counter

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.rows import Kind
from fedkin.data.dataset import Dataset, numbered
from fedkin.data.settings import Data
from fedkin.data.tabular.columns import BOOLEANS, MISSING, Column, Parser, number
from fedkin.data.tabular.sheets import Cells, Sheet, fold

NO_LABEL = MISSING - {"none", "nil", "missing", "-"}  # those four can be the name of a class


def to_dataset(sheet: Sheet, settings: Data, client_of_file: list[str] | None = None) -> Dataset:
    if settings.label is None:
        names = ", ".join(cells.name for cells in sheet.columns.values())
        raise InputError(f"Set data.label to the column to predict. The columns are: {names[:2000]}.")
    named = [settings.label, settings.client, settings.text, *settings.drop]
    roles = [fold(sheet.column(name).name) for name in named if name is not None]
    categorical = {fold(sheet.column(name).name) for name in settings.categorical}
    if roles.count(roles[0]) > 1:
        raise InputError(f"Column {settings.label!r} is the label, and cannot also be the client, the text or dropped.")
    notices: list[str] = []
    sheet = _labelled(sheet, sheet.column(settings.label), notices)
    parser = Parser(sheet, settings.decimal)
    labels, label_names = _labels(parser, sheet.column(settings.label), notices)
    clients, client_names = None, list[str]()
    if settings.client is not None:
        cells = sheet.column(settings.client)
        if "" in cells.texts:
            raise InputError(f"{sheet.where(cells, cells.texts.index(''))}: the row names no client.")
        clients, client_names = _names(cells, notices)
    elif client_of_file:
        clients, client_names = numbered(np.array(client_of_file)[sheet.file_of])
    columns = [
        parser.column(cells, "category" if key in categorical else None)
        for key, cells in sorted(sheet.columns.items())
        if key not in roles and any(cells.texts)
    ]
    notices += filter(None, (_suspicion(column, labels) for column in columns))
    if settings.text is not None:
        columns.append(parser.column(sheet.column(settings.text), "text"))
    if not columns:
        raise InputError(f"{sheet.files[0]} has no column left to predict from.")
    kind: Kind = "tokens" if settings.tokens else "features"
    return Dataset(columns, kind, labels, label_names, clients, client_names, notices=notices)


def _labelled(sheet: Sheet, cells: Cells, notices: list[str]) -> Sheet:
    numeric = all(number(text, ".") is not None or number(text, ",") is not None for text in cells.texts)
    missing = np.array([text.lower() in (MISSING if numeric else NO_LABEL) for text in cells.texts])
    if missing.all():
        raise InputError(f"Column {cells.name!r} of {sheet.files[0]} is empty.")
    if missing.any():
        count, first = missing[cells.codes].sum(), sheet.where(cells, int(missing.argmax()))
        notices.append(f"{count} row(s) have no label and are left out, such as {first}.")
    return sheet.keep(~missing[cells.codes]) if missing.any() else sheet


def _labels(parser: Parser, cells: Cells, notices: list[str]) -> tuple[np.ndarray, list[str]]:
    values = parser.numbers(cells)
    coded = any(text.lower() in BOOLEANS or re.match(r"0\d", text) for text in cells.texts)  # 007 is a name
    if coded or None in values:
        return _names(cells, notices)
    distinct, codes = np.unique(np.array(values, float), return_inverse=True)
    if len(distinct) > 20 and (distinct != distinct.round()).any():
        raise InputError(f"Column {cells.name!r} holds measurements, not classes; regression is not supported.")
    return codes[cells.codes], [f"{value:.15g}" for value in distinct]


def _names(cells: Cells, notices: list[str]) -> tuple[np.ndarray, list[str]]:
    """Spellings that differ only in case are one name, written the commonest way."""
    spellings: dict[str, Counter[str]] = {}
    for text, count in zip(cells.texts, np.bincount(cells.codes, minlength=len(cells.texts))):
        spellings.setdefault(fold(text), Counter())[text] += int(count)
    if merged := [" and ".join(map(repr, seen)) for seen in spellings.values() if len(seen) > 1]:
        notices.append(f"In column {cells.name!r}, {merged[0]} are taken as one name.")
    numeric = all(key.isascii() and key.isdigit() and len(key) < 100 for key in spellings)
    order = {key: place for place, key in enumerate(sorted(spellings, key=lambda k: (int(k) if numeric else 0, k)))}
    codes = np.array([order[fold(text)] for text in cells.texts])[cells.codes]
    return codes, [spellings[key].most_common(1)[0][0] for key in order]


def _suspicion(column: Column, labels: np.ndarray) -> str | None:
    distinct, codes = np.unique(column.values, return_inverse=True)
    if len(labels) < 10:
        return None
    if len(distinct) == len(labels):
        if column.kind == "category" or (np.all(distinct == distinct.round()) and np.ptp(distinct) < 4 * len(labels)):
            return f"Column {column.name!r} looks like a row id. If it is one, name it in data.drop."
    elif len(distinct) <= len(labels) // 4:
        table = np.zeros((len(distinct), labels.max() + 1), np.int32)
        np.add.at(table, (codes, labels), 1)
        if table.max(1).sum() >= 0.99 * len(labels) > table.sum(0).max():
            return f"Column {column.name!r} looks like a copy of the label. If it is one, name it in data.drop."
    return None
