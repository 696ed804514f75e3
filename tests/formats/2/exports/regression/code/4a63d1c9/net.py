"""A user's own model, with a frozen layer."""

from torch import nn


def net(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, classes))
