"""BatchNorm in training for a stack's MAPS, together with the ReLU or other clamp that follows it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedkin.engine.kernels import native

UNLIMITED = (-math.inf, math.inf)
FEWEST_CHANNELS = 8


def normalise(
    x: Tensor,
    tensors: Sequence[Any],
    lengths: Sequence[int],
    eps: float,
    momentum: float,
    limits: Sequence[float],
) -> Tensor | None:
    """`tensors` are the running mean and variance, the weight and the bias, all flat. None where torch must serve."""
    whole = all(value is not None and value.is_contiguous() for value in tensors)
    if not whole or min(lengths) < 2 or x.shape[1] < FEWEST_CHANNELS * len(lengths):
        return None
    if not (kernel := native.kernel("batch_norm", [x, *tensors])):
        return None
    places = math.prod(x.shape[2:])
    counts = native.Indices(torch.tensor([length * places for length in lengths]))
    sizes = (
        x.new_tensor([eps, momentum, *limits]),
        counts,
        len(lengths),
        len(x) * places,
        x.shape[1] // len(lengths),
    )
    return _Normalise.apply(x.movedim(1, -1), *tensors[2:], (kernel, sizes, tensors[:2])).movedim(
        -1, 1
    )


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, given: tuple[Any, ...]
    ) -> Tensor:
        ctx.kernel, ctx.sizes, running = given
        x, statistics = x.contiguous(), x.new_zeros(2, len(weight))
        ctx.kernel(
            x, weight, bias, statistics, *ctx.sizes, None, y := torch.empty_like(x), *running
        )
        ctx.save_for_backward(x, weight, bias, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        below, own = slope.new_empty(slope.shape), torch.zeros_like(ctx.saved_tensors[3]).unbind()
        ctx.kernel(*ctx.saved_tensors, *ctx.sizes, slope.contiguous(), below, *own)
        return below, *own, None
