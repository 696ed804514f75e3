"""Pieces that several models share."""

from itertools import pairwise

from torch import nn

from fedkin.core.errors import InputError

Shape = tuple[int, ...]


def channels_of(shape: Shape) -> int:
    if len(shape) != 3:
        raise InputError(
            f"This model needs images, and the inputs have shape {shape}. `mlp` takes any shape."
        )
    return shape[0]


def dense(*sizes: int, dropout: float = 0.0) -> list[nn.Module]:
    """Flatten, then dense layers with ReLU between them."""
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [
            nn.Linear(inputs, outputs),
            nn.ReLU(),
            *([nn.Dropout(dropout)] if dropout else []),
        ]
    return [*layers, nn.Linear(sizes[-2], sizes[-1])]


def normed(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def pooled_head(features: int, *sizes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), *dense(features, *sizes)]


def kaiming(model: nn.Sequential) -> nn.Sequential:
    """He's initialisation, without which deep networks that lack normalisation barely start."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return model
