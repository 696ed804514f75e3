"""Reads LEAF's JSON, from one file or from the folders that its scripts leave.

Its users are the clients.
"""

import hashlib
import json
import mmap
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple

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


class _UserRows(NamedTuple):
    """One user's rows in one file."""

    name: str
    part: int
    x: np.ndarray
    """Numbers [rows, ...], or texts as objects."""
    y: list[Any]


def is_leaf(path: Path) -> bool:
    """Say whether a file is JSON with LEAF's key `user_data`, without parsing it."""
    if path.suffix.lower() != ".json" or not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b'"user_data"') >= 0


def claims(path: Path, settings: Data) -> bool:
    """Say whether a path is for this reader.

    It takes a JSON file, and a folder with nothing else. It also takes a folder with LEAF's files
    among others, unless `data.label` asks for its tables.
    """
    if path.is_file():
        return path.suffix.lower() in SUFFIXES
    files = visible_files(path, ("",))
    if files and all(file.suffix.lower() in SUFFIXES for file in files):
        return True
    return settings.label is None and any(map(is_leaf, files))


def load(path: Path, settings: Data) -> Dataset:
    """Read one JSON file, or all under a folder."""
    if path.is_dir():
        return read(path, visible_files(path, SUFFIXES), settings)
    return read(path.parent, [path], settings)


def read(root: Path, paths: Sequence[Path], settings: Data) -> Dataset:
    """Read each row once, in the order of the users' names.

    Args:
        root: The folder below which the files' paths may name parts of the split.
        paths: The JSON files. Those that are not LEAF's, or are its earlier copies, are left out.
        settings: The config's `data`.

    Raises:
        InputError: If no file is LEAF's, or the rows cannot be used.
    """
    leaf_paths = [path for path in paths if is_leaf(path)]
    if not leaf_paths:
        raise _not_leaf(paths[0])
    chosen, parts = _latest_stage(root, leaf_paths)
    users = _read_users(chosen, parts)
    if not users:
        raise InputError(f"{printable(chosen[0])} is LEAF's JSON, but has no rows.")
    users.sort(key=lambda user: user.name)

    dataset = _dataset(root, users, settings)
    notices = [*dataset.notices, *_notices_of_files_left_out(paths, leaf_paths, chosen)]
    row_parts = None
    if parts is not None:
        row_parts = np.repeat([user.part for user in users], [len(user.y) for user in users])
    return overlaps.kept_together(replace(dataset, notices=notices, parts=row_parts), settings)


def _not_leaf(path: Path) -> InputError:
    return InputError(
        f"{printable(path)} is not LEAF's JSON, with x and y for each user in user_data, and no"
        " other JSON is read. Save a table as CSV or Parquet."
    )


def _latest_stage(root: Path, paths: Sequence[Path]) -> tuple[list[Path], np.ndarray | None]:
    """Return the files of the last stage that was finished, and their parts of the split if any."""
    final = [path for path in paths if path.parent.name not in STAGES]
    # LEAF ends a name with the share of training rows: all_data_0_niid_0_keep_0_test_9.json.
    names = [
        PurePath(path.parent.relative_to(root), re.sub(r"_\d+$", "", path.stem) or path.stem)
        for path in final
    ]
    _, parts = without_parts(names)
    if parts is not None:
        return final, parts
    for stage in STAGES:
        files = [path for path in paths if path.parent.name == stage]
        if files:
            return files, None
    return final, None


def _notices_of_files_left_out(
    paths: Sequence[Path], leaf_paths: Sequence[Path], chosen: Sequence[Path]
) -> list[str]:
    notices = []
    folders = {path.parent for path in chosen}
    others = [path for path in paths if path not in leaf_paths and path.parent in folders]
    if others:
        notices.append(
            f"{len(others)} JSON file(s) are not LEAF's and are left out,"
            f" such as {printable(others[0])}."
        )
    stages = sorted({path.parent.name for path in leaf_paths if path not in chosen})
    if stages:
        notices.append(
            f"LEAF's earlier copies of the rows are left out: {printable(', '.join(stages))}."
        )
    return notices


def _read_users(paths: Sequence[Path], parts: np.ndarray | None) -> list[_UserRows]:
    """Read the users of all files, and refuse two files with the same rows of a user."""
    users = []
    first_file: dict[object, Path] = {}
    for number, path in enumerate(paths):
        part = 0 if parts is None else parts[number]
        for user in _users_in(path, part):
            other = first_file.setdefault((user.name, part, _digest(user)), path)
            if other != path:
                message = f"{other} and {path} hold the same rows of {user.name!r}. Remove one."
                raise InputError(printable(message))
            users.append(user)
    return users


def _digest(user: _UserRows) -> bytes:
    if user.x.dtype == object:
        return hashlib.sha1(repr((user.x.tolist(), user.y)).encode()).digest()
    return hashlib.sha1(user.x.tobytes()).digest()


def _users_in(path: Path, part: int) -> Iterator[_UserRows]:
    """Yield the users of one file that have rows, after checking those."""
    file = printable(path)
    memory.require(
        3 * path.stat().st_size, f"Reading {file}", "Divide its users among several files."
    )
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {file} as JSON: {error}") from error
    try:
        rows = {name: (user["x"], user["y"]) for name, user in content["user_data"].items()}
        listed = [str(name) for name in content.get("users", ())]
        declared = dict(zip(listed, content.get("num_samples", ())))
    except (KeyError, TypeError, AttributeError) as error:
        raise _not_leaf(path) from error
    for name in listed:
        if name not in rows:
            raise InputError(
                f"The JSON in {file} lists the user {name!r}, who is not in its user_data."
            )

    for name, (x, y) in rows.items():
        who = f"The user {name!r} in the JSON of {file}"
        if not isinstance(x, list) or not isinstance(y, list):
            raise _not_leaf(path)
        if not len(x) == len(y) == declared.get(name, len(y)):
            raise InputError(
                f"{who} has {len(x)} x and {len(y)} y, and num_samples says {declared.get(name)}."
            )
        if not all(isinstance(label, int | float | str) for label in y):
            raise InputError(
                f"{who} has a y that is not one number or word."
                " Sequences, as in reddit, are not read."
            )
        if y:
            valid_name = name.encode(errors="backslashreplace").decode()
            yield _UserRows(valid_name, part, _inputs(x, who), y)


def _inputs(x: list[Any], who: str) -> np.ndarray:
    """Return a user's x as numbers [rows, ...], or as texts. Errors begin with `who`."""
    if all(map(_is_tweet, x)):
        x = [row[-1] for row in x]
    if all(isinstance(row, str) for row in x):
        if all(row.lower().endswith(images.SUFFIXES) for row in x):
            raise InputError(
                f"{who} has names of images for x, as in celeba."
                " Put the images in client/class/file."
            )
        return np.array(x, object)
    try:
        numbers = np.array(x)
    except ValueError as error:
        raise InputError(f"{who} has rows of different lengths in x.") from error
    if numbers.dtype.kind not in "biuf":
        raise InputError(f"{who} has an x that is neither all numbers nor one text for each row.")
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32) if numbers.dtype.kind == "f" else numbers


def _is_tweet(row: Any) -> bool:
    """Say whether a row is sent140's, which has an id, a date, a query, the user and the text."""
    if not isinstance(row, list) or len(row) != 5:
        return False
    _, date, _, _, text = row
    return isinstance(text, str) and " " in str(date)


def _dataset(root: Path, users: Sequence[_UserRows], settings: Data) -> Dataset:
    """Join the users' rows into a data set of numbers, of labelled texts, or of next characters."""
    subject = f"The JSON in {printable(root)}"
    y = [label for user in users for label in user.y]
    if len({(user.x.shape[1:], user.x.dtype == object) for user in users}) > 1:
        raise InputError(f"{subject} has users whose x differ in shape or kind.")
    if len({isinstance(label, str) for label in y}) > 1:
        raise InputError(f"{subject} has both numbers and text in y.")
    memory.require(sum(user.x.nbytes for user in users), subject, "Give fewer of its files.")
    x = np.concatenate([user.x for user in users])
    clients = np.repeat([user.name for user in users], [len(user.y) for user in users])
    if x.dtype != object:
        return from_arrays(x, y, clients, tokens=bool(settings.tokens), channels=settings.channels)

    owners, names = numbered(clients)
    if settings.task_type.predicts_tokens:
        if not all(isinstance(label, str) and len(label) == 1 for label in y):
            raise InputError(f"{subject} has a y that is not one character, as next-token needs.")
        texts = [text + label for text, label in zip(x, y)]
        column = Column.of_texts(Field("x", "text"), texts, np.arange(len(y)))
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
    notice = (
        "The JSON's x is text, and y is taken as its class."
        " If y is the next character, set data.task=next-token."
    )
    dataset = from_texts("x", x.tolist(), y, settings)
    return replace(dataset, clients=owners, client_names=names, notices=[notice])
