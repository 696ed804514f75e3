"""Writes that leave either the old file or the whole new one."""

import hashlib
import json
import operator
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedkin.core.errors import InputError, RunError
from fedkin.storage.formats import Format
from fedkin.storage.stores import Place, StorePath


class Unreadable(InputError):
    """A file that is missing, damaged or somebody else's, unlike one of a later format."""


def cache_folder() -> Path:
    if given := os.environ.get("FEDKIN_CACHE"):
        return Path(given)
    import platformdirs  # training alone needs only torch

    return platformdirs.user_cache_path("fedkin")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def require_room(folder: Path, size: int, what: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{what} needs {size / 1e9:,.1f} GB in {folder}, and {free / 1e9:,.1f} is free. FEDKIN_CACHE moves it."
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
    if (
        isinstance(path, Path)
        and os.path.lexists(path)
        and (path.is_symlink() or not path.is_file())
    ):
        kind = (
            "a link" if path.is_symlink() else "a folder" if path.is_dir() else "a pipe or a device"
        )
        raise InputError(
            f"{path} is {kind}, which fedkin never replaces. Move it, or choose another place."
        )


def lock(path: Path) -> FileLock:
    """Locking empties a file, so one with content is somebody else's."""
    require_regular(path)
    if path.exists() and path.stat().st_size:
        raise InputError(
            f"{path} is not fedkin's, and would be lost. Move it, or choose another place."
        )
    return FileLock(path)


def write(path: Place, content: bytes | str) -> None:
    content = content.encode() if isinstance(content, str) else content
    if isinstance(path, StorePath):
        path.write_bytes(content)
        return
    require_regular(path)
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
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
    """A link where there can be one, so that either may be removed."""
    if isinstance(source, Path) and isinstance(target, Path):
        with suppress(OSError):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            return os.link(source, target)
    if (
        isinstance(source, StorePath)
        and isinstance(target, StorePath)
        and source.store.fs.type_name == "s3"
    ):
        return source.copy_to(target)
    write(target, source.read_bytes())


def write_versioned(path: Place, format: Format, content: dict[str, Any]) -> None:
    write(
        path,
        json.dumps(
            {"format": format.version, **content}, indent=1, ensure_ascii=False, allow_nan=False
        ),
    )


def read_versioned(path: Place, format: Format, *keys: str) -> dict[str, Any]:
    """A JSON object that fedkin wrote, in a format that this version reads, and with these keys."""
    try:
        content = json.loads(path.read_bytes())
        found = operator.index(content["format"])
    except OSError as error:
        raise Unreadable(f"Cannot read {path}: {error.strerror or 'it is missing'}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise Unreadable(f"{path} is damaged, or is not fedkin's.") from error
    format.check(found, str(path))
    if not content.keys() >= set(keys):
        raise Unreadable(f"{path} is damaged, or is not fedkin's.")
    return content
