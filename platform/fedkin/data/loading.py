"""Whatever `data.source` is, as a `Dataset`."""

import functools
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

from fedkin.core.errors import InputError, unknown
from fedkin.core.seeding import seeded
from fedkin.data import arrays, folders, images, labels, large_tables, objects, tables
from fedkin.data.dataset import Dataset
from fedkin.data.prepared import Spread
from fedkin.data.settings import Data, Split
from fedkin.data.sources import SOURCES, hugging_face, leaf
from fedkin.hub.base import Base, is_named
from fedkin.storage import mirror, stores
from fedkin.user_code import tracebacks, user_files

ENTRY_POINTS = "fedkin.sources"


@functools.cache
def source_names() -> list[str]:
    return [*SOURCES, *sorted(entry_points(group=ENTRY_POINTS).names)]


def load(
    settings: Data, split: Split = Split(), spread: Spread = map, seen_by: Base | None = None
) -> Dataset:  # noqa: B008
    """Image files are sized as the pretrained model `seen_by` has them."""
    with seeded("source"):  # all seeds of a study deal the same rows
        dataset = _load(settings, split, spread, seen_by)
    if dataset.split_by != (split.by, split.column):
        key = "split.by" if split.by else "split.column"
        raise InputError(
            f"{key} names a column of a table, or an array beside x and y, and data.source has neither."
            " Folders named train, val and test are the split by themselves."
        )
    if folders.are_parts(dataset.client_names[:10]):
        raise InputError(
            f"The clients are named {' and '.join(dataset.client_names[:10])}, so their test rows would be trained on."
            " Name their column or array in split.column, or give the data as {'train': ..., 'test': ...}."
        )
    if settings.learns not in (None, dataset.task.name):
        raise InputError(
            f"data.source has labels for {dataset.task.name}. Tables and arrays serve {settings.learns}."
        )
    if dataset.task.has_row_classes and len(dataset.label_names) == 2:
        return replace(
            dataset,
            positive=labels.positive(settings.positive, dataset.labels, dataset.label_names),
        )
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
    if isinstance(source, str) and (reference := user_files.split_reference(source)):
        source = user_files.load(*reference)
    elif isinstance(source, str) and source in entry_points(group=ENTRY_POINTS).names:
        source = entry_points(group=ENTRY_POINTS)[source].load()
    if callable(source):
        try:
            source = source()
        except Exception as error:
            raise InputError(
                f"data.source {settings.source} fails: {tracebacks.describe(error)}"
            ) from error
    if isinstance(source, str | Path):
        return _from_path(mirror.local(stores.place(source)), settings, split, spread, seen_by)
    return objects.load(source, settings, split, seen_by)


def _from_path(
    path: Path, settings: Data, split: Split, spread: Spread, seen_by: Base | None
) -> Dataset:
    if not path.exists():
        if path.suffix:
            raise InputError(f"data.source {path} does not exist.")
        raise InputError(
            f"{unknown('data.source', path.name, source_names())} Nor is there a file or folder {path}."
        )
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
