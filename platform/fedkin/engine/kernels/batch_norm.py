"""BatchNorm in training for a stack, together with the ReLU or other clamp that follows it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedkin.engine.kernels import native

UNLIMITED = (-math.inf, math.inf)
MIN_CHANNELS = 8


def normalise(
    x: Tensor,
    tensors: Sequence[Any],
    lengths: Sequence[int],
    eps: float,
    momentum: float,
    limits: Sequence[float],
) -> Tensor | None:
    """Normalise each client's real rows by their statistics, and update the running ones in place.

    Args:
        x: The values, in MAPS.
        tensors: The running mean and variance, the weight and the bias, each [clients × channels].
        lengths: The number of each client's real rows.
        eps: The number that is added to the variance.
        momentum: The batch's share in the new running statistics.
        limits: The lowest and the highest value of the result.

    Returns:
        The result in MAPS, or None where torch must serve.
    """
    clients = len(lengths)
    channels = x.shape[1] // clients
    if any(tensor is None or not tensor.is_contiguous() for tensor in tensors):
        return None
    if min(lengths) < 2 or channels < MIN_CHANNELS:
        return None
    kernel = native.kernel("batch_norm", [x, *tensors])
    if kernel is None:
        return None

    running_mean, running_var, weight, bias = tensors
    positions = math.prod(x.shape[2:])
    real_positions = native.Indices(torch.tensor([length * positions for length in lengths]))
    settings = x.new_tensor([eps, momentum, *limits])
    sizes = (settings, real_positions, clients, len(x) * positions, channels)
    y = _BatchNormKernel.apply(
        x.movedim(1, -1), weight, bias, kernel, sizes, (running_mean, running_var)
    )
    return y.movedim(-1, 1)


class _BatchNormKernel(torch.autograd.Function):
    """The kernel computes the output, or the gradients if it is given that of the output."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        kernel: native.Kernel,
        sizes: tuple[native.Argument, ...],
        running_statistics: tuple[Tensor, Tensor],
    ) -> Tensor:
        x = x.contiguous()
        statistics = x.new_zeros(2, len(weight))
        y = torch.empty_like(x)
        kernel(x, weight, bias, statistics, *sizes, None, y, *running_statistics)
        ctx.kernel = kernel
        ctx.sizes = sizes
        ctx.save_for_backward(x, weight, bias, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, statistics = ctx.saved_tensors
        grad_weight, grad_bias = torch.zeros_like(statistics).unbind()
        gradients = (grad_y.new_empty(grad_y.shape), grad_weight, grad_bias)
        ctx.kernel(x, weight, bias, statistics, *ctx.sizes, grad_y.contiguous(), *gradients)
        return *gradients, None, None, None
