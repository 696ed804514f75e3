"""Small models for tables and images."""

import math
from itertools import pairwise

from torch import nn

from fedkin.models.parts import Shape, channels_of, dense, kaiming, pooled_head


def linear(shape: Shape, classes: int) -> nn.Module:
    """One dense layer: logistic, linear or Cox regression, as the task has it."""
    return nn.Sequential(*dense(math.prod(shape), classes))


def mlp(
    shape: Shape, classes: int, widths: tuple[int, ...] = (200, 200), dropout: float = 0.0
) -> nn.Module:
    """Dense layers of the given widths."""
    return nn.Sequential(*dense(math.prod(shape), *widths, classes, dropout=dropout))


def _two_convolutions(shape: Shape, maps: tuple[int, int], sizes: tuple[int, ...]) -> nn.Module:
    """Return two pooled 5×5 convolutions with so many maps, and dense layers of these sizes."""
    layers: list[nn.Module] = []
    channels = channels_of(shape)
    sides = shape[1:]
    padding = 0 if min(sides) >= 16 else 2  # unpadded, nothing would be left of a smaller image
    for inputs, outputs in pairwise((channels, *maps)):
        layers += [nn.Conv2d(inputs, outputs, 5, padding=padding), nn.ReLU(), nn.MaxPool2d(2)]
        sides = tuple((side + 2 * padding - 4) // 2 for side in sides)
    return nn.Sequential(*layers, *dense(maps[1] * math.prod(sides), *sizes))


def lenet(shape: Shape, classes: int) -> nn.Module:
    """LeNet-5 with ReLU and max-pooling."""
    return _two_convolutions(shape, (6, 16), (120, 84, classes))


def cnn(shape: Shape, classes: int) -> nn.Module:
    """The two-convolution network of FedAvg's paper, as PFLlib has it."""
    return _two_convolutions(shape, (32, 64), (512, classes))


def cnn3(shape: Shape, classes: int) -> nn.Module:
    """PLayer-FL's three-convolution network."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((channels_of(shape), 64, 128, 256)):
        layers += [nn.Conv2d(inputs, outputs, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    return kaiming(nn.Sequential(*layers, *pooled_head(256, 100, classes)))
