"""3×3 convolutions by Winograd's minimal filtering, in as little as a quarter of the products.

A convolution and both its gradients are derivatives of one sum, of y[i]·w[k]·x[i + k]. That is x
times the coefficients of the polynomial y·w, which follow from its values at a few points. So each
point takes one matrix product.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.engine.kernels import native
from fedkin.engine.kernels.per_client import convolve_each_client

POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""The points beside infinity for each side of an output patch. They round less than integers."""

FLOAT_COST = 35
"""The multiplications that take as long as moving one float of a spectrum through memory."""

MIN_GAIN = 1.15
"""The estimated speed-up below which the direct convolution is used."""

ONE_PATCH = (1, 1)


def best_side(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> int | None:
    """Return the fastest side of patch for a conv2d of MAPS, or None if no patch is faster."""
    outputs, inputs, *window = weight.shape[1:]
    if {*stride, *dilation, groups} != {1} or window != [3, 3] or inputs % 16 or outputs % 16:
        return None
    height, width = _output_sides(x, padding)
    pairs = inputs * outputs

    def cost(side: int) -> int:
        down, across = _grid((height, width), side)
        patches = len(x) * down * across
        floats = patches * (inputs + outputs) + pairs
        return (side + 2) ** 2 * (patches * pairs + FLOAT_COST * floats)

    side = min(POINTS, key=cost)
    direct_cost = (len(x) * height * width + FLOAT_COST) * 9 * pairs
    return side if direct_cost >= MIN_GAIN * cost(side) else None


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int], side: int
) -> Tensor | None:
    """Return the conv2d of MAPS with each client's `weight` and `bias`, or None without kernels.

    The output is computed in square patches, whose `side` is a key of `POINTS`.
    """
    transforms = []
    for macros in _macros(side):
        forward = native.kernel("winograd", [x, weight], TRANSPOSED=0, **macros)
        backward = native.kernel("winograd", [x, weight], TRANSPOSED=1, **macros)
        if forward is None or backward is None:
            return None
        transforms.append(_WinogradTransform(side + 2, forward, backward))
    output_sides = _output_sides(x, padding)
    tiling = _Tiling(output_sides, _grid(output_sides, side), (padding[0], padding[-1]))

    def convolve(images: Tensor, filters: Tensor) -> Tensor:
        return _WinogradConvolution.apply(images, filters, transforms, tiling)

    return convolve_each_client(convolve, x, weight, bias)


def _output_sides(x: Tensor, padding: Sequence[int]) -> tuple[int, int]:
    return x.shape[2] + 2 * padding[0] - 2, x.shape[3] + 2 * padding[-1] - 2


def _grid(output_sides: tuple[int, int], side: int) -> tuple[int, int]:
    """Return the number of patches down and across that cover an output."""
    height, width = output_sides
    return (height + side - 1) // side, (width + side - 1) // side


@functools.cache
def _macros(side: int) -> list[dict[str, Any]]:
    """Return winograd.c's macros for the transforms of the input, the weight and the output."""

    def evaluation(terms: int) -> np.ndarray:
        """Return the matrix from a polynomial's coefficients to its values at the points."""
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(POINTS[side], terms, increasing=True), at_infinity])

    def macros(matrix: np.ndarray, stride: int) -> dict[str, Any]:
        in_c = str(matrix.round(12).tolist()).replace("[", "{").replace("]", "}")
        return {"POINTS": side + 2, "SIDE": matrix.shape[1], "STRIDE": stride, "MATRIX": in_c}

    return [
        macros(np.linalg.inv(evaluation(side + 2)).T, stride=side),
        macros(evaluation(3), stride=3),
        macros(evaluation(side), stride=side),
    ]


class _Tiling(NamedTuple):
    """How patches cover one convolution's output."""

    output_sides: tuple[int, int]
    grid: tuple[int, int]
    padding: tuple[int, int]


class _WinogradTransform(NamedTuple):
    """Maps images [count, height, width, channels] to spectra [points², patches, channels].

    Its methods take the `grid` of patches down and across, and the `padding` around an image.
    """

    points: int
    forward_kernel: native.Kernel
    transposed_kernel: native.Kernel

    def __call__(
        self, images: Tensor, grid: Sequence[int], padding: Sequence[int] = (0, 0)
    ) -> Tensor:
        spectra = images.new_empty(self.points**2, len(images) * grid[0] * grid[1], images.shape[3])
        sizes = (*images.shape, *grid, *padding, spectra.stride(0))
        self.forward_kernel(images.contiguous(), spectra, *sizes)
        return spectra

    def transposed(
        self,
        spectra: Tensor,
        shape: Sequence[int],
        grid: Sequence[int],
        padding: Sequence[int] = (0, 0),
    ) -> Tensor:
        """Apply the transform's transpose, which maps spectra to images of `shape`."""
        images = spectra.new_empty(shape)
        self.transposed_kernel(images, spectra, *shape, *grid, *padding, spectra.stride(0))
        return images


class _WinogradConvolution(torch.autograd.Function):
    """One client's convolution, with the channels last in the images, filters and result."""

    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        filters: Tensor,
        transforms: Sequence[_WinogradTransform],
        tiling: _Tiling,
    ) -> Tensor:
        transform_x, transform_weight, transform_y = transforms
        x = transform_x(images, tiling.grid, tiling.padding)
        weight = transform_weight(filters, ONE_PATCH)
        ctx.save_for_backward(x, weight)
        ctx.transforms = transforms
        ctx.tiling = tiling
        ctx.shapes = (images.shape, filters.shape)
        result_shape = (len(images), *tiling.output_sides, len(filters))
        return transform_y.transposed(torch.bmm(x, weight.mT), result_shape, tiling.grid)

    @staticmethod
    def backward(ctx: Any, grad_result: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        transform_x, transform_weight, transform_y = ctx.transforms
        images_shape, filters_shape = ctx.shapes
        _, grid, padding = ctx.tiling
        grad_y = transform_y(grad_result, grid)
        grad_images = None
        grad_filters = None
        if ctx.needs_input_grad[0]:
            grad_x = torch.bmm(grad_y, weight)
            grad_images = transform_x.transposed(grad_x, images_shape, grid, padding)
        if ctx.needs_input_grad[1]:
            grad_weight = torch.bmm(grad_y.mT, x)
            grad_filters = transform_weight.transposed(grad_weight, filters_shape, ONE_PATCH)
        return grad_images, grad_filters, None, None
