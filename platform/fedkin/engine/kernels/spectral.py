"""Convolutions with many channels and a large window, as products of Fourier spectra.

A convolution and both its gradients are derivatives of one sum over the frequencies, of Re(x·w·y)
for the spectra of the input, the weight and the output. With ζ a cube root of 1,

    Re(x·w·y) = 4/3 · Σ_j Re(xζʲ)·Re(wζʲ)·Re(yζʲ).

So each frequency takes three real matrix products, and all three tensors take the same transform.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedkin.engine.kernels import native
from fedkin.engine.kernels.per_client import convolve_each_client

FLOAT_COST = 60
"""The multiplications that take as long as moving one float of a spectrum through memory."""

MIN_GAIN = 1.5
"""The estimated speed-up below which compiling the kernels does not pay."""

CHUNK_FLOATS = 1 << 19
"""The floats of spectra whose half-done transform stays in the cache."""


def pays(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> bool:
    """Say whether a conv2d of MAPS with `weight` [clients, out, in, ...] is faster as spectra."""
    rows = len(x)
    outputs, inputs = weight.shape[1:3]
    if {*stride, *dilation, groups} != {1} or inputs % 16 or outputs % 16:
        return False
    if not native.suits(x, weight):
        return False
    transforms = _transforms_for(x, weight, padding)
    direct_cost = rows * math.prod(transforms.y.sides) * weight[0].numel()
    transform_cost = (
        rows * (inputs * transforms.x.cost + outputs * transforms.y.cost)
        + inputs * outputs * transforms.weight.cost
    )
    floats = rows * (inputs + outputs) + inputs * outputs
    product_cost = transforms.x.length * (rows * inputs * outputs + FLOAT_COST * floats)
    return direct_cost >= MIN_GAIN * (transform_cost + product_cost)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    """Return the conv2d of MAPS with each client's `weight` and `bias`, at a stride of 1."""
    transforms = _transforms_for(x, weight, padding)

    def convolve(images: Tensor, filters: Tensor) -> Tensor:
        return _SpectralConvolution.apply(images, filters, transforms)

    return convolve_each_client(convolve, x, weight, bias)


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    """Write `torch.bmm(a, b)` to `out`. BLAS is slow on such small and scattered matrices.

    The kernel serves where the rows or the columns of each matrix are contiguous.
    """
    count, m, k = a.shape
    sizes = {"M": m, "K": k, "N": b.shape[2], "C_LINE": out.stride(1)}
    has_lines = out.stride(2) == 1
    for name, operand in (("A", a), ("B", b)):
        by_columns = operand.stride(2) != 1
        sizes[f"{name}_TURNED"] = int(by_columns)
        sizes[f"{name}_LINE"] = operand.stride(2 if by_columns else 1)
        has_lines = has_lines and 1 in operand.stride()[1:]
    kernel = native.kernel("products", [a, b, out], **sizes) if has_lines else None
    if kernel:
        kernel(*map(native.Strided, (out, a, b)), count, out.stride(0), a.stride(0), b.stride(0))
    else:
        out.copy_(torch.bmm(a, b))


def _multiply_each(matrix: Tensor, x: Tensor, out: Tensor) -> None:
    """Write `matrix` times each of x [count, rows, columns] to `out`."""
    _multiply(matrix.expand(len(x), -1, -1), x, out.view(len(x), len(matrix), -1))


class _FourierTransform:
    """Maps images [count, height, width, channels] to spectra [count, frequencies × 3, channels].

    Args:
        periods: The periods down and across. The first is even.
        positions: The positions of the images' rows and of their columns within the periods.
        scale: A factor on the spectra.

    Attributes:
        sides: The images' height and width.
        length: The length of a spectrum.
        cost: The multiplications that one channel of one image takes.
    """

    def __init__(
        self, periods: tuple[int, int], positions: Sequence[range], scale: float = 1.0
    ) -> None:
        rows, columns = (torch.tensor(axis, dtype=torch.float64) for axis in positions)
        # Frequencies that lie half a step off zero all come in conjugate pairs, so half of them
        # say everything.
        frequencies_down = (torch.arange(periods[0] // 2) + 0.5).double()
        frequencies_across = torch.arange(periods[1]).double()
        down = torch.outer(frequencies_down, rows) * (math.tau / periods[0])
        across = torch.outer(frequencies_across, columns) * (math.tau / periods[1])
        cube_roots = torch.arange(3).double()[:, None] * (math.tau / 3)
        across = (across[:, None] + cube_roots).flatten(0, 1)

        self._down = (torch.stack([down.cos(), down.sin()], 1).flatten(0, 1) * scale).float()
        self._across = torch.cat([across.cos(), -across.sin()], 1).float()
        self.sides = (len(rows), len(columns))
        self.length = len(down) * len(across)
        self.cost = self._down.numel() * len(columns) + len(down) * self._across.numel()

    def __call__(self, images: Tensor) -> Tensor:
        channels = images.shape[3]
        spectra = images.new_empty(len(images), self.length, channels)
        for image, halfway, spectrum in self._chunks(images.contiguous(), spectra):
            _multiply_each(self._down, image, halfway)
            lines = halfway.view(-1, self._across.shape[1], channels)
            _multiply_each(self._across, lines, spectrum)
        return spectra

    def transposed(self, spectra: Tensor) -> Tensor:
        """Apply the transform's transpose, which maps spectra to images."""
        channels = spectra.shape[2]
        images = spectra.new_empty(len(spectra), *self.sides, channels)
        for image, halfway, spectrum in self._chunks(images, spectra):
            _multiply_each(self._across.T, spectrum.view(-1, len(self._across), channels), halfway)
            _multiply_each(self._down.T, halfway, image)
        return images

    def _chunks(self, images: Tensor, spectra: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield a few images at a time, with room for their half-done and their whole spectra."""
        size = max(1, CHUNK_FLOATS // spectra[0].numel())
        halfway = images.new_empty(size, len(self._down), images[0, 0].numel())
        for image, spectrum in zip(images.flatten(2).split(size), spectra.split(size)):
            yield image, halfway[: len(image)], spectrum


class _FourierTransforms(NamedTuple):
    """The transforms of a convolution's input, weight and output."""

    x: _FourierTransform
    weight: _FourierTransform
    y: _FourierTransform


@functools.cache
def _transforms(
    sides: tuple[int, ...], window: tuple[int, ...], padding: tuple[int, ...]
) -> _FourierTransforms:
    # A period is just long enough that whatever wraps around meets zeros.
    down, across = (side + pad for side, pad in zip(sides, padding))
    periods = (down + down % 2, across)
    input_positions = [range(0, -side, -1) for side in sides]
    weight_positions = [range(-pad, size - pad) for size, pad in zip(window, padding)]
    output_positions = [
        range(side + 2 * pad - size + 1) for side, size, pad in zip(sides, window, padding)
    ]
    return _FourierTransforms(
        x=_FourierTransform(periods, input_positions),
        weight=_FourierTransform(periods, weight_positions, 4 / 3 * 2 / math.prod(periods)),
        y=_FourierTransform(periods, output_positions),
    )


def _transforms_for(x: Tensor, weight: Tensor, padding: Sequence[int]) -> _FourierTransforms:
    return _transforms(tuple(x.shape[2:]), tuple(weight.shape[3:]), (padding[0], padding[-1]))


def _by_frequency(a: Tensor, b: Tensor) -> Tensor:
    """Multiply matrices whose first axis is the frequency, giving [rows, frequencies, columns]."""
    spectra = a.new_empty(a.shape[1], len(a), b.shape[2])
    _multiply(a, b, spectra.transpose(0, 1))
    return spectra


class _SpectralConvolution(torch.autograd.Function):
    """One client's convolution, with the channels last in the images, filters and result."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, filters: Tensor, transforms: _FourierTransforms
    ) -> Tensor:
        x = transforms.x(images).transpose(0, 1)
        weight = transforms.weight(filters).transpose(0, 1)
        ctx.transforms = transforms
        ctx.save_for_backward(x, weight)
        return transforms.y.transposed(_by_frequency(x, weight.mT))

    @staticmethod
    def backward(ctx: Any, grad_result: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        transforms = ctx.transforms
        grad_y = transforms.y(grad_result).transpose(0, 1)
        grad_images = None
        grad_filters = None
        if ctx.needs_input_grad[0]:
            grad_images = transforms.x.transposed(_by_frequency(grad_y, weight))
        if ctx.needs_input_grad[1]:
            grad_filters = transforms.weight.transposed(_by_frequency(grad_y.mT, x))
        return grad_images, grad_filters, None
