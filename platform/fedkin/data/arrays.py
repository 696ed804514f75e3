"""Reads named arrays as a `Dataset`: a mapping, an .npz file, or a folder of .npy files.

`x` and `y` are required. `client`, `x_test` with `y_test`, and `x_val` with `y_val` are optional,
and the config may name further arrays. Case does not matter, and `x_train` is the same as `x`.
"""

import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedkin.core.errors import InputError, unknown
from fedkin.core.row_file import RowFile
from fedkin.data import file_types, folders, prepared
from fedkin.data.dataset import Dataset, from_arrays, numbered
from fedkin.data.settings import Data, Split
from fedkin.storage import memory

STANDARD_NAMES = ("x", "y", "client", "clients", "x_test", "y_test")
VALIDATION_NAMES = {f"{name}_{word}" for name in "xy" for word in folders.VALIDATION_WORDS}


def options_of(settings: Data) -> dict[str, Any]:
    """Return the keyword arguments of `from_arrays` that follow from the config."""
    return {
        "tokens": bool(settings.tokens),
        "channels": settings.channels,
        "learns": settings.learns,
        "trusted": settings.trusts("y"),
    }


def are_named(source: Mapping[Any, Any]) -> bool:
    """Return whether a mapping's keys name arrays, and not clients or parts of the split."""
    return "x" in source or {"x_train", "y_train"} <= {str(name).lower() for name in source}


def _key(name: str) -> str:
    return name.lower().removesuffix("_train")


def _by_key(arrays: Mapping[str, Any], what: str) -> dict[str, Any]:
    counts = Counter(map(_key, arrays))
    clashing = [name for name in arrays if counts[_key(name)] > 1]
    if clashing:
        raise InputError(
            f"{what} has both {clashing[0]} and {clashing[1]}, which mean the same. Remove one."
        )
    return {_key(name): value for name, value in arrays.items()}


def _used_keys(settings: Data, split: Split) -> set[str]:
    names = [*STANDARD_NAMES, split.by, split.column, settings.time, f"{settings.time}_test"]
    return {_key(name) for name in names if name}


def in_folder(folder: Path) -> dict[str, Path]:
    """Return a folder's .npy files by the arrays' names, or nothing unless `x` is among them."""
    paths = {
        path.stem: path
        for path in sorted(folder.iterdir())
        if path.suffix.lower() == ".npy" and not path.name.startswith(".")
    }
    return _by_key(paths, str(folder)) if "x" in map(_key, paths) else {}


def read_folder(folder: Path, settings: Data, split: Split) -> Dataset:
    """Read a folder of .npy files. A large `x` stays on disk, and is checked only once.

    Raises:
        InputError: If a file cannot be read, or the arrays do not fit together.
    """
    paths = in_folder(folder)
    wanted = _used_keys(settings, split) | VALIDATION_NAMES
    is_large = paths["x"].stat().st_size > prepared.LARGE
    if is_large and "x_test" in paths:
        raise InputError(
            f"{paths['x']} is too large to be joined with x_test in memory. Save all rows in x.npy,"
            " and name an array that says train or test in split.column."
        )

    def read() -> Dataset:
        arrays = dict.fromkeys(paths)  # The others keep their names, for the notice of them.
        for name, path in paths.items():
            if name in wanted:
                arrays[name] = _read_npy(path, on_disk=is_large and name == "x")
        return from_named(arrays, str(folder), settings, split)

    if not is_large:
        return read()
    options = (replace(settings, limit=None), split.by, split.column)
    cache = prepared.PreparedData(folder, list(paths.values()), *options)
    return cache.cached_or_prepared(lambda _: read())


def _read_npy(path: Path, on_disk: bool) -> np.ndarray | RowFile:
    try:
        if on_disk:
            return RowFile.of(path)
        memory.require(path.stat().st_size, str(path), "Only x.npy can stay on disk.")
        return np.load(path, allow_pickle=False)
    except InputError:
        raise
    except (ValueError, OSError, EOFError, AttributeError) as error:
        raise InputError(
            f"Cannot read {path}, which must be a whole array of numbers or text: {error}"
        ) from error


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read all arrays of an .npz file, by their names.

    Raises:
        InputError: If it is no such file, holds Python objects, or would not fit in memory.
    """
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
    """Return the memory that an .npz file's arrays will take, by their headers."""
    total = 0
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                shape, _, dtype = _npy_header(file)
            # Numbers other than bytes will become float32.
            item_bytes = 1 if dtype == np.uint8 else max(dtype.itemsize, 4)
            total += math.prod(shape) * item_bytes
    return total


def _npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def from_named(arrays: Mapping[str, Any], what: str, settings: Data, split: Split) -> Dataset:
    """Make a data set from arrays by their names.

    Args:
        arrays: The arrays. The mapping is not changed.
        what: What to call their source in messages.
        settings: The config's `data` section.
        split: Its `split` section, which may name arrays.

    Raises:
        InputError: If an array is missing, or the arrays do not fit together.
    """
    arrays = _by_key(arrays, what)
    if not {"x", "y"} <= arrays.keys() or ("x_test" in arrays) != ("y_test" in arrays):
        raise InputError(
            f"{what} needs x and y, and may have client, x_test and y_test."
            f" It has {', '.join(arrays)}."
        )
    if settings.time:
        _join_times(arrays, what, settings.time)
    parts = _join_validation(arrays, what, settings, split)
    dataset = _with_test_rows(arrays, what, settings)
    if dataset.own_test and settings.merge_test and (split.by or split.column):
        raise InputError(
            f"data.merge_test cannot go with split.by or split.column: {what} has none for x_test."
        )

    rows = len(dataset.labels) - dataset.own_test
    groups = None
    if split.by:
        groups, _ = _numbered_array(arrays, "split.by", split.by, rows)
    if split.column:
        parts = _parts(arrays, split.column, rows)
    is_torn = folders.torn(groups, parts)
    if is_torn.any() and not settings.merge_test:
        raise InputError(
            f"The group of row {is_torn.argmax()} is on two sides of the data's own split,"
            " against split.by."
        )
    unused = sorted(arrays.keys() - _used_keys(settings, split))
    if unused:
        dataset.notices.append(
            f"These arrays are not used: {', '.join(unused)}."
            " Rows for validation go in x, with split.column."
        )
    return replace(dataset, groups=groups, parts=parts, split_by=(split.by, split.column))


def _join_times(arrays: dict[str, Any], what: str, time: str) -> None:
    """Replace the events in `y`, and those in `y_test`, by pairs of a time and an event."""
    for suffix in ("", "_test"):
        if f"y{suffix}" not in arrays:
            continue
        events = arrays[f"y{suffix}"]
        name = _key(f"{time}{suffix}")
        times = arrays.get(name)
        if times is None or np.shape(times) != np.shape(events):
            raise InputError(
                f"For data.time, {what} needs an array {name!r} with a time for each event in"
                f" y{suffix}."
            )
        arrays[f"y{suffix}"] = np.stack([times, events], 1)


def _join_validation(
    arrays: dict[str, Any], what: str, settings: Data, split: Split
) -> np.ndarray | None:
    """Move `x_val` and `y_val` to the end of `x` and `y`, and return each row's part.

    They stay unused if other arrays go with `x`, since those would lack the further rows.
    """
    has_others = split.by or split.column or settings.time or arrays.keys() & {"client", "clients"}
    if has_others or isinstance(arrays["x"], RowFile):
        return None
    for word in folders.VALIDATION_WORDS:
        if not {f"x_{word}", f"y_{word}"} <= arrays.keys():
            continue
        sizes = (len(arrays["y"]), len(arrays[f"y_{word}"]))
        for name in ("x", "y"):
            validation = arrays.pop(f"{name}_{word}")
            if np.shape(arrays[name])[1:] != np.shape(validation)[1:]:
                raise InputError(f"{what} has {name} and {name}_{word} of different shapes.")
            arrays[name] = np.concatenate([arrays[name], validation])
        return np.repeat(np.array([folders.TRAIN, folders.VALIDATION], np.int8), sizes)
    return None


def _with_test_rows(arrays: Mapping[str, Any], what: str, settings: Data) -> Dataset:
    """Make the data set of `x` and `y`, followed by any `x_test` and `y_test`."""
    x = arrays["x"]
    y = arrays["y"]
    test_rows = len(arrays.get("y_test", ()))
    if test_rows:
        if np.shape(x)[1:] != np.shape(arrays["x_test"])[1:]:
            raise InputError(f"{what} has x and x_test of different shapes.")
        x = np.concatenate([x, arrays["x_test"]])
        y = np.concatenate([y, arrays["y_test"]])
    clients = arrays.get("client", arrays.get("clients"))
    return from_arrays(x, y, clients, test_rows, **options_of(settings))


def _numbered_array(
    arrays: Mapping[str, Any], config_key: str, name: str, rows: int
) -> tuple[np.ndarray, list[str]]:
    """Number the values of the array that a config key names, which has one for each row."""
    if _key(name) not in arrays:
        raise unknown(f"array in {config_key}", name, arrays)
    array = arrays[_key(name)]
    if np.shape(array) != (rows,):
        raise InputError(
            f"The array {name!r} of {config_key} must have one value for each row of x."
        )
    return numbered(array)


def _parts(arrays: Mapping[str, Any], name: str, rows: int) -> np.ndarray:
    """Return each row's part of the split, from the array that `split.column` names."""
    codes, words = _numbered_array(arrays, "split.column", name, rows)
    parts = []
    for word in words:
        part = folders.PARTS.get(word.strip().lower())
        if part is None:
            raise InputError(
                f"The array {name!r} has {word!r}, which is not train, validation or test."
            )
        parts.append(part)
    return np.array(parts, np.int8)[codes]
