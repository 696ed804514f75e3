"""Masks as people see them: one class for each colour, however each file stores it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from fedkin.core.errors import InputError
from fedkin.data.folders import printable
from fedkin.data.images import colours
from fedkin.data.images.colours import CLEAR, GREY, WHITE, WIDE
from fedkin.data.images.planes import Size, stored_planes

MANY_SHADES, MANY_CLASSES = 8, 32


@dataclass(frozen=True, eq=False)
class Mask:
    path: Path
    lossy: bool
    codes: np.ndarray
    counts: np.ndarray
    flat: np.ndarray
    """For each code, its pixels in flat patches."""
    pixels: np.ndarray
    """Places in `codes`, resized."""
    palette: dict[int, int]
    """For a file with a palette, the code of each index in use."""


def read(path: Path, size: Size, lossy: bool) -> list[Mask]:
    return [_mask(plane, path, size, lossy) for plane in stored_planes(path)]


def _mask(plane: Image.Image, path: Path, size: Size, lossy: bool) -> Mask:
    if plane.mode[0] in "IF":
        codes = colours.of_numbers(np.nan_to_num(np.asarray(plane)).round())
        flat = np.ones(codes.shape, bool)
    else:
        rgba = np.asarray(plane.convert("RGBA"))
        codes, flat = colours.of_pixels(rgba), colours.flat_pixels(rgba)
    keys = np.asarray(plane) if plane.mode == "P" else codes
    used, first, places, counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    places, codes = places.reshape(keys.shape), codes.ravel()[first]
    resized = Image.fromarray(places.astype(np.int32)).resize(size[::-1], Image.Resampling.NEAREST)
    pixels = np.asarray(resized).astype(np.min_scalar_type(len(used)))
    palette = dict(zip(used.tolist(), codes.tolist())) if plane.mode == "P" else {}
    return Mask(
        path, lossy, codes, counts, np.bincount(places[flat], minlength=len(used)), pixels, palette
    )


def _codes(masks: Sequence[Mask]) -> np.ndarray:
    return np.unique(np.concatenate([np.empty(0, np.int64), *(mask.codes for mask in masks)]))


def _by_index(masks: list[Mask]) -> list[Mask]:
    """Indices are the classes if they mean the same in every file, and 0 is black where black occurs."""
    pairs = {pair for mask in masks for pair in mask.palette.items()}
    shared, plain = dict(pairs), set(_codes([mask for mask in masks if not mask.palette]).tolist())
    drawn = {code for _, code in pairs}
    within = any(len(set(mask.palette.values())) < len(mask.palette) for mask in masks)
    if len(shared) < len(pairs) or (len(drawn) < len(pairs) and not within):
        return masks
    if drawn & {0, CLEAR} and shared.get(0) not in (0, CLEAR):
        return masks
    if plain and (plain <= drawn or not plain <= {index * GREY for index in shared}):
        return masks
    return [
        replace(m, codes=colours.of_numbers(np.array(list(m.palette)))) if m.palette else m
        for m in masks
    ]


def _snapped(masks: Sequence[Mask], known: np.ndarray, exact: bool = False) -> list[Mask] | None:
    """With `exact`, most of each class's area must be of its very colour, or the shades may be classes themselves."""
    codes, places = np.unique(np.concatenate([mask.codes for mask in masks]), return_inverse=True)
    counts = np.bincount(places, np.concatenate([mask.counts for mask in masks]))
    flat = np.bincount(places, np.concatenate([mask.flat for mask in masks]))
    if (nearest := colours.snapped(codes, counts, flat, known)) is None:
        return None
    classes = np.unique(nearest, return_inverse=True)[1]
    if (
        exact
        and (np.bincount(classes, flat * (codes != nearest)) > np.bincount(classes, flat) / 2).any()
    ):
        return None
    return [replace(mask, codes=nearest[np.searchsorted(codes, mask.codes)]) for mask in masks]


def _listed(masks: Sequence[Mask]) -> str:
    return ", ".join(map(colours.name, _codes(masks).tolist()))


def _without_smoothing(masks: list[Mask], notices: list[str]) -> list[Mask]:
    exact = [mask for mask in masks if not mask.lossy]
    codes = _codes(exact)
    shades = (codes > MANY_CLASSES * GREY).sum()  # small numbers are labels
    if shades < MANY_SHADES or codes[0] < 0 or codes[-1] >= WIDE:
        return masks
    sharp = _snapped(exact, codes[:0], exact=True)
    if sharp is None or 2 * len(_codes(sharp)) > len(codes):
        return masks
    notices.append(
        f"The masks have {len(codes):,} shades, as smoothed edges leave. Each is read as the nearest of the classes"
        f" {_listed(sharp)}."
    )
    return _in_place_of(exact, sharp, masks)


def _without_noise(masks: list[Mask], notices: list[str]) -> list[Mask]:
    if not (lossy := [mask for mask in masks if mask.lossy]):
        return masks
    if (clean := _snapped(lossy, _codes([mask for mask in masks if not mask.lossy]))) is None:
        raise InputError(
            f"The mask {printable(lossy[0].path)} is compressed with loss, and the masks do not show a few distinct"
            " colours. Save them as PNG from their originals."
        )
    notices.append(
        f"{len(lossy):,} mask(s) are compressed with loss, as JPEG is. Each pixel is read as the nearest of the classes"
        f" {_listed(clean)}. If those are not all, save the masks as PNG from their originals."
    )
    return _in_place_of(lossy, clean, masks)


def _in_place_of(old: Sequence[Mask], new: Sequence[Mask], masks: Sequence[Mask]) -> list[Mask]:
    changed = dict(zip(old, new))
    return [changed.get(mask, mask) for mask in masks]


def _merged(masks: list[Mask], code: int, into: int) -> list[Mask] | None:
    """Two codes are one class if both occur, but never in one mask."""
    if not np.isin([code, into], _codes(masks)).all() or any(
        code in m.codes and into in m.codes for m in masks
    ):
        return None
    return [replace(mask, codes=np.where(mask.codes == code, into, mask.codes)) for mask in masks]


def _grounded(masks: list[Mask]) -> list[Mask]:
    """A transparent ground is the same class as the black or white ground of the opaque masks."""
    opaque = [mask for mask in masks if CLEAR not in mask.codes]
    area = {
        ground: sum(mask.counts[mask.codes == ground].sum() for mask in opaque)
        for ground in (0, WHITE)
    }
    ground = max(area, key=area.__getitem__)
    return (_merged(masks, ground, CLEAR) if area[ground] else None) or masks


def classes(masks: list[Mask], notices: list[str]) -> tuple[np.ndarray, list[str]]:
    """Class numbers [rows, height, width], and their names. The ground comes first if it is black or transparent."""
    masks = _grounded(_without_noise(_by_index(_without_smoothing(masks, notices)), notices))
    if set(_codes(masks)) == {0, GREY, WHITE} and (merged := _merged(masks, GREY, WHITE)):
        masks = merged
        notices.append(
            "Some masks mark with 1 and others with 255. Both are read as the class 255."
        )
    codes = _codes(masks)
    order = np.argsort(codes != CLEAR, kind="stable")
    numbers = np.argsort(order).astype(np.uint8 if len(codes) <= 256 else np.int64)
    flat = _codes([replace(mask, codes=mask.codes[mask.flat > 0]) for mask in masks])
    if len(codes) > MANY_CLASSES or len(codes) > 2 * max(len(flat), 2):
        notices.append(
            f"The masks have {len(codes):,} values, and each is a class. If some only smooth the edges, or number"
            " the objects, save the masks with one value for each class."
        )
    labels = np.stack([numbers[np.searchsorted(codes, mask.codes)][mask.pixels] for mask in masks])
    return labels, list(map(colours.name, codes[order].tolist()))
