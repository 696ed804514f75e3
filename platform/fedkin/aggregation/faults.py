"""Simulated faults: what a faulty client sends in place of its update."""

import numpy as np
import torch
from torch import Tensor

from fedkin.core.conditions import Faulty

DEFAULT_SCALES = {"noise": 1.0, "alie": 1.5, "ipm": 2.0}


def forged(settings: Faulty, honest: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Return the changes that the faulty clients of a round send.

    Args:
        settings: The config's `faulty` section.
        honest: The round's honest changes, which the faulty clients know, [clients, parameters].
        count: The number of faulty clients.
        random: The stream for the fault `noise`.

    Returns:
        A change for each faulty client, [count, parameters].
    """
    if settings.kind not in DEFAULT_SCALES:  # a flip of the sign takes no scale
        return (-honest.mean(0)).expand(count, -1)
    scale = settings.scale or DEFAULT_SCALES[settings.kind]
    if settings.kind == "noise":
        noise = random.standard_normal((count, honest.shape[1]), np.float32)
        return scale * torch.from_numpy(noise)
    if settings.kind == "alie":
        spread = honest.std(0) if len(honest) > 1 else 0.0
        return (honest.mean(0) + scale * spread).expand(count, -1)
    return (honest.mean(0) * -scale).expand(count, -1)
