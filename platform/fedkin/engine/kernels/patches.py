"""One client's convolution as a single product of its patches with its kernel, which is a matrix where it lies.

oneDNN would lay the kernel out anew for each pass, and on small images that takes longer than the arithmetic.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin.engine.kernels import native

MANY_OUTPUTS = 256  # from which copying a patch costs little beside multiplying it


def pays(x: Tensor, weight: Tensor, groups: int) -> bool:
    clients, outputs, _, *window = weight.shape
    return (
        clients == groups == 1
        and (window == [1, 1] or outputs >= MANY_OUTPUTS)
        and native.suits(x, weight)
    )


@functools.lru_cache(64)
def _places(rows: int, sides: tuple[int, ...], *window: tuple[int, int, int]) -> Tensor:
    """[rows, height, width, *window]. Each axis of the window has a size, a stride and a dilation."""
    places = torch.arange(rows * sides[0] * sides[1]).view(rows, *sides)
    for axis, (size, stride, dilation) in enumerate(window, 1):
        places = places.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return places.contiguous()


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    apart: Sequence[int],
) -> Tensor:
    """conv2d of MAPS with `weight` [1, out, in, ...]."""
    x, window = x.movedim(1, -1), [(weight.shape[3 + i], stride[-i], apart[-i]) for i in (0, 1)]
    if any(padding):
        x = F.pad(x, (0, 0, padding[-1], padding[-1], padding[0], padding[0]))
    if any(size * step > 1 for size, step, _ in window):
        places = _places(len(x), x.shape[1:3], *window)
        x = x.flatten(0, 2).index_select(0, places.flatten()).view(*places.shape[:3], -1)
    matrix = weight.movedim(2, -1).reshape(weight.shape[1], -1)
    return F.linear(x, matrix, None if bias is None else bias.flatten()).movedim(-1, 1)
