"""A U-Net for segmentation."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedkin.models.parts import Shape, channels_of, normed


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(*normed(inputs, outputs), nn.ReLU(), *normed(outputs, outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, channels: int, classes: int, widths: list[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_block, [channels, *widths], widths))
        self.up = nn.ModuleList(_block(3 * width, width) for width in reversed(widths[:-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, block in enumerate(self.down):
            x = block(F.max_pool2d(x, 2, ceil_mode=True) if level else x)
            skips.append(x)
        for block, skip in zip(self.up, reversed(skips[:-1])):
            x = block(torch.cat([skip, F.interpolate(x, size=skip.shape[2:])], 1))
        return self.head(x)


def unet(shape: Shape, classes: int, width: int = 8, depth: int = 2) -> nn.Module:
    """A U-Net that halves the image `depth` times; `width` is the first level's channels."""
    return UNet(channels_of(shape), classes, [width << level for level in range(depth + 1)])
