"""Rows and weights for trials of a model."""

import torch
from torch import Tensor

from fedkin.core.weights import Weights
from fedkin.inspection.architecture import Architecture


def rows_of(model: Architecture, count: int, first: int = 0) -> Tensor:
    return model.example[torch.arange(first, first + count) % len(model.example)]


def shaken(weights: Weights, amount: float = 0.1) -> Weights:
    """Other weights near these, with no parameter at zero, where it would hide all that it multiplies."""
    generator = torch.Generator().manual_seed(0)

    def shake(value: Tensor) -> Tensor:
        return value + amount * torch.where(value == 0, 1, value) * torch.randn(
            value.shape, generator=generator
        )

    return weights.map(shake)
