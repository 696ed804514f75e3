"""The sources from which DP-SGD draws its Gaussian noise."""

from typing import Protocol

import torch
from torch import Tensor

from fedkin.core.seeding import default_generator, seed_of

BLOCK_NUMBERS = 1 << 20
"""The most numbers that a client draws ahead on a GPU."""


class NoiseSource(Protocol):
    """A source of independent Gaussian noise."""

    def fill(self, tensor: Tensor, deviation: float) -> None:
        """Overwrite `tensor` with noise that has mean 0 and this standard deviation."""


class SeededNoise:
    """Noise that follows from a run's seed, so that a simulation can be repeated.

    Anybody who knows the seed can subtract it, so a real site uses another source.
    """

    def __init__(self, stream: tuple[object, ...], device: torch.device) -> None:
        self.generator = torch.Generator(default_generator(device).device)
        self.generator.manual_seed(seed_of(*stream, "noise"))

    def fill(self, tensor: Tensor, deviation: float) -> None:
        """Overwrite `tensor` with noise that has mean 0 and this standard deviation."""
        tensor.normal_(0, deviation, generator=self.generator)


class BlockNoise:
    """Seeded noise on a GPU, which is drawn for several steps at once to save launches.

    Args:
        stream: The key from which the noise follows.
        device: The device.
        per_step: The numbers that one step takes.
        steps: The number of steps.
    """

    def __init__(
        self, stream: tuple[object, ...], device: torch.device, per_step: int, steps: int
    ) -> None:
        self._source = SeededNoise(stream, device)
        self._device = device
        self._block_size = per_step * max(1, min(steps, BLOCK_NUMBERS // per_step))
        self._unused = torch.empty(0)

    def take(self, count: int) -> Tensor:
        """Return the next standard normal numbers, which must all belong to one step."""
        if not len(self._unused):
            self._unused = torch.empty(self._block_size, device=self._device)
            self._source.fill(self._unused, 1.0)
        numbers = self._unused[:count]
        self._unused = self._unused[count:]
        return numbers

    def fill(self, tensor: Tensor, deviation: float) -> None:
        """Overwrite `tensor` with noise that has mean 0 and this standard deviation."""
        tensor.copy_(self.take(tensor.numel()).view(tensor.shape)).mul_(deviation)
