"""New inputs, read and encoded as a run's own were."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedkin.core.errors import InputError
from fedkin.core.names import fold
from fedkin.data import images
from fedkin.data.arrays import read_arrays
from fedkin.data.dataset import as_inputs
from fedkin.data.tabular import containers
from fedkin.data.tabular.columns import Column
from fedkin.data.tabular.preprocessing import Preprocessing
from fedkin.data.tabular.schema import Schema
from fedkin.data.tabular.sheets import SheetRequest
from fedkin.hub.base import Base


@dataclass(frozen=True)
class EncodedInputs:
    stored: np.ndarray
    beside: dict[str, Any] = field(default_factory=dict)
    """Columns that tell the rows apart: those to keep, or each image's file."""
    notices: list[str] = field(default_factory=list)


def prepare(
    inputs: Any,
    fitted: Preprocessing,
    reading: dict[str, Any],
    given: dict[str, Any],
    keep: Sequence[str] = (),
) -> EncodedInputs:
    """`reading` has the run's settings of how files are spelled, and `given` those that are to hold instead."""
    inputs = Path(inputs) if isinstance(inputs, str | Path) else inputs
    path = inputs if isinstance(inputs, Path) else None
    if path and not path.exists():
        raise InputError(f"{path} does not exist.")
    if (
        len(fitted.columns) == 1
        and isinstance(inputs, list)
        and all(isinstance(text, str) for text in inputs)
    ):
        inputs = pa.table({fitted.columns[0]["name"]: inputs})
    if fitted.columns:
        return _table(inputs, fitted, Schema.stored(fitted.columns, reading).unless(given), keep)
    if keep:
        raise InputError("--keep names columns of a table, and this predictor takes none.")
    if path and path.suffix.lower() == ".npz":
        arrays = {name.lower(): array for name, array in read_arrays(path).items()}
        if "x" not in arrays:
            raise InputError(f"{path} needs an array x. It has {', '.join(arrays)}.")
        inputs = arrays["x"]
    elif path:
        found = images.files_in(path) if path.is_dir() else [path]
        if not fitted.pixels or not found:
            wanted = "images or " if fitted.pixels else ""
            raise InputError(
                f"This predictor takes {wanted}an .npz file with x of shape [rows, *{fitted.shape}]."
            )
        stored, names = images.read_inputs(
            found, fitted.shape, *(Base(**x) for x in fitted.readers if x)
        )
        return EncodedInputs(stored, {"file": names})
    x = np.asarray(inputs)
    if x.ndim == 4 and (x.shape[3], *x.shape[1:3]) == tuple(
        fitted.shape
    ):  # where both fit, training's layout holds
        x = (
            x.transpose(0, 3, 1, 2)
            if x.shape[1:] != tuple(fitted.shape) or reading.get("channels") == "last"
            else x
        )
    stored, _ = as_inputs(x, fitted.kind == "tokens")
    if [n for n in stored.shape[1:] if n > 1] != [n for n in fitted.shape if n > 1]:
        raise InputError(
            f"This predictor takes rows of shape {tuple(fitted.shape)}, not {stored.shape[1:]}."
        )
    if fitted.kind == "image" and fitted.pixels != (stored.dtype == np.uint8):
        raise InputError(
            f"This predictor was trained on {'uint8' if fitted.pixels else 'float'} images; give the same."
        )
    return EncodedInputs(stored.reshape(-1, *fitted.shape))


def _table(
    source: Any, fitted: Preprocessing, schema: Schema, keep: Sequence[str]
) -> EncodedInputs:
    names = [column.name for column in schema.fields]
    if not (containers.is_table(source) or (isinstance(source, Path) and not source.is_dir())):
        raise InputError(f"This predictor takes one table with the columns {', '.join(names)}.")
    request = SheetRequest(
        schema.settings, [*names, *map(SheetRequest(schema.settings, ()).name, keep)], only=True
    )
    saved = containers.read(source, request)
    sheet = replace(saved, columns={key: saved.columns[key] for key in map(fold, names)})
    sheet = sheet.recoded(schema.settings)[0]
    columns = schema.read([sheet])
    notices = list(dict.fromkeys(sheet.notices))
    columns = [
        _with_zeros(column, known.get("categories", ()))
        for column, known in zip(columns, fitted.columns)
    ]
    if (blank := sheet.blank()).any():
        notices.append(
            f"{blank.sum():,} row(s) have no value to predict from, such as row {sheet.lines[blank][0]}."
        )
    for column, rows, what in fitted.strangers(columns):
        if (rows := rows & ~blank).any():
            cells = sheet.column(column.name)
            first = f"{sheet.where(cells, rows)}: {sheet.text(cells, rows)!r}"
            notices.append(f"{rows.sum():,} of {len(rows):,} row(s) have {what}, such as {first}.")
    beside = {name: saved.column(request.name(name)).as_saved() for name in keep}
    return EncodedInputs(fitted.encode(columns), beside, notices)


def _with_zeros(column: Column, categories: Sequence[str]) -> Column:
    """Gives codes such as `042` back the leading zeros that a spreadsheet, pandas or JSON's numbers have dropped."""
    if not categories or any(re.fullmatch(r"0\d+", name) for name in column.names):
        return column
    padded: dict[str, list[str]] = {}
    for category in filter(str.isdecimal, categories):
        padded.setdefault(category.lstrip("0") or "0", []).append(category)
    names = [padded[name][0] if len(padded.get(name, ())) == 1 else name for name in column.names]
    return Column.of_texts(column.field, names, column.values)
