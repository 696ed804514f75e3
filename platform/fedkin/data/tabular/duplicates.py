"""Files that repeat another's rows, as a second download or the pooled table beside the sites' own does."""

from collections.abc import Sequence

import numpy as np
import scipy

from fedkin.core.errors import InputError
from fedkin.data.tabular.columns import Column

FEWEST_ROWS = 50
NEARLY_ALL = 0.9
MIXER = np.uint64(0x9E3779B97F4A7C15)


def refuse_repeated_files(
    columns: Sequence[Column], file_of: np.ndarray, names: Sequence[str]
) -> None:
    """Such rows would be both trained on and tested. Only files whose own rows differ from each other can tell."""
    if len(names) < 2:
        return
    distinct, kinds = np.unique(_hashes(columns), return_inverse=True)
    shape = len(names), len(distinct)
    holds = scipy.sparse.csr_array((np.ones(len(kinds), bool), (file_of, kinds)), shape).astype(
        np.int64
    )
    sizes = holds.sum(1)
    telling = np.flatnonzero((sizes >= FEWEST_ROWS) & (sizes >= NEARLY_ALL * np.bincount(file_of)))
    shared = (holds[telling] @ holds[telling].T).tocoo()
    for first, second, count in zip(telling[shared.row], telling[shared.col], shared.data):
        if first != second and count >= NEARLY_ALL * sizes[first]:
            raise InputError(
                f"{count:,} of the {sizes[first]:,} different rows of {names[first]} are also in {names[second]}, so"
                " test rows would be trained on. Remove one of them, or name the column of the person in split.by."
            )


def _hashes(columns: Sequence[Column]) -> np.ndarray:
    hashes = np.zeros(len(columns[0].values), np.uint64)
    for column in columns:
        hashes = (hashes ^ (column.values + 0.0).view(np.uint64)) * MIXER
        hashes ^= hashes >> np.uint64(32)
    return hashes
