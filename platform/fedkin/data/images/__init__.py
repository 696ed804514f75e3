"""Folders of images: `class/file` or `images` beside `masks`, for each client and part of the split or for all."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedkin.core.errors import InputError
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


def read_folder(folder: Path, side: int | None) -> Dataset:
    entries, notices = layout.entries(folder), list[str]()
    paths = [entry.path for entry in entries]
    headers = list(map(header, paths))
    counts, channels = [len(own.sizes) for own in headers], max(own.channels for own in headers)
    size = (side, side) if side else _common_size(headers)
    drawn = [entry.label for entry in entries if isinstance(entry.label, Path)]
    memory.require(
        sum(counts) * (channels + 2 * bool(drawn)) * size[0] * size[1],
        f"The {sum(counts):,} images of {size[0]}×{size[1]} in {printable(folder)}",
        "Set a smaller data.size.",
    )
    x, files = _rows(paths, counts, (channels, *size)), np.repeat(np.arange(len(paths)), counts)
    if drawn:
        found = [mask for own in zip(paths, headers, drawn) for mask in _masks_of(*own, size)]
        y, names = masks.classes(found, notices)
    else:
        y, names = numbered(np.repeat([str(entry.label) for entry in entries], counts))
        notices += _doubtful_classes(names)
    clients, client_names = numbered(np.array([e.client for e in entries])[files]) if entries[0].client else (None, [])
    parts = None if entries[0].part is None else np.array([entry.part for entry in entries], np.int8)[files]
    notices += _copies(paths, np.split(x, np.cumsum(counts)))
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


def _copies(paths: Sequence[Path], rows: Sequence[np.ndarray]) -> list[str]:
    first: dict[bytes, Path] = {}
    twins = [(path, first.setdefault(hashlib.sha1(own.data).digest(), path)) for path, own in zip(paths, rows)]
    copies = [(path, twin) for path, twin in twins if path != twin]
    if len(copies) <= MANY_COPIES * len(paths):
        return []
    path, twin = map(printable, copies[0])
    return [f"{len(copies):,} of {len(paths):,} images are read as identical to another, as {path} is to {twin}."]
