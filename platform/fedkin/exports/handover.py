"""Puts an export into its folder. The manifest lists what fedkin wrote there, and nothing else is ever replaced."""

import contextlib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fedkin.core.errors import InputError
from fedkin.exports.export import MANIFEST, WEIGHTS
from fedkin.storage import files, formats
from fedkin.storage.stores import Place

UNLISTED = re.compile(r"code/[0-9a-f]{8}/.+\.py")
"""What earlier releases wrote beside the weights, without a list."""


def _earlier(folder: Place) -> set[str]:
    """The files of the export that is in `folder`."""
    files.require_regular(folder / MANIFEST)
    if not folder.exists() or not any(folder.glob("*")):
        return set()
    try:
        listed = files.read_versioned(folder / MANIFEST, formats.EXPORT, "members").get("files")
    except files.Unreadable as error:
        raise InputError(
            f"{folder} holds something that is not an export. Choose another --to."
        ) from error
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}  # type: ignore[arg-type]
    found = set(filter(UNLISTED.fullmatch, present)) if listed is None else present & listed.keys()
    for name in (*found, WEIGHTS):
        files.require_regular(folder / name)
    for name in found:
        if listed and files.digest((folder / name).read_bytes()) != listed[name]:
            raise InputError(
                f"{folder / name} has changed since fedkin wrote it. Move it, or choose another --to."
            )
    return found | {MANIFEST, WEIGHTS}


def check(folder: Place, names: Collection[str]) -> set[str]:
    """Refuse a folder in which files of these names would replace somebody's own. Returns those that are fedkin's."""
    ours = _earlier(folder)
    for name in names:
        files.require_regular(folder / name)
        if name not in ours and (folder / name).exists():
            raise InputError(
                f"{folder / name} is not fedkin's, and would be lost. Move it, or choose another --to."
            )
    return ours


def _sweep(path: Path, levels: int) -> None:
    """What a removed file leaves: its bytecode, and so many empty folders above it."""
    for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
        compiled.unlink()
    for parent in (path.parent / "__pycache__", *path.parents[:levels]):
        with contextlib.suppress(OSError):
            parent.rmdir()


def place(
    folder: Place, about: dict[str, Any], weights: bytes, others: Mapping[str, bytes]
) -> None:
    """The earlier export's files go first, and the manifest comes next, so an interrupted export can be repeated."""
    for path in (folder / name for name in check(folder, others) - {MANIFEST}):
        path.unlink(missing_ok=True)
        if isinstance(path, Path):
            _sweep(path, len(path.relative_to(str(folder)).parents) - 1)
    listed = {name: files.digest(content) for name, content in others.items()}
    files.write_versioned(folder / MANIFEST, formats.EXPORT, about | {"files": listed})
    for name, content in {**others, WEIGHTS: weights}.items():
        files.write(folder / name, content)
