"""Writes files so that either the old or the whole new one is there, and reads fedkin's JSON."""

import hashlib
import json
import operator
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from fedkin.core.errors import InputError, RunError
from fedkin.storage import leases
from fedkin.storage.formats import Format
from fedkin.storage.stores import Place, StorePath


class Unreadable(InputError):
    """A file is missing, damaged or somebody else's. One of a later format does not raise this."""


def cache_folder() -> Path:
    """Return the root of the user's caches, which `FEDKIN_CACHE` can move."""
    chosen = os.environ.get("FEDKIN_CACHE")
    if chosen:
        return Path(chosen)
    import platformdirs  # training alone needs only torch

    return platformdirs.user_cache_path("fedkin")


def digest(content: bytes) -> str:
    """Return the SHA-256 of some bytes, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def require_room(folder: Path, size: int, what: str) -> None:
    """Refuse to put `what`, which has `size` bytes, into a cache's folder that lacks the room."""
    free = shutil.disk_usage(folder).free
    if size > free:
        raise InputError(
            f"{what} needs {size / 1e9:,.1f} GB in {folder}, and {free / 1e9:,.1f} is free."
            " FEDKIN_CACHE moves it."
        )


def require_folder(path: Place) -> None:
    """Refuse a path at which there is no folder, and none can be made."""
    if isinstance(path, StorePath):
        if path.is_file():
            raise InputError(
                f"{path} is an object, and no prefix. Move it, or choose another place."
            )
        return
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise InputError(f"{nearest} is not a folder. Move it, or choose another place.")


def require_regular(path: Place) -> None:
    """Refuse a path at which a new file would replace a link, a pipe, a device or a folder."""
    require_folder(path.parent)
    if not isinstance(path, Path) or not os.path.lexists(path):
        return
    if path.is_symlink():
        kind = "a link"
    elif path.is_file():
        return
    elif path.is_dir():
        kind = "a folder"
    else:
        kind = "a pipe or a device"
    raise InputError(
        f"{path} is {kind}, which fedkin never replaces. Move it, or choose another place."
    )


def lock(path: Path) -> BaseFileLock:
    """Return a lock on a file. Locking overwrites the file, so one of the user's is refused."""
    require_regular(path)
    if not leases.is_lock_file(path):
        raise InputError(
            f"{path} is not fedkin's, and would be lost. Move it, or choose another place."
        )
    return FileLock(path) if leases.has_flock(path) else leases.Lease(path)


def write(path: Place, content: bytes | str, private: bool = False) -> None:
    """Write a file atomically, and make any folders above it.

    A `private` file on disk can be read by this user alone.

    Raises:
        InputError: Something other than a regular file is in its place.
        RunError: The write failed. Any earlier file of this name is unchanged.
    """
    content = content.encode() if isinstance(content, str) else content
    if isinstance(path, StorePath):
        path.write_bytes(content)
        return
    require_regular(path)
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if private:
            scratch.touch(0o600)
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. What was saved before is kept."
        ) from error
    finally:
        if scratch.exists():
            scratch.unlink()


def duplicate(source: Place, target: Place) -> None:
    """Copy a file, by a hard link where there can be one. Either may be removed afterwards."""
    if isinstance(source, Path) and isinstance(target, Path):
        with suppress(OSError):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            os.link(source, target)
            return
    if (
        isinstance(source, StorePath)
        and isinstance(target, StorePath)
        and source.store.fs.type_name == "s3"
    ):
        source.copy_to(target)
        return
    write(target, source.read_bytes())


def write_versioned(path: Place, format: Format, content: dict[str, Any]) -> None:
    """Write a JSON object atomically, with its format's version as the first key."""
    versioned = {"format": format.version, **content}
    write(path, json.dumps(versioned, indent=1, ensure_ascii=False, allow_nan=False))


def read_versioned(path: Place, format: Format, *keys: str) -> dict[str, Any]:
    """Read a JSON object that `write_versioned` wrote, in this or an earlier version of a format.

    Raises:
        Unreadable: The file is missing or damaged, or lacks one of `keys`.
        InputError: It has a later version.
    """
    try:
        content = json.loads(path.read_bytes())
        version = operator.index(content["format"])
    except OSError as error:
        raise Unreadable(f"Cannot read {path}: {error.strerror or 'it is missing'}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise Unreadable(f"{path} is damaged, or is not fedkin's.") from error
    format.check(version, str(path))
    if not content.keys() >= set(keys):
        raise Unreadable(f"{path} is damaged, or is not fedkin's.")
    return content
