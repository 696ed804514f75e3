"""Folders of images: `class/file` or `images` beside `masks`, for each client and part of the split or for all."""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from fedkin.core.errors import InputError
from fedkin.core.row_file import BLOCK_BYTES, RowFile
from fedkin.data import prepared
from fedkin.data.dataset import Dataset, numbered
from fedkin.data.folders import PARTS, printable
from fedkin.data.images import layout, masks
from fedkin.data.images.layout import files_in
from fedkin.data.images.planes import (
    SUFFIXES,
    Header,
    Size,
    header,
    open_image,
    seen_planes,
    to_array,
)
from fedkin.hub.base import Base, pictures
from fedkin.storage import memory

__all__ = ["SUFFIXES", "files_in", "read_cells", "read_folder", "read_inputs"]

DEFAULT_SIDE, LARGEST_KEPT = 64, 256
MANY_COPIES = 0.2


def _sized(image: Image.Image, shape: Sequence[int], seen_by: Base | None) -> np.ndarray:
    return pictures(seen_by)(image) if seen_by else to_array(image, (shape[1], shape[2]), shape[0])


def _shape(headers: Sequence[Header], side: int | None, seen_by: Base | None) -> tuple[int, ...]:
    if seen_by:
        return pictures(seen_by).black.shape
    return max(own.channels for own in headers), *((side, side) if side else _common_size(headers))


def read_cells(
    cells: pa.ChunkedArray, rows: np.ndarray, side: int | None, seen_by: Base | None
) -> np.ndarray:
    """Some rows of a column in which each image has its `bytes` or its `path`."""

    def opened(row: int) -> Image.Image:
        if not (cell := cells[int(row)].as_py()):
            raise InputError(f"Row {row} of the data set has no image.")
        return open_image(cell["bytes"]) if cell["bytes"] else seen_planes(Path(cell["path"]))[0]

    shape = _shape(
        [] if seen_by else [Header([x.size[::-1]], len(x.mode)) for x in map(opened, rows)],
        side,
        seen_by,
    )
    memory.require(
        2 * len(rows) * math.prod(shape), f"{len(rows):,} images", "Set a smaller data.size."
    )
    return np.stack([_sized(opened(row), shape, seen_by) for row in rows])


def _rows(
    paths: Sequence[Path], counts: Sequence[int], shape: Sequence[int], seen_by: Base | None
) -> np.ndarray:
    rows = np.empty((sum(counts), *shape), np.uint8)
    for path, own in zip(paths, np.split(rows, np.cumsum(counts))):
        planes = [_sized(plane, shape, seen_by) for plane in seen_planes(path)]
        if len(planes[0]) not in (1, shape[0]):
            raise InputError(
                f"{printable(path)} has {len(planes[0])} channels, where {shape[0]} are needed."
            )
        own[:] = planes
    return rows


def read_inputs(
    paths: Sequence[Path], shape: Sequence[int], seen_by: Base | None = None
) -> tuple[np.ndarray, list[str]]:
    """Images for a model with inputs of `shape`, and the file of each row."""
    counts = [len(header(path).sizes) for path in paths]
    memory.require(
        sum(counts) * int(np.prod(shape)), f"{sum(counts):,} images", "Give fewer at a time."
    )
    return _rows(paths, counts, shape, seen_by), [
        printable(path) for path, count in zip(paths, counts) for _ in range(count)
    ]


def _hashes(rows: np.ndarray, counts: Sequence[int]) -> list[bytes]:
    return [hashlib.sha1(own.data).digest() for own in np.split(rows, np.cumsum(counts)[:-1])]


def _write(
    file: Path,
    shape: Sequence[int],
    seen_by: Base | None,
    task: tuple[int, Sequence[Path], Sequence[int]],
) -> list[bytes]:
    place, paths, counts = task
    prepared.fill(file, place, rows := _rows(paths, counts, shape, seen_by))
    return _hashes(rows, counts)


def read_folder(
    folder: Path, side: int | None, spread: prepared.Spread = map, seen_by: Base | None = None
) -> Dataset:
    entries = layout.entries(folder)
    paths, drawn = (
        [entry.path for entry in entries],
        [x.label for x in entries if isinstance(x.label, Path)],
    )
    cache = prepared.PreparedData(folder, [*paths, *drawn], side, *filter(None, [seen_by]))
    if dataset := cache.found():
        return dataset
    headers = list(map(header, paths))
    counts, shape = [len(own.sizes) for own in headers], _shape(headers, side, seen_by)
    channels = shape[0]
    what, size = (
        f"The {sum(counts):,} images of {shape[1]}×{shape[2]} in {printable(folder)}",
        math.prod(shape),
    )
    large = sum(counts) * size > prepared.LARGE
    memory.require(
        sum(counts) * (channels * (not large) + 2 * bool(drawn)) * size // channels,
        what,
        "Set a smaller data.size.",
    )
    if not large:
        return _labelled(
            entries, headers, x := _rows(paths, counts, shape, seen_by), _hashes(x, counts)
        )

    def make(home: Path) -> Dataset:
        offset = prepared.create(home / "x.npy", (sum(counts), *shape), np.uint8, what)
        starts, step = np.cumsum([0, *counts]).tolist(), max(1, BLOCK_BYTES // size // max(counts))
        tasks = [
            (offset + starts[i] * size, paths[i : i + step], counts[i : i + step])
            for i in range(0, len(paths), step)
        ]
        tasks = [(place, [path.absolute() for path in own], sizes) for place, own, sizes in tasks]
        hashes = [
            found
            for part in spread(partial(_write, home / "x.npy", shape, seen_by), tasks)
            for found in part
        ]
        return _labelled(entries, headers, RowFile.of(home / "x.npy"), hashes)

    return cache.made(make)


def _labelled(
    entries: Sequence[layout.ImageEntry],
    headers: Sequence[Header],
    x: np.ndarray | RowFile,
    hashes: Sequence[bytes],
) -> Dataset:
    paths, drawn = (
        [entry.path for entry in entries],
        [x.label for x in entries if isinstance(x.label, Path)],
    )
    counts, size, notices = (
        [len(own.sizes) for own in headers],
        (x.shape[2], x.shape[3]),
        list[str](),
    )
    files = np.repeat(np.arange(len(paths)), counts)
    if drawn:
        found = [mask for own in zip(paths, headers, drawn) for mask in _masks_of(*own, size)]
        y, names = masks.classes(found, notices)
    else:
        y, names = numbered(np.repeat([str(entry.label) for entry in entries], counts))
        notices += _doubtful_classes(names)
    clients, client_names = (
        numbered(np.array([e.client for e in entries])[files]) if entries[0].client else (None, [])
    )
    parts = (
        None
        if entries[0].part is None
        else np.array([entry.part for entry in entries], np.int8)[files]
    )
    notices += _copies(paths, hashes)
    groups = files if max(counts) > 1 else None
    return Dataset(
        x,
        "image",
        y,
        names,
        clients,
        client_names,
        notices=notices,
        groups=groups,
        parts=parts,
        from_files=True,
    )


def _common_size(headers: Sequence[Header]) -> Size:
    first, *others = {size for own in headers for size in own.sizes}
    return first if not others and max(first) <= LARGEST_KEPT else (DEFAULT_SIDE, DEFAULT_SIDE)


def _masks_of(path: Path, image: Header, mask: Path, size: Size) -> list[masks.Mask]:
    if (own := header(mask)).sizes != image.sizes:
        raise InputError(f"{printable(path)} and its mask differ in size.")
    return masks.read(mask, size, own.lossy)


def _doubtful_classes(names: Sequence[str]) -> list[str]:
    if len(alike := [name for name in names if name.lower() in PARTS]) < 2:
        return []
    return [
        f"The folders {' and '.join(alike)} are taken as classes, not as the split: they lie where classes do."
    ]


def _copies(paths: Sequence[Path], hashes: Sequence[bytes]) -> list[str]:
    first: dict[bytes, Path] = {}
    twins = [(path, first.setdefault(own, path)) for path, own in zip(paths, hashes)]
    copies = [(path, twin) for path, twin in twins if path != twin]
    if len(copies) <= MANY_COPIES * len(paths):
        return []
    path, twin = map(printable, copies[0])
    return [
        f"{len(copies):,} of {len(paths):,} images are read as identical to another, as {path} is to {twin}."
    ]
