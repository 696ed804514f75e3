"""The files of a user's folder, and what their paths say about the split."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath

import numpy as np

from fedkin.core.errors import InputError
from fedkin.core.names import fold
from fedkin.storage.files import cache_folder

TRAIN, VALIDATION, TEST = range(3)
VALIDATION_WORDS = ("val", "valid", "validation", "dev", "eval")
PARTS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
PARTS |= dict.fromkeys(VALIDATION_WORDS, VALIDATION)
PARTS |= dict.fromkeys(("holdout", "heldout"), TEST)
OUR_FOLDERS = (
    *((x, "runs") for x in (".lock", "summary.json", "tracking.json")),
    ("export.json", "weights.safetensors"),
)
"""What a folder of results, or an export, holds."""
CODE = (".py", ".pyc", ".ipynb", ".r", ".rmd", ".do", ".sps", ".sas", ".sas7bcat", ".sh")
CODE_AND_NOTES = (*CODE, ".yaml", ".yml", ".toml", ".ini", ".md", ".rst", ".log")
NOTES = re.compile(
    r"(read[-_ ]?me[^.]*|licen[cs]e|citation|changelog|notes?|requirements|codebook|(data[-_ ]?)?dictionary)"
    r"(\.(txt|pdf|docx?|html))?|thumbs\.db|mlflow\.db.*|_success|(_common)?_metadata",
    re.IGNORECASE,
)
"""The names of documents, and of what tools leave beside data."""
SHARD = re.compile(r"part[-.]\d.*|[0-9a-f]{32}(-\d+)?|data_\d+|\d{8}")
Steps = tuple[str, ...]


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


def data_files(
    folder: Path, suffixes: tuple[str, ...], what: str, beside: tuple[str, ...] = ()
) -> list[Path]:
    """The files that are `what` by their `suffixes`. Any other that may hold a site's data stops the command.

    Code, configs and notes are passed over, and so are the files that end in one of `beside`.
    """
    paths = []
    for path in visible_files(folder, ("",)):
        name = path.name.lower()
        if NOTES.fullmatch(name) or name.endswith((*CODE_AND_NOTES, *beside)):
            continue
        if not name.endswith(suffixes):
            raise InputError(
                f"{printable(path)} is not {what} that fedkin reads, and would be left out. Save it as"
                f" {' or '.join(suffixes[:2])}, or move it out of the folder if it is not data."
            )
        paths.append(path)
    return paths


def _is_ours(path: Path) -> bool:
    for folder, inside in ((path, True), (path.parent, path.name == "runs")):
        if inside and any(all((folder / name).exists() for name in names) for names in OUR_FOLDERS):
            return True
    is_cache = path.is_dir() and path.resolve() == cache_folder().resolve()
    return is_cache or path.name in ("mlruns", "mlartifacts")


def without_parts(paths: Sequence[PurePath | Steps]) -> tuple[list[Steps], np.ndarray | None]:
    """The steps of each relative path less the one that names a part of the split, and those parts, if there are any.

    A step names a part if it is `train`, `val` or `test`, or has one as a word, as `bonn_test_2024` does. The paths
    are a split only if some are for training and some are not, and then each must name its part. A level that
    is a split by itself goes first, so that `val/train` can be the training rows of a client called Val.
    """
    routes = [path.parts if isinstance(path, PurePath) else path for path in paths]
    for place, level in enumerate(zip(*routes)):
        if are_parts(level):
            parts = np.array([PARTS[step.lower()] for step in level], np.int8)
            return [steps[:place] + steps[place + 1 :] for steps in routes], parts
    split = [_without_part(steps) for steps in routes]
    if not _is_split([part for _, part in split]):
        return routes, None
    for steps, (_, part) in zip(routes, split):
        if part is None:
            path = printable("/".join(steps))
            raise InputError(
                f"{path} lies beside data named train and test or val, and is in none of them. Move it."
            )
    return [steps for steps, _ in split], np.array([part for _, part in split], np.int8)


def clients_and_parts(
    routes: Sequence[Steps], notices: list[str]
) -> tuple[list[str] | None, np.ndarray | None]:
    """What the names of some pieces of data say: each piece's client, and its part of the split."""
    rests, parts = without_parts(routes)
    clients = ["/".join(_without_shard(steps)) for steps in rests]
    if parts is not None:
        spelling: dict[str, str] = {}
        clients = [spelling.setdefault(fold(name), name) for name in clients]
        return clients if len(spelling) > 1 else None, parts
    for steps in routes:
        path = printable("/".join(steps))
        is_held_out = any(PARTS.get(step.lower()) == TEST for step in steps)
        if is_held_out and len(set(routes)) > 1:
            raise InputError(
                f"{path!r} is named as test data, and would be trained on, since nothing beside it is named train."
                " Name the training data too, as in bonn_train and bonn_test, or rename it if it is a client."
            )
        if any(map(named_part, steps)) and not any(
            "is taken as a client" in notice for notice in notices
        ):
            notices.append(
                f"{path!r} is taken as a client. A split needs data named both train and test."
            )
    return clients, None


def _without_shard(steps: Steps) -> Steps:
    """Spark and Arrow write one client's rows as several files, in a folder such as `site=bonn`."""
    is_partition = len(steps) > 1 and "=" in steps[-2] and SHARD.fullmatch(steps[-1])
    return steps[:-1] if is_partition else steps


def are_parts(names: Collection[str]) -> bool:
    """Whether some names are `train` and `test` or their like, and nothing else."""
    parts = [PARTS.get(name.lower()) for name in names]
    return None not in parts and _is_split(parts)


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
    patterns = (
        rf"(?P<part>{words})(?:[-_. ]?(?:set|data))?(?P<rest>)",
        rf"(?P<rest>.+)[-_. ](?P<part>{words})",
    )
    inside = rf"(?P<rest>.+)[-_. ](?P<part>{words})(?P<more>[-_. ].+)"
    numbered = rf"(?P<part>{words})(?P<rest>\d+)"
    camel_case = rf"(?P<rest>.*(?-i:[a-z\d]))(?-i:(?=[A-Z]))(?P<part>{words})(?:set|data)?"
    for pattern in (
        *patterns,
        rf"(?P<part>{words})[-_. ](?P<rest>.+)",
        inside,
        numbered,
        camel_case,
    ):
        for place, step in enumerate(steps):
            if found := re.fullmatch(pattern, step, re.IGNORECASE):
                rest = (found["rest"] + found.groupdict().get("more", ""),) if found["rest"] else ()
                return (*steps[:place], *rest, *steps[place + 1 :]), PARTS[found["part"].lower()]
    return steps, None
