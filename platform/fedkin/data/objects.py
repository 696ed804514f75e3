"""Data that is given from Python: tables, arrays and Datasets, alone or named by client and by part of the split."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedkin.core.errors import InputError
from fedkin.core.names import fold
from fedkin.data import arrays, folders, tables
from fedkin.data.dataset import Dataset, from_arrays
from fedkin.data.settings import Data, Split
from fedkin.data.sources import hugging_face
from fedkin.data.tabular import containers
from fedkin.hub.base import Base

Keys = tuple[Any, ...]


def load(source: Any, settings: Data, split: Split, seen_by: Base | None) -> Dataset:
    if containers.is_table(source):
        return tables.load(source, settings, split)
    if hugging_face.is_dataset(source):
        return hugging_face.from_splits({"train": source}, settings, split, seen_by)
    if isinstance(source, Mapping) and arrays.are_named(source):
        return arrays.from_named(source, "The mapping of arrays", settings, split)
    pieces = dict(_pieces(source, (), settings))
    if not pieces or () in pieces:
        return _from_arrays(_arrays(source), settings)
    names = {keys: tuple(map(str, keys)) for keys in pieces}
    if all(map(hugging_face.is_dataset, pieces.values())):
        splits = {"/".join(names[keys]): piece for keys, piece in pieces.items()}
        return hugging_face.from_splits(splits, settings, split, seen_by)
    notices: list[str] = []
    clients, parts = folders.clients_and_parts(list(names.values()), notices)
    if all(map(containers.is_table, pieces.values())):
        dataset = tables.load(tables.Tables(list(pieces.values()), clients, parts), settings, split)
    else:
        dataset = _joined(pieces, clients, parts, settings)
    return replace(dataset, notices=[*notices, *dataset.notices])


def _pieces(source: Any, keys: Keys, settings: Data) -> Iterator[tuple[Keys, Any]]:
    """Each set of labelled rows, with the keys that lead to it. A pair of sets is `train` and `test`."""
    if isinstance(source, Mapping) and not (keys and arrays.are_named(source)):
        for key, piece in source.items():
            yield from _pieces(piece, (*keys, key), settings)
    elif (
        isinstance(source, tuple | list)
        and source
        and all(_is_labelled(piece, settings) for piece in source)
    ):
        if len(source) != 2:
            raise InputError(
                f"The data has {len(source)} sets of rows without names. Give a mapping, whose keys are the clients,"
                " or train, validation and test."
            )
        yield (*keys, "train"), source[0]
        yield (*keys, "test"), source[1]
    else:
        yield keys, source


def _is_labelled(piece: Any, settings: Data) -> bool:
    """Whether it has both inputs and labels, as neither half of `(x, y)` does."""
    if containers.is_table(piece):
        header = {fold(str(name)) for name in getattr(piece, "column_names", piece.columns)}
        if settings.task_type.predicts_tokens:
            return fold(settings.text or "") in header
        return len(header) > 1 and any(fold(name) in header for name in settings.labels)
    is_pair = (
        isinstance(piece, tuple)
        and len(piece) == 2
        and all(getattr(half, "ndim", 0) for half in piece)
    )
    return is_pair or isinstance(piece, torch.utils.data.Dataset) or hugging_face.is_dataset(piece)


def _joined(
    pieces: Mapping[Keys, Any], clients: list[str] | None, parts: np.ndarray | None, settings: Data
) -> Dataset:
    each = [_arrays(piece) for piece in pieces.values()]
    sizes = [len(piece[1]) for piece in each]
    for keys, piece in zip(pieces, each):
        name = "/".join(map(str, keys))
        if len(set(map(len, piece))) > 1:
            raise InputError(
                f"The data of {name!r} has {len(piece[0])} inputs but {len(piece[1])} labels."
            )
        if [array.shape[1:] for array in piece] != [array.shape[1:] for array in each[0]]:
            raise InputError(f"The rows of {name!r} have other shapes than those before them.")
    x, y, *named = map(np.concatenate, zip(*each))
    if named and clients:
        raise InputError(
            "The data names its clients twice: by the mapping's keys, and by an array beside x and y."
        )
    if clients:
        are_numbers = all(name.isdecimal() and str(int(name)) == name for name in clients)
        has_number_keys = any(not isinstance(key, str) for keys in pieces for key in keys)
        named = [
            np.repeat(
                list(map(int, clients)) if are_numbers and has_number_keys else clients, sizes
            )
        ]
    dataset = _from_arrays([x, y, *named], settings)
    return replace(dataset, parts=None if parts is None else np.repeat(parts, sizes))


def _from_arrays(given: Sequence[np.ndarray], settings: Data) -> Dataset:
    clients = given[2] if len(given) > 2 else None
    return from_arrays(given[0], given[1], clients, **arrays.how_of(settings))


def _arrays(source: Any) -> tuple[np.ndarray, ...]:
    """The inputs, the labels and perhaps the clients."""
    if isinstance(source, torch.utils.data.Dataset):
        return _stacked(source)
    if isinstance(source, Mapping) and source.keys() == {"x", "y"}:
        source = source["x"], source["y"]
    is_pair = isinstance(source, tuple | list) and len(source) == 2
    if is_pair or (isinstance(source, tuple) and len(source) == 3):
        try:
            return tuple(np.atleast_1d(np.asarray(array)) for array in source)
        except ValueError as error:
            raise InputError(
                f"The inputs and the labels must each be an array of rows of one shape: {error}"
            ) from error
    raise InputError(
        f"data.source cannot be {source!r:.60}. It takes a name, a path, a DataFrame, (x, y), (x, y, clients),"
        " a torch Dataset, or a mapping to those from clients' names or from train, validation and test."
    )


def _stacked(dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    is_indexed = not isinstance(dataset, torch.utils.data.IterableDataset)
    items = [dataset[row] for row in range(len(dataset))] if is_indexed else list(dataset)
    try:
        x, y = (np.stack([np.asarray(value) for value in column]) for column in zip(*items))
    except ValueError as error:
        raise InputError(
            f"A Dataset must give (input, label) pairs of one shape: {error}"
        ) from error
    return x, y
