"""Paths in an object store, such as S3, that behave as `Path` does as far as fedkin needs.

The stores are reached through `pyarrow.fs`.
"""

from __future__ import annotations

import functools
import io
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from fedkin.core.errors import InputError, RunError

T = TypeVar("T")
URI = re.compile(
    r"(?P<base>[a-zA-Z][a-zA-Z0-9+.-]+://[^/?]*)(?P<key>[^?]*)(?P<query>\?.*)?", re.DOTALL
)
REFUSED = re.compile(
    r"ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED"
)
"""The store's codes for which waiting is no use. pyarrow gives them only in an error's text."""
OUTAGE_SECONDS = 300.0
"""For how long a store that has stopped answering is tried again."""
LONGEST_PAUSE = 5.0
GCS_RETRY_SECONDS = 15
"""For how long pyarrow itself repeats a call to Google's store. Its default is 15 minutes."""
WHOLE_UPLOADS = ("s3", "gcs")
"""The stores that have no real folders, and in which an upload appears whole or not at all."""


class StoreLost(RunError):
    """A store has failed for good. This is no `OSError`, which would pass for a damaged file."""


def _store_uri(base: str, query: str) -> str:
    """Return the URI by which pyarrow opens a store, with options that make its calls fail soon."""
    if base.startswith(("gs://", "gcs://")) and "retry_limit_seconds=" not in query:
        options = [query.removeprefix("?"), f"retry_limit_seconds={GCS_RETRY_SECONDS}"]
        query = "?" + "&".join(filter(None, options))
    return f"{base}/{query}"


class ObjectStore:
    """A connection to one bucket, or its like. `fs` is pyarrow's file system for it."""

    def __init__(self, base: str, query: str) -> None:
        import pyarrow.fs

        self.base = base
        self._has_answered = False
        self._down_since = 0.0
        self._last_failure = 0.0
        self.fences: dict[PurePosixPath, Callable[[], None]] = {}
        """For each claimed prefix, a check that raises unless this process may still write."""
        try:
            self.fs, self.root = pyarrow.fs.FileSystem.from_uri(_store_uri(base, query))
        except (OSError, ValueError, NotImplementedError, ImportError) as error:
            raise InputError(f"Cannot open {base}: {error}") from error

    def attempt(self, call: Callable[[], T]) -> T:
        """Return the result of a call to the store, and try it again during an outage.

        Raises:
            FileNotFoundError: The call raised it.
            InputError: The store has never answered.
            StoreLost: It refuses the call, or the outage has lasted too long.
        """
        pause = 0.1
        while True:
            began = time.monotonic()
            try:
                result = call()
            except FileNotFoundError:
                raise
            except OSError as error:
                self._note_failure(error, began)
                pause = min(2 * pause, LONGEST_PAUSE)
                time.sleep(pause)
            else:
                self._has_answered = True
                self._down_since = 0.0
                return result

    def _note_failure(self, error: OSError, began: float) -> None:
        """Record a failed call that started at `began`, and raise unless it is worth repeating."""
        if not self._has_answered:
            raise InputError(f"Cannot use {self.base}: {error}") from error
        is_same_outage = self._down_since and began - self._last_failure <= 2 * LONGEST_PAUSE
        if not is_same_outage:
            self._down_since = began
        self._last_failure = time.monotonic()
        if REFUSED.search(str(error)) or self._last_failure - self._down_since > OUTAGE_SECONDS:
            raise StoreLost(
                f"{self.base} fails: {error}. What was saved before is kept."
            ) from error


_open_store = functools.cache(ObjectStore)
_OPENING = threading.Lock()


@dataclass(frozen=True, order=True)
class StorePath:
    """An object or a prefix in a store. Its methods that `Path` has too mean the same."""

    base: str
    """The scheme and the bucket, such as `s3://bucket`."""
    key: PurePosixPath
    """The absolute path within the bucket."""
    query: str = ""
    """The store's options, with their leading `?`."""

    def __str__(self) -> str:
        return f"{self.base}{self.key}{self.query}"

    def __truediv__(self, more: str | os.PathLike[str]) -> StorePath:
        return replace(self, key=self.key / more)

    @property
    def name(self) -> str:
        """The last part of its key."""
        return self.key.name

    @property
    def stem(self) -> str:
        """Its name without the suffix."""
        return self.key.stem

    @property
    def suffix(self) -> str:
        """Its name's extension, with the dot."""
        return self.key.suffix

    @property
    def parent(self) -> StorePath:
        """The prefix that it lies in."""
        return replace(self, key=self.key.parent)

    def with_name(self, name: str) -> StorePath:
        """Return the path of a sibling."""
        return self.parent / name

    def absolute(self) -> StorePath:
        """Return itself, since a store has no relative paths."""
        return self

    def relative_to(self, other: Any) -> PurePosixPath:
        """Return its key below another path of the same store."""
        return self.key.relative_to(other.key)

    @property
    def store(self) -> ObjectStore:
        """This process's one connection to its bucket."""
        with _OPENING:
            return _open_store(self.base, self.query)

    @property
    def inner(self) -> str:
        """Its path as the store's file system takes it."""
        if not self.store.root:  # The key begins with the container, as it may on Azure.
            return str(self.key).strip("/")
        return f"{self.store.root.rstrip('/')}{self.key}".rstrip("/")

    def info(self) -> Any:
        """Ask the store for its `pyarrow.fs.FileInfo`."""
        return self.store.attempt(lambda: self.store.fs.get_file_info(self.inner))

    def exists(self) -> bool:
        """Say whether there is an object here, or any under it."""
        return self.info().type.name != "NotFound"

    def is_file(self) -> bool:
        """Say whether there is an object here."""
        return bool(self.info().is_file)

    def listing(self, recursive: bool = False) -> dict[StorePath, Any]:
        """Return the `FileInfo` of whatever lies under this prefix, by its path."""
        from pyarrow.fs import FileSelector

        selector = FileSelector(self.inner, allow_not_found=True, recursive=recursive)
        infos = self.store.attempt(lambda: self.store.fs.get_file_info(selector))
        return {self / info.path.removeprefix(self.inner).lstrip("/"): info for info in infos}

    def glob(self, pattern: str) -> Iterator[StorePath]:
        """Yield the paths that match a pattern. Only its last part may have wildcards."""
        *above, last = pattern.split("/")
        return (path for path in (self / "/".join(above)).listing() if fnmatchcase(path.name, last))

    def rglob(self, pattern: str) -> Iterator[StorePath]:
        """Yield the paths at any depth whose names match a pattern."""
        return (path for path in self.listing(recursive=True) if fnmatchcase(path.name, pattern))

    def read_bytes(self) -> bytes:
        """Download the object."""

        def read() -> bytes:
            with self.store.fs.open_input_file(self.inner) as file:
                return file.read()

        return self.store.attempt(read)

    def open(self, _: str) -> io.BytesIO:
        """Download the object, and return it as a binary file to read."""
        return io.BytesIO(self.read_bytes())

    def put(self, content: bytes) -> None:
        """Upload the object in one try. Some stores show it empty or in part until that ends."""
        if self.store.fs.type_name not in WHOLE_UPLOADS:
            self.store.fs.create_dir(self.parent.inner)
        with self.store.fs.open_output_stream(self.inner, compression=None) as file:
            file.write(content)

    def _put_whole(self, content: bytes) -> None:
        """Upload the object in one try, so that a kill leaves the old one or the whole new one."""
        fs = self.store.fs
        if fs.type_name in WHOLE_UPLOADS:
            self.put(content)
            return
        draft = self.with_name(f".{uuid.uuid4().hex}.part")
        draft.put(content)
        try:
            fs.move(draft.inner, self.inner)
        except NotImplementedError:
            # Azure's flat accounts cannot rename, but finish a copy even if its caller dies.
            fs.copy_file(draft.inner, self.inner)
            fs.delete_file(draft.inner)

    def change(self, change: Callable[[], None]) -> None:
        """Make a change to this object, provided that this process still holds its prefix."""

        def fenced() -> None:
            for prefix, fence in list(self.store.fences.items()):
                if self.key.is_relative_to(prefix):
                    fence()
            change()

        self.store.attempt(fenced)

    def write_bytes(self, content: bytes) -> None:
        """Upload the object whole or not at all, and wait out any outage."""
        self.change(lambda: self._put_whole(content))

    def copy_to(self, target: StorePath) -> None:
        """Copy the object within its store, without downloading it."""
        target.change(lambda: self.store.fs.copy_file(self.inner, target.inner))

    def unlink(self, missing_ok: bool = True) -> None:
        """Remove the object. A missing one is no error: an earlier try may have removed it."""
        with suppress(FileNotFoundError):
            self.change(lambda: self.store.fs.delete_file(self.inner))


Place = Path | StorePath
"""A file or a folder, on disk or in a store."""
PlaceLike = str | os.PathLike[str] | StorePath
"""A place in any form in which a user may name it."""


def is_uri(text: object) -> bool:
    """Say whether a value is a text of the form `scheme://bucket/key`."""
    return isinstance(text, str) and bool(URI.fullmatch(text))


def place(location: PlaceLike) -> Place:
    """Return the place that a path or a URI names.

    What follows a URI's bucket is taken letter for letter, up to a `?` with the store's options.

    Raises:
        InputError: The URI is malformed, or holds a password.
    """
    if isinstance(location, StorePath):
        return location
    text = os.fspath(location)
    uri = URI.fullmatch(text) if isinstance(location, str) else None
    if not uri:
        if re.match(r"(s3|gs|gcs|abfss?|hdfs):/", text):
            raise InputError(
                f"{text} looks like a URI that has lost a slash."
                " Give it as text: scheme://bucket/key."
            )
        return Path(location)
    base = uri["base"]
    key = PurePosixPath("/", uri["key"].lstrip("/"))
    query = uri["query"] or ""
    if re.match(r"\w+://([^/@]*:[^@]*@)", text) or re.search(r"[?&](sig|client_secret)=", query):
        raise InputError(
            "A URI must hold no password, since results show it."
            " Give it in the store's own variables."
        )
    if base == "file://":
        return Path(key)
    if base.endswith("//") or ".." in key.parts:
        raise InputError(f"{text} needs a bucket, and no `..`.")
    return StorePath(base, key, query)
