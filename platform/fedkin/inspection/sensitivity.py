"""PLayer-FL's measure of how much each layer matters, which the layer study shows too."""

import torch
from torch import Tensor

from fedkin.core.layout import Layer
from fedkin.core.weights import Weights


def sensitivity(weights: Weights, gradient: Weights) -> Tensor:
    """Return F_l = s_1 + … + s_l, where s_k is the mean of (θ·g)² over layer k's kernels.

    Args:
        weights: θ, a whole model.
        gradient: g, the gradient of the loss at θ.

    Returns:
        A float64 tensor [layers], in forward order.
    """
    importances = [_importance(layer, weights, gradient) for layer in weights.layout.layers]
    return torch.stack(importances).cumsum(0)


def _importance(layer: Layer, weights: Weights, gradient: Weights) -> Tensor:
    if not layer.kernels:
        return torch.zeros((), dtype=torch.float64)
    products = [(weights[key].double() * gradient[key]).flatten() for key in layer.kernels]
    return torch.cat(products).square().mean()
