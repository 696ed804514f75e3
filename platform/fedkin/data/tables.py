"""One table, or a folder of them, as a `Dataset`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.rows import Kind
from fedkin.data import folders
from fedkin.data.dataset import Dataset, numbered
from fedkin.data.settings import Data, Split
from fedkin.data.tabular import containers, names, survey
from fedkin.data.tabular.cells import fold
from fedkin.data.tabular.columns import Field
from fedkin.data.tabular.schema import Schema, field_of
from fedkin.data.tabular.sheets import Request, Sheet


def load(source: Any, settings: Data, split: Split) -> Dataset:
    roles = {"data.label": settings.label, "data.client": settings.client, "data.text": settings.text}
    roles |= {"split.by": split.by, "split.column": split.column}
    request = Request(settings, [name for name in roles.values() if name is not None])
    sources, client_of_file, part_of_file = _files(source, settings)
    sheets = [containers.read(file, request) for file in sources]
    if settings.label is None:
        raise InputError(
            f"Set data.label to the column to predict. The columns are: {', '.join(sheets[0].header)[:2000]}."
        )
    _check_names(sheets, request, roles)
    notices: list[str] = []
    sheets = _recoded(sheets, settings, notices)
    sheets = names.labelled(sheets, settings.label, notices)
    file_of = np.repeat(np.arange(len(sheets)), list(map(len, sheets)))

    categorical = set(map(fold, settings.categorical))
    labels, label_names = names.of_labels(sheets, settings.label, fold(settings.label) in categorical, notices)
    clients, client_names = None, list[str]()
    if settings.client is not None:
        clients, client_names = names.of_rows(sheets, settings.client, "client", notices)
    elif client_of_file:
        clients, client_names = numbered(np.array(client_of_file)[file_of])
    groups = None if split.by is None else names.of_rows(sheets, split.by, "group", notices)[0]
    parts = None if part_of_file is None else part_of_file[file_of]
    if split.column is not None:
        parts = np.concatenate([names.of_parts(sheet, split.column) for sheet in sheets])
    if split.by is not None and parts is not None and not settings.merge_test:
        _check_sides(sheets, split.by, groups, parts)

    fields = []
    for key in sorted({key for sheet in sheets for key in sheet.columns} - set(map(fold, request.needed))):
        cells = [sheet.columns[key] for sheet in sheets if key in sheet.columns]
        if any(part.has_values for part in cells):
            _check_everywhere(sheets, key, cells[0].name)
            fields.append(Field(cells[0].name, "category") if key in categorical else field_of(cells, notices))
    if settings.text is not None:
        fields.append(Field(sheets[0].column(settings.text).name, "text"))
    if not fields:
        raise InputError(f"{sheets[0].file} has no column left to predict from.")
    columns = Schema(fields, settings).read(sheets)
    outcome = names.as_column(settings.label, labels, label_names)
    notices += survey.suspicions(columns, labels, [] if split.by else settings.drop, grouped=split.by is not None)
    if clients is not None:
        notices += survey.disagreements([outcome, *columns], clients, client_names)
    notices = list(dict.fromkeys([*(notice for sheet in sheets for notice in sheet.notices), *notices]))
    kind: Kind = "tokens" if settings.tokens else "features"
    sides: dict[str, Any] = {"groups": groups, "parts": parts, "split_by": (split.by, split.column)}
    return Dataset(columns, kind, labels, label_names, clients, client_names, notices=notices, **sides)


def _files(source: Any, settings: Data) -> tuple[list[Any], list[str] | None, np.ndarray | None]:
    """The tables, and what their paths say: each one's client, and its part of the split."""
    if not (isinstance(source, Path) and source.is_dir()):
        return [source], None, None
    found = folders.visible_files(source, containers.SUFFIXES)
    found = [file for file in found if file.suffix.lower() != ".txt"] or found  # notes beside tables are not clients
    if not found:
        raise InputError(f"{source} holds no table" + (" and no image." if settings.label is None else "."))
    paths = [file.relative_to(source).with_suffix("") for file in found]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise InputError(f"{source} has more than one file for the client {twice[0].as_posix()!r}.")
    steps, parts = folders.without_parts(paths)
    clients = ["/".join(own) for own in steps]
    return found, clients if parts is None or len(set(clients)) > 1 else None, parts


def _check_names(sheets: Sequence[Sheet], request: Request, roles: dict[str, str | None]) -> None:
    """Each column that the config names must be in some file, and have one role."""
    settings, saved = request.settings, dict.fromkeys(name for sheet in sheets for name in sheet.header)
    renamed = dict.fromkeys(map(request.name, saved))
    for key, known in (("rename", saved), ("drop", renamed), ("categorical", renamed), ("recode", renamed)):
        for name in getattr(settings, key) or ():
            if fold(name) not in map(fold, known):
                raise unknown(f"column of {sheets[0].file} in data.{key}", name, known)
    taken: dict[str, str] = {}
    for key, name in [*roles.items(), *(("data.drop", name) for name in settings.drop)]:
        other = key if name is None else taken.setdefault(fold(name), key)
        if other != key and (other == "data.label" or key != "data.drop"):
            hint = " split.newcomers holds out whole clients." * ((other, key) == ("data.client", "split.by"))
            raise InputError(f"Column {name!r} is {other}, and cannot also be in {key}.{hint}")


def _check_everywhere(sheets: Sequence[Sheet], key: str, name: str) -> None:
    for sheet in sheets:
        if key not in sheet.columns:
            other = next(other for other in sheets if key in other.columns)
            own = [cells.name for mine, cells in sheet.columns.items() if mine not in other.columns]
            raise InputError(
                f"{other.file} has the column {name!r} and {sheet.file} does not"
                f"{', but has ' + ', '.join(map(repr, own[:10])) if own else ''}."
                " Give two names of one column the same name in data.rename: {old: new}, or name it in data.drop."
            )


def _check_sides(sheets: Sequence[Sheet], name: str, groups: Any, parts: np.ndarray) -> None:
    torn = np.split(folders.torn(groups, parts), np.cumsum(list(map(len, sheets))))
    for sheet, rows in zip(sheets, torn):
        sheet.refuse(sheet.column(name), rows, "is on two sides of the data's own split, against split.by.")


def _recoded(sheets: Sequence[Sheet], settings: Data, notices: list[str]) -> list[Sheet]:
    changed = [sheet.recoded(settings.recode) for sheet in sheets]
    for column, changes in (settings.recode or {}).items():
        if absent := [old for old in changes if not any((column, old) in found for _, found in changed)]:
            notices.append(f"data.recode names {absent[0]!r}, which no cell of column {column!r} holds.")
    return [sheet for sheet, _ in changed]
