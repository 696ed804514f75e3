"""One table, or a folder of them, as a `Dataset`."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.names import fold
from fedkin.core.rows import Kind
from fedkin.data import folders, overlaps
from fedkin.data.dataset import Dataset, numbered
from fedkin.data.settings import Data, Split
from fedkin.data.tabular import containers, duplicates, names, outcomes, survey
from fedkin.data.tabular.columns import Field
from fedkin.data.tabular.schema import Schema, field_of
from fedkin.data.tabular.sheets import Sheet, SheetRequest


class Tables(NamedTuple):
    """Files or tables in memory, with the client and the part of the split that each one's name gives."""

    sources: list[Any]
    clients: list[str] | None = None
    parts: np.ndarray | None = None


def roles_of(settings: Data, split: Split) -> list[tuple[str, str]]:
    """Each key that names a column, with that column."""
    named = {"data.time": settings.time, "data.client": settings.client, "data.text": settings.text}
    named |= {"split.by": split.by, "split.column": split.column}
    return [
        *(("data.label", name) for name in settings.labels),
        *((k, x) for k, x in named.items() if x is not None),
    ]


def load(
    source: Any, settings: Data, split: Split, inputs: Collection[str] | None = None
) -> Dataset:
    """`inputs` has the folded names of the columns to take as inputs, unless that is all."""
    roles = roles_of(settings, split)
    inputs = () if settings.task_type.predicts_tokens and settings.text else inputs
    request = SheetRequest(settings, [name for _, name in roles], inputs=inputs)
    notices: list[str] = []
    sources, client_of_file, part_of_file = files_of(source, settings, notices)
    sheets = [containers.read(file, request) for file in sources]
    if not (settings.text if settings.task_type.predicts_tokens else settings.labels):
        what = (
            "text to the column to learn from"
            if settings.task_type.predicts_tokens
            else "label to the column to predict"
        )
        raise InputError(f"Set data.{what}. The columns are: {', '.join(sheets[0].header)[:2000]}.")
    if settings.task_type.has_times and settings.time is None:
        raise InputError(
            "Survival needs data.time, the column with each row's time. data.label is the event."
        )
    learns = settings.task_type.name
    if settings.task_type.has_masks:
        raise InputError(
            "data.task is segmentation, which needs images and masks, and data.source is a table."
        )
    _check_names(sheets, request, roles)
    sheets = _recoded(sheets, request, notices)
    sheets, origins = outcomes.labelled(sheets, settings, notices)
    file_of = np.repeat(np.arange(len(sheets)), list(map(len, sheets)))

    categorical = set(map(fold, settings.categorical))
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
    for key in sorted(
        {key for sheet in sheets for key in sheet.columns} - set(map(fold, request.needed))
    ):
        cells = [sheet.columns[key] for sheet in sheets if key in sheet.columns]
        if any(part.has_values for part in cells):
            _check_everywhere(sheets, key, cells[0].name)
            fields.append(
                Field(cells[0].name, "category") if key in categorical else field_of(cells, notices)
            )
    if settings.text is not None:
        fields.append(Field(sheets[0].column(settings.text).name, "text"))
    if not fields and inputs is None:
        raise InputError(f"{sheets[0].file} has no column left to predict from.")
    owners = file_of if clients is None else clients
    columns = Schema([*fields, *outcomes.fields(sheets, settings)], settings).read(sheets)
    columns, outcome = (
        columns[: len(fields)],
        outcomes.read(sheets, settings, columns[len(fields) :], notices, owners),
    )
    if groups is None and inputs is None and len(columns) > 1:
        file_names = [
            str(file) if isinstance(file, Path) else f"table {at + 1}"
            for at, file in enumerate(sources)
        ]
        duplicates.refuse_repeated_files([*columns, *outcome.columns], file_of, file_names)
    if parts is None:
        survey.refuse_unused_split(columns, settings)
    notices += survey.suspicions(columns, settings, groups) if settings.labels else []
    if clients is not None:
        notices += survey.disagreements([*outcome.columns, *columns], clients, client_names)
    notices = list(
        dict.fromkeys([*(notice for sheet in sheets for notice in sheet.notices), *notices])
    )
    kind: Kind = "tokens" if settings.tokens else "features"
    sides: dict[str, Any] = {"groups": groups, "parts": parts, "split_by": (split.by, split.column)}
    more: dict[str, Any] = {"notices": notices, "learns": learns, "origins": origins}
    dataset = Dataset(
        columns, kind, outcome.labels, outcome.names, clients, client_names, **sides, **more
    )
    return overlaps.kept_together(dataset, settings)


def files_of(source: Any, settings: Data, notices: list[str]) -> Tables:
    """The tables of a source, which may be a folder."""
    if isinstance(source, Tables):
        return source
    if not (isinstance(source, Path) and source.is_dir()):
        return Tables([source])
    if settings.label is None and not folders.visible_files(source, containers.SUFFIXES):
        raise InputError(f"{source} holds no table and no image.")
    files = folders.data_files(source, containers.SUFFIXES, "a table")
    if not files:
        raise InputError(f"{source} holds no table.")
    paths = [containers.without_suffix(file.relative_to(source)) for file in files]
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise InputError(f"{source} has more than one file for the client {twice[0].as_posix()!r}.")
    routes = [path.parts for path in paths]
    return Tables(
        files, *folders.clients_and_parts(routes, notices if settings.client is None else [])
    )


def _check_names(
    sheets: Sequence[Sheet], request: SheetRequest, roles: list[tuple[str, str]]
) -> None:
    """Each column that the config names must be in some file, and have one role."""
    settings, saved = (
        request.settings,
        dict.fromkeys(name for sheet in sheets for name in sheet.header),
    )
    renamed = dict.fromkeys(map(request.name, saved))
    for key in ("rename", "drop", "categorical", "recode", "trust"):
        known = saved if key == "rename" else renamed
        for name in getattr(settings, key) or ():
            if fold(name) not in map(fold, known):
                raise unknown(f"column of {sheets[0].file} in data.{key}", name, known)
    taken: dict[str, str] = {}
    for key, name in [*roles, *(("data.drop", name) for name in settings.drop)]:
        other, taken[fold(name)] = taken.get(fold(name)), key
        if other and (other in ("data.label", "data.time") or key != "data.drop"):
            hint = " split.newcomers holds out whole clients." * (
                (other, key) == ("data.client", "split.by")
            )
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
        sheet.refuse(
            sheet.column(name), rows, "is on two sides of the data's own split, against split.by."
        )


def _recoded(sheets: Sequence[Sheet], request: SheetRequest, notices: list[str]) -> list[Sheet]:
    changed = [sheet.recoded(request.settings) for sheet in sheets]
    for column, changes in (request.settings.recode or {}).items():
        absent = [old for old in changes if not any((column, old) in found for _, found in changed)]
        if absent and request.wants(column):
            notices.append(
                f"data.recode names {absent[0]!r}, which no cell of column {column!r} holds."
            )
    return [sheet for sheet, _ in changed]
