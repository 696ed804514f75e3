"""Dropout's masks. torch draws them one element at a time, which can take longer than the layers between them."""

import functools
import math

import torch
from torch import Tensor

from fedkin.engine.kernels import native

FEW_ELEMENTS, STATE_BYTES = 4096, 5056


def fill(mask: Tensor, keep: float, generator: torch.Generator, axis: int, length: int) -> None:
    """Up to `length` along `axis`, a dense `mask` gets 1/keep or 0 as from `bernoulli_`; the rest gets 0."""
    kernel = (
        native.kernel("masks", [mask])
        if mask.numel() > FEW_ELEMENTS and mask.shape[axis] > 1
        else None
    )
    (functools.partial(_natively, kernel) if kernel and _agrees(kernel) else _in_torch)(
        mask, keep, generator, axis, length
    )


def _in_torch(
    mask: Tensor, keep: float, generator: torch.Generator, axis: int, length: int
) -> None:
    real = mask if length == mask.shape[axis] else mask.zero_().narrow(axis, 0, length)
    real.bernoulli_(keep, generator=generator).div_(keep or 1)


def _natively(
    kernel: native.Kernel,
    mask: Tensor,
    keep: float,
    generator: torch.Generator,
    axis: int,
    length: int,
) -> None:
    state, line = generator.get_state(), mask.shape[axis] * mask.stride(axis)
    sizes = math.ceil(keep * 2**53), mask.numel() // line, line, length * mask.stride(axis)
    kernel(
        native.Indices(state.view(torch.int64)),
        native.Strided(mask),
        torch.ones(1).div_(keep or 1),
        *sizes,
    )
    generator.set_state(state)


@functools.cache
def _agrees(kernel: native.Kernel) -> bool:
    """Some builds of torch draw in another way."""
    generators, masks = (
        [torch.Generator().manual_seed(1) for _ in range(2)],
        torch.empty(2, 2, FEW_ELEMENTS),
    )
    if len(generators[0].get_state()) != STATE_BYTES:
        return False
    _in_torch(masks[0], 0.7, generators[0], 0, 2)
    _natively(kernel, masks[1], 0.7, generators[1], 0, 2)
    return masks[0].equal(masks[1]) and generators[0].get_state().equal(generators[1].get_state())
