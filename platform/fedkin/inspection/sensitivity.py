"""PLayer-FL's measure of how much each layer matters, which the layer study shows too."""

import torch
from torch import Tensor

from fedkin.core.weights import Weights


def sensitivity(weights: Weights, gradient: Weights) -> Tensor:
    """F_l = s_1 + … + s_l in float64, where s_k is the mean of (θ·g)² over layer k's kernels."""
    steps = [
        torch.cat([(weights[key].double() * gradient[key]).flatten() for key in layer.kernels])
        .square()
        .mean()
        if layer.kernels
        else torch.zeros((), dtype=torch.float64)
        for layer in weights.layout.layers
    ]
    return torch.stack(steps).cumsum(0)
