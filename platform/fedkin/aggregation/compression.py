"""The codecs for changes of weights.

A change is really encoded and decoded, so the bytes that are counted are all that the server uses.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedkin.core.conditions import Compress

BUCKET = 512
"""The number of entries that share one norm under QSGD."""
LARGEST_HALF = 65504.0

Encoded = tuple[np.ndarray, ...]


def transmit(
    settings: Compress, change: Tensor, sizes: Sequence[int], random: np.random.Generator
) -> tuple[Tensor, int]:
    """Encode a change and decode it again.

    Args:
        settings: The config's `compress` section.
        change: Several tensors end to end, [parameters].
        sizes: The number of elements of each of those tensors.
        random: The stream for random rounding.

    Returns:
        The change as it arrives, [parameters], and the bytes that it took.
    """
    encoded = encode(settings, change.float().numpy(), sizes, random)
    arrived = torch.from_numpy(decode(settings, encoded, sizes)).to(change)
    return arrived, sum(part.nbytes for part in encoded)


def encode(
    settings: Compress, change: np.ndarray, sizes: Sequence[int], random: np.random.Generator
) -> Encoded:
    """Return the arrays that cross the wire for `change`. The arguments are those of `transmit`."""
    match settings.kind:
        case "float16":
            return (change.clip(-LARGEST_HALF, LARGEST_HALF).astype(np.float16),)
        case "int8":
            return _encode_int8(change, sizes, random)
        case "qsgd":
            return _encode_qsgd(change, settings.levels, random)
        case "topk":
            return _encode_top_k(change, settings.fraction)


def decode(settings: Compress, encoded: Encoded, sizes: Sequence[int]) -> np.ndarray:
    """Return the flat change that the result of `encode` stands for."""
    match settings.kind:
        case "float16":
            return encoded[0].astype(np.float32)
        case "int8":
            codes, steps = encoded
            return codes * steps.repeat(sizes)
        case "qsgd":
            return _decode_qsgd(encoded, settings.levels, sum(sizes))
        case "topk":
            return _decode_top_k(encoded, sum(sizes))


def _round_at_random(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Round each value up or down, so that its expectation stays the same."""
    return np.floor(values + random.random(len(values), np.float32))


def _divide_unless_zero(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return values / np.where(scales > 0, scales, 1)


def _encode_int8(change: np.ndarray, sizes: Sequence[int], random: np.random.Generator) -> Encoded:
    """Return a byte for each entry, and the size of one step for each tensor."""
    tensors = np.split(change, np.cumsum(sizes)[:-1])
    steps = np.array([np.abs(tensor).max(initial=0) / 127 for tensor in tensors], np.float32)
    codes = _round_at_random(_divide_unless_zero(change, steps.repeat(sizes)), random)
    return codes.clip(-127, 127).astype(np.int8), steps


def _qsgd_bits(levels: int) -> int:
    """Return the bits of one entry: its sign, and then its level."""
    return 1 + levels.bit_length()


def _encode_qsgd(change: np.ndarray, levels: int, random: np.random.Generator) -> Encoded:
    """Return the packed sign and level of each entry, and the norm of each bucket."""
    squares = np.add.reduceat(np.square(change, dtype=float), range(0, len(change), BUCKET))
    norms = np.sqrt(squares).astype(np.float32)
    shares = _divide_unless_zero(np.abs(change), norms.repeat(BUCKET)[: len(change)])
    rounded = _round_at_random(levels * shares, random)
    codes = 2 * rounded.clip(0, levels).astype(np.uint8) + (change < 0)
    bits = np.unpackbits(codes[:, None], axis=1, count=_qsgd_bits(levels), bitorder="little")
    return np.packbits(bits), norms


def _decode_qsgd(encoded: Encoded, levels: int, count: int) -> np.ndarray:
    packed, norms = encoded
    bits = np.unpackbits(packed, count=count * _qsgd_bits(levels)).reshape(count, -1)
    codes = np.packbits(bits, axis=1, bitorder="little")[:, 0]
    signs = 1 - np.float32(2) * (codes & 1)
    steps = (norms / levels).repeat(BUCKET)[:count]
    return (codes >> 1) * signs * steps


def _encode_top_k(change: np.ndarray, fraction: float) -> Encoded:
    """Return the largest entries, with their indices or a bit mask, whichever is smaller."""
    count = math.ceil(fraction * len(change))
    dropped = len(change) - count
    indices = np.sort(np.argpartition(np.abs(change), dropped)[dropped:])
    if 4 * count <= len(change) / 8:
        return change[indices], indices.astype(np.uint32)
    mask = np.zeros(len(change), bool)
    mask[indices] = True
    return change[indices], np.packbits(mask)


def _decode_top_k(encoded: Encoded, count: int) -> np.ndarray:
    values, where = encoded
    if where.dtype != np.uint32:
        where = np.unpackbits(where, count=count).astype(bool)
    change = np.zeros(count, np.float32)
    change[where] = values
    return change
