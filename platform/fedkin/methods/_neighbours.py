"""COSMOS's clustering: greedy neighbourhoods of a given radius, and the choice of that radius."""

import math

import numpy as np
import torch
from torch import Tensor

from fedkin.methods import _pool
from fedkin.methods._clusters import unit

CLEAR_GAP = 0.1
"""A gap between two heights is clear if it is this wide, and their ratio is `CLEAR_RATIO`."""
CLEAR_RATIO = 1.25
BLOCK_BYTES = 64 << 20
"""The size of a block of decoded messages, which has no more than `MOST_IN_BLOCK` of them."""
MOST_IN_BLOCK = 1024
ROUNDING = 1e-13
"""A squared distance below this share of the two squared lengths counts as 0."""
FEW_CLIENTS = 45
"""Up to this many clients, `radius_for` tries every distance."""
QUANTILE_ROWS = 1000
"""Beyond that it tries quantiles, of the distances from at most this many clients."""


def distances(
    rows: list[Tensor], columns: list[Tensor], classes: int, cosine: bool = False
) -> Tensor:
    """Return the distance between each two clients' predictions Q on the pool U.

    Messages are decoded a block at a time, so that little is held but the result's four bytes for
    each pair.

    Args:
        rows: Predictions as `_pool.encode` gives them.
        columns: The predictions to compare them with. If it is the same list, the result is
            symmetric, and only half of it is computed.
        classes: The number of classes, C.
        cosine: Whether d_ij is √(1 − cos(Q_i − 1/C, Q_j − 1/C)), which ignores how sure a model is.
            Otherwise it is ‖Q_i − Q_j‖_F / √|U|.

    Returns:
        The distances, [rows, columns].
    """
    is_symmetric = rows is columns
    pool_size = len(rows[0])
    divisor = 2 if cosine else pool_size
    column_step = max(1, BLOCK_BYTES // (8 * pool_size * classes))
    column_step = min(column_step, MOST_IN_BLOCK)
    row_step = 2 * column_step

    result = torch.empty(len(rows), len(columns))
    for i in range(0, len(rows), row_step):
        a, a_squared = _decode_block(rows[i : i + row_step], classes, cosine)
        for j in range(i if is_symmetric else 0, len(columns), column_step):
            b, b_squared = _decode_block(columns[j : j + column_step], classes, cosine)
            lengths = a_squared[:, None] + b_squared
            squares = lengths - 2 * a @ b.T
            squares = squares.where(squares > ROUNDING * lengths, 0) / divisor
            result[i : i + len(a), j : j + len(b)] = squares.sqrt()
    if is_symmetric:
        for i in range(len(rows)):
            result[i + 1 :, i] = result[i, i + 1 :]
    return result


def _decode_block(messages: list[Tensor], classes: int, cosine: bool) -> tuple[Tensor, Tensor]:
    """Return the messages as points, [messages, pool · classes], and their squared lengths."""
    points = torch.stack([_pool.decode(q, classes).flatten() for q in messages]).double()
    if cosine:
        points = unit(points - 1 / classes)
    return points, torch.linalg.vecdot(points, points)


def merge_heights(distances: np.ndarray) -> np.ndarray:
    """Return the heights of single linkage in order: the edges of a minimum spanning tree."""
    to_tree = distances[0].copy()
    outside = np.arange(len(distances)) > 0
    heights = []
    while outside.any():
        nearest = int(np.where(outside, to_tree, np.inf).argmin())
        heights.append(to_tree[nearest])
        outside[nearest] = False
        to_tree = np.minimum(to_tree, distances[nearest])
    return np.sort(heights)


def auto_radius(distances: np.ndarray) -> float:
    """Return the largest distance below a clear gap in the upper half of the merge heights.

    Without such a gap it is the largest distance of all, which gives one cluster.
    """
    if len(distances) >= 3:
        upper_half = merge_heights(distances)[len(distances) // 2 - 1 :]
        widest = int(np.diff(upper_half).argmax())
        below, above = upper_half[widest : widest + 2]
        if above - below >= CLEAR_GAP and above >= CLEAR_RATIO * below:
            return float(distances.max(where=distances < above, initial=0))
    return float(distances.max())


def radius_for(distances: np.ndarray, count: int) -> float:
    """Return the least distance that gives at most `count` clusters.

    With many clients, only a thousand quantiles of the distances are tried.
    """
    candidates = distances
    if len(distances) > FEW_CLIENTS:
        stride = math.ceil(len(distances) / QUANTILE_ROWS)
        candidates = np.quantile(distances[::stride], np.linspace(0, 1, 1001), method="lower")
    radii = np.unique(np.append(candidates, distances.max()))
    sufficient = (radius for radius in radii if -1 not in greedy_clusters(distances, radius, count))
    return float(next(sufficient))


def greedy_clusters(distances: np.ndarray, radius: float, most: int | None = None) -> list[int]:
    """Make a cluster of the free client with the most free neighbours and of those, and repeat.

    Args:
        distances: The distances between clients, [clients, clients].
        radius: The distance within which two clients are neighbours.
        most: The number of clusters after which to stop.

    Returns:
        Each client's cluster, which is -1 for those who are left after `most` clusters.
    """
    is_near = distances <= radius
    labels = np.full(len(distances), -1)
    free_neighbours = is_near.sum(1, dtype=np.int32)
    for label in range(most or len(distances)):
        is_free = labels < 0
        if not is_free.any():
            break
        centre = np.where(is_free, free_neighbours, -1).argmax()
        members = is_near[centre] & is_free
        labels[members] = label
        free_neighbours -= is_near[members].sum(0, dtype=np.int32)
    return labels.tolist()
