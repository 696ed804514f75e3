"""COSMOS's clustering: greedy neighbourhoods of a given radius, and the choice of that radius."""

import numpy as np

CLEAR_GAP, CLEAR_RATIO = 0.1, 1.25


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
            return float(distances[distances < above].max())
    return float(distances.max())


def radius_for(distances: np.ndarray, count: int) -> float:
    """The least distance that gives at most `count` clusters. With many clients, of a thousand quantiles."""
    radii = np.unique(
        np.quantile(distances, np.linspace(0, 1, 1001), method="lower") if len(distances) > 45 else distances
    )
    return float(next(radius for radius in radii if max(greedy_clusters(distances, radius)) < count))


def greedy_clusters(distances: np.ndarray, radius: float) -> list[int]:
    near, labels = distances <= radius, np.full(len(distances), -1)
    while (free := labels < 0).any():
        centre = np.where(free, (near & free).sum(1), -1).argmax()
        labels[near[centre] & free] = labels.max() + 1
    return labels.tolist()
