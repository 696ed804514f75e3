"""Rows and weights with which a model is tried out."""

import torch
from torch import Tensor

from fedkin.core import trees
from fedkin.core.weights import Weights
from fedkin.inspection.architecture import Architecture


def example_rows(model: Architecture, count: int, first: int = 0) -> Tensor:
    """Return `count` of a model's example rows from `first` on, repeating them if need be."""
    return model.example[torch.arange(first, first + count) % len(model.example)]


def perturbed(weights: Weights, amount: float = 0.1) -> Weights:
    """Return other weights near these, always the same ones.

    No parameter stays at zero, where it would hide everything that it multiplies.
    """
    generator = torch.Generator().manual_seed(0)

    def perturb(value: Tensor) -> Tensor:
        scale = amount * torch.where(value == 0, 1, value)
        return value + scale * torch.randn(value.shape, generator=generator)

    return trees.on_cpu(weights).map(perturb)
