"""The values of masks as codes, and the few flat colours behind compressed or smoothed ones.

A code is one integer for a pixel's value: transparency, red, green and blue, in four bytes. A
number from 0 to 255 has the code of that grey. A larger one is raised by `WIDE`, and a negative one
is its own code.
"""

from itertools import combinations_with_replacement

import numpy as np

WHITE = 0xFFFFFF
CLEAR = 0xFF000000
WIDE = 1 << 32
GREY = 0x010101
"""The code of the grey with level 1. That of level n is n times this."""
AXES = np.array(
    [[0.299, 0.587, 0.114, 0], [-0.07, -0.13, 0.2, 0], [0.2, -0.17, -0.03, 0], [0, 0, 0, 1]],
    np.float32,
)
"""Colours are compared along these axes: brightness, two of colour that count for less because JPEG
keeps less of them, and transparency."""

WITHIN_PATCH = 4
"""The pixels of a flat patch differ by no more than this."""
WITHIN_CLASS = 10
"""The flat patches of a class lie within this distance of its colour."""
BETWEEN_CLASSES = 24
"""The colours of two classes are further apart than this."""
STRAY = 64
"""A colour that is further than this from every blend of two classes is not explained by them."""
MOST_COLOURS = 64


def of_numbers(numbers: np.ndarray) -> np.ndarray:
    """Return the codes of whole numbers, in the same shape."""
    numbers = numbers.astype(np.int64)
    return np.select([numbers < 0, numbers > 255], [numbers, numbers + WIDE], numbers * GREY)


def of_pixels(rgba: np.ndarray) -> np.ndarray:
    """Return the codes of pixels [..., 4]. What is fully transparent has no colour."""
    red, green, blue, alpha = np.moveaxis(rgba.astype(np.int64), -1, 0)
    return np.where(alpha == 0, CLEAR, (255 - alpha) << 24 | red << 16 | green << 8 | blue)


def name(code: int) -> str:
    """Return a code as a class's name: a number, `#rrggbb`, `#rrggbbaa` or `transparent`."""
    if code < 0:
        return str(code)
    if code >= WIDE:
        return str(code - WIDE)
    if code == CLEAR:
        return "transparent"
    if code > WHITE:
        alpha = 255 - (code >> 24)
        return f"#{code & WHITE:06x}{alpha:02x}"
    if code % GREY == 0:
        return str(code // GREY)
    return f"#{code:06x}"


def flat_pixels(rgba: np.ndarray) -> np.ndarray:
    """Return where a pixel of an image [height, width, 4] is level with its eight neighbours."""
    visible = rgba * (rgba[..., 3:] > 0)
    high = low = np.pad(visible, ((1, 1), (1, 1), (0, 0)), "edge")
    for _ in range(2):  # down the columns, and then along the rows
        high = np.maximum(np.maximum(high[:-2], high[1:-1]), high[2:]).swapaxes(0, 1)
        low = np.minimum(np.minimum(low[:-2], low[1:-1]), low[2:]).swapaxes(0, 1)
    return (high - low <= WITHIN_PATCH).all(-1)


def snapped(
    codes: np.ndarray, counts: np.ndarray, flat: np.ndarray, known: np.ndarray
) -> np.ndarray | None:
    """Find the few colours that fill areas, and move each code to the nearest of them.

    Args:
        codes: The distinct codes that occur in some masks.
        counts: Each code's number of pixels.
        flat: How many of those are in flat patches.
        known: Codes that are known to be classes.

    Returns:
        The code of each code's class, or None if a few colours do not explain the codes.
    """
    points = _points(codes)
    classes = list(known)
    gap = np.full(len(codes), np.inf)  # from each code to its nearest class so far
    if classes:
        gap = _distances(points, _points(known)).min(1)
    while len(classes) <= MOST_COLOURS:
        support = flat * (gap > BETWEEN_CLASSES)
        if len(classes) == 1 and not support.any():  # thin lines fill no area
            support = counts * (gap > max(STRAY, 0.8 * gap.max()))
        if not support.any():
            break
        best = support.argmax()
        classes.append(codes[best])
        gap = np.minimum(gap, np.linalg.norm(points - points[best], axis=1))
    if not 2 <= len(classes) <= MOST_COLOURS:
        return None

    centres = _points(np.array(classes))
    nearest = _distances(points, centres).argmin(1)
    off_colour_area = np.bincount(nearest, flat * (gap > WITHIN_CLASS))
    is_uneven = off_colour_area > 0.02 * np.bincount(nearest, flat)
    stray_pixels = counts[_distance_from_blends(points, centres) > STRAY].sum()
    if is_uneven.any() or stray_pixels > 0.001 * counts.sum():
        return None
    return np.array(classes)[nearest]


def _points(codes: np.ndarray) -> np.ndarray:
    """Return the coordinates of codes along `AXES`, [codes, 4]."""
    rgbt = (codes[..., None] >> np.array([16, 8, 0, 24]) & 255).astype(np.float32)
    rgbt[..., :3] *= 1 - rgbt[..., 3:] / 255
    return rgbt @ AXES.T


def _distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.stack([np.linalg.norm(points - centre, axis=1) for centre in centres], 1)


def _distance_from_blends(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return each point's distance from the nearest line segment between two centres."""
    least = np.full(len(points), np.inf)
    for start, end in combinations_with_replacement(centres, 2):
        line = end - start
        along = np.clip((points - start) @ line / max(line @ line, 1), 0, 1)
        least = np.minimum(least, np.linalg.norm(points - start - along[:, None] * line, axis=1))
    return least
