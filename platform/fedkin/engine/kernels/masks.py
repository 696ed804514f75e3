"""Dropout's masks, with the same bits as torch's.

torch draws a mask one element at a time, which can take longer than the layers between two masks.
"""

import functools
import math

import torch
from torch import Tensor

from fedkin.engine.kernels import native

FEW_ELEMENTS = 4096
"""The size of a mask up to which torch is as fast as the kernel."""

GENERATOR_STATE_BYTES = 5056
"""The size of the generator's state whose layout the kernel knows."""


def fill(mask: Tensor, keep: float, generator: torch.Generator, axis: int, length: int) -> None:
    """Fill a mask in place with 1/keep or 0, drawing as `bernoulli_` does.

    Args:
        mask: A tensor without gaps in its memory.
        keep: The probability that an element is not zero.
        generator: The generator, which is left as torch would leave it.
        axis: The axis that counts the rows.
        length: How far along that axis the mask is drawn. The rest is set to 0.
    """
    if mask.numel() > FEW_ELEMENTS and mask.shape[axis] > 1:
        kernel = native.kernel("masks", [mask])
        if kernel and _agrees_with_torch(kernel):
            _in_kernel(kernel, mask, keep, generator, axis, length)
            return
    _in_torch(mask, keep, generator, axis, length)


def _in_torch(
    mask: Tensor, keep: float, generator: torch.Generator, axis: int, length: int
) -> None:
    real = mask if length == mask.shape[axis] else mask.zero_().narrow(axis, 0, length)
    real.bernoulli_(keep, generator=generator).div_(keep or 1)


def _in_kernel(
    kernel: native.Kernel,
    mask: Tensor,
    keep: float,
    generator: torch.Generator,
    axis: int,
    length: int,
) -> None:
    state = generator.get_state()
    scale = torch.ones(1).div_(keep or 1)
    threshold = math.ceil(keep * 2**53)
    # In memory, the mask is lines that each run along the whole axis, and begin with the real part.
    line = mask.shape[axis] * mask.stride(axis)
    sizes = (mask.numel() // line, line, length * mask.stride(axis))
    kernel(native.Indices(state.view(torch.int64)), native.Strided(mask), scale, threshold, *sizes)
    generator.set_state(state)


@functools.cache
def _agrees_with_torch(kernel: native.Kernel) -> bool:
    """Try the kernel on one mask, since some builds of torch draw in another way."""
    torch_generator = torch.Generator().manual_seed(1)
    kernel_generator = torch.Generator().manual_seed(1)
    if len(torch_generator.get_state()) != GENERATOR_STATE_BYTES:
        return False
    expected, actual = torch.empty(2, 2, FEW_ELEMENTS)
    _in_torch(expected, 0.7, torch_generator, 0, 2)
    _in_kernel(kernel, actual, 0.7, kernel_generator, 0, 2)
    same_state = torch_generator.get_state().equal(kernel_generator.get_state())
    return same_state and actual.equal(expected)
