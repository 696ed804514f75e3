"""The arithmetic of client-level privacy: a bound on each client's update, which may adapt."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

ADAPTATION_RATE = 0.2
"""How fast an adaptive bound moves towards the median norm."""


def clip_jointly(changes: Sequence[Tensor], bound: float, to_zero: bool) -> Tensor:
    """Scale each client's changes in place, so that together their norm is at most `bound`.

    A change that is not finite becomes zero.

    Args:
        changes: For each mean, the clients' changes [clients, parameters].
        bound: The largest norm that is allowed.
        to_zero: Whether all changes become zero, because they only stand in for an empty round.

    Returns:
        Each client's norm before clipping, [clients].
    """
    norms = torch.stack([change.norm(dim=1) for change in changes]).norm(dim=0)
    factors = (bound / norms.clamp_min(bound)).nan_to_num(0)
    if to_zero:
        factors = torch.zeros_like(factors)
    for change in changes:
        change.mul_(factors[:, None]).nan_to_num_(0, 0, 0)
    return norms


def split_noise(noise: float, expected_clients: float) -> tuple[float, float]:
    """Share a noise multiplier between the updates and the count that an adaptive bound needs.

    Returns:
        The multiplier for the updates, and the standard deviation of the noise on the count.
        Together they spend what `noise` alone would.
    """
    if not noise:
        return 0.0, 0.0
    count_deviation = max(expected_clients / 20, noise)
    return (noise**-2 - (2 * count_deviation) ** -2) ** -0.5, count_deviation


def next_bound(bound: float, norms: Tensor, count_noise: float, expected_clients: float) -> float:
    """Move `bound` towards the median of `norms`, by a noisy count of those that lie within it."""
    excess = int((norms <= bound).sum()) - len(norms) / 2
    return bound * math.exp(-ADAPTATION_RATE * (excess + count_noise) / expected_clients)
