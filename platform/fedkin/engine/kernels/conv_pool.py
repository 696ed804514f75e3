"""A convolution followed by max-pooling.

The forward pass does both at once, and the backward pass visits only the positions that won.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedkin.engine.kernels import native

aten = torch.ops.aten

MAX_WEIGHTS = 1 << 16
"""The size of one client's weight beyond which the sums leave the cache, and torch is faster."""

MAX_WINDOW = 16
"""The most positions in a pooling window that fit in the registers."""


class ConvPoolGeometry(NamedTuple):
    """The sizes for which the two kernels are compiled."""

    image: Sequence[int]
    """The input's height and width."""
    weight: Sequence[int]
    """The shape of one client's weight."""
    options: Sequence[Any]
    """The stride, padding, dilation and groups of conv2d."""
    pool: Sequence[Any]
    """The options of max_pool2d."""
    pooled: Sequence[int]
    """The result's height and width."""

    def forward_kernel(self, *operands: Tensor | None) -> native.Kernel | None:
        """Return the kernel for the forward pass, or None where torch must serve."""
        window = _plain_window(*self.pool)
        if window is None:
            return None
        return self._kernel("conv_pool_forward", operands, WH=window[0], WW=window[1])

    def backward_kernel(self, *operands: Tensor | None) -> native.Kernel | None:
        """Return the kernel for the backward pass, or None where torch must serve."""
        return self._kernel("conv_pool_backward", operands, P=math.prod(self.pooled))

    def _kernel(
        self, name: str, operands: Sequence[Tensor | None], **other_sizes: int
    ) -> native.Kernel | None:
        stride, padding, dilation, groups = self.options
        outputs, inputs, window_height, window_width = self.weight
        if math.prod(self.weight) > MAX_WEIGHTS or set(dilation) != {1} or groups != 1:
            return None
        return native.kernel(
            name,
            operands,
            H=self.image[0],
            W=self.image[1],
            CI=inputs,
            KH=window_height,
            KW=window_width,
            CO=outputs,
            SH=stride[0],
            SW=stride[-1],
            PH=padding[0],
            PW=padding[-1],
            **other_sizes,
        )


def pooled_convolution(
    convolve: Callable[[], Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *options: Any,
    pool: Sequence[Any],
    shape: Sequence[int],
) -> Tensor:
    """Return the max-pooled conv2d of a stack, in MAPS.

    Args:
        convolve: A function that gives the convolution alone, for where no kernel serves.
        x: The input, in MAPS.
        weight: [clients, out, in, height, width]
        bias: [clients, out]
        *options: The stride, padding, dilation and groups of conv2d.
        pool: The options of max_pool2d.
        shape: The result's height and width.
    """
    geometry = ConvPoolGeometry(x.shape[2:], weight.shape[1:], options, pool, shape)
    forward = geometry.forward_kernel(x, weight, bias)
    needs_gradient = torch.is_grad_enabled() and any(
        operand is not None and operand.requires_grad for operand in (x, weight, bias)
    )
    if forward and not needs_gradient:
        pooled, _ = _forward(forward, x, weight, bias, shape, with_winners=False)
        return pooled

    backward = geometry.backward_kernel(x, weight, bias) if needs_gradient else None
    if backward is None:
        return aten.max_pool2d(convolve(), *pool)
    with torch.no_grad():
        if forward:
            pooled, winners = _forward(forward, x, weight, bias, shape, with_winners=True)
        else:
            pooled, winners = aten.max_pool2d_with_indices(convolve(), *pool)
    return _ConvPoolBackward.apply(x, weight, bias, (pooled, winners, backward))


def _plain_window(
    size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[int, int] | None:
    """Return the size of pooling windows that lie side by side, if they fit in the registers."""
    window = (size[0], size[-1])
    stride = stride or size
    if window != (stride[0], stride[-1]) or math.prod(window) > MAX_WINDOW:
        return None
    if any(padding) or set(dilation) != {1} or ceil_mode:
        return None
    return window


def _forward(
    kernel: native.Kernel,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    with_winners: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the pooled maps and, if they are wanted, the position that won each window."""
    pooled = x.new_empty(len(x), *shape, len(weight) * weight.shape[1])
    winners = torch.empty_like(pooled, dtype=torch.int64) if with_winners else None
    kernel(
        x.movedim(1, -1).contiguous(),
        weight.movedim(2, -1).contiguous(),
        None if bias is None else bias.contiguous(),
        pooled,
        native.Indices(winners),
        len(x),
        len(weight),
    )
    return pooled.movedim(-1, 1), None if winners is None else winners.movedim(-1, 1)


class _ConvPoolBackward(torch.autograd.Function):
    """Attaches the kernel's backward pass to a result that has already been computed."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, computed: tuple[Any, ...]
    ) -> Tensor:
        # These come in a tuple, so that autograd does not take the result for one of the inputs.
        pooled, ctx.winners, ctx.kernel = computed
        ctx.save_for_backward(x, weight)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, _, needs_bias, _ = ctx.needs_input_grad
        x = x.movedim(1, -1).contiguous()
        weight = weight.movedim(2, -1).contiguous()
        grad_y = grad_y.movedim(1, -1).contiguous()
        winners = native.Indices(ctx.winners.movedim(1, -1).contiguous())

        grad_x = x.new_empty(x.shape) if needs_x else None
        grad_weight = x.new_empty(weight.shape)
        grad_bias = x.new_empty(weight.shape[:2])
        ctx.kernel(x, weight, grad_y, winners, grad_x, grad_weight, grad_bias, len(x), len(weight))
        return (
            None if grad_x is None else grad_x.movedim(-1, 1),
            grad_weight.movedim(-1, 2),
            grad_bias if needs_bias else None,
            None,
        )
