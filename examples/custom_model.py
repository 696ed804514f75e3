"""A model of your own: fedkin run model=examples/custom_model.py:residual model.width=12"""

from torch import nn


class Residual(nn.Module):
    """A small convolutional network with one residual block."""

    def __init__(self, channels, classes, width):
        super().__init__()
        self.stem = nn.Conv2d(channels, width, 3, padding=1)
        self.block = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(2, width))
        self.pool = nn.AdaptiveAvgPool2d(4)
        self.head = nn.Linear(16 * width, classes)

    def forward(self, x):
        """Map images [rows, channels, height, width] to logits [rows, classes]."""
        x = self.stem(x).relu()
        x = (x + self.block(x)).relu()
        return self.head(self.pool(x).flatten(1))


def residual(shape, classes, width: int = 8):
    """Build the network. fedkin passes `shape` and `classes`, and the rest are its options.

    Args:
        shape: The shape of one input: channels, height and width.
        classes: The number of outputs.
        width: The channels of each convolution, which the config sets as `model.width`.
    """
    return Residual(shape[0], classes, width)
