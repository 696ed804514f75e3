"""Writes that leave either the old file or the whole new one."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import platformdirs

from fedkin.core.errors import InputError, RunError
from fedkin.storage.formats import Format


def cache_folder() -> Path:
    return Path(os.environ.get("FEDKIN_CACHE") or platformdirs.user_cache_path("fedkin"))


def write(path: Path, content: bytes | str) -> None:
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


def read_versioned(path: Path, format: Format) -> dict[str, Any]:
    """A JSON object that fedkin wrote, in a format that this version reads."""
    try:
        content = json.loads(path.read_bytes())
        found = content["format"]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not fedkin's.") from error
    format.check(found, str(path))
    return content
