"""One client's convolution as a single product of its patches with its weight.

The weight is already a matrix as it lies in memory. oneDNN would lay it out anew for each pass, and
on small images that takes longer than the arithmetic.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin.engine.kernels import native

MANY_OUTPUTS = 256
"""The number of output channels from which copying a patch costs little beside multiplying it."""


def pays(x: Tensor, weight: Tensor, groups: int) -> bool:
    """Say whether this is the fastest way for a conv2d with `weight` [clients, out, in, ...]."""
    clients, outputs, _, *window = weight.shape
    if clients != 1 or groups != 1:
        return False
    return (window == [1, 1] or outputs >= MANY_OUTPUTS) and native.suits(x, weight)


@functools.lru_cache(64)
def _patch_positions(rows: int, sides: tuple[int, ...], *window: tuple[int, int, int]) -> Tensor:
    """Return the position of each patch's pixels in a batch, as [rows, height, width, *window].

    Each axis of the window is given by its size, its stride and its dilation.
    """
    positions = torch.arange(rows * sides[0] * sides[1]).view(rows, *sides)
    for axis, (size, stride, dilation) in enumerate(window, 1):
        span = (size - 1) * dilation + 1
        positions = positions.unfold(axis, span, stride)[..., ::dilation]
    return positions.contiguous()


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """Return the conv2d of one client's MAPS with `weight` [1, out, in, height, width]."""
    # An option may be one number for both axes, so the second is read from the end.
    window = [
        (weight.shape[3], stride[0], dilation[0]),
        (weight.shape[4], stride[-1], dilation[-1]),
    ]
    x = x.movedim(1, -1)
    if any(padding):
        x = F.pad(x, (0, 0, padding[-1], padding[-1], padding[0], padding[0]))
    if any(size * step > 1 for size, step, _ in window):  # Otherwise each pixel is its own patch.
        positions = _patch_positions(len(x), x.shape[1:3], *window)
        x = x.flatten(0, 2).index_select(0, positions.flatten()).view(*positions.shape[:3], -1)
    matrix = weight.movedim(2, -1).reshape(weight.shape[1], -1)
    return F.linear(x, matrix, None if bias is None else bias.flatten()).movedim(-1, 1)
