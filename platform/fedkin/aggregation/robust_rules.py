"""Robust rules that take the place of the mean.

Each takes the clients' changes as one tensor [clients, parameters], gives them equal weight, and
returns one change [parameters]. As in the papers, `f` is the number that may be faulty.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fedkin.core.conditions import Aggregate

WEISZFELD_ITERATIONS = 3
COLUMNS_AT_ONCE = 1 << 14


def apply(
    settings: Aggregate, updates: Tensor, previous: Tensor | None, random: np.random.Generator
) -> Tensor:
    """Combine the changes by the rule that a config names.

    Args:
        settings: The config's `aggregate` section.
        updates: The clients' changes, [clients, parameters].
        previous: The rule's result in the round before, around which `clipped` clips.
        random: The stream that forms the buckets.

    Returns:
        The change that stands for all of them, [parameters].
    """
    f = min(math.ceil(settings.tolerate * len(updates) - 1e-9), _largest_minority(updates))
    if settings.before == "nnm":
        updates = nearest_mixed(updates, f)
    elif settings.before == "buckets":
        updates = bucketed(updates, random)
        f = min(f, _largest_minority(updates))

    match settings.rule:
        case "geomedian":
            return geometric_median(updates, 0.1 * _typical_norm(updates))
        case "clipped":
            centre = torch.zeros_like(updates[0]) if previous is None else previous
            return clipped(updates, _typical_norm(updates), centre)
        case "krum":
            return krum(updates, f)
        case "multi-krum":
            return krum(updates, f, keep=len(updates) - f)
        case "median":
            return median(updates)
        case _:
            return trimmed(updates, f)


def trimmed(updates: Tensor, f: int) -> Tensor:
    """Return each coordinate's mean, without its `f` lowest and `f` highest values."""
    ordered = torch.from_numpy(np.sort(updates.T.contiguous().numpy()))
    return ordered[:, f : len(updates) - f].mean(1)


def median(updates: Tensor) -> Tensor:
    """Return each coordinate's median."""
    return trimmed(updates, _largest_minority(updates))


def krum(updates: Tensor, f: int, keep: int = 1) -> Tensor:
    """Return the mean of the `keep` updates that lie closest to their nearest n − f − 2 others.

    This is the rule of Blanchard et al.
    """
    distances = _squared_distances(updates).sort(1).values
    scores = distances[:, 1 : max(2, len(updates) - f - 1)].sum(1)
    return updates[scores.argsort(stable=True)[:keep]].mean(0)


def geometric_median(updates: Tensor, smoothing: float) -> Tensor:
    """Approach the geometric median by Weiszfeld's steps. No distance is under `smoothing`."""
    centre = torch.zeros_like(updates[0])
    for _ in range(WEISZFELD_ITERATIONS):
        shares = 1 / (updates - centre).norm(dim=1).clamp_min(smoothing)
        centre = shares / shares.sum() @ updates
    return centre


def clipped(updates: Tensor, radius: float, centre: Tensor) -> Tensor:
    """Return the mean of the updates, once each is pulled to within `radius` of `centre`."""
    offsets = updates - centre
    factors = radius / offsets.norm(dim=1).clamp_min(radius)
    return centre + factors @ offsets / len(updates)


def nearest_mixed(updates: Tensor, f: int) -> Tensor:
    """Replace each update by the mean of the n − f that are nearest to it, itself included."""
    count = len(updates)
    nearest = _squared_distances(updates).argsort(dim=1, stable=True)[:, : count - f]
    mixing = torch.zeros(count, count).scatter_(1, nearest, 1 / nearest.shape[1])
    return mixing.to(updates) @ updates


def bucketed(updates: Tensor, random: np.random.Generator) -> Tensor:
    """Return the means of random pairs of updates, [pairs, parameters]."""
    shuffled = updates[random.permutation(len(updates))]
    return torch.stack([pair.mean(0) for pair in shuffled.split(2)])


def _largest_minority(updates: Tensor) -> int:
    return (len(updates) - 1) // 2


def _typical_norm(updates: Tensor) -> float:
    """Return the median norm of the updates, which the rules' radii follow."""
    return max(float(updates.norm(dim=1).median()), 1e-12)


def _squared_distances(updates: Tensor) -> Tensor:
    """Return [clients, clients] in double precision, since a faulty update may dwarf the others."""
    blocks = (block.double() for block in updates.split(COLUMNS_AT_ONCE, 1))
    products = torch.as_tensor(sum(block @ block.T for block in blocks))
    norms = products.diagonal()
    return (norms[:, None] + norms - 2 * products).clamp_min(0)
