"""Changes of weights as they cross the wire. What is counted is what is decoded."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedkin.core.conditions import Compress

BUCKET, LARGEST_HALF = 512, 65504.0
Encoded = tuple[np.ndarray, ...]


def _rounded(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """At random, without bias."""
    return np.floor(values + random.random(len(values), np.float32))


def _divided(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return values / np.where(scales > 0, scales, 1)


def encode(
    settings: Compress, x: np.ndarray, sizes: Sequence[int], random: np.random.Generator
) -> Encoded:
    """`x` is tensors of these `sizes`, end to end."""
    if settings.kind == "float16":
        return (x.clip(-LARGEST_HALF, LARGEST_HALF).astype(np.float16),)
    if settings.kind == "int8":
        steps = np.array(
            [np.abs(part).max(initial=0) / 127 for part in np.split(x, np.cumsum(sizes)[:-1])],
            np.float32,
        )
        return _rounded(_divided(x, steps.repeat(sizes)), random).clip(-127, 127).astype(
            np.int8
        ), steps
    if settings.kind == "qsgd":
        norms = np.sqrt(
            np.add.reduceat(np.square(x, dtype=float), range(0, len(x), BUCKET))
        ).astype(np.float32)
        levels = _rounded(
            settings.levels * _divided(np.abs(x), norms.repeat(BUCKET)[: len(x)]), random
        )
        codes = 2 * levels.clip(0, settings.levels).astype(np.uint8) + (x < 0)
        bits = np.unpackbits(codes[:, None], 1, 1 + settings.levels.bit_length(), "little")
        return np.packbits(bits), norms
    count = math.ceil(settings.fraction * len(x))
    places = np.sort(np.argpartition(np.abs(x), len(x) - count)[len(x) - count :])
    if 4 * count <= len(x) / 8:
        return x[places], places.astype(np.uint32)
    (mask := np.zeros(len(x), bool))[places] = True
    return x[places], np.packbits(mask)


def decode(settings: Compress, encoded: Encoded, sizes: Sequence[int]) -> np.ndarray:
    values, count = encoded[0], sum(sizes)
    if settings.kind == "float16":
        return values.astype(np.float32)
    if settings.kind == "int8":
        return values * encoded[1].repeat(sizes)
    if settings.kind == "qsgd":
        bits = np.unpackbits(values, count=count * (1 + settings.levels.bit_length())).reshape(
            count, -1
        )
        codes = np.packbits(bits, 1, "little")[:, 0]
        return (
            (codes >> 1)
            * (1 - np.float32(2) * (codes & 1))
            * (encoded[1] / settings.levels).repeat(BUCKET)[:count]
        )
    found, places = np.zeros(count, np.float32), encoded[1]
    found[
        places if places.dtype == np.uint32 else np.unpackbits(places, count=count).astype(bool)
    ] = values
    return found


def across(
    settings: Compress, x: Tensor, sizes: Sequence[int], random: np.random.Generator
) -> tuple[Tensor, int]:
    """What arrives, and the bytes that it took."""
    encoded = encode(settings, x.float().numpy(), sizes, random)
    return torch.from_numpy(decode(settings, encoded, sizes)).to(x), sum(
        part.nbytes for part in encoded
    )
