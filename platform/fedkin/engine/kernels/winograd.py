"""3×3 convolutions by Winograd's minimal filtering, in as little as a quarter of the multiplications.

A convolution and both its gradients are derivatives of one sum, of y[i]·w[k]·x[i + k]. That is x times the coefficients
of the polynomial y·w, which follow from its values at a few points. So each point takes one matrix product.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedkin.engine.kernels import native

POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""For each side of an output patch, those beside infinity. These round less than the usual whole numbers."""
FLOAT_COST = (
    35  # multiplications that take as long as moving one float of a spectrum through memory
)
LEAST_GAIN = 1.15


class _WinogradTransform(NamedTuple):
    points: int
    there: native.Kernel
    back: native.Kernel

    def __call__(
        self, images: Tensor, grid: Sequence[int], corner: Sequence[int] = (0, 0)
    ) -> Tensor:
        """`grid` counts the patches down and across."""
        spectra = images.new_empty(self.points**2, len(images) * grid[0] * grid[1], images.shape[3])
        self.there(images.contiguous(), spectra, *images.shape, *grid, *corner, spectra.stride(0))
        return spectra

    def transposed(
        self,
        spectra: Tensor,
        shape: Sequence[int],
        grid: Sequence[int],
        corner: Sequence[int] = (0, 0),
    ) -> Tensor:
        images = spectra.new_empty(shape)
        self.back(images, spectra, *shape, *grid, *corner, spectra.stride(0))
        return images


@functools.cache
def _macros(side: int) -> list[dict[str, Any]]:
    """For the input, the kernel and the output."""

    def values(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[side], terms, increasing=True), np.eye(terms)[-1]])

    return [
        {"POINTS": side + 2, "SIDE": matrix.shape[1], "STRIDE": stride}
        | {"MATRIX": str(matrix.round(12).tolist()).replace("[", "{").replace("]", "}")}
        for matrix, stride in (
            (np.linalg.inv(values(side + 2)).T, side),
            (values(3), 3),
            (values(side), side),
        )
    ]


def _sides(x: Tensor, padding: Sequence[int]) -> tuple[int, int]:
    return x.shape[2] + 2 * padding[0] - 2, x.shape[3] + 2 * padding[-1] - 2


def best_side(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> int | None:
    """The side of patch that is fastest for this conv2d of MAPS, if one is faster than the direct way."""
    outputs, inputs, *window = weight.shape[1:]
    if {*stride, *dilation, groups} != {1} or window != [3, 3] or inputs % 16 or outputs % 16:
        return None
    (height, width), pairs = _sides(x, padding), inputs * outputs

    def cost(side: int) -> int:
        patches = len(x) * -(-height // side) * -(-width // side)
        return (side + 2) ** 2 * (
            patches * pairs + FLOAT_COST * (patches * (inputs + outputs) + pairs)
        )

    side = min(POINTS, key=cost)
    return (
        side
        if (len(x) * height * width + FLOAT_COST) * 9 * pairs >= LEAST_GAIN * cost(side)
        else None
    )


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int], side: int
) -> Tensor | None:
    """conv2d of MAPS with each client's `weight` and `bias`; None without the kernels."""
    transforms = []
    for macros in _macros(side):
        there, back = (
            native.kernel("winograd", [x, weight], TRANSPOSED=way, **macros) for way in (0, 1)
        )
        if not (there and back):
            return None
        transforms.append(_WinogradTransform(side + 2, there, back))
    given = transforms, _sides(x, padding), side, (padding[0], padding[-1])
    images, kernels = x.movedim(1, -1), weight.movedim(2, -1)
    if len(weight) == 1:  # without the copies that splitting and joining make
        y = _WinogradConvolution.apply(images, kernels.squeeze(0), *given)
    else:
        y = torch.cat(
            [
                _WinogradConvolution.apply(*own, *given)
                for own in zip(images.chunk(len(weight), -1), kernels)
            ],
            -1,
        )
    return (y if bias is None else y.add_(bias.flatten())).movedim(-1, 1)


class _WinogradConvolution(torch.autograd.Function):
    """One client's, with the channels last in the images, the kernels and the result."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, kernels: Tensor, *given: Any) -> Tensor:
        (of_x, of_weight, of_y), sides, side, corner = given
        grid = [-(-length // side) for length in sides]
        x, weight = of_x(images, grid, corner), of_weight(kernels, (1, 1))
        ctx.save_for_backward(x, weight)
        ctx.given = given[0], images.shape, kernels.shape, grid, corner
        return of_y.transposed(torch.bmm(x, weight.mT), (len(images), *sides, len(kernels)), grid)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), ((of_x, of_weight, of_y), images, kernels, grid, corner) = (
            ctx.saved_tensors,
            ctx.given,
        )
        y, wanted = of_y(slope, grid), ctx.needs_input_grad
        below = of_x.transposed(torch.bmm(y, weight), images, grid, corner) if wanted[0] else None
        own = of_weight.transposed(torch.bmm(y.mT, x), kernels, (1, 1)) if wanted[1] else None
        return below, own, None, None, None, None
