"""LayerNorm for a stack. torch's takes no weights for each client, and is slow on short rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin.engine.kernels import native


def stacked_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalise x [clients, ..., *shape] with each client's weight and bias [clients, *shape]."""
    rows = x.reshape(len(x), -1, weight[0].numel())
    weight = weight.flatten(1)
    bias = bias.flatten(1)
    kernel = native.kernel("layer_norm", [x, weight, bias])
    if kernel:
        y = _LayerNormKernel.apply(rows, weight, bias, eps, kernel)
    else:
        y = torch.addcmul(
            bias[:, None], F.layer_norm(rows, rows.shape[2:], eps=eps), weight[:, None]
        )
    return y.view(x.shape)


class _LayerNormKernel(torch.autograd.Function):
    """The kernel computes the output, or the gradients if it is given that of the output."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, kernel: native.Kernel
    ) -> Tensor:
        statistics = x.new_empty(*x.shape[:2], 2)
        inputs = (x.contiguous(), weight.contiguous(), bias.contiguous(), x.new_tensor([eps]))
        y = x.new_empty(x.shape)
        kernel(*inputs, statistics, *x.shape, None, y, None, None)
        ctx.save_for_backward(*inputs, statistics)
        ctx.kernel = kernel
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        _, weight, bias, *_ = ctx.saved_tensors
        grad_x = grad_y.new_empty(grad_y.shape)
        gradients = (grad_x, torch.zeros_like(weight), torch.zeros_like(bias))
        ctx.kernel(*ctx.saved_tensors, *grad_y.shape, grad_y.contiguous(), *gradients)
        return *gradients, None, None
