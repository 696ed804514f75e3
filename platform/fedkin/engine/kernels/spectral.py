"""Convolutions with many channels and a large window, as products of Fourier spectra.

A convolution and both its gradients are derivatives of one sum over the frequencies, of Re(x·w·y) for the spectra of
the input, the kernel and the output. With ζ a cube root of 1, Re(x·w·y) = 4/3 · Σ_j Re(xζʲ)·Re(wζʲ)·Re(yζʲ). So each
frequency takes three real matrix products, and all three tensors take the same transform.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fedkin.engine.kernels import native

FLOAT_COST = (
    60  # multiplications that take as long as moving one float of a spectrum through memory
)
LEAST_GAIN = 1.5  # by that estimate; a smaller one does not repay compiling the kernels
CHUNK = 1 << 19  # floats of spectra whose half-done transform stays in the cache


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """`torch.bmm`, for matrices whose rows or columns are contiguous. BLAS is slow on such small, scattered ones."""
    (count, m, k), n = a.shape, b.shape[2]
    sizes = {"M": m, "K": k, "N": n, "C_LINE": out.stride(1)}
    for name, operand in (("A", a), ("B", b)):
        turned = operand.stride(2) != 1
        sizes |= {f"{name}_TURNED": int(turned), f"{name}_LINE": operand.stride(1 + turned)}
    lined = out.stride(2) == 1 and all(1 in operand.stride()[1:] for operand in (a, b))
    if kernel := lined and native.kernel("products", [a, b, out], **sizes):
        kernel(*map(native.Strided, (out, a, b)), count, out.stride(0), a.stride(0), b.stride(0))
        return out
    return out.copy_(torch.bmm(a, b))


def _apply(matrix: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """`matrix` times each of x [count, rows, columns]."""
    return _multiply(matrix.expand(len(x), -1, -1), x, out.view(len(x), len(matrix), -1))


class _FourierTransform:
    """Between images [count, height, width, channels] and their spectra [count, frequencies × 3, channels]."""

    def __init__(
        self, periods: tuple[int, int], places: Sequence[range], scale: float = 1.0
    ) -> None:
        """`places` are those of the rows and of the columns within the periods. The first period is even."""
        rows, columns = (torch.tensor(axis, dtype=torch.float64) for axis in places)
        # Frequencies half a step off zero all come in conjugate pairs, so half of them say everything.
        down = torch.outer((torch.arange(periods[0] // 2) + 0.5).double(), rows) * (
            math.tau / periods[0]
        )
        across = torch.outer(torch.arange(periods[1]).double(), columns) * (math.tau / periods[1])
        across = (across[:, None] + torch.arange(3).double()[:, None] * (math.tau / 3)).flatten(
            0, 1
        )
        self.first = (torch.stack([down.cos(), down.sin()], 1).flatten(0, 1) * scale).float()
        self.second = torch.cat([across.cos(), -across.sin()], 1).float()
        self.sides, self.length = (len(rows), len(columns)), len(down) * len(across)
        self.cost = self.first.numel() * len(columns) + len(down) * self.second.numel()
        """Multiplications for one channel of one image."""

    def __call__(self, images: Tensor) -> Tensor:
        spectra = images.new_empty(len(images), self.length, images.shape[3])
        for image, half, spectrum in self._chunks(images.contiguous(), spectra):
            _apply(self.first, image, half)
            _apply(self.second, half.view(-1, self.second.shape[1], images.shape[3]), spectrum)
        return spectra

    def transposed(self, spectra: Tensor) -> Tensor:
        images = spectra.new_empty(len(spectra), *self.sides, spectra.shape[2])
        for image, half, spectrum in self._chunks(images, spectra):
            _apply(self.second.T, spectrum.view(-1, len(self.second), spectra.shape[2]), half)
            _apply(self.first.T, half, image)
        return images

    def _chunks(self, images: Tensor, spectra: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        size = max(1, CHUNK // spectra[0].numel())
        half = images.new_empty(size, len(self.first), images[0, 0].numel())
        for image, spectrum in zip(images.flatten(2).split(size), spectra.split(size)):
            yield image, half[: len(image)], spectrum


@functools.cache
def _transforms(
    sides: tuple[int, ...], window: tuple[int, ...], padding: tuple[int, ...]
) -> tuple[_FourierTransform, ...]:
    """For the input, the kernel and the output. A period is just long enough that what wraps around meets zeros."""
    down, across = (side + pad for side, pad in zip(sides, padding))
    periods = down + down % 2, across
    scale = 4 / 3 * 2 / math.prod(periods)
    return (
        _FourierTransform(periods, [range(0, -side, -1) for side in sides]),
        _FourierTransform(
            periods, [range(-pad, size - pad) for size, pad in zip(window, padding)], scale
        ),
        _FourierTransform(
            periods,
            [range(side + 2 * pad - size + 1) for side, size, pad in zip(sides, window, padding)],
        ),
    )


def _transforms_for(
    x: Tensor, weight: Tensor, padding: Sequence[int]
) -> tuple[_FourierTransform, ...]:
    return _transforms(tuple(x.shape[2:]), tuple(weight.shape[3:]), (padding[0], padding[-1]))


def pays(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> bool:
    """Whether this conv2d of MAPS with `weight` [clients, out, in, ...] can be spectral, and is faster so."""
    rows, (outputs, inputs) = len(x), weight.shape[1:3]
    if (
        {*stride, *dilation, groups} != {1}
        or inputs % 16
        or outputs % 16
        or not native.suits(x, weight)
    ):
        return False
    of_x, of_weight, of_y = _transforms_for(x, weight, padding)
    direct = rows * math.prod(of_y.sides) * weight[0].numel()
    transforms = (
        rows * (inputs * of_x.cost + outputs * of_y.cost) + inputs * outputs * of_weight.cost
    )
    floats = rows * (inputs + outputs) + inputs * outputs
    return direct >= LEAST_GAIN * (
        transforms + of_x.length * (rows * inputs * outputs + FLOAT_COST * floats)
    )


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int]) -> Tensor:
    """conv2d of MAPS with each client's `weight` and `bias`."""
    transforms = _transforms_for(x, weight, padding)
    images, kernels = x.movedim(1, -1), weight.movedim(2, -1)
    if len(weight) == 1:  # without the copies that splitting and joining make
        y = _SpectralConvolution.apply(images, kernels.squeeze(0), transforms)
    else:
        y = torch.cat(
            [
                _SpectralConvolution.apply(*own, transforms)
                for own in zip(images.chunk(len(weight), -1), kernels)
            ],
            -1,
        )
    return (y if bias is None else y.add_(bias.flatten())).movedim(-1, 1)


def _by_frequency(a: Tensor, b: Tensor) -> Tensor:
    """The spectra [rows, frequencies, columns] of the products of a and b, whose first axis is the frequency."""
    spectra = a.new_empty(a.shape[1], len(a), b.shape[2])
    _multiply(a, b, spectra.transpose(0, 1))
    return spectra


class _SpectralConvolution(torch.autograd.Function):
    """One client's, with the channels last in the images, the kernels and the result."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, kernels: Tensor, transforms: tuple[_FourierTransform, ...]
    ) -> Tensor:
        of_x, of_weight, of_y = ctx.transforms = transforms
        x, weight = of_x(images).transpose(0, 1), of_weight(kernels).transpose(0, 1)
        ctx.save_for_backward(x, weight)
        return of_y.transposed(_by_frequency(x, weight.mT))

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_y) = ctx.saved_tensors, ctx.transforms
        y = of_y(slope).transpose(0, 1)
        below = of_x.transposed(_by_frequency(y, weight)) if ctx.needs_input_grad[0] else None
        return (
            below,
            of_weight.transposed(_by_frequency(y.mT, x)) if ctx.needs_input_grad[1] else None,
            None,
        )
