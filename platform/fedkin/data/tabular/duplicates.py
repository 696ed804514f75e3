"""The check for files that repeat another file's rows.

A second download does that, and so does a pooled table that lies beside the sites' own.
"""

from collections.abc import Sequence

import numpy as np
import scipy

from fedkin.core.errors import InputError
from fedkin.data.tabular.columns import Column

FEWEST_ROWS = 50
NEARLY_ALL = 0.9
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def refuse_repeated_files(
    columns: Sequence[Column], file_of: np.ndarray, names: Sequence[str]
) -> None:
    """Refuse a file whose rows are nearly all in another, as they would be trained on and tested.

    Only files with many rows that differ from each other are compared, since others may share
    their rows by chance.

    Args:
        columns: The columns of all files, end to end.
        file_of: The number of each row's file.
        names: The files' names, for the message.

    Raises:
        InputError: If there is such a file.
    """
    if len(names) < 2:
        return
    contents = _contents(columns, file_of, len(names))
    sizes = contents.sum(1)
    is_varied = (sizes >= FEWEST_ROWS) & (sizes >= NEARLY_ALL * np.bincount(file_of))
    compared = np.flatnonzero(is_varied)
    shared = (contents[compared] @ contents[compared].T).tocoo()
    for first, second, count in zip(compared[shared.row], compared[shared.col], shared.data):
        if first != second and count >= NEARLY_ALL * sizes[first]:
            raise InputError(
                f"{count:,} of the {sizes[first]:,} different rows of {names[first]} are also in"
                f" {names[second]}, so test rows would be trained on. Remove one of them, or name"
                " the column of the person in split.by."
            )


def _contents(
    columns: Sequence[Column], file_of: np.ndarray, files: int
) -> "scipy.sparse.csr_array":
    """Return a matrix [files, different rows], which is 1 where a file has a row."""
    distinct, row_ids = np.unique(_row_hashes(columns), return_inverse=True)
    entries = (np.ones(len(row_ids), bool), (file_of, row_ids))
    return scipy.sparse.csr_array(entries, (files, len(distinct))).astype(np.int64)


def _row_hashes(columns: Sequence[Column]) -> np.ndarray:
    hashes = np.zeros(len(columns[0].values), np.uint64)
    for column in columns:
        bits = (column.values + 0.0).view(np.uint64)
        hashes = (hashes ^ bits) * HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return hashes
