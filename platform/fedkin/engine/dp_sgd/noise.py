"""The sources from which DP-SGD draws its Gaussian noise."""

from typing import Protocol

import torch
from torch import Tensor

from fedkin.core.seeding import default_generator, seed_of


class NoiseSource(Protocol):
    """A source of independent Gaussian noise."""

    def fill(self, tensor: Tensor, deviation: float) -> None:
        """Overwrite `tensor` with noise that has mean 0 and this standard deviation."""


class SeededNoise:
    """Noise that follows from a run's seed, so that a simulation can be repeated.

    Anybody who knows the seed can subtract it, so a real site uses another source.
    """

    def __init__(self, stream: tuple[object, ...], device: torch.device) -> None:
        self._generator = torch.Generator(default_generator(device).device)
        self._generator.manual_seed(seed_of(*stream, "noise"))

    def fill(self, tensor: Tensor, deviation: float) -> None:
        """Overwrite `tensor` with noise that has mean 0 and this standard deviation."""
        tensor.normal_(0, deviation, generator=self._generator)
