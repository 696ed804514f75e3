"""Data that is too large to be read for each command: it is prepared once, and kept in the user's cache."""

import dataclasses
import json
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedkin.core.numerics import NUMERICS
from fedkin.core.row_file import BLOCK_BYTES, RowFile
from fedkin.data.dataset import Dataset
from fedkin.data.tabular.columns import Column, Field
from fedkin.data.tabular.preprocessing import Preprocessing
from fedkin.storage import caches, files, packs
from fedkin.user_code.own_code import OwnCode

LARGE = 256 << 20
"""Inputs of more bytes stay on disk."""
ABOUT = "dataset.safetensors"
Spread = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""As `map`, in order, but perhaps in other processes of this machine."""


def _name(*parts: Any) -> str:
    return files.digest(json.dumps(parts, default=repr).encode())[:24]


def _stamp(path: Path) -> tuple[str, int, int, int]:
    return str(path), (found := path.stat()).st_size, found.st_mtime_ns, found.st_ctime_ns


class PreparedData:
    def __init__(self, root: Path, sources: Sequence[Path], *how: object) -> None:
        """`how` is whatever else bears on the result. Of one `root` and `how`, only the latest state is kept."""
        fields = [
            field.name
            for kind in (Dataset, Column, Field, RowFile)
            for field in dataclasses.fields(kind)
        ]
        self._cache = caches.data()
        self._home = self._cache.folder / "prepared" / _name(root.absolute(), how)
        self._folder = self._home / _name(
            list(map(_stamp, sources)), NUMERICS, OwnCode().of_folder("data"), fields
        )

    def found(self) -> Dataset | None:
        if not self._folder.exists():
            return None
        self._cache.hold(self._home)
        if not self._cache.is_intact(self._home):
            return None
        with suppress(Exception):  # whatever is wrong with a copy, it is made anew
            unpack = packs.Unpacker({}, [Dataset, Column, Field, RowFile])
            dataset: Dataset = unpack((self._folder / ABOUT).read_bytes())["dataset"]
            if isinstance(dataset.inputs, RowFile):
                dataset.inputs.read(np.arange(1))
            return self._opened(dataset)
        return None

    def _opened(self, dataset: Dataset) -> Dataset:
        if not isinstance(dataset.inputs, list):
            return dataset
        columns = [
            replace(x, values=np.load(self._folder / str(x.values), mmap_mode="r"))
            for x in dataset.inputs
        ]
        return replace(dataset, inputs=columns, cache=str(self._folder))

    def made(self, make: Callable[[Path], Dataset]) -> Dataset:
        """`make(folder)` puts the large arrays there. A column's values are then the name of their file."""
        self._home.parent.mkdir(parents=True, exist_ok=True)
        with files.lock(self._home.with_suffix(".lock")):
            if dataset := self.found():
                return dataset
            shutil.rmtree(self._home, ignore_errors=True)
            self._cache.hold(self._home)
            self._folder.mkdir(parents=True)
            dataset = make(self._folder)
            dataset = replace(dataset, known_digest=self._opened(dataset).digest)
            files.write(self._folder / ABOUT, packs.pack(dataset=dataset))
            self._cache.seal(self._home)
        return self._opened(dataset)


def create(path: Path, shape: tuple[int, ...], dtype: Any, what: str) -> int:
    """An empty .npy file. Returns where its rows begin."""
    files.require_room(path.parent, math.prod(shape) * np.dtype(dtype).itemsize, what)
    return np.lib.format.open_memmap(path, "w+", dtype, shape).offset


def fill(path: Path, place: int, rows: np.ndarray) -> None:
    with path.open("r+b") as file:
        file.seek(place)
        file.write(rows.data)


def encoded(
    dataset: Dataset, preprocessing: Preprocessing, rows: np.ndarray
) -> np.ndarray | RowFile:
    """A table's rows as a model takes them. Each split has statistics of its own, and so a file of its own."""
    assert isinstance(dataset.inputs, list)
    columns, size = dataset.inputs, 4 * preprocessing.shape[0]
    if dataset.cache is None or size * len(rows) <= LARGE:
        return preprocessing.encode([column[rows] for column in columns])
    path = Path(dataset.cache) / f"rows-{_name(preprocessing.described(), packs.digest(rows))}.npy"
    cache = caches.data()
    cache.hold(path)
    with files.lock(path.with_suffix(".lock")):
        if cache.is_intact(path):
            return RowFile.of(path)
        part, step = path.with_suffix(".part"), max(1, BLOCK_BYTES // size)
        kind = preprocessing.encode([column[:1] for column in columns]).dtype
        offset = create(part, (len(rows), *preprocessing.shape), kind, "The encoded table")
        for start in range(0, len(rows), step):
            fill(
                part,
                offset + start * size,
                preprocessing.encode([x[rows[start : start + step]] for x in columns]),
            )
        part.replace(path)
        cache.seal(path)
        return RowFile.of(path)
