"""LayerNorm for a stack's ROWS. torch's takes no weights for each client, and is slow on short rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin.engine.kernels import native


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Over the last axes of x, as many as `weight` has beside its clients."""
    rows, weight, bias = (
        x.reshape(len(x), -1, weight[0].numel()),
        weight.flatten(1),
        bias.flatten(1),
    )
    if kernel := native.kernel("layer_norm", [x, weight, bias]):
        return _LayerNorm.apply(rows, weight, bias, eps, kernel).view(x.shape)
    return torch.addcmul(
        bias[:, None], F.layer_norm(rows, rows.shape[2:], eps=eps), weight[:, None]
    ).view(x.shape)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, kernel: native.Kernel
    ) -> Tensor:
        given = (
            x.contiguous(),
            weight.contiguous(),
            bias.contiguous(),
            x.new_tensor([eps]),
            x.new_empty(*x.shape[:2], 2),
        )
        kernel(*given, *x.shape, None, y := x.new_empty(x.shape), None, None)
        ctx.save_for_backward(*given)
        ctx.kernel = kernel
        return y

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        gradients = slope.new_empty(slope.shape), *map(torch.zeros_like, ctx.saved_tensors[1:3])
        ctx.kernel(*ctx.saved_tensors, *slope.shape, slope.contiguous(), *gradients)
        return *gradients, None, None
