"""Reads masks as people see them: one class for each colour, however each file stores it.

Pixel values are held as the codes of `colours`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from fedkin.core.errors import InputError
from fedkin.data.folders import printable
from fedkin.data.images import colours
from fedkin.data.images.colours import CLEAR, GREY, WHITE, WIDE
from fedkin.data.images.planes import Size, holds_numbers, stored_planes

MANY_SHADES = 8
"""With this many shades, the masks may have smoothed edges."""
MANY_CLASSES = 32
"""More classes than this are doubtful, and numbers up to this are taken as labels, not shades."""


@dataclass(frozen=True, eq=False)
class Mask:
    """One plane of a mask's file, before its values have been made classes."""

    path: Path
    lossy: bool
    """Whether the file is compressed with loss."""
    codes: np.ndarray
    """The code of each value that occurs."""
    counts: np.ndarray
    """Each code's number of pixels."""
    flat: np.ndarray
    """Each code's number of pixels in flat patches."""
    pixels: np.ndarray
    """The resized plane, [height, width], as positions in `codes`."""
    palette: dict[int, int]
    """For a file with a palette, the code of each index in use."""


def read(path: Path, size: Size, lossy: bool) -> list[Mask]:
    """Read each plane of a file as a mask of this height and width."""
    return [_read_plane(plane, path, size, lossy) for plane in stored_planes(path)]


def classes(masks: list[Mask], notices: list[str]) -> tuple[np.ndarray, list[str]]:
    """Decide which values of a data set's masks are one class, and number the classes.

    Args:
        masks: All masks of the data set.
        notices: A list to which anything that the user should know is appended.

    Returns:
        Class numbers, [rows, height, width], and the classes' names. The background comes first if
        it is black or transparent.

    Raises:
        InputError: If masks that are compressed with loss do not show a few distinct colours.
    """
    masks = _without_smoothing(masks, notices)
    masks = _by_palette_index(masks)
    masks = _without_compression_noise(masks, notices)
    masks = _with_one_background(masks)
    masks = _with_one_foreground(masks, notices)

    codes = _distinct_codes(masks)
    flat_codes = _distinct_codes([replace(mask, codes=mask.codes[mask.flat > 0]) for mask in masks])
    if len(codes) > MANY_CLASSES or len(codes) > 2 * max(len(flat_codes), 2):
        notices.append(
            f"The masks have {len(codes):,} values, and each is a class. If some only smooth the"
            " edges, or number the objects, save the masks with one value for each class."
        )
    order = np.argsort(codes != CLEAR, kind="stable")
    numbers = np.argsort(order).astype(np.uint8 if len(codes) <= 256 else np.int64)
    labels = np.stack([numbers[np.searchsorted(codes, mask.codes)][mask.pixels] for mask in masks])
    return labels, [colours.name(code) for code in codes[order].tolist()]


def _read_plane(plane: Image.Image, path: Path, size: Size, lossy: bool) -> Mask:
    if holds_numbers(plane):
        pixel_codes = colours.of_numbers(np.nan_to_num(np.asarray(plane)).round())
        is_flat = np.ones(pixel_codes.shape, bool)
    else:
        rgba = np.asarray(plane.convert("RGBA"))
        pixel_codes = colours.of_pixels(rgba)
        is_flat = colours.flat_pixels(rgba)

    has_palette = plane.mode == "P"
    values = np.asarray(plane) if has_palette else pixel_codes
    distinct, first, positions, counts = np.unique(
        values, return_index=True, return_inverse=True, return_counts=True
    )
    positions = positions.reshape(values.shape)
    codes = pixel_codes.ravel()[first]
    resized = Image.fromarray(positions.astype(np.int32)).resize(
        size[::-1], Image.Resampling.NEAREST
    )
    return Mask(
        path=path,
        lossy=lossy,
        codes=codes,
        counts=counts,
        flat=np.bincount(positions[is_flat], minlength=len(distinct)),
        pixels=np.asarray(resized).astype(np.min_scalar_type(len(distinct))),
        palette=dict(zip(distinct.tolist(), codes.tolist())) if has_palette else {},
    )


def _distinct_codes(masks: Sequence[Mask]) -> np.ndarray:
    return np.unique(np.concatenate([np.empty(0, np.int64), *(mask.codes for mask in masks)]))


def _class_names(masks: Sequence[Mask]) -> str:
    return ", ".join(map(colours.name, _distinct_codes(masks).tolist()))


def _without_smoothing(masks: list[Mask], notices: list[str]) -> list[Mask]:
    """Read the shades of smoothed edges as the nearest class, where there clearly are such."""
    lossless = [mask for mask in masks if not mask.lossy]
    codes = _distinct_codes(lossless)
    shades = (codes > MANY_CLASSES * GREY).sum()  # small numbers are labels
    if shades < MANY_SHADES or codes[0] < 0 or codes[-1] >= WIDE:
        return masks
    sharp = _snapped(lossless, known=codes[:0], exact=True)
    if sharp is None or 2 * len(_distinct_codes(sharp)) > len(codes):
        return masks
    notices.append(
        f"The masks have {len(codes):,} shades, as smoothed edges leave. Each is read as the"
        f" nearest of the classes {_class_names(sharp)}."
    )
    return _substituted(masks, lossless, sharp)


def _by_palette_index(masks: list[Mask]) -> list[Mask]:
    """Take palette indices as the classes, in place of their colours, where that is safe."""
    if not _indices_are_classes(masks):
        return masks
    return [
        replace(mask, codes=colours.of_numbers(np.array(list(mask.palette))))
        if mask.palette
        else mask
        for mask in masks
    ]


def _indices_are_classes(masks: list[Mask]) -> bool:
    """Say whether indices mean the same in every file, and 0 is black where black occurs."""
    pairs = {pair for mask in masks for pair in mask.palette.items()}
    code_of_index = dict(pairs)
    palette_codes = {code for _, code in pairs}

    if len(code_of_index) < len(pairs):  # an index has several colours
        return False
    a_file_repeats_a_colour = any(
        len(set(mask.palette.values())) < len(mask.palette) for mask in masks
    )
    if len(palette_codes) < len(pairs) and not a_file_repeats_a_colour:
        return False  # files give one colour different indices
    if palette_codes & {0, CLEAR} and code_of_index.get(0) not in (0, CLEAR):
        return False

    # Any files without a palette must hold the indices as numbers, and not the palette's colours.
    plain_codes = set(_distinct_codes([mask for mask in masks if not mask.palette]).tolist())
    if not plain_codes:
        return True
    index_codes = {index * GREY for index in code_of_index}
    return plain_codes <= index_codes and not plain_codes <= palette_codes


def _without_compression_noise(masks: list[Mask], notices: list[str]) -> list[Mask]:
    """Read each pixel of a mask that is compressed with loss as the nearest class."""
    lossy = [mask for mask in masks if mask.lossy]
    if not lossy:
        return masks
    clean = _snapped(lossy, known=_distinct_codes([mask for mask in masks if not mask.lossy]))
    if clean is None:
        raise InputError(
            f"The mask {printable(lossy[0].path)} is compressed with loss, and the masks do not"
            " show a few distinct colours. Save them as PNG from their originals."
        )
    notices.append(
        f"{len(lossy):,} mask(s) are compressed with loss, as JPEG is. Each pixel is read as the"
        f" nearest of the classes {_class_names(clean)}. If those are not all, save the masks as"
        " PNG from their originals."
    )
    return _substituted(masks, lossy, clean)


def _with_one_background(masks: list[Mask]) -> list[Mask]:
    """Make a transparent background one class with the black or white one of the opaque masks."""
    opaque = [mask for mask in masks if CLEAR not in mask.codes]
    area = {
        code: sum(mask.counts[mask.codes == code].sum() for mask in opaque) for code in (0, WHITE)
    }
    background = max(area, key=area.__getitem__)
    if not area[background]:
        return masks
    return _merged(masks, background, into=CLEAR) or masks


def _with_one_foreground(masks: list[Mask], notices: list[str]) -> list[Mask]:
    """Make 1 and 255 one class, if some binary masks mark with one and some with the other."""
    if set(_distinct_codes(masks)) != {0, GREY, WHITE}:
        return masks
    merged = _merged(masks, GREY, into=WHITE)
    if not merged:
        return masks
    notices.append("Some masks mark with 1 and others with 255. Both are read as the class 255.")
    return merged


def _snapped(masks: Sequence[Mask], known: np.ndarray, exact: bool = False) -> list[Mask] | None:
    """Return the masks with each code moved to its class, as `colours.snapped` finds it, or None.

    With `exact`, most of each class's area must be of its very colour. Otherwise the shades may be
    classes themselves.
    """
    codes, positions = np.unique(
        np.concatenate([mask.codes for mask in masks]), return_inverse=True
    )
    counts = np.bincount(positions, np.concatenate([mask.counts for mask in masks]))
    flat = np.bincount(positions, np.concatenate([mask.flat for mask in masks]))
    nearest = colours.snapped(codes, counts, flat, known)
    if nearest is None:
        return None
    if exact:
        _, class_of_code = np.unique(nearest, return_inverse=True)
        area = np.bincount(class_of_code, flat)
        off_colour_area = np.bincount(class_of_code, flat * (codes != nearest))
        if (off_colour_area > area / 2).any():
            return None
    return [replace(mask, codes=nearest[np.searchsorted(codes, mask.codes)]) for mask in masks]


def _substituted(masks: Sequence[Mask], old: Sequence[Mask], new: Sequence[Mask]) -> list[Mask]:
    """Return the masks with each of `old` replaced by its counterpart in `new`."""
    replacements = dict(zip(old, new))
    return [replacements.get(mask, mask) for mask in masks]


def _merged(masks: list[Mask], code: int, into: int) -> list[Mask] | None:
    """Make two codes one class if both occur, but never in one mask. Otherwise return None."""
    both_occur = np.isin([code, into], _distinct_codes(masks)).all()
    if not both_occur or any(code in mask.codes and into in mask.codes for mask in masks):
        return None
    return [replace(mask, codes=np.where(mask.codes == code, into, mask.codes)) for mask in masks]
