"""Whatever `data.source` is, as a `Dataset`."""

import functools
import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedkin.core import usercode
from fedkin.core.errors import InputError, unknown
from fedkin.data import file_types, folders, images, labels, tables
from fedkin.data.dataset import Dataset, from_arrays, numbered
from fedkin.data.settings import Data, Split
from fedkin.data.sources import SOURCES, leaf
from fedkin.data.tabular import containers
from fedkin.storage import memory

ENTRY_POINTS = "fedkin.sources"


@functools.cache
def source_names() -> list[str]:
    return [*SOURCES, *sorted(entry_points(group=ENTRY_POINTS).names)]


def load(settings: Data, split: Split = Split()) -> Dataset:  # noqa: B008
    dataset = _load(settings, split)
    if dataset.split_by != (split.by, split.column):
        key = "split.by" if split.by else "split.column"
        raise InputError(
            f"{key} names a column of a table, or an array beside x and y, and data.source has neither."
            " Folders named train, val and test are the split by themselves."
        )
    if settings.learns not in (None, dataset.task.name):
        raise InputError(f"data.source has labels for {dataset.task.name}. Tables and arrays serve {settings.learns}.")
    if dataset.task.name == "classification" and len(dataset.label_names) == 2:
        return replace(dataset, positive=labels.positive(settings.positive, dataset.labels, dataset.label_names))
    if settings.positive is not None and not (settings.time and isinstance(dataset.inputs, list)):
        raise InputError(
            "data.positive is for a label with two classes, or for a table's events. data.recode can merge classes."
        )
    return dataset


def _load(settings: Data, split: Split) -> Dataset:
    source = settings.source
    if isinstance(source, str) and source in SOURCES:
        return SOURCES[source](settings)
    if isinstance(source, str) and (reference := usercode.split_reference(source)):
        source = usercode.load(*reference)
    elif isinstance(source, str) and source in entry_points(group=ENTRY_POINTS).names:
        source = entry_points(group=ENTRY_POINTS)[source].load()
    if callable(source):
        try:
            source = source()
        except Exception as error:
            raise InputError(f"data.source {settings.source} fails: {error!r}") from error
    if isinstance(source, str | Path):
        return _from_path(Path(source), settings, split)
    if containers.is_table(source):
        return tables.load(source, settings, split)
    how = _how(settings)
    if isinstance(source, Mapping) and "x" in source:
        return _from_named_arrays(source, "The mapping of arrays", settings, split)
    if isinstance(source, Mapping) and source:
        parts = [_pair(part) for part in source.values()]
        clients = np.repeat(list(source), [len(y) for _, y in parts])
        x, y = map(np.concatenate, zip(*parts))
        return from_arrays(x, y, clients, **how)
    if isinstance(source, tuple) and len(source) == 3:
        return from_arrays(source[0], source[1], source[2], **how)
    return from_arrays(*_pair(source), **how)


def _how(settings: Data) -> dict[str, Any]:
    return {"tokens": bool(settings.tokens), "channels": settings.channels, "learns": settings.learns}


def _pair(source: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(source, torch.utils.data.Dataset):
        indexed = not isinstance(source, torch.utils.data.IterableDataset)
        items = [source[i] for i in range(len(source))] if indexed else list(source)  # type: ignore[arg-type,call-overload]
        try:
            x, y = (np.stack([np.asarray(value) for value in column]) for column in zip(*items))
        except ValueError as error:
            raise InputError(f"A Dataset must give (input, label) pairs of one shape: {error}") from error
        return x, y
    if isinstance(source, tuple | list) and len(source) == 2:
        return np.asarray(source[0]), np.asarray(source[1])
    raise InputError(
        f"data.source cannot be {source!r:.60}. It takes a name, a path, a DataFrame, (x, y), (x, y, clients),"
        " a torch Dataset, or a mapping from clients' names to (x, y) or to Datasets."
    )


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    file_types.require(path, "an .npz file")
    try:
        memory.require(_declared_bytes(path), f"The arrays in {path}", "Save fewer rows, or in a smaller type.")
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except InputError:
        raise
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Arrays of Python objects are never loaded.") from error


def _declared_bytes(path: Path) -> int:
    """By the arrays' headers. Numbers other than bytes become float32."""
    total, npy = 0, np.lib.format
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                shape, _, dtype = read(file)
            total += math.prod(shape) * (1 if dtype == np.uint8 else max(dtype.itemsize, 4))
    return total


def _from_named_arrays(arrays: Mapping[str, Any], what: str, settings: Data, split: Split) -> Dataset:
    arrays = {name.lower().removesuffix("_train"): value for name, value in arrays.items()}
    if not {"x", "y"} <= arrays.keys() or ("x_test" in arrays) != ("y_test" in arrays):
        raise InputError(f"{what} needs x and y, and may have client, x_test and y_test. It has {', '.join(arrays)}.")
    for end in ("", "_test") if settings.time else ():
        if f"y{end}" in arrays:
            time = arrays.get(name := f"{settings.time}{end}".lower())
            if time is None or np.shape(time) != np.shape(arrays[f"y{end}"]):
                raise InputError(f"For data.time, {what} needs an array {name!r} with a time for each event in y{end}.")
            arrays[f"y{end}"] = np.stack([time, arrays[f"y{end}"]], 1)
    x, y, own_test = arrays["x"], arrays["y"], len(arrays.get("y_test", ()))
    if own_test:
        if np.shape(x)[1:] != np.shape(arrays["x_test"])[1:]:
            raise InputError(f"{what} has x and x_test of different shapes.")
        x, y = np.concatenate([x, arrays["x_test"]]), np.concatenate([y, arrays["y_test"]])
    dataset = from_arrays(x, y, arrays.get("client", arrays.get("clients")), own_test, **_how(settings))
    if own_test and settings.merge_test and (split.by or split.column):
        raise InputError(f"data.merge_test cannot go with split.by or split.column: {what} has none for x_test.")

    def beside(key: str, name: str) -> tuple[np.ndarray, list[str]]:
        if name.lower() not in arrays:
            raise unknown(f"array in {key}", name, arrays)
        if np.shape(arrays[name.lower()]) != (len(y) - own_test,):
            raise InputError(f"The array {name!r} of {key} must have one value for each row of x.")
        return numbered(arrays[name.lower()])

    groups, parts = beside("split.by", split.by)[0] if split.by else None, None
    if split.column:
        codes, words = beside("split.column", split.column)
        if odd := [word for word in words if word.strip().lower() not in folders.PARTS]:
            raise InputError(f"The array {split.column!r} has {odd[0]!r}, which is not train, validation or test.")
        parts = np.array([folders.PARTS[word.strip().lower()] for word in words], np.int8)[codes]
    if not settings.merge_test and len(torn := np.flatnonzero(folders.torn(groups, parts))):
        raise InputError(f"The group of row {torn[0]} is on two sides of the data's own split, against split.by.")
    return replace(dataset, groups=groups, parts=parts, split_by=(split.by, split.column))


def _from_path(path: Path, settings: Data, split: Split) -> Dataset:
    if not path.exists():
        if path.suffix:
            raise InputError(f"data.source {path} does not exist.")
        raise InputError(f"{unknown('data.source', path.name, source_names())} Nor is there a file or folder {path}.")
    if leaf.claims(path, settings):
        return leaf.load(path, settings)
    if path.is_file():
        if path.suffix.lower() == ".npz":
            return _from_named_arrays(read_arrays(path), str(path), settings, split)
        return tables.load(path, settings, split)
    if settings.label is None and folders.visible_files(path, images.SUFFIXES):
        return images.read_folder(path, settings.size)
    return tables.load(path, settings, split)
