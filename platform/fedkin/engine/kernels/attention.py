"""Attention over short sequences, whose many small products and sweeps cost torch more than their arithmetic."""

import functools
from typing import Any

import torch
from torch import Tensor

from fedkin.engine.kernels import native

MOST_SCORES = 1 << 16  # of one head


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    noise: Tensor | None,
    scale: float,
) -> Tensor | None:
    """`mask` is added to the scores, and `noise` multiplies their softmax. None where torch must serve."""
    alike = (
        query.shape[:-2] == key.shape[:-2] == value.shape[:-2] and key.shape[-2] == value.shape[-2]
    )
    if (
        not alike
        or query.shape[-2] * key.shape[-2] > MOST_SCORES
        or (mask is not None and mask.requires_grad)
    ):
        return None
    sizes = {
        "QUERIES": query.shape[-2],
        "KEYS": key.shape[-2],
        "WIDTH": query.shape[-1],
        "OUTPUTS": value.shape[-1],
    }
    kernel = native.kernel("attention", [query, key, value, mask, noise], **sizes)
    mask = None if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
    return _Attention.apply(query, key, value, mask, noise, scale, kernel) if kernel else None


@functools.lru_cache(64)
def _tables(heads: torch.Size, *strides: tuple[int, ...]) -> tuple[native.Indices, native.Indices]:
    """Where each head begins in each operand, and how far apart its rows are."""
    places, steps = torch.ones(heads).nonzero(), torch.tensor(strides).T
    return native.Indices(places @ steps[:-2].contiguous()), native.Indices(steps[-2].contiguous())


def _operands(*given: Any) -> list[Any]:
    lined = [x if x is None or x.stride(-1) == 1 else x.contiguous() for x in given]
    strides = [(0,) * given[0].dim() if x is None else x.stride() for x in lined]
    return [
        *(None if x is None else native.Strided(x) for x in lined),
        *_tables(given[0].shape[:-2], *strides),
    ]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *given: Any) -> Tensor:
        (mask, noise, scale, ctx.kernel), (keys, outputs) = given, value.shape[-2:]
        shares, out = (query.new_empty(*query.shape[:-1], size) for size in (keys, outputs))
        ctx.rest = query.new_tensor([scale]), noise, shares, query.shape[:-2].numel()
        ctx.kernel(*_operands(query, key, value, mask, None), *ctx.rest, out, None, None)
        ctx.save_for_backward(query, key, value)
        return out

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [x.new_empty(x.shape) for x in ctx.saved_tensors]
        ctx.kernel(*_operands(*ctx.saved_tensors, None, slope), *ctx.rest, *gradients)
        return *gradients, None, None, None, None
