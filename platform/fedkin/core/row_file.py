"""Rows that stay in an .npy file. A process reads those that it is asked for, and keeps none.

The file is not mapped: mapped pages count as a process's memory, and a file that shrinks under a map kills it.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedkin.core.errors import InputError, RunError

BLOCK_BYTES = 16 << 20


def _stamp(found: os.stat_result) -> tuple[int, int]:
    return found.st_size, found.st_mtime_ns


@dataclass(frozen=True, eq=False)
class RowFile:
    path: str
    stamp: tuple[int, int]
    offset: int
    saved: str
    """The type in the file."""
    saved_shape: tuple[int, ...]
    """Of one row in the file."""
    dtype: str
    shape: tuple[int, ...]
    channels_last: bool = False
    index: np.ndarray | None = None
    """Which of the file's rows these are, unless they are all."""
    elsewhere: Callable[[RowFile, np.ndarray], np.ndarray] | None = None
    """How a process that cannot see the file has it read."""

    @classmethod
    def of(cls, path: Path) -> RowFile:
        mapped = np.load(path, mmap_mode="r", allow_pickle=False)
        if not mapped.flags.c_contiguous:
            raise InputError(
                f"{path} is saved column by column. Save np.ascontiguousarray(x) in its place."
            )
        kind, shape = mapped.dtype.str, mapped.shape
        return cls(
            str(path.absolute()), _stamp(path.stat()), mapped.offset, kind, shape[1:], kind, shape
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> RowFile:
        index = rows if self.index is None else self.index[rows]
        return replace(self, index=index, shape=(len(rows), *self.shape[1:]))

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.converted(self.raw(rows))

    def converted(self, raw: np.ndarray) -> np.ndarray:
        raw = raw.transpose(0, 3, 1, 2) if self.channels_last else raw
        with np.errstate(over="ignore"):
            return np.require(raw.reshape(len(raw), *self.shape[1:]), self.dtype, ["C", "W"])

    def raw(self, rows: np.ndarray) -> np.ndarray:
        """As they are saved."""
        rows = rows if self.index is None else self.index[rows]
        with (
            suppress(FileNotFoundError, PermissionError),
            open(self.path, "rb", buffering=0) as file,
        ):
            if _stamp(os.fstat(file.fileno())) == self.stamp:
                return self._from(file.fileno(), rows)
        if self.elsewhere is None:
            raise RunError(
                f"{self.path} has changed or gone since the command began. Run it again."
            )
        return self.elsewhere(replace(self, index=None, elsewhere=None), rows)

    def _from(self, file: int, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), *self.saved_shape), self.saved)
        view, size = (
            found.reshape(-1).view(np.uint8).data,
            found.itemsize * math.prod(self.saved_shape),
        )
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)  # neighbours take one read
        starts, places = (
            (firsts * size).tolist(),
            (self.offset + rows[firsts].astype(np.int64) * size).tolist(),
        )
        for start, end, place in zip(starts, [*starts[1:], len(view)], places):
            while start < end:
                if not (count := os.preadv(file, [view[start:end]], place)):
                    raise RunError(f"{self.path} ends early.")
                start, place = start + count, place + count
        return found

    def blocks(self) -> Iterator[np.ndarray]:
        """The numbers of all rows, a few megabytes' worth at a time."""
        step = max(1, BLOCK_BYTES // (np.dtype(self.saved).itemsize * math.prod(self.saved_shape)))
        return (
            np.arange(start, min(start + step, len(self))) for start in range(0, len(self), step)
        )
