"""The user's caches of data, kernels and finished commands.

An entry is a file or a folder. Its *seal* lists the files that fedkin wrote, and only those are
ever removed. An entry is used only while its files are as they were written, and the least recently
used entries make room for new ones.
"""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from fedkin.core.errors import InputError, RunError
from fedkin.storage import files, formats
from fedkin.user_code.opened_files import digest_of

DATA_GB = 50.0
KERNEL_BYTES = 256 << 20
RECEIPT_BYTES = 4 << 20
ALWAYS_READ_BYTES = 64 << 20
"""A larger entry is read through only where a file's times say that it was touched."""

_open_locks: dict[Path, IO[bytes]] = {}


class _Stamp(NamedTuple):
    """A file's size and times. `touched` is its ctime, which every write changes."""

    size: int
    modified: int
    touched: int


class _SealedFile(NamedTuple):
    """A file as it was when its entry was sealed."""

    stamp: _Stamp
    digest: str


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _last_use(seal: Path) -> int:
    stamp = _stamp(seal)
    return stamp.modified if stamp else 0


def _total_size(sealed: Iterable[_SealedFile]) -> int:
    return sum(file.stamp.size for file in sealed)


def _try_lock(file: IO[bytes], exclusive: bool) -> bool:
    """Take a lock on a file, and say whether that worked. Only a shared lock is waited for."""
    if sys.platform == "win32":  # it needs no lock, since it does not remove a file that is open
        return True
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_EX | fcntl.LOCK_NB) if exclusive else fcntl.LOCK_SH)
    except BlockingIOError:
        return False
    except OSError:  # a file system without locks
        pass
    return True


class Cache:
    """A folder of entries with one cap on their size. If it cannot be written, it holds nothing."""

    def __init__(self, folder: Path, most_bytes: float) -> None:
        self.folder = folder.absolute()
        self._most_bytes = most_bytes
        self._seals = self.folder / ".seals"

    def read(self, entry: Path) -> bytes | None:
        """Return a file's content, unless it is missing or damaged."""
        with suppress(OSError):
            if self.is_intact(entry):
                return entry.read_bytes()
        return None

    def write(self, entry: Path, content: bytes) -> None:
        """Keep a file, if the cache can be written."""
        with suppress(InputError, RunError):
            files.write(entry, content)
            self.seal(entry)

    def is_sealed(self, entry: Path) -> bool:
        """Say whether fedkin has written this entry, whatever has become of it since."""
        return bool(self._listed(self._seal_of(entry)))

    def is_intact(self, entry: Path) -> bool:
        """Say whether every file of an entry is as it was sealed. That counts as a use of it."""
        listed = self._listed(self._seal_of(entry))
        return bool(listed) and len(self.intact_files(entry)) == len(listed)

    def intact_files(self, entry: Path) -> set[Path]:
        """Return the entry's files that are as they were sealed. That counts as a use of it."""
        listed = self._listed(self._seal_of(entry))
        with suppress(OSError):
            os.utime(self._seal_of(entry))
        trusts_times = _total_size(listed.values()) > ALWAYS_READ_BYTES
        return {
            path
            for path, file in listed.items()
            if (trusts_times and _stamp(path) == file.stamp) or digest_of(path) == file.digest
        }

    def seal(self, entry: Path) -> None:
        """Record an entry that fedkin has just written, and drop old ones beyond the cap."""
        entry = entry.absolute()
        seal = self._seal_of(entry)
        before = self._listed(seal)
        listed = {}
        for path in (entry, *entry.rglob("*")):
            stamp = _stamp(path) if path.is_file() else None
            if stamp is None:
                continue
            is_unchanged = entry.is_dir() and path in before and before[path].stamp == stamp
            digest = before[path].digest if is_unchanged else digest_of(path)
            listed[os.path.relpath(path, self.folder)] = [*stamp, digest]
        with suppress(InputError, RunError, OSError):
            files.write(seal, json.dumps({"format": formats.SEAL.version, "files": listed}))
            self._trim(spared=seal)

    def hold(self, entry: Path) -> None:
        """Keep an entry from being dropped while this process, which goes on reading it, lives."""
        lock = self._seal_of(entry).with_suffix(".lock")
        with suppress(OSError):
            if lock not in _open_locks:
                lock.parent.mkdir(parents=True, exist_ok=True)
                _open_locks[lock] = lock.open("ab")
                _try_lock(_open_locks[lock], exclusive=False)

    def _seal_of(self, entry: Path) -> Path:
        name = files.digest(os.fsencode(os.path.relpath(entry, self.folder)))
        return self._seals / f"{name[:32]}.json"

    def _listed(self, seal: Path) -> dict[Path, _SealedFile]:
        """Return what a seal lists within this cache, or nothing if it is missing or damaged."""
        try:
            listed = files.read_versioned(seal, formats.SEAL, "files")["files"]
            return {
                self.folder / name: _SealedFile(_Stamp(*map(int, stamp)), digest)
                for name, (*stamp, digest) in listed.items()
                if not os.path.isabs(name) and ".." not in Path(name).parts
            }
        except (InputError, TypeError, ValueError, AttributeError):
            return {}

    def _trim(self, spared: Path) -> None:
        """Drop the least recently used entries until the cache is within its cap."""
        seals = sorted(self._seals.glob("*.json"), key=_last_use)
        contents = {seal: self._listed(seal) for seal in seals}
        sizes = {seal: _total_size(listed.values()) for seal, listed in contents.items()}
        if sum(sizes.values()) <= self._most_bytes:
            return
        for seal, listed in contents.items():  # the user may have removed some
            sizes[seal] = _total_size(file for path, file in listed.items() if path.exists())
        for seal in seals:
            if sum(sizes.values()) <= self._most_bytes:
                break
            if seal != spared and self._drop(seal, contents[seal]):
                del sizes[seal]

    def _drop(self, seal: Path, listed: dict[Path, _SealedFile]) -> bool:
        """Remove an entry, unless a process holds it. A file that somebody has replaced stays."""
        lock = seal.with_suffix(".lock")
        with lock.open("ab") as file:
            if not _try_lock(file, exclusive=True):
                return False
            for path, (sealed, _) in listed.items():
                now = _stamp(path)
                if now and now.size == sealed.size and now.modified == sealed.modified:
                    path.unlink(missing_ok=True)
            self._remove_empty_folders(listed)
            seal.unlink(missing_ok=True)
        lock.unlink(missing_ok=True)
        return True

    def _remove_empty_folders(self, paths: Iterable[Path]) -> None:
        folders = {
            folder for path in paths for folder in path.parents if self.folder in folder.parents
        }
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                folder.rmdir()


def data() -> Cache:
    """Return the cache of downloads, decoded and prepared data, and copies of stores."""
    setting = os.environ.get("FEDKIN_CACHE_GB") or DATA_GB
    try:
        gigabytes = float(setting)
    except ValueError:
        gigabytes = -1
    if not gigabytes >= 0:
        raise InputError(f"FEDKIN_CACHE_GB must be a number of gigabytes, not {setting!r}.")
    return Cache(files.cache_folder(), gigabytes * 1e9)


def kernels() -> Cache:
    """Return the cache of compiled kernels."""
    return Cache(
        Path(os.environ.get("FEDKIN_KERNELS") or files.cache_folder() / "kernels"), KERNEL_BYTES
    )


def receipts() -> Cache:
    """Return the cache of finished commands' answers."""
    return Cache(files.cache_folder() / "receipts", RECEIPT_BYTES)
