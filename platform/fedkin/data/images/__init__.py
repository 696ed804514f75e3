"""Folders of images: `class/file` or `images` beside `masks`, for each client and part of the split or for all."""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.row_file import BLOCK_BYTES, RowFile
from fedkin.data import prepared
from fedkin.data.dataset import Dataset, numbered
from fedkin.data.folders import PARTS, printable
from fedkin.data.images import layout, masks
from fedkin.data.images.planes import SUFFIXES, Header, Size, header, seen_planes, to_array
from fedkin.storage import memory

__all__ = ["SUFFIXES", "read_folder", "read_inputs"]

DEFAULT_SIDE, LARGEST_KEPT = 64, 256
MANY_COPIES = 0.2


def _rows(paths: Sequence[Path], counts: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    rows = np.empty((sum(counts), *shape), np.uint8)
    for path, own in zip(paths, np.split(rows, np.cumsum(counts))):
        planes = [to_array(plane, (shape[1], shape[2]), shape[0]) for plane in seen_planes(path)]
        if len(planes[0]) not in (1, shape[0]):
            raise InputError(f"{printable(path)} has {len(planes[0])} channels, where {shape[0]} are needed.")
        own[:] = planes
    return rows


def read_inputs(paths: Sequence[Path], shape: Sequence[int]) -> tuple[np.ndarray, list[str]]:
    """Images for a model with inputs of `shape`, and the file of each row."""
    counts = [len(header(path).sizes) for path in paths]
    memory.require(sum(counts) * int(np.prod(shape)), f"{sum(counts):,} images", "Give fewer at a time.")
    return _rows(paths, counts, shape), [printable(path) for path, count in zip(paths, counts) for _ in range(count)]


def _hashes(rows: np.ndarray, counts: Sequence[int]) -> list[bytes]:
    return [hashlib.sha1(own.data).digest() for own in np.split(rows, np.cumsum(counts)[:-1])]


def _write(file: Path, shape: Sequence[int], task: tuple[int, Sequence[Path], Sequence[int]]) -> list[bytes]:
    place, paths, counts = task
    prepared.fill(file, place, rows := _rows(paths, counts, shape))
    return _hashes(rows, counts)


def read_folder(folder: Path, side: int | None, spread: prepared.Spread = map) -> Dataset:
    entries = layout.entries(folder)
    paths, drawn = [entry.path for entry in entries], [x.label for x in entries if isinstance(x.label, Path)]
    cache = prepared.Prepared(folder, [*paths, *drawn], side)
    if dataset := cache.found():
        return dataset
    headers = list(map(header, paths))
    counts, channels = [len(own.sizes) for own in headers], max(own.channels for own in headers)
    shape = (channels, *((side, side) if side else _common_size(headers)))
    what, size = f"The {sum(counts):,} images of {shape[1]}×{shape[2]} in {printable(folder)}", math.prod(shape)
    large = sum(counts) * size > prepared.LARGE
    memory.require(
        sum(counts) * (channels * (not large) + 2 * bool(drawn)) * size // channels, what, "Set a smaller data.size."
    )
    if not large:
        return _labelled(entries, headers, x := _rows(paths, counts, shape), _hashes(x, counts))

    def make(home: Path) -> Dataset:
        offset = prepared.create(home / "x.npy", (sum(counts), *shape), np.uint8, what)
        starts, step = np.cumsum([0, *counts]).tolist(), max(1, BLOCK_BYTES // size // max(counts))
        tasks = [
            (offset + starts[i] * size, paths[i : i + step], counts[i : i + step]) for i in range(0, len(paths), step)
        ]
        tasks = [(place, [path.absolute() for path in own], sizes) for place, own, sizes in tasks]
        hashes = [found for part in spread(partial(_write, home / "x.npy", shape), tasks) for found in part]
        return _labelled(entries, headers, RowFile.of(home / "x.npy"), hashes)

    return cache.made(make)


def _labelled(
    entries: Sequence[layout.Entry], headers: Sequence[Header], x: np.ndarray | RowFile, hashes: Sequence[bytes]
) -> Dataset:
    paths, drawn = [entry.path for entry in entries], [x.label for x in entries if isinstance(x.label, Path)]
    counts, size, notices = [len(own.sizes) for own in headers], (x.shape[2], x.shape[3]), list[str]()
    files = np.repeat(np.arange(len(paths)), counts)
    if drawn:
        found = [mask for own in zip(paths, headers, drawn) for mask in _masks_of(*own, size)]
        y, names = masks.classes(found, notices)
    else:
        y, names = numbered(np.repeat([str(entry.label) for entry in entries], counts))
        notices += _doubtful_classes(names)
    clients, client_names = numbered(np.array([e.client for e in entries])[files]) if entries[0].client else (None, [])
    parts = None if entries[0].part is None else np.array([entry.part for entry in entries], np.int8)[files]
    notices += _copies(paths, hashes)
    groups = files if max(counts) > 1 else None
    return Dataset(x, "image", y, names, clients, client_names, notices=notices, groups=groups, parts=parts)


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
    return [f"The folders {' and '.join(alike)} are taken as classes, not as the split: they lie where classes do."]


def _copies(paths: Sequence[Path], hashes: Sequence[bytes]) -> list[str]:
    first: dict[bytes, Path] = {}
    twins = [(path, first.setdefault(own, path)) for path, own in zip(paths, hashes)]
    copies = [(path, twin) for path, twin in twins if path != twin]
    if len(copies) <= MANY_COPIES * len(paths):
        return []
    path, twin = map(printable, copies[0])
    return [f"{len(copies):,} of {len(paths):,} images are read as identical to another, as {path} is to {twin}."]
