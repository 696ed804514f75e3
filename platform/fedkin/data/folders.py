"""The files in a user's folder, and what their paths say about clients and the split.

A path is handled as its *steps*, the names of its folders and of its file. The keys of nested
mappings, and the names of Hugging Face's splits, are read in the same way.
"""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.names import fold
from fedkin.storage.files import cache_folder

TRAIN = 0
VALIDATION = 1
TEST = 2
VALIDATION_WORDS = ("val", "valid", "validation", "dev", "eval")
PARTS = {
    "train": TRAIN,
    "training": TRAIN,
    "test": TEST,
    "testing": TEST,
    **dict.fromkeys(VALIDATION_WORDS, VALIDATION),
    "holdout": TEST,
    "heldout": TEST,
}
"""The part of the split that each word stands for."""
PART_WORD = f"(?P<part>{'|'.join(PARTS)})"
PART_PATTERNS = (
    rf"{PART_WORD}(?:[-_. ]?(?:set|data))?(?P<rest>)",  # train, train_set
    rf"(?P<rest>.+)[-_. ]{PART_WORD}",  # bonn_train
    rf"{PART_WORD}[-_. ](?P<rest>.+)",  # train_bonn
    rf"(?P<rest>.+)[-_. ]{PART_WORD}(?P<more>[-_. ].+)",  # bonn_train_2024
    rf"{PART_WORD}(?P<rest>\d+)",  # train1
    rf"(?P<rest>.*(?-i:[a-z\d]))(?-i:(?=[A-Z])){PART_WORD}(?:set|data)?",  # BonnTrain
)
"""The ways in which a step can name a part, the surest first."""

OUTPUT_MARKERS = (
    (".lock", "runs"),
    ("summary.json", "runs"),
    ("tracking.json", "runs"),
    ("export.json", "weights.safetensors"),
)
"""A folder that has both entries of one of these pairs holds fedkin's results, or an export."""
CODE = (".py", ".pyc", ".ipynb", ".r", ".rmd", ".do", ".sps", ".sas", ".sas7bcat", ".sh")
CODE_AND_NOTES = (*CODE, ".yaml", ".yml", ".toml", ".ini", ".md", ".rst", ".log")
NOTES = re.compile(
    r"(read[-_ ]?me[^.]*|licen[cs]e|citation|changelog|notes?|requirements|codebook"
    r"|(data[-_ ]?)?dictionary)(\.(txt|pdf|docx?|html))?"
    r"|thumbs\.db|mlflow\.db.*|_success|(_common)?_metadata",
    re.IGNORECASE,
)
"""The names of documents, and of what tools leave beside data."""
SHARD = re.compile(r"part[-.]\d.*|[0-9a-f]{32}(-\d+)?|data_\d+|\d{8}")
"""The names that tools give to the files into which they cut one table."""
Steps = tuple[str, ...]


def printable(name: str | PurePath) -> str:
    """Return a file's name with escapes for any bytes that are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def visible_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """List the files at any depth in a folder whose names end in one of the suffixes, in order.

    The hidden and lock files that systems and editors leave behind are passed over, and so is
    fedkin's own output.
    """
    paths = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$", "__MACOSX")) or _is_output(path):
            continue
        if path.is_dir() and not _leads_back(path, folder):
            paths += visible_files(path, suffixes)
        elif path.name.lower().endswith(suffixes):
            paths.append(path)
    return paths


def _leads_back(path: Path, folder: Path) -> bool:
    """Return whether an entry of a folder is a link to that folder, or to one above it."""
    return folder.resolve().is_relative_to(path.resolve())


def _is_output(path: Path) -> bool:
    """Return whether a path holds results, an export, fedkin's cache or MLflow's files."""
    if _has_output_markers(path):
        return True
    if path.name == "runs" and _has_output_markers(path.parent):
        return True
    is_cache = path.is_dir() and path.resolve() == cache_folder().resolve()
    return is_cache or path.name in ("mlruns", "mlartifacts")


def _has_output_markers(folder: Path) -> bool:
    return any(all((folder / name).exists() for name in pair) for pair in OUTPUT_MARKERS)


def data_files(
    folder: Path, suffixes: tuple[str, ...], what: str, beside: tuple[str, ...] = ()
) -> list[Path]:
    """List a folder's data files, and make sure that no site's data would be left out.

    Args:
        folder: The folder. Code, configs and notes in it are passed over.
        suffixes: The endings of the names of data files.
        what: What such a file is called in a message, for example "a table".
        beside: The endings of further files to pass over.

    Raises:
        InputError: If the folder has any other file.
    """
    paths = []
    for path in visible_files(folder, ("",)):
        name = path.name.lower()
        if NOTES.fullmatch(name) or name.endswith((*CODE_AND_NOTES, *beside)):
            continue
        if not name.endswith(suffixes):
            raise InputError(
                f"{printable(path)} is not {what} that fedkin reads, and would be left out. Save it"
                f" as {' or '.join(suffixes[:2])}, or move it out of the folder if it is not data."
            )
        paths.append(path)
    return paths


def without_parts(paths: Sequence[PurePath | Steps]) -> tuple[list[Steps], np.ndarray | None]:
    """Separate some relative paths from the parts of the split that they name.

    A step names a part if it is `train`, `val` or `test`, or has one of those as a word, as
    `bonn_test_2024` does. The paths are a split only if some are for training and some are not.

    Returns:
        The steps of each path without the name of its part, and each path's part. If the paths
        are no split, their steps are whole and the parts are None.

    Raises:
        InputError: If the paths are a split, and one of them names no part.
    """
    routes = [path.parts if isinstance(path, PurePath) else path for path in paths]
    # A level that is a split by itself goes first, so that `val/train` can be the training rows
    # of a client called Val.
    for depth, level in enumerate(zip(*routes)):
        if are_parts(level):
            rests = [steps[:depth] + steps[depth + 1 :] for steps in routes]
            return rests, np.array([PARTS[step.lower()] for step in level], np.int8)
    separated = [_without_part(steps) for steps in routes]
    parts = [part for _, part in separated]
    if not _is_split(parts):
        return routes, None
    if None in parts:
        path = printable("/".join(routes[parts.index(None)]))
        raise InputError(
            f"{path} lies beside data named train and test or val, and is in none of them. Move it."
        )
    return [rest for rest, _ in separated], np.array(parts, np.int8)


def clients_and_parts(
    routes: Sequence[Steps], notices: list[str]
) -> tuple[list[str] | None, np.ndarray | None]:
    """Read what the names of some pieces of data say about them.

    Args:
        routes: The steps that lead to each piece.
        notices: The list to which notices for the user are added.

    Returns:
        The name of each piece's client, and its part of the split. The names are None if the
        pieces differ only in their part, and the parts are None if the pieces are no split.

    Raises:
        InputError: If a piece is named as test data, and would be trained on.
    """
    rests, parts = without_parts(routes)
    clients = ["/".join(_without_shard(steps)) for steps in rests]
    if parts is None:
        _check_lone_parts(routes, notices)
        return clients, None
    first_spellings: dict[str, str] = {}
    clients = [first_spellings.setdefault(fold(name), name) for name in clients]
    return clients if len(first_spellings) > 1 else None, parts


def _check_lone_parts(routes: Sequence[Steps], notices: list[str]) -> None:
    """Look at pieces that are no split, for one that is named like a part all the same."""
    named_like_parts = []
    for steps in routes:
        path = printable("/".join(steps))
        is_test = any(PARTS.get(step.lower()) == TEST for step in steps)
        if is_test and len(set(routes)) > 1:
            raise InputError(
                f"{path!r} is named as test data, and would be trained on, since nothing beside it"
                " is named train. Name the training data too, as in bonn_train and bonn_test, or"
                " rename it if it is a client."
            )
        if any(map(named_part, steps)):
            named_like_parts.append(path)
    if named_like_parts:
        notices.append(
            f"{named_like_parts[0]!r} is taken as a client."
            " A split needs data named both train and test."
        )


def _without_shard(steps: Steps) -> Steps:
    """Drop the name of a shard, of which Spark writes several in a folder such as `site=bonn`."""
    is_shard = len(steps) > 1 and "=" in steps[-2] and SHARD.fullmatch(steps[-1])
    return steps[:-1] if is_shard else steps


def are_parts(names: Collection[str]) -> bool:
    """Return whether some names are `train` and `test` or their like, and nothing else."""
    parts = [PARTS.get(name.lower()) for name in names]
    return None not in parts and _is_split(parts)


def torn(groups: np.ndarray | None, parts: np.ndarray | None) -> np.ndarray:
    """Return whether each row is in another part than the last row of its group.

    Without groups or without parts, the result is empty.
    """
    if groups is None or parts is None:
        return np.zeros(0, bool)
    last_part = np.zeros(groups.max() + 1, parts.dtype)
    last_part[groups] = parts
    return last_part[groups] != parts


def named_part(step: str) -> tuple[str, int] | None:
    """Return the rest of a name and the part that it names, as ("bonn", TEST), or None."""
    rest, part = _without_part((step,))
    return None if part is None else ("".join(rest), part)


def _is_split(parts: Sequence[int | None]) -> bool:
    return TRAIN in parts and (VALIDATION in parts or TEST in parts)


def _without_part(steps: Steps) -> tuple[Steps, int | None]:
    """Take the surest name of a part out of a path. A step that is nothing else goes with it."""
    for pattern in PART_PATTERNS:
        for depth, step in enumerate(steps):
            match = re.fullmatch(pattern, step, re.IGNORECASE)
            if not match:
                continue
            rest = match["rest"] + match.groupdict().get("more", "")
            replacement = (rest,) if rest else ()
            return steps[:depth] + replacement + steps[depth + 1 :], PARTS[match["part"].lower()]
    return steps, None
