"""Records the files that users' code reads, so that a result is reused only until one changes.

Python's audit hooks report each `open` and each listing of a folder. They do not see a compiled
library that opens a file by itself, nor a mere test of whether a file exists.
"""

import functools
import hashlib
import os
import stat
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from fedkin.core.names import OUR_PACKAGES
from fedkin.user_code.code_origin import is_installed, is_users

Digests = dict[str, str]
"""The digest of each file or folder, by the path under which it was opened."""
ABSENT = "absent"
UNSTEADY = "changed while it was in use"
EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
READERS_OF_CODE = ("importlib", "linecache", "zipimport")
"""What these packages open is not recorded, since code counts by what it does, not by its text."""
SETTLED_SECONDS = 2
"""A younger file may change again without a change to its times."""

_recorders: list["Recorder"] = []
_read_by: defaultdict[str, Digests] = defaultdict(dict)


def _hash_file(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@functools.lru_cache(1 << 16)
def _hash_settled_file(path: str, *_identity_and_times: int) -> str:
    return _hash_file(path)


def digest_of(path: str | os.PathLike[str]) -> str:
    """Return a digest of a file's content, or of the names in a folder."""
    path = os.path.abspath(path)
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            names = sorted(set(os.listdir(path)) - {"__pycache__"})
            return hashlib.sha256(ascii(names).encode()).hexdigest()[:32]
        if not stat.S_ISREG(status.st_mode):  # reading a pipe would empty it
            return f"{UNSTEADY} at {time.time_ns()}"
        if time.time() - status.st_ctime < SETTLED_SECONDS:
            return _hash_file(path)
        return _hash_settled_file(
            path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        )
    except (OSError, ValueError):
        return ABSENT


def first_changed(digests: Mapping[str, str]) -> str | None:
    """Return a path that is no longer as it was recorded, if there is one."""
    return next((path for path, digest in digests.items() if digest_of(path) != digest), None)


def merge(known: Digests, more: Mapping[str, str]) -> None:
    """Add to `known`. A file that was seen with two contents never matches again."""
    for path, digest in dict(more).items():
        if known.setdefault(path, digest) != digest:
            known[path] = UNSTEADY


def read_by(source: str) -> Digests:
    """Return what the code in one source file has read in this process. The caller may clear it."""
    return _read_by[os.path.abspath(source)]


class Recorder:
    """Collects the files that users' code reads while it is listening."""

    def __init__(self, packages: Collection[str] = ()) -> None:
        """Count the code of the installed `packages` as the user's too."""
        self.packages = packages
        self._digests: Digests = {}
        self._written: set[str] = set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Record what is read within a block, by any thread."""
        _install_hook()
        _recorders.append(self)
        try:
            yield
        finally:
            _recorders.remove(self)

    def take(self) -> Digests:
        """Return what has been read since the last call, and forget it."""
        digests = self._digests
        self._digests = {}
        return digests

    def note(self, path: str, flags: int, caller: FrameType) -> None:
        """Record a file that is being opened, unless the code has made it or only writes to it.

        Args:
            path: The path under which it is opened.
            flags: The flags of `os.open`.
            caller: The frame that opens it.
        """
        sources = self._sources(caller)
        absolute = os.path.abspath(path)
        if not sources or absolute in self._written:
            return
        if is_installed(absolute) or absolute.startswith(SYSTEM_FOLDERS):
            return
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._written.add(absolute)
        elif not flags & os.O_WRONLY:
            digest = digest_of(absolute)
            merge(self._digests, {path: digest})
            for source in sources:
                read_by(source).setdefault(absolute, digest)

    def _sources(self, frame: FrameType | None) -> set[str]:
        """Return the user's source files on the stack, down to where fedkin called them."""
        sources: set[str] = set()
        while frame is not None:
            module = str(frame.f_globals.get("__name__"))
            package = module.partition(".")[0]
            if package in OUR_PACKAGES:
                return sources
            reads_code = package in READERS_OF_CODE and not module.startswith("importlib.resources")
            if package in self.packages or is_users(frame.f_globals, fileless=True):
                sources.add(frame.f_code.co_filename)
            elif reads_code and not sources:
                break
            frame = frame.f_back
        return set()


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in EVENTS or not _recorders:
        return
    path = "." if arguments[0] is None else arguments[0]
    if not isinstance(path, str | bytes | os.PathLike):
        return  # it is a descriptor, whose file was seen when it was opened
    flags = arguments[2] if event == "open" else os.O_RDONLY
    for recorder in list(_recorders):
        recorder.note(os.fsdecode(path), flags, sys._getframe(1))  # noqa: SLF001


@functools.cache
def _install_hook() -> None:
    """Install the audit hook, once users' code first runs in this process.

    A hook cannot be removed and slows Python a little, so no other process gets it.
    """
    is_installed("")  # its first call opens files itself
    sys.addaudithook(_on_event)
