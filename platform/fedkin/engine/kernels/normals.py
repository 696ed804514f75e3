"""Gaussian noise as torch's generator for the CPU gives it, up to rounding and many times as fast.

Under DP-SGD, torch takes longer to draw a small model's noise than to train it.
"""

import functools
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from fedkin.engine.kernels import native
from fedkin.engine.kernels.masks import GENERATOR_STATE_BYTES

BLOCK = 16
"""torch draws a tensor of at least this size in blocks, and a smaller one in another way."""


def fill(flat: Tensor, sizes: Sequence[int], deviation: float, generator: torch.Generator) -> None:
    """Fill the parts of a flat tensor in turn, as `normal_` would fill each of them.

    Args:
        flat: A contiguous tensor, which is overwritten.
        sizes: The sizes of its parts.
        deviation: The standard deviation.
        generator: The generator, which is left as torch would leave it.
    """
    kernel = native.kernel("normals", [flat])
    if kernel and _agrees_with_torch(kernel):
        _in_kernel(kernel, flat, sizes, deviation, generator)
    else:
        _in_torch(flat, sizes, deviation, generator)


def _in_torch(
    flat: Tensor, sizes: Sequence[int], deviation: float, generator: torch.Generator
) -> None:
    for part in flat.split(list(sizes)):
        part.normal_(0, deviation, generator=generator)


def _in_kernel(
    kernel: native.Kernel,
    flat: Tensor,
    sizes: Sequence[int],
    deviation: float,
    generator: torch.Generator,
) -> None:
    start = 0
    for are_large, run in groupby(sizes, lambda size: size >= BLOCK):
        run_sizes = list(run)
        parts = flat[start : start + sum(run_sizes)]
        start += len(parts)
        if not are_large:
            _in_torch(parts, run_sizes, deviation, generator)
            continue
        state = generator.get_state()
        counts = (native.Indices(torch.tensor(run_sizes)), len(run_sizes))
        kernel(
            native.Indices(state.view(torch.int64)), parts, flat.new_tensor([deviation]), *counts
        )
        generator.set_state(state)


@functools.cache
def _agrees_with_torch(kernel: native.Kernel) -> bool:
    """Try the kernel on a few tensors, since some builds of torch draw in another way."""
    torch_generator = torch.Generator().manual_seed(1)
    kernel_generator = torch.Generator().manual_seed(1)
    if len(torch_generator.get_state()) != GENERATOR_STATE_BYTES:
        return False
    sizes = (4096, 3, 37, BLOCK)
    expected, actual = torch.empty(2, sum(sizes))
    _in_torch(expected, sizes, 2.0, torch_generator)
    _in_kernel(kernel, actual, sizes, 2.0, kernel_generator)
    same_state = torch_generator.get_state().equal(kernel_generator.get_state())
    return same_state and torch.allclose(actual, expected, rtol=0, atol=2e-5)
