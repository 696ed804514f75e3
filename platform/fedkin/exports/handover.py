"""Puts an export into its folder.

The manifest lists the files that fedkin wrote there, and no other file is ever replaced.
"""

import contextlib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fedkin.core.errors import InputError
from fedkin.exports.manifest import MANIFEST, WEIGHTS
from fedkin.storage import files, formats
from fedkin.storage.stores import Place

UNLISTED = re.compile(r"code/[0-9a-f]{8}/.+\.py")
"""The files that earlier releases wrote beside the weights, without listing them."""


def check(folder: Place, names: Collection[str]) -> set[str]:
    """Refuse a folder in which files of these names would replace somebody else's.

    Returns:
        The names of the files of the export that is already there, if there is one.
    """
    replaceable = _files_of_earlier_export(folder)
    for name in names:
        files.require_regular(folder / name)
        if name not in replaceable and (folder / name).exists():
            raise InputError(
                f"{folder / name} is not fedkin's, and would be lost."
                " Move it, or choose another --to."
            )
    return replaceable


def place(
    folder: Place, about: dict[str, Any], weights: bytes, others: Mapping[str, bytes]
) -> None:
    """Write an export in the place of any earlier one.

    The earlier export's files are removed first, and the manifest is written next, so that an
    interrupted export can be repeated.

    Args:
        folder: Where it goes.
        about: The manifest, to which the list of files is added.
        weights: The content of the weights' file.
        others: The content of each further file, by its path in the folder.
    """
    for name in check(folder, others) - {MANIFEST}:
        (folder / name).unlink(missing_ok=True)
        if isinstance(folder, Path):
            _remove_leftovers(folder, Path(name))
    digests = {name: files.digest(content) for name, content in others.items()}
    files.write_versioned(folder / MANIFEST, formats.EXPORT, about | {"files": digests})
    for name, content in {**others, WEIGHTS: weights}.items():
        files.write(folder / name, content)


def _files_of_earlier_export(folder: Place) -> set[str]:
    """Return their names. Refuse a folder that holds no export, or one that has been edited."""
    files.require_regular(folder / MANIFEST)
    if not folder.exists() or not any(folder.glob("*")):
        return set()
    try:
        digests = files.read_versioned(folder / MANIFEST, formats.EXPORT, "members").get("files")
    except files.Unreadable as error:
        raise InputError(
            f"{folder} holds something that is not an export. Choose another --to."
        ) from error
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}  # type: ignore[arg-type]
    if digests is None:
        names = set(filter(UNLISTED.fullmatch, present))
    else:
        names = present & digests.keys()
    for name in (*names, WEIGHTS):
        files.require_regular(folder / name)
    for name in names:
        if digests and files.digest((folder / name).read_bytes()) != digests[name]:
            raise InputError(
                f"{folder / name} has changed since fedkin wrote it."
                " Move it, or choose another --to."
            )
    return names | {MANIFEST, WEIGHTS}


def _remove_leftovers(folder: Path, removed: Path) -> None:
    """Remove a removed file's bytecode, and the folders within `folder` that it leaves empty."""
    bytecode = folder / removed.parent / "__pycache__"
    for compiled in bytecode.glob(f"{removed.stem}.*.pyc"):
        compiled.unlink()
    for parent in (bytecode, *(folder / inner for inner in removed.parents[:-1])):
        with contextlib.suppress(OSError):
            parent.rmdir()
