"""Attention over short sequences.

Its many small products and sweeps cost torch more in overhead than in arithmetic.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fedkin.engine.kernels import native

MAX_SCORES = 1 << 16
"""The most scores that one head may have for the kernel to serve."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_mask: Tensor | None,
    scale: float,
) -> Tensor | None:
    """Compute (softmax(scale·query·keyᵀ + mask) ∘ dropout_mask)·value in a kernel.

    Args:
        query: [..., queries, width]
        key: [..., keys, width]
        value: [..., keys, outputs]
        mask: Numbers that are added to the scores, and that broadcast to [..., queries, keys].
        dropout_mask: Factors on the probabilities, [..., queries, keys].
        scale: The factor on the scores.

    Returns:
        [..., queries, outputs], or None where torch must serve.
    """
    queries, width = query.shape[-2:]
    keys = key.shape[-2]
    same_heads = query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    if not same_heads or keys != value.shape[-2] or queries * keys > MAX_SCORES:
        return None
    if mask is not None and mask.requires_grad:
        return None
    sizes = {"QUERIES": queries, "KEYS": keys, "WIDTH": width, "OUTPUTS": value.shape[-1]}
    kernel = native.kernel("attention", [query, key, value, mask, dropout_mask], **sizes)
    if kernel is None:
        return None
    if mask is not None:
        mask = mask.expand(*query.shape[:-1], keys)
    return _Attention.apply(query, key, value, mask, dropout_mask, scale, kernel)


@functools.lru_cache(64)
def _layouts(heads: torch.Size, *strides: tuple[int, ...]) -> tuple[native.Indices, native.Indices]:
    """Return where each head begins in each operand, and how far apart each operand's rows are."""
    head_indices = torch.ones(heads).nonzero()
    strides_by_axis = torch.tensor(strides).T
    starts = head_indices @ strides_by_axis[:-2].contiguous()
    return native.Indices(starts), native.Indices(strides_by_axis[-2].contiguous())


def _with_layouts(query: Tensor, *others: Tensor | None) -> list[native.Argument]:
    """Return the kernel's first arguments: its five strided operands, and then their layouts."""
    arguments: list[native.Argument] = []
    strides = []
    for operand in (query, *others):
        if operand is None:
            arguments.append(None)
            strides.append((0,) * query.dim())
            continue
        if operand.stride(-1) != 1:
            operand = operand.contiguous()
        arguments.append(native.Strided(operand))
        strides.append(operand.stride())
    return [*arguments, *_layouts(query.shape[:-2], *strides)]


class _Attention(torch.autograd.Function):
    """The kernel computes the output, or the gradients if it is given that of the output."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        dropout_mask: Tensor | None,
        scale: float,
        kernel: native.Kernel,
    ) -> Tensor:
        keys, outputs = value.shape[-2:]
        probabilities = query.new_empty(*query.shape[:-1], keys)
        y = query.new_empty(*query.shape[:-1], outputs)
        heads = query.shape[:-2].numel()
        ctx.kernel = kernel
        ctx.common = (query.new_tensor([scale]), dropout_mask, probabilities, heads)
        kernel(*_with_layouts(query, key, value, mask, None), *ctx.common, y, None, None)
        ctx.save_for_backward(query, key, value)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        gradients = [x.new_empty(x.shape) for x in (query, key, value)]
        ctx.kernel(*_with_layouts(query, key, value, None, grad_y), *ctx.common, *gradients)
        return *gradients, None, None, None, None
