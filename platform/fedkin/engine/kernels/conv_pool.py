"""A convolution followed by max-pooling, as one forward pass, and a backward pass over the positions that won."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedkin.engine.kernels import native

aten = torch.ops.aten
MOST_WEIGHTS = (
    1 << 16
)  # of one client's kernel; beyond it the sums leave the cache, and the dense pass is faster
LARGEST_WINDOW = 16


class Geometry(NamedTuple):
    image: Sequence[int]
    weight: Sequence[int]
    """One client's shape."""
    options: Sequence[Any]
    """conv2d's, from the stride on."""
    pool: Sequence[Any]
    """max_pool2d's."""
    pooled: Sequence[int]

    def forward(self, *operands: Tensor | None) -> native.Kernel | None:
        window = _plain_window(*self.pool)
        return window and self._kernel("conv_pool_forward", operands, WH=window[0], WW=window[1])

    def backward(self, *operands: Tensor | None) -> native.Kernel | None:
        return self._kernel("conv_pool_backward", operands, P=math.prod(self.pooled))

    def _kernel(
        self, name: str, operands: Sequence[Tensor | None], **more: int
    ) -> native.Kernel | None:
        (stride, padding, dilation, groups), (outputs, inputs, rows, columns) = (
            self.options,
            self.weight,
        )
        if math.prod(self.weight) > MOST_WEIGHTS or set(dilation) != {1} or groups != 1:
            return None
        sizes = {
            "H": self.image[0],
            "W": self.image[1],
            "CI": inputs,
            "KH": rows,
            "KW": columns,
            "CO": outputs,
        }
        sizes |= {"SH": stride[0], "SW": stride[-1], "PH": padding[0], "PW": padding[-1]}
        return native.kernel(name, operands, **sizes, **more)


def pooled_convolution(
    convolve: Callable[[], Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *options: Any,
    pool: Sequence[Any],
    shape: Sequence[int],
) -> Tensor:
    """The pooling leaves images of `shape`. `convolve` gives the convolution alone, where no kernel serves."""
    geometry = Geometry(x.shape[2:], weight.shape[1:], options, pool, shape)
    learns = torch.is_grad_enabled() and any(
        part is not None and part.requires_grad for part in (x, weight, bias)
    )
    forward, backward = (
        geometry.forward(x, weight, bias),
        geometry.backward(x, weight, bias) if learns else None,
    )
    if forward and not learns:
        return _forward(forward, x, weight, bias, shape, False)[0]
    if backward is None:
        return aten.max_pool2d(convolve(), *pool)
    with torch.no_grad():
        if forward:
            pooled, winners = _forward(forward, x, weight, bias, shape, True)
        else:
            pooled, winners = aten.max_pool2d_with_indices(convolve(), *pool)
    return _Backward.apply(x, weight, bias, (pooled, winners, backward))


def _plain_window(
    size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> tuple[int, int] | None:
    """The size of windows that lie side by side, if they fit in the registers."""
    window, apart = (size[0], size[-1]), stride or size
    plain = (
        window == (apart[0], apart[-1]) and not any(padding) and set(dilation) == {1} and not ceil
    )
    return window if plain and math.prod(window) <= LARGEST_WINDOW else None


def _forward(
    kernel: native.Kernel,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    winners: bool,
) -> tuple[Tensor, Tensor | None]:
    pooled = x.new_empty(len(x), *shape, len(weight) * weight.shape[1])
    won = torch.empty_like(pooled, dtype=torch.int64) if winners else None
    given = (
        x.movedim(1, -1).contiguous(),
        weight.movedim(2, -1).contiguous(),
        None if bias is None else bias.contiguous(),
    )
    kernel(*given, pooled, native.Indices(won), len(x), len(weight))
    return pooled.movedim(-1, 1), None if won is None else won.movedim(-1, 1)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, computed: tuple[Any, ...]
    ) -> Tensor:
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
        ctx.kernel(
            x, weight, slope, native.Indices(winners), dx, dweight, dbias, len(x), len(weight)
        )
        below = None if dx is None else dx.movedim(-1, 1)
        return below, dweight.movedim(-1, 2), dbias if ctx.needs_input_grad[2] else None, None
