"""Named arrays as a `Dataset`: a mapping, an .npz file, or a folder of .npy files."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.row_file import RowFile
from fedkin.data import file_types, folders, prepared
from fedkin.data.dataset import Dataset, from_arrays, numbered
from fedkin.data.settings import Data, Split
from fedkin.storage import memory


def how_of(settings: Data) -> dict[str, Any]:
    how = {
        "tokens": bool(settings.tokens),
        "channels": settings.channels,
        "learns": settings.learns,
    }
    return how | {"trusted": settings.trusts("y")}


def are_named(source: Mapping[Any, Any]) -> bool:
    """Whether a mapping holds arrays by their roles, and not data by its client or its part of the split."""
    return "x" in source or {"x_train", "y_train"} <= {str(name).lower() for name in source}


def _key(name: str) -> str:
    return name.lower().removesuffix("_train")


def in_folder(folder: Path) -> dict[str, Path]:
    """Its arrays, if x is among them."""
    found = {
        x.stem: x
        for x in sorted(folder.iterdir())
        if x.suffix.lower() == ".npy" and x.name[0] != "."
    }
    return _keyed(found, str(folder)) if "x" in map(_key, found) else {}


def _keyed(arrays: Mapping[str, Any], what: str) -> dict[str, Any]:
    if twice := [name for name in arrays if list(map(_key, arrays)).count(_key(name)) > 1]:
        raise InputError(
            f"{what} has both {twice[0]} and {twice[1]}, which mean the same. Remove one."
        )
    return {_key(name): value for name, value in arrays.items()}


def _used(settings: Data, split: Split) -> set[str]:
    named = (
        "x",
        "y",
        "client",
        "clients",
        "x_test",
        "y_test",
        split.by,
        split.column,
        settings.time,
    )
    return {*(_key(name) for name in named if name), _key(f"{settings.time}_test")}


def read_folder(folder: Path, settings: Data, split: Split) -> Dataset:
    paths = in_folder(folder)
    used = _used(settings, split) | {
        f"{name}_{word}" for name in "xy" for word in folders.VALIDATION_WORDS
    }
    large = paths["x"].stat().st_size > prepared.LARGE
    if large and "x_test" in paths:
        raise InputError(
            f"{paths['x']} is too large to be joined with x_test in memory. Save all rows in x.npy, and name an"
            " array that says train or test in split.column."
        )

    def array(name: str) -> Any:
        try:
            if name == "x" and large:
                return RowFile.of(paths[name])
            memory.require(
                paths[name].stat().st_size, str(paths[name]), "Only x.npy can stay on disk."
            )
            return np.load(paths[name], allow_pickle=False)
        except InputError:
            raise
        except (ValueError, OSError, EOFError, AttributeError) as error:
            raise InputError(
                f"Cannot read {paths[name]}, which must be a whole array of numbers or text: {error}"
            ) from error

    def read(_: Path | None = None) -> Dataset:
        return from_named(
            {name: array(name) if name in used else None for name in paths},
            str(folder),
            settings,
            split,
        )

    if not large:
        return read()
    how = replace(settings, limit=None), split.by, split.column
    return prepared.PreparedData(folder, list(paths.values()), *how).made(read)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    file_types.require(path, "an .npz file")
    try:
        memory.require(
            _declared_bytes(path), f"The arrays in {path}", "Save fewer rows, or in a smaller type."
        )
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except InputError:
        raise
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Arrays of Python objects are never loaded."
        ) from error


def _declared_bytes(path: Path) -> int:
    """By the arrays' headers. Numbers other than bytes become float32."""
    total, npy = 0, np.lib.format
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                read = (
                    npy.read_array_header_1_0
                    if npy.read_magic(file) == (1, 0)
                    else npy.read_array_header_2_0
                )
                shape, _, dtype = read(file)
            total += math.prod(shape) * (1 if dtype == np.uint8 else max(dtype.itemsize, 4))
    return total


def _join_validation(
    arrays: dict[str, Any], what: str, settings: Data, split: Split
) -> np.ndarray | None:
    """Moves `x_val` and `y_val` to the end of `x` and `y`, and gives each row's part.

    They stay unused if other arrays go with `x`, since those would lack the further rows.
    """
    has_others = split.by or split.column or settings.time or arrays.keys() & {"client", "clients"}
    if has_others or isinstance(arrays["x"], RowFile):
        return None
    for word in folders.VALIDATION_WORDS:
        if {f"x_{word}", f"y_{word}"} <= arrays.keys():
            sizes = len(arrays["y"]), len(arrays[f"y_{word}"])
            for name in "xy":
                pair = arrays[name], arrays.pop(f"{name}_{word}")
                if np.shape(pair[0])[1:] != np.shape(pair[1])[1:]:
                    raise InputError(f"{what} has {name} and {name}_{word} of different shapes.")
                arrays[name] = np.concatenate(pair)
            return np.repeat(np.array([folders.TRAIN, folders.VALIDATION], np.int8), sizes)
    return None


def from_named(arrays: Mapping[str, Any], what: str, settings: Data, split: Split) -> Dataset:
    arrays = _keyed(arrays, what)
    if not {"x", "y"} <= arrays.keys() or ("x_test" in arrays) != ("y_test" in arrays):
        raise InputError(
            f"{what} needs x and y, and may have client, x_test and y_test. It has {', '.join(arrays)}."
        )
    for end in ("", "_test") if settings.time else ():
        if f"y{end}" in arrays:
            time = arrays.get(name := _key(f"{settings.time}{end}"))
            if time is None or np.shape(time) != np.shape(arrays[f"y{end}"]):
                raise InputError(
                    f"For data.time, {what} needs an array {name!r} with a time for each event in y{end}."
                )
            arrays[f"y{end}"] = np.stack([time, arrays[f"y{end}"]], 1)
    given_parts = _join_validation(arrays, what, settings, split)
    x, y, own_test = arrays["x"], arrays["y"], len(arrays.get("y_test", ()))
    if own_test:
        if np.shape(x)[1:] != np.shape(arrays["x_test"])[1:]:
            raise InputError(f"{what} has x and x_test of different shapes.")
        x, y = np.concatenate([x, arrays["x_test"]]), np.concatenate([y, arrays["y_test"]])
    dataset = from_arrays(
        x, y, arrays.get("client", arrays.get("clients")), own_test, **how_of(settings)
    )
    if own_test and settings.merge_test and (split.by or split.column):
        raise InputError(
            f"data.merge_test cannot go with split.by or split.column: {what} has none for x_test."
        )

    def beside(key: str, name: str) -> tuple[np.ndarray, list[str]]:
        if _key(name) not in arrays:
            raise unknown(f"array in {key}", name, arrays)
        if np.shape(arrays[_key(name)]) != (len(y) - own_test,):
            raise InputError(f"The array {name!r} of {key} must have one value for each row of x.")
        return numbered(arrays[_key(name)])

    groups, parts = beside("split.by", split.by)[0] if split.by else None, given_parts
    if split.column:
        codes, words = beside("split.column", split.column)
        if odd := [word for word in words if word.strip().lower() not in folders.PARTS]:
            raise InputError(
                f"The array {split.column!r} has {odd[0]!r}, which is not train, validation or test."
            )
        parts = np.array([folders.PARTS[word.strip().lower()] for word in words], np.int8)[codes]
    if not settings.merge_test and len(torn := np.flatnonzero(folders.torn(groups, parts))):
        raise InputError(
            f"The group of row {torn[0]} is on two sides of the data's own split, against split.by."
        )
    if unused := sorted(arrays.keys() - _used(settings, split)):
        dataset.notices.append(
            f"These arrays are not used: {', '.join(unused)}. Rows for validation go in x, with split.column."
        )
    return replace(dataset, groups=groups, parts=parts, split_by=(split.by, split.column))
