"""Keeps a frozen network's matrices in the half precision of its checkpoint.

A matrix is widened only for the product that uses it. So the network takes half the memory, and
gives what it gives in float32.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HALF_TYPES = (torch.bfloat16, torch.float16)


def is_transposed_dense(layer: nn.Module) -> bool:
    """Say whether a layer is GPT-2's dense layer, whose weight is [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D"


def narrow(network: nn.Module) -> None:
    """Store each dense layer's and embedding's matrix in half precision, where that loses nothing.

    A matrix that any other kind of layer holds too is left as it is.
    """
    holders: dict[Tensor, list[nn.Module]] = {}
    for layer in network.modules():
        for parameter in layer.parameters(recurse=False):
            holders.setdefault(parameter, []).append(layer)

    for matrix, layers in holders.items():
        if not all(_can_widen(layer) and layer.weight is matrix for layer in layers):
            continue
        half_type = next((dtype for dtype in HALF_TYPES if _fits(matrix, dtype)), None)
        if half_type:
            matrix.data = matrix.to(half_type)
            for layer in layers:
                forward = _look_up if type(layer) is nn.Embedding else _multiply
                layer.forward = partial(forward, layer)


def _can_widen(layer: nn.Module) -> bool:
    if type(layer) is nn.Embedding:
        return layer.max_norm is None
    return type(layer) is nn.Linear or is_transposed_dense(layer)


def _fits(matrix: Tensor, dtype: torch.dtype) -> bool:
    """Say whether a type holds a matrix exactly. The first row spares most of the work if not."""
    return all(part.to(dtype).float().equal(part) for part in (matrix[:1], matrix))


def _look_up(layer: Any, ids: Tensor) -> Tensor:
    return F.embedding(ids, layer.weight).float()


def _multiply(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight.T if is_transposed_dense(layer) else layer.weight
    if torch.is_autocast_enabled(x.device.type):  # It chooses the product's type itself.
        return F.linear(x, weight, layer.bias)
    if x.requires_grad:
        return _WidenedProduct.apply(x, weight, layer.bias)
    return F.linear(x, weight.float(), layer.bias)


class _WidenedProduct(torch.autograd.Function):
    """A frozen dense layer. Autograd by itself would keep the widened matrix for the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return F.linear(x, weight.float(), bias).detach()

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, None, None]:
        return grad_y @ ctx.weight.float(), None, None
