"""Copies a store's object or prefix into the user's cache, for code that reads real files."""

import os
import shutil
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from fedkin.core.errors import InputError
from fedkin.storage import caches, files
from fedkin.storage.stores import Place, StorePath

BLOCK_BYTES = 16 << 20
SETTLED_SECONDS = 2
"""A store's times are whole seconds, so a younger object may change again and keep its time."""


class _StoredObject(NamedTuple):
    path: StorePath
    size: int
    modified_ns: int


def local(source: Place) -> Path:
    """Return a local path as it is, or the path of an up-to-date copy of what is in a store.

    Only what has changed is fetched, and what has left the store leaves the copy.

    Raises:
        InputError: There is nothing at `source`, or no room for its copy.
    """
    if isinstance(source, Path):
        return source
    cache = caches.data()
    entry = cache.folder / "mirrors" / files.digest(str(source).encode())[:24]
    copy = entry / "copy" / (source.name or "bucket")
    wanted = _objects_by_target(source, copy)
    cache.hold(entry)
    entry.mkdir(parents=True, exist_ok=True)
    with files.lock(entry.with_suffix(".lock")):
        for path in list(entry.rglob("*")):
            if path.is_file() and path not in wanted:
                path.unlink()
        intact = cache.intact_files(entry)
        stale = {
            path: stored
            for path, stored in wanted.items()
            if path not in intact or not _is_current(path, stored)
        }
        needed_bytes = sum(stored.size for stored in stale.values())
        files.require_room(entry, needed_bytes, f"A copy of {source}")
        for path, stored in stale.items():
            _fetch(stored, path, scratch=entry / uuid.uuid4().hex)
        if stale or intact != wanted.keys():
            cache.seal(entry)
    return copy


def _objects_by_target(source: StorePath, copy: Path) -> dict[Path, _StoredObject]:
    """Return the objects at or under `source`, by the path that each has in the copy."""
    info = source.info()
    listing = {source: info} if info.is_file else source.listing(recursive=True)
    objects = {
        copy / path.relative_to(source): _StoredObject(path, facts.size, facts.mtime_ns)
        for path, facts in listing.items()
        if facts.is_file
    }
    if not objects:
        raise InputError(f"{source} does not exist.")
    if any(".." in path.parts[len(copy.parts) :] for path in objects):
        raise InputError(f"{source} has a key with `..`.")
    return objects


def _is_current(path: Path, stored: _StoredObject) -> bool:
    if not path.is_file():
        return False
    status = path.stat()
    return status.st_size == stored.size and status.st_mtime_ns == stored.modified_ns


def _fetch(stored: _StoredObject, target: Path, scratch: Path) -> None:
    """Download an object. Its copy gets the object's time, by which it later counts as current."""
    store = stored.path.store

    def download() -> None:
        with store.fs.open_input_file(stored.path.inner) as stream, scratch.open("wb") as file:
            shutil.copyfileobj(stream, file, BLOCK_BYTES)

    store.attempt(download)
    if time.time() - stored.modified_ns / 1e9 > SETTLED_SECONDS:
        os.utime(scratch, ns=(stored.modified_ns, stored.modified_ns))
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch.replace(target)
