"""Dropout's masks on a GPU, where each element is a hash of a seed and of its own position.

A generator for each client would take a launch for each client and layer. A hash gives the masks of
a whole stack in a dozen operations. It also gives a client the same mask alone as in a stack,
however its batch is padded.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedkin.core.devices import move
from fedkin.core.seeding import seed_of

# These are the multipliers of the finalisers in MurmurHash3 and xxHash, as int32.
MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32, 0x27D4EB2F)


@functools.cache
def _odd_number(*key: object) -> int:
    """Return an odd int32 that looks random, and follows from the key."""
    return (seed_of("keyed masks", *key) % 2**32 - 2**31) | 1


@functools.lru_cache(32)
def _positions(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return a number for each element, which depends on its indices and not on the shape."""
    positions = torch.zeros((), dtype=torch.int32, device=device)
    for axis, length in enumerate(shape):
        indices = torch.arange(length, dtype=torch.int32, device=device)
        positions = positions.unsqueeze(-1) + indices * _odd_number("axis", axis)
    return positions


def keys_of(seeds: Sequence[int] | np.ndarray, device: torch.device) -> Tensor:
    """Return seeds of any shape as the keys that `KeyedMasks` takes, int32 [..., 2]."""
    halves = np.asarray(seeds, np.int64)[..., None].view(np.int32)
    return move(torch.from_numpy(halves), device)


class KeyedMasks:
    """The masks of one step, for one client or for a stack. Each draw gives another.

    Args:
        keys: Each client's key for this step, [clients, 2], from `keys_of`.

    Attributes:
        draws: The number of masks that have been drawn.
    """

    def __init__(self, keys: Tensor) -> None:
        self._keys = keys
        self.draws = 0

    def draw(self, shape: Sequence[int], keep: float) -> Tensor:
        """Return booleans [clients, *shape], each of which is true with the chance `keep`."""
        if keep <= 0:  # torch draws nothing either.
            return self._keys.new_zeros(len(self._keys), *shape, dtype=torch.bool)
        self.draws += 1
        first, second = self._keys.T.reshape(2, -1, *[1] * len(shape))
        bits = _positions(tuple(shape), self._keys.device) ^ first
        bits.mul_(MULTIPLIERS[0])
        bits.bitwise_xor_(bits >> 16)
        bits.add_(second + _odd_number("draw", self.draws)).mul_(MULTIPLIERS[1])
        bits.bitwise_xor_(bits >> 15).mul_(MULTIPLIERS[2])
        return bits <= max(round(keep * 2**32) - 1, 0) - 2**31
