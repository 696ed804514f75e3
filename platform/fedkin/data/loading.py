"""Whatever `data.source` is, as a `Dataset`."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedkin.core import tracebacks, usercode
from fedkin.core.errors import InputError, unknown
from fedkin.core.seeding import seeded
from fedkin.data import arrays, folders, images, labels, large_tables, tables
from fedkin.data.dataset import Dataset, from_arrays
from fedkin.data.prepared import Spread
from fedkin.data.settings import Data, Split
from fedkin.data.sources import SOURCES, hugging_face, leaf
from fedkin.data.tabular import containers
from fedkin.hub.base import Base, is_named
from fedkin.storage import mirror, stores

ENTRY_POINTS = "fedkin.sources"


@functools.cache
def source_names() -> list[str]:
    return [*SOURCES, *sorted(entry_points(group=ENTRY_POINTS).names)]


def load(settings: Data, split: Split = Split(), spread: Spread = map, seen_by: Base | None = None) -> Dataset:  # noqa: B008
    """Image files are sized as the pretrained model `seen_by` has them."""
    with seeded("source"):  # all seeds of a study deal the same rows
        dataset = _load(settings, split, spread, seen_by)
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


def _load(settings: Data, split: Split, spread: Spread, seen_by: Base | None) -> Dataset:
    source = settings.source
    if isinstance(source, str) and source in SOURCES:
        return SOURCES[source](settings)
    if is_named(source):
        return hugging_face.load(source, settings, split, seen_by)
    if isinstance(source, str) and (reference := usercode.split_reference(source)):
        source = usercode.load(*reference)
    elif isinstance(source, str) and source in entry_points(group=ENTRY_POINTS).names:
        source = entry_points(group=ENTRY_POINTS)[source].load()
    if callable(source):
        try:
            source = source()
        except Exception as error:
            raise InputError(f"data.source {settings.source} fails: {tracebacks.describe(error)}") from error
    if isinstance(source, str | Path):
        return _from_path(mirror.local(stores.place(source)), settings, split, spread, seen_by)
    if containers.is_table(source):
        return tables.load(source, settings, split)
    how = arrays.how_of(settings)
    if isinstance(source, Mapping) and "x" in source:
        return arrays.from_named(source, "The mapping of arrays", settings, split)
    if isinstance(source, Mapping) and source:
        parts = [_pair(part) for part in source.values()]
        clients = np.repeat(list(source), [len(y) for _, y in parts])
        x, y = map(np.concatenate, zip(*parts))
        return from_arrays(x, y, clients, **how)
    if isinstance(source, tuple) and len(source) == 3:
        return from_arrays(source[0], source[1], source[2], **how)
    return from_arrays(*_pair(source), **how)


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


def _from_path(path: Path, settings: Data, split: Split, spread: Spread, seen_by: Base | None) -> Dataset:
    if not path.exists():
        if path.suffix:
            raise InputError(f"data.source {path} does not exist.")
        raise InputError(f"{unknown('data.source', path.name, source_names())} Nor is there a file or folder {path}.")
    if hugging_face.is_saved(path):
        return hugging_face.load(str(path.absolute()), settings, split, seen_by)
    if leaf.claims(path, settings):
        return leaf.load(path, settings)
    if path.is_file():
        if path.suffix.lower() == ".npz":
            return arrays.from_named(arrays.read_arrays(path), str(path), settings, split)
        if path.suffix.lower() == ".npy":
            raise InputError(f"{path} is one array. Give the folder that holds x.npy and y.npy.")
    elif arrays.in_folder(path):
        return arrays.read_folder(path, settings, split)
    elif settings.label is None and folders.visible_files(path, images.SUFFIXES):
        return images.read_folder(path, settings.size, spread, seen_by)
    return large_tables.load(path, settings, split, spread) or tables.load(path, settings, split)
