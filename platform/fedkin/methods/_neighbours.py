"""COSMOS's clustering: greedy neighbourhoods of a given radius, and the choice of that radius."""

import numpy as np
import torch
from torch import Tensor

from fedkin.methods import _pool
from fedkin.methods._clusters import unit

CLEAR_GAP, CLEAR_RATIO = 0.1, 1.25
BLOCK_BYTES, ROUNDING, QUANTILE_ROWS = 64 << 20, 1e-13, 1000


def distances(
    rows: list[Tensor], columns: list[Tensor], classes: int, cosine: bool = False
) -> Tensor:
    """d_ij = ‖Q_i − Q_j‖_F / √|U|, or √(1 − cos(Q_i − 1/C, Q_j − 1/C)), which ignores how sure a model is.

    Messages are decoded a block at a time, so that little is held but the result's four bytes for each pair.
    """

    def block(messages: list[Tensor]) -> tuple[Tensor, Tensor]:
        points = torch.stack([_pool.decode(q, classes).flatten() for q in messages]).double()
        points = unit(points - 1 / classes) if cosine else points
        return points, torch.linalg.vecdot(points, points)

    found, step = (
        torch.empty(len(rows), len(columns)),
        max(1, BLOCK_BYTES // (8 * len(rows[0]) * classes)),
    )
    for i in range(0, len(rows), 2 * (step := min(step, 1024))):
        a, of_a = block(rows[i : i + 2 * step])
        for j in range(i if rows is columns else 0, len(columns), step):
            b, of_b = block(columns[j : j + step])
            squares = (sizes := of_a[:, None] + of_b) - 2 * a @ b.T
            squares = squares.where(squares > ROUNDING * sizes, 0) / (2 if cosine else len(rows[0]))
            found[i : i + len(a), j : j + len(b)] = squares.sqrt()
    for i in range(len(rows) if rows is columns else 0):
        found[i + 1 :, i] = found[i, i + 1 :]
    return found


def merge_heights(distances: np.ndarray) -> np.ndarray:
    """The heights of single linkage, which are the edges of a minimum spanning tree."""
    nearest, outside, heights = distances[0].copy(), np.arange(len(distances)) > 0, []
    while outside.any():
        joined = int(np.where(outside, nearest, np.inf).argmin())
        heights.append(nearest[joined])
        outside[joined] = False
        nearest = np.minimum(nearest, distances[joined])
    return np.sort(heights)


def auto_radius(distances: np.ndarray) -> float:
    """The largest distance below a clear gap in the upper half of the heights; without one, the largest of all."""
    if len(distances) >= 3:
        heights = merge_heights(distances)[max(1, len(distances) // 2) - 1 :]
        widest = int(np.diff(heights).argmax())
        below, above = heights[widest : widest + 2]
        if above - below >= CLEAR_GAP and above >= CLEAR_RATIO * below:
            return float(distances.max(where=distances < above, initial=0))
    return float(distances.max())


def radius_for(distances: np.ndarray, count: int) -> float:
    """The least distance that gives at most `count` clusters. With many clients, of a thousand quantiles."""
    some = distances[:: -(-len(distances) // QUANTILE_ROWS)]
    radii = (
        np.quantile(some, np.linspace(0, 1, 1001), method="lower")
        if len(distances) > 45
        else distances
    )
    radii = np.unique(np.append(radii, distances.max()))
    return float(
        next(radius for radius in radii if min(greedy_clusters(distances, radius, count)) >= 0)
    )


def greedy_clusters(distances: np.ndarray, radius: float, most: int | None = None) -> list[int]:
    """Those who are left after `most` clusters get -1."""
    near, labels = distances <= radius, np.full(len(distances), -1)
    neighbours = near.sum(1, dtype=np.int32)
    for label in range(most or len(distances)):
        if not (free := labels < 0).any():
            break
        taken = near[np.where(free, neighbours, -1).argmax()] & free
        labels[taken] = label
        neighbours -= near[taken].sum(0, dtype=np.int32)
    return labels.tolist()
