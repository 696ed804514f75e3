"""A convolution followed by max-pooling, whose backward pass visits only the positions that won."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedkin.engine import native
from fedkin.engine.rules import Pass, convolution

aten = torch.ops.aten
MOST_WEIGHTS = 1 << 16  # of one client's kernel; beyond it the sums leave the cache, and the dense pass is faster
_convolve = convolution(aten.conv2d.default, 3)


def pooled_convolution(
    step: Pass, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any, pool: Sequence[Any], positions: int
) -> Tensor:
    """`options` are conv2d's from the stride on, and `pool` are max_pool2d's, which leaves `positions`."""
    (stride, padding, dilation, groups), (_, outputs, inputs, rows, columns) = options, weight.shape
    kernel = None
    if weight[0].numel() <= MOST_WEIGHTS and set(dilation) == {1} and groups == 1 and weight.requires_grad:
        sizes = {"H": x.shape[2], "W": x.shape[3], "CI": inputs, "KH": rows, "KW": columns, "CO": outputs}
        sizes |= {"SH": stride[0], "SW": stride[-1], "PH": padding[0], "PW": padding[-1]}
        kernel = native.kernel("pooled", x, P=positions, **sizes)
    if kernel is None:
        return aten.max_pool2d(_convolve(step, x, weight, bias, *options), *pool)
    with torch.no_grad():
        pooled, winners = aten.max_pool2d_with_indices(_convolve(step, x, weight, bias, *options), *pool)
    return _Backward.apply(x, weight, bias, (pooled, winners, kernel))


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, computed: tuple[Any, ...]) -> Tensor:
        pooled, ctx.winners, ctx.kernel = computed
        ctx.save_for_backward(x, weight)
        return pooled

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x, slope, winners = (maps.movedim(1, -1).contiguous() for maps in (x, slope, ctx.winners))
        weight = weight.movedim(2, -1).contiguous()
        dx = x.new_empty(x.shape) if ctx.needs_input_grad[0] else None
        dweight, dbias = x.new_empty(weight.shape), x.new_empty(weight.shape[:2])
        ctx.kernel(x, weight, slope, winners, dx, dweight, dbias, len(x), len(weight))
        below = None if dx is None else dx.movedim(-1, 1)
        return below, dweight.movedim(-1, 2), dbias if ctx.needs_input_grad[2] else None, None
