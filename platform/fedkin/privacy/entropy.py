"""DP-SGD's noise from the operating system's entropy, for real sites.

torch's own generator keeps only 32 bits of a seed, which an attacker can search.
"""

import os

import numpy as np
import torch
from torch import Tensor


def normal(count: int) -> Tensor:
    """Return `count` independent standard normal numbers, in float64."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52))


class SystemNoise:
    """A `NoiseSource` that no seed can repeat. `draws` counts the tensors that it has filled."""

    def __init__(self) -> None:
        self.draws = 0

    def fill(self, tensor: Tensor, deviation: float) -> None:
        """Overwrite `tensor` with noise that has mean 0 and this standard deviation."""
        self.draws += 1
        tensor.copy_(deviation * normal(tensor.numel()).view(tensor.shape))
