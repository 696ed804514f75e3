"""LEAF's JSON, in one file or in the folders that its scripts leave. Its users are the clients."""

import hashlib
import json
import mmap
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from fedkin.core.errors import InputError
from fedkin.data import images, overlaps
from fedkin.data.dataset import Dataset, from_arrays, numbered
from fedkin.data.folders import printable, visible_files, without_parts
from fedkin.data.settings import Data
from fedkin.data.sources.texts import from_texts
from fedkin.data.tabular.columns import Column, Field
from fedkin.storage import memory
from fedkin.tasks.next_token import NEXT

SUFFIXES = (".json", ".jsonl", ".ndjson")
STAGES = ("rem_user_data", "sampled_data", "all_data")
"""Where LEAF leaves the same rows on its way to `train` and `test`, the latest first."""


def is_leaf(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b'"user_data"') >= 0


def claims(path: Path, settings: Data) -> bool:
    """A JSON file, or a folder with nothing else, or with LEAF's files and no `data.label` to ask for its tables."""
    if path.is_file():
        return path.suffix.lower() in SUFFIXES
    found = visible_files(path, ("",))
    if found and all(file.suffix.lower() in SUFFIXES for file in found):
        return True
    return settings.label is None and any(map(is_leaf, found))


def load(path: Path, settings: Data) -> Dataset:
    return (
        read(path, visible_files(path, SUFFIXES), settings)
        if path.is_dir()
        else read(path.parent, [path], settings)
    )


def read(root: Path, paths: Sequence[Path], settings: Data) -> Dataset:
    """Each row once, in the order of the users' names."""
    if not (ours := list(filter(is_leaf, paths))):
        raise _not_leaf(paths[0])
    chosen, parts = _latest(root, ours)
    users, seen = [], dict[object, Path]()
    for place, path in enumerate(chosen):
        part = 0 if parts is None else parts[place]
        for name, x, y in _users(path):
            content = hashlib.sha1(
                repr((x.tolist(), y)).encode() if x.dtype == object else x.tobytes()
            ).digest()
            if (other := seen.setdefault((name, part, content), path)) != path:
                raise InputError(
                    printable(f"{other} and {path} hold the same rows of {name!r}. Remove one.")
                )
            users.append((name, part, x, y))
    if not users:
        raise InputError(f"{printable(chosen[0])} is LEAF's JSON, but has no rows.")
    names, user_parts, xs, ys = zip(*sorted(users, key=lambda user: user[0]))
    counts = list(map(len, ys))
    dataset = _dataset(
        root, xs, [label for y in ys for label in y], np.repeat(names, counts), settings
    )
    notices = [*dataset.notices]
    if others := [
        path for path in paths if path not in ours and path.parent in {own.parent for own in chosen}
    ]:
        notices.append(
            f"{len(others)} JSON file(s) are not LEAF's and are left out, such as {printable(others[0])}."
        )
    if stages := sorted({path.parent.name for path in ours if path not in chosen}):
        notices.append(
            f"LEAF's earlier copies of the rows are left out: {printable(', '.join(stages))}."
        )
    dataset = replace(
        dataset, notices=notices, parts=None if parts is None else np.repeat(user_parts, counts)
    )
    return overlaps.kept_together(dataset, settings)


def _not_leaf(path: Path) -> InputError:
    return InputError(
        f"{printable(path)} is not LEAF's JSON, with x and y for each user in user_data, and no other JSON is read."
        " Save a table as CSV or Parquet."
    )


def _latest(root: Path, paths: Sequence[Path]) -> tuple[list[Path], np.ndarray | None]:
    """The files of the last stage that was finished, and their parts."""
    stages = [[path for path in paths if path.parent.name == stage] for stage in STAGES]
    last = [path for path in paths if path.parent.name not in STAGES]
    # LEAF ends a name with the share of training rows: all_data_0_niid_0_keep_0_test_9.json.
    steps = [
        PurePath(path.parent.relative_to(root), re.sub(r"_\d+$", "", path.stem) or path.stem)
        for path in last
    ]
    if (parts := without_parts(steps)[1]) is not None:
        return last, parts
    return next(filter(None, [*stages, last])), None


def _users(path: Path) -> Iterator[tuple[str, np.ndarray, list[Any]]]:
    shown = printable(path)
    memory.require(
        3 * path.stat().st_size, f"Reading {shown}", "Divide its users among several files."
    )
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {shown} as JSON: {error}") from error
    try:
        rows = {name: (own["x"], own["y"]) for name, own in content["user_data"].items()}
        listed = list(map(str, content.get("users", ())))
        declared = dict(zip(listed, content.get("num_samples", ())))
    except (KeyError, TypeError, AttributeError) as error:
        raise _not_leaf(path) from error
    if absent := [name for name in listed if name not in rows]:
        raise InputError(
            f"The JSON in {shown} lists the user {absent[0]!r}, who is not in its user_data."
        )
    for name, (x, y) in rows.items():
        whose = f"The user {name!r} in the JSON of {shown}"
        if not isinstance(x, list) or not isinstance(y, list):
            raise _not_leaf(path)
        if not len(x) == len(y) == declared.get(name, len(y)):
            raise InputError(
                f"{whose} has {len(x)} x and {len(y)} y, and num_samples says {declared.get(name)}."
            )
        if not all(isinstance(label, int | float | str) for label in y):
            raise InputError(
                f"{whose} has a y that is not one number or word. Sequences, as in reddit, are not read."
            )
        if y:
            yield name.encode(errors="backslashreplace").decode(), _inputs(x, whose), y


def _inputs(x: list[Any], whose: str) -> np.ndarray:
    """Numbers [rows, ...], or texts as objects."""
    if all(map(_is_tweet, x)):
        x = [row[-1] for row in x]
    if all(isinstance(row, str) for row in x):
        if all(row.lower().endswith(images.SUFFIXES) for row in x):
            raise InputError(
                f"{whose} has names of images for x, as in celeba. Put the images in client/class/file."
            )
        return np.array(x, object)
    try:
        numbers = np.array(x)
    except ValueError as error:
        raise InputError(f"{whose} has rows of different lengths in x.") from error
    if numbers.dtype.kind not in "biuf":
        raise InputError(f"{whose} has an x that is neither all numbers nor one text for each row.")
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32) if numbers.dtype.kind == "f" else numbers


def _is_tweet(row: Any) -> bool:
    """A row of sent140 has an id, a date, a query, the user and the text."""
    return (
        isinstance(row, list) and len(row) == 5 and isinstance(row[-1], str) and " " in str(row[1])
    )


def _dataset(
    root: Path, xs: Sequence[np.ndarray], y: list[Any], clients: np.ndarray, settings: Data
) -> Dataset:
    what = f"The JSON in {printable(root)}"
    if len({(x.shape[1:], x.dtype == object) for x in xs}) > 1:
        raise InputError(f"{what} has users whose x differ in shape or kind.")
    if len({isinstance(label, str) for label in y}) > 1:
        raise InputError(f"{what} has both numbers and text in y.")
    memory.require(sum(x.nbytes for x in xs), what, "Give fewer of its files.")
    x = np.concatenate(xs)
    if x.dtype != object:
        return from_arrays(x, y, clients, tokens=bool(settings.tokens), channels=settings.channels)
    owners, names = numbered(clients)
    if settings.task_type.predicts_tokens:
        if not all(isinstance(label, str) and len(label) == 1 for label in y):
            raise InputError(f"{what} has a y that is not one character, as next-token needs.")
        column = Column.of_texts(
            Field("x", "text"), [text + label for text, label in zip(x, y)], np.arange(len(y))
        )
        return Dataset(
            [column],
            "tokens",
            np.zeros(len(y)),
            [NEXT],
            owners,
            names,
            learns="next-token",
            sliding=True,
        )
    notice = "The JSON's x is text, and y is taken as its class. If y is the next character, set data.task=next-token."
    return replace(
        from_texts("x", x.tolist(), y, settings),
        clients=owners,
        client_names=names,
        notices=[notice],
    )
