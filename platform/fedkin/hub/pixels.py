"""Scales and resizes a batch of images as a pretrained network's own processor would.

The processor works on the CPU, one image at a time. But resizing is two products with matrices of
whole numbers, which a GPU can take for a whole batch. Those matrices are used only if they give
the processor's very bytes for a trial image.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedkin.core.devices import move
from fedkin.hub.base import ImageProcessor

PIL_BITS = 22
"""The binary places to which PIL rounds the weights of its filters."""
LARGEST_MARGIN = 1.4
"""By how much a processor may resize an image beyond the part that it then crops."""


class _Resizing(NamedTuple):
    """The weight of each old pixel in each new one, along both axes, in float64."""

    down: Tensor
    across: Tensor

    def __call__(self, shades: Tensor) -> Tensor:
        """Resize shades [..., height, width], which are rounded to bytes after each axis."""
        wider = (shades.double() @ self.across.T).add_(0.5).floor_().clamp_(0, 255)
        return (self.down @ wider).add_(0.5).floor_().clamp_(0, 255).float()


def pixel_values(processor: ImageProcessor, x: Tensor) -> Tensor:
    """Return a network's input for images [rows, channels, height, width] from -1 to 1."""
    shades = (x + 1) * 127.5
    if x.shape[2:] != processor.black.shape[1:]:
        as_bytes = shades.detach().round().clamp(0, 255)
        resizing = None if x.is_cpu else _resizing(processor, x.shape[1:], x.device)
        shades = resizing(as_bytes) if resizing else _by_processor(processor, as_bytes)
    black, step = _scale(processor, x.device)
    return black.to(x.dtype) + shades.to(x) * step.to(x.dtype)


@functools.lru_cache(16)
def _scale(processor: ImageProcessor, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        black = move(torch.from_numpy(processor.black), device)
        return black, move(torch.from_numpy(processor.step), device)


def _by_processor(processor: ImageProcessor, shades: Tensor) -> Tensor:
    from PIL import Image

    images = shades.byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
    return torch.from_numpy(np.stack([processor(Image.fromarray(image)) for image in images]))


@functools.lru_cache(16)
def _resizing(
    processor: ImageProcessor, shape: torch.Size, device: torch.device
) -> _Resizing | None:
    """Return the products that resize images of this shape as the processor does, if any do."""
    trial = torch.randint(256, (1, *shape), generator=torch.Generator().manual_seed(0))
    expected = _by_processor(processor, trial)
    for resizing in _usual_resizings(shape[1:], expected.shape[2:]):
        if (resizing(trial) == expected).all():
            return _Resizing(move(resizing.down, device), move(resizing.across, device))
    return None


def _usual_resizings(before: torch.Size, after: torch.Size) -> Iterator[_Resizing]:
    """Yield the ways to stretch an image, or to scale it by its shorter side and then crop it."""
    edges = range(min(after), int(LARGEST_MARGIN * max(after)) + 1)
    scaled = [[edge * side // min(before) for side in before] for edge in edges]
    ways = itertools.product([list(after), *scaled], ("bilinear", "bicubic"), (False, True))
    for sides, mode, as_pil in ways:
        margins = [side - kept for side, kept in zip(sides, after)]
        if min(margins) < 0:
            continue
        filters = [_filter(old, new, mode, as_pil) for old, new in zip(before, sides)]
        for starts in itertools.product(*({margin // 2, (margin + 1) // 2} for margin in margins)):
            cropped = [x[start : start + kept] for x, start, kept in zip(filters, starts, after)]
            yield _Resizing(*cropped)


def _filter(old: int, new: int, mode: str, as_pil: bool) -> Tensor:
    """Return the weights [new, old] along one axis, rounded as PIL or else as torch rounds them."""
    identity = torch.eye(old, dtype=torch.float64)[None, None]
    weights = F.interpolate(identity, (new, old), mode=mode, antialias=True)[0, 0]
    bits = PIL_BITS
    while not as_pil and float(weights.max()) * 2**bits + 0.5 >= 2**15:  # torch uses int16.
        bits -= 1
    return weights.sign() * (weights.abs() * 2**bits + 0.5).floor() / 2**bits
