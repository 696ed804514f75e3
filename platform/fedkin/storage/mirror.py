"""A copy in the user's cache of a store's object or prefix, for code that reads real files."""

import os
import shutil
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Any

from fedkin.core.errors import InputError
from fedkin.storage import caches, files
from fedkin.storage.stores import Place, StorePath

BLOCK, SETTLED_SECONDS = 16 << 20, 2


def _download(source: StorePath, target: Path) -> None:
    with source.store.fs.open_input_file(source.inner) as stream, target.open("wb") as file:
        shutil.copyfileobj(stream, file, BLOCK)


def _is_current(path: Path, info: Any) -> bool:
    return path.is_file() and (path.stat().st_size, path.stat().st_mtime_ns) == (
        info.size,
        info.mtime_ns,
    )


def local(source: Place) -> Path:
    """Only what has changed is fetched, and what has left the store leaves the copy."""
    if isinstance(source, Path):
        return source
    cache = caches.data()
    home = cache.folder / "mirrors" / files.digest(str(source).encode())[:24]
    copy, info = home / "copy" / (source.name or "bucket"), source.info()
    listed = {source: info} if info.is_file else source.listing(recursive=True)
    wanted = {copy / x.relative_to(source): (x, own) for x, own in listed.items() if own.is_file}
    if not wanted or any(".." in path.parts[len(copy.parts) :] for path in wanted):
        raise InputError(f"{source} {'has a key with `..`' if wanted else 'does not exist'}.")
    cache.hold(home)
    home.mkdir(parents=True, exist_ok=True)
    with files.lock(home.with_suffix(".lock")):
        for path in [path for path in home.rglob("*") if path.is_file() and path not in wanted]:
            path.unlink()
        intact = cache.intact_files(home)
        stale = {
            path: found
            for path, found in wanted.items()
            if not (path in intact and _is_current(path, found[1]))
        }
        files.require_room(home, sum(own.size for _, own in stale.values()), f"A copy of {source}")
        for path, (found, own) in stale.items():
            part = home / uuid.uuid4().hex
            source.store.attempt(partial(_download, found, part))
            if (
                time.time() - own.mtime_ns / 1e9 > SETTLED_SECONDS
            ):  # a store's times are whole seconds
                os.utime(part, ns=(own.mtime_ns, own.mtime_ns))
            path.parent.mkdir(parents=True, exist_ok=True)
            part.replace(path)
        if stale or intact != wanted.keys():
            cache.seal(home)
    return copy
