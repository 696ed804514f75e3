"""Writes that leave either the old file or the whole new one."""

import hashlib
import json
import operator
import os
import uuid
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from fedkin.core.errors import InputError, RunError
from fedkin.storage.formats import Format


class Unreadable(InputError):
    """A file that is missing, damaged or somebody else's, unlike one of a later format."""


def cache_folder() -> Path:
    return Path(os.environ.get("FEDKIN_CACHE") or platformdirs.user_cache_path("fedkin"))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def require_folder(path: Path) -> None:
    """Refuse a path at which there is no folder, and none can be made."""
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise InputError(f"{nearest} is not a folder. Move it, or choose another place.")


def require_regular(path: Path) -> None:
    """Refuse a path at which a new file would replace a link, a pipe, a device or a folder."""
    require_folder(path.parent)
    if os.path.lexists(path) and (path.is_symlink() or not path.is_file()):
        kind = "a link" if path.is_symlink() else "a folder" if path.is_dir() else "a pipe or a device"
        raise InputError(f"{path} is {kind}, which fedkin never replaces. Move it, or choose another place.")


def lock(path: Path) -> FileLock:
    """Locking empties a file, so one with content is somebody else's."""
    require_regular(path)
    if path.exists() and path.stat().st_size:
        raise InputError(f"{path} is not fedkin's, and would be lost. Move it, or choose another place.")
    return FileLock(path)


def write(path: Path, content: bytes | str) -> None:
    require_regular(path)
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. What was saved before is kept.") from error
    finally:
        if scratch.exists():
            scratch.unlink()


def write_versioned(path: Path, format: Format, content: dict[str, Any]) -> None:
    write(path, json.dumps({"format": format.version, **content}, indent=1, ensure_ascii=False, allow_nan=False))


def read_versioned(path: Path, format: Format, *keys: str) -> dict[str, Any]:
    """A JSON object that fedkin wrote, in a format that this version reads, and with these keys."""
    try:
        content = json.loads(path.read_bytes())
        found = operator.index(content["format"])
    except OSError as error:
        raise Unreadable(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise Unreadable(f"{path} is damaged, or is not fedkin's.") from error
    format.check(found, str(path))
    if not content.keys() >= set(keys):
        raise Unreadable(f"{path} is damaged, or is not fedkin's.")
    return content
