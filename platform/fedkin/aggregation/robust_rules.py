"""Robust stand-ins for the mean. Each takes updates [clients, parameters], unweighted, of which `f` may be faulty."""

import math

import numpy as np
import torch
from torch import Tensor

from fedkin.core.conditions import Aggregate


def _squared_distances(updates: Tensor) -> Tensor:
    """In double precision, since one faulty update may dwarf all the others."""
    products = sum(part @ part.T for part in map(Tensor.double, updates.split(1 << 14, 1)))
    norms = torch.as_tensor(products).diagonal()
    return (norms[:, None] + norms - 2 * products).clamp_min(0)


def trimmed(updates: Tensor, f: int) -> Tensor:
    ordered = torch.from_numpy(np.sort(updates.T.contiguous().numpy()))
    return ordered[:, f : len(updates) - f].mean(1)


def median(updates: Tensor) -> Tensor:
    return trimmed(updates, (len(updates) - 1) // 2)


def krum(updates: Tensor, f: int, keep: int = 1) -> Tensor:
    """Blanchard's: by the nearest n − f − 2 others."""
    nearest = _squared_distances(updates).sort(1).values[:, 1 : max(2, len(updates) - f - 1)]
    return updates[nearest.sum(1).argsort(stable=True)[:keep]].mean(0)


def geometric_median(updates: Tensor, smoothing: float) -> Tensor:
    centre = torch.zeros_like(updates[0])
    for _ in range(3):
        shares = 1 / (updates - centre).norm(dim=1).clamp_min(smoothing)
        centre = shares / shares.sum() @ updates
    return centre


def clipped(updates: Tensor, radius: float, centre: Tensor) -> Tensor:
    offsets = updates - centre
    return centre + (radius / offsets.norm(dim=1).clamp_min(radius)) @ offsets / len(updates)


def nearest_mixed(updates: Tensor, f: int) -> Tensor:
    nearest = _squared_distances(updates).argsort(dim=1, stable=True)[:, : len(updates) - f]
    return (
        torch.zeros(len(updates), len(updates))
        .scatter_(1, nearest, 1 / nearest.shape[1])
        .to(updates)
        @ updates
    )


def apply(
    settings: Aggregate, updates: Tensor, last: Tensor | None, random: np.random.Generator
) -> Tensor:
    """`last` is the rule's result in the round before. Radii follow the updates' median norm."""
    f = min(math.ceil(settings.tolerate * len(updates) - 1e-9), (len(updates) - 1) // 2)
    if settings.before == "nnm":
        updates = nearest_mixed(updates, f)
    elif settings.before == "buckets":
        updates = torch.stack(
            [pair.mean(0) for pair in updates[random.permutation(len(updates))].split(2)]
        )
        f = min(f, (len(updates) - 1) // 2)
    if settings.rule in ("geomedian", "clipped"):
        typical = max(float(updates.norm(dim=1).median()), 1e-12)
        if settings.rule == "geomedian":
            return geometric_median(updates, 0.1 * typical)
        return clipped(updates, typical, torch.zeros_like(updates[0]) if last is None else last)
    if settings.rule in ("krum", "multi-krum"):
        return krum(updates, f, 1 if settings.rule == "krum" else len(updates) - f)
    return median(updates) if settings.rule == "median" else trimmed(updates, f)
