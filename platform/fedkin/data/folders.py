"""The files of a user's folder, and what their paths say about the split."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

import numpy as np

from fedkin.core.errors import InputError

TRAIN, VALIDATION, TEST = range(3)
PARTS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
PARTS |= dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION) | dict.fromkeys(("holdout", "heldout"), TEST)
OUR_FOLDERS = (
    *((x, "runs") for x in (".lock", "summary.json", "tracking.json")),
    ("export.json", "weights.safetensors"),
)
"""What a folder of results, or an export, holds."""


def printable(name: str | PurePath) -> str:
    """With escapes for the bytes of a file's name that are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def visible_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Without the hidden and lock files that systems and editors leave behind, and without fedkin's own output."""
    found = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$", "__MACOSX")) or _is_ours(path):
            continue
        if path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):
            found += visible_files(path, suffixes)
        elif path.name.lower().endswith(suffixes):
            found.append(path)
    return found


def _is_ours(path: Path) -> bool:
    for folder, inside in ((path, True), (path.parent, path.name == "runs")):
        if inside and any(all((folder / name).exists() for name in names) for names in OUR_FOLDERS):
            return True
    return path.name in ("mlruns", "mlartifacts")


def without_parts(paths: Sequence[PurePath]) -> tuple[list[tuple[str, ...]], np.ndarray | None]:
    """The steps of each relative path less the one that names a part of the split, and those parts, if there are any.

    A step names a part if it is `train`, `val` or `test`, or has one as a word, as `bonn_test_2024` does. The paths
    are a split only if some are for training and some are not, and then each must name its part. A level that
    is a split by itself goes first, so that `val/train` can be the training rows of a client called Val.
    """
    for place, level in enumerate(zip(*(path.parts for path in paths))):
        if _is_split(found := [PARTS.get(step.lower()) for step in level]) and None not in found:
            return [path.parts[:place] + path.parts[place + 1 :] for path in paths], np.array(found, np.int8)
    split = [_without_part(path.parts) for path in paths]
    if not _is_split([part for _, part in split]):
        return [path.parts for path in paths], None
    for path, (_, part) in zip(paths, split):
        if part is None:
            raise InputError(
                f"{printable(path)} lies beside data named train and test or val, and is in none of them. Move it."
            )
    return [steps for steps, _ in split], np.array([part for _, part in split], np.int8)


def torn(groups: np.ndarray | None, parts: np.ndarray | None) -> np.ndarray:
    """Whether each row is in another part than the last row of its group."""
    if groups is None or parts is None:
        return np.zeros(0, bool)
    side = np.zeros(groups.max() + 1, parts.dtype)
    side[groups] = parts
    return side[groups] != parts


def named_part(step: str) -> tuple[str, int] | None:
    """The rest of a name that names a part, and that part."""
    rest, part = _without_part((step,))
    return None if part is None else ("".join(rest), part)


def _is_split(parts: Sequence[int | None]) -> bool:
    return TRAIN in parts and (VALIDATION in parts or TEST in parts)


def _without_part(steps: tuple[str, ...]) -> tuple[tuple[str, ...], int | None]:
    words = "|".join(PARTS)
    patterns = (rf"(?P<part>{words})(?:[-_. ]?(?:set|data))?(?P<rest>)", rf"(?P<rest>.+)[-_. ](?P<part>{words})")
    inside = rf"(?P<rest>.+)[-_. ](?P<part>{words})(?P<more>[-_. ].+)"
    for pattern in (*patterns, rf"(?P<part>{words})[-_. ](?P<rest>.+)", inside):
        for place, step in enumerate(steps):
            if found := re.fullmatch(pattern, step, re.IGNORECASE):
                rest = (found["rest"] + found.groupdict().get("more", ""),) if found["rest"] else ()
                return (*steps[:place], *rest, *steps[place + 1 :]), PARTS[found["part"].lower()]
    return steps, None
