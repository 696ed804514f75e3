"""The values of masks as codes, and the few flat colours behind compressed or smoothed ones."""

from itertools import combinations_with_replacement

import numpy as np

WHITE, CLEAR, WIDE = 0xFFFFFF, 0xFF000000, 1 << 32
"""A code is transparency, red, green and blue in four bytes. A number above 255 is raised by `WIDE`."""
GREY = 0x010101
AXES = np.array(
    [[0.299, 0.587, 0.114, 0], [-0.07, -0.13, 0.2, 0], [0.2, -0.17, -0.03, 0], [0, 0, 0, 1]],
    np.float32,
)
"""Brightness, two axes of colour that count for less because JPEG keeps less of them, and transparency."""
LEVEL, SAME, APART, STRAY = 4, 10, 24, 64
"""Distances: within a flat patch, within a class, between classes, and from any blend of two classes."""
MOST_COLOURS = 64


def of_numbers(numbers: np.ndarray) -> np.ndarray:
    numbers = numbers.astype(np.int64)
    return np.select([numbers < 0, numbers > 255], [numbers, numbers + WIDE], numbers * GREY)


def of_pixels(rgba: np.ndarray) -> np.ndarray:
    """What is fully transparent has no colour."""
    red, green, blue, alpha = np.moveaxis(rgba.astype(np.int64), -1, 0)
    return np.where(alpha == 0, CLEAR, (255 - alpha) << 24 | red << 16 | green << 8 | blue)


def name(code: int) -> str:
    if not 0 <= code < WIDE:
        return str(code if code < 0 else code - WIDE)
    if code > WHITE:
        return "transparent" if code == CLEAR else f"#{code & WHITE:06x}{255 - (code >> 24):02x}"
    return f"#{code:06x}" if code % GREY else str(code // GREY)


def points(codes: np.ndarray) -> np.ndarray:
    rgbt = (codes[..., None] >> np.array([16, 8, 0, 24]) & 255).astype(np.float32)
    rgbt[..., :3] *= 1 - rgbt[..., 3:] / 255
    return rgbt @ AXES.T


def flat_pixels(rgba: np.ndarray) -> np.ndarray:
    """Where a pixel is level with its eight neighbours."""
    high = low = np.pad(rgba * (rgba[..., 3:] > 0), ((1, 1), (1, 1), (0, 0)), "edge")
    for _ in range(2):
        high = np.maximum(np.maximum(high[:-2], high[1:-1]), high[2:]).swapaxes(0, 1)
        low = np.minimum(np.minimum(low[:-2], low[1:-1]), low[2:]).swapaxes(0, 1)
    return (high - low <= LEVEL).all(-1)


def _distances(places: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.stack([np.linalg.norm(places - centre, axis=1) for centre in centres], 1)


def _from_blends(places: np.ndarray, centres: np.ndarray) -> np.ndarray:
    least = np.full(len(places), np.inf)
    for start, end in combinations_with_replacement(centres, 2):
        line = end - start
        along = np.clip((places - start) @ line / max(line @ line, 1), 0, 1)
        least = np.minimum(least, np.linalg.norm(places - start - along[:, None] * line, axis=1))
    return least


def snapped(
    codes: np.ndarray, counts: np.ndarray, flat: np.ndarray, known: np.ndarray
) -> np.ndarray | None:
    """Each code's nearest among `known` and the colours that fill areas, or None if those do not explain the codes.

    `counts` has each code's pixels, and `flat` those of them in flat patches.
    """
    places, chosen = points(codes), list(known)
    gap = _distances(places, points(known)).min(1) if chosen else np.full(len(codes), np.inf)
    while len(chosen) <= MOST_COLOURS:
        support = flat * (gap > APART)
        if len(chosen) == 1 and not support.any():  # thin lines fill no area
            support = counts * (gap > max(STRAY, 0.8 * gap.max()))
        if not support.any():
            break
        chosen.append(codes[support.argmax()])
        gap = np.minimum(gap, np.linalg.norm(places - places[support.argmax()], axis=1))
    if not 2 <= len(chosen) <= MOST_COLOURS:
        return None
    centres = points(np.array(chosen))
    nearest = _distances(places, centres).argmin(1)
    uneven = np.bincount(nearest, flat * (gap > SAME)) > 0.02 * np.bincount(nearest, flat)
    stray = counts[_from_blends(places, centres) > STRAY].sum() > 0.001 * counts.sum()
    return None if uneven.any() or stray else np.array(chosen)[nearest]
