"""Rows that stay in an .npy file. A process reads those that it is asked for, and keeps none.

The file is not mapped, since mapped pages count as a process's memory, and a file that shrinks
under a map kills the process.
"""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedkin.core.errors import InputError, RunError

BLOCK_BYTES = 16 << 20


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class RowFile:
    """Some or all of the rows of an .npy file, which stands in for an array of them.

    Attributes:
        path: The absolute path of the file.
        stamp: The file's size and time of change, by which a later change is noticed.
        offset: The position in the file of the first row's first byte.
        saved: The type of the numbers in the file.
        saved_shape: The shape of one row in the file.
        dtype: The type in which rows are read.
        shape: The shape of all rows as they are read, [rows, ...].
        channels_last: Whether the file's images have their channels last, which reading undoes.
        index: Which of the file's rows these are, unless they are all of them.
        elsewhere: Reads raw rows for a process that cannot see the file.
    """

    path: str
    stamp: tuple[int, int]
    offset: int
    saved: str
    saved_shape: tuple[int, ...]
    dtype: str
    shape: tuple[int, ...]
    channels_last: bool = False
    index: np.ndarray | None = None
    elsewhere: Callable[[RowFile, np.ndarray], np.ndarray] | None = None

    @classmethod
    def of(cls, path: Path) -> RowFile:
        """Return all rows of a file, of which only the header is read."""
        mapped = np.load(path, mmap_mode="r", allow_pickle=False)
        if not mapped.flags.c_contiguous:
            raise InputError(
                f"{path} is saved column by column. Save np.ascontiguousarray(x) in its place."
            )
        return cls(
            path=str(path.absolute()),
            stamp=_stamp(path.stat()),
            offset=mapped.offset,
            saved=mapped.dtype.str,
            saved_shape=mapped.shape[1:],
            dtype=mapped.dtype.str,
            shape=mapped.shape,
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> RowFile:
        return replace(self, index=self._in_file(rows), shape=(len(rows), *self.shape[1:]))

    def _in_file(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.index is None else self.index[rows]

    @property
    def _row_bytes(self) -> int:
        return np.dtype(self.saved).itemsize * math.prod(self.saved_shape)

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows with these numbers, in the type `dtype` and the layout of `shape`."""
        return self.converted(self.raw(rows))

    def converted(self, raw: np.ndarray) -> np.ndarray:
        """Turn the result of `raw` into that of `read`."""
        if self.channels_last:
            raw = raw.transpose(0, 3, 1, 2)
        with np.errstate(over="ignore"):
            return np.require(raw.reshape(len(raw), *self.shape[1:]), self.dtype, ["C", "W"])

    def raw(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows with these numbers as they are saved, [rows, *saved_shape].

        Raises:
            RunError: If the file has changed or gone, and cannot be read `elsewhere`.
        """
        rows = self._in_file(rows)
        with (
            suppress(FileNotFoundError, PermissionError),
            open(self.path, "rb", buffering=0) as file,
        ):
            if _stamp(os.fstat(file.fileno())) == self.stamp:
                return self._read_from(file, rows)
        if self.elsewhere is None:
            raise RunError(
                f"{self.path} has changed or gone since the command began. Run it again."
            )
        return self.elsewhere(replace(self, index=None, elsewhere=None), rows)

    def _read_from(self, file: io.FileIO, rows: np.ndarray) -> np.ndarray:
        """Read some of the file's rows, with one read for each run of neighbours."""
        result = np.empty((len(rows), *self.saved_shape), self.saved)
        buffer = result.reshape(-1).view(np.uint8).data
        row_bytes = self._row_bytes
        run_starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        starts = (run_starts * row_bytes).tolist()
        ends = [*starts[1:], len(buffer)]
        file_offsets = (self.offset + rows[run_starts].astype(np.int64) * row_bytes).tolist()
        for start, end, file_offset in zip(starts, ends, file_offsets):
            file.seek(file_offset)
            while start < end:
                count = file.readinto(buffer[start:end])
                if not count:
                    raise RunError(f"{self.path} ends early.")
                start += count
        return result

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the numbers of all rows, a few megabytes' worth at a time."""
        step = max(1, BLOCK_BYTES // self._row_bytes)
        for start in range(0, len(self), step):
            yield np.arange(start, min(start + step, len(self)))
