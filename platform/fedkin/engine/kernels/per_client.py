"""Applies a convolution that is written for one client to each client of a stack."""

from collections.abc import Callable

import torch
from torch import Tensor


def convolve_each_client(
    convolve: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Return the conv2d of a stack, in MAPS.

    Args:
        convolve: One client's convolution, from images [rows, height, width, in] and filters
            [out, height, width, in] to a result with its channels last.
        x: The input, in MAPS.
        weight: [clients, out, in, height, width]
        bias: [clients, out]
    """
    images = x.movedim(1, -1)
    filters = weight.movedim(2, -1)
    if len(weight) == 1:  # This spares the copies that splitting and joining make.
        y = convolve(images, filters.squeeze(0))
    else:
        y = torch.cat(list(map(convolve, images.chunk(len(weight), -1), filters)), -1)
    if bias is not None:
        y.add_(bias.flatten())
    return y.movedim(-1, 1)
