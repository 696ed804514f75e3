"""Object storage, through `pyarrow.fs`: paths in it that behave as `Path` does, as far as fedkin needs."""

from __future__ import annotations

import functools
import io
import os
import re
import threading
import time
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
OUTAGE_SECONDS, LONGEST_PAUSE = 300.0, 5.0


class StoreLost(RunError):
    """It ends the command. It is no `OSError`, which would pass for a damaged file."""


class ObjectStore:
    """One bucket, or its like."""

    def __init__(self, base: str, query: str) -> None:
        import pyarrow.fs

        self.base, self._reached, self._down_since, self._failed = base, False, 0.0, 0.0
        self.fences: dict[PurePosixPath, Callable[[], None]] = {}
        """By prefix: what raises unless this process may still write there."""
        try:
            self.fs, self.root = pyarrow.fs.FileSystem.from_uri(f"{base}/{query}")
        except (OSError, ValueError, NotImplementedError, ImportError) as error:
            raise InputError(f"Cannot open {base}: {error}") from error

    def attempt(self, call: Callable[[], T]) -> T:
        """A store that has answered once is waited for."""
        pause = 0.1
        while True:
            began = time.monotonic()
            try:
                found = call()
            except FileNotFoundError:
                raise
            except OSError as error:
                if not self._reached:
                    raise InputError(f"Cannot use {self.base}: {error}") from error
                if (
                    not self._down_since or began - self._failed > 2 * LONGEST_PAUSE
                ):  # else it is one outage
                    self._down_since = began
                self._failed = time.monotonic()
                if (
                    REFUSED.search(str(error))
                    or time.monotonic() - self._down_since > OUTAGE_SECONDS
                ):
                    raise StoreLost(
                        f"{self.base} fails: {error}. What was saved before is kept."
                    ) from error
                time.sleep(pause := min(2 * pause, LONGEST_PAUSE))
            else:
                self._reached, self._down_since = True, 0.0
                return found


_opened, _opening = functools.cache(ObjectStore), threading.Lock()


@dataclass(frozen=True, order=True)
class StorePath:
    base: str
    key: PurePosixPath
    query: str = ""

    def __str__(self) -> str:
        return f"{self.base}{self.key}{self.query}"

    def __truediv__(self, more: str | os.PathLike[str]) -> StorePath:
        return replace(self, key=self.key / more)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> StorePath:
        return replace(self, key=self.key.parent)

    def with_name(self, name: str) -> StorePath:
        return self.parent / name

    def absolute(self) -> StorePath:
        return self

    def relative_to(self, other: Any) -> PurePosixPath:
        return self.key.relative_to(other.key)

    @property
    def store(self) -> ObjectStore:
        with _opening:
            return _opened(self.base, self.query)

    @property
    def inner(self) -> str:
        """As its file system names it."""
        return f"{self.store.root.rstrip('/')}{self.key}".rstrip("/")

    def info(self) -> Any:
        return self.store.attempt(lambda: self.store.fs.get_file_info(self.inner))

    def exists(self) -> bool:
        return self.info().type.name != "NotFound"

    def is_file(self) -> bool:
        return bool(self.info().is_file)

    def listing(self, recursive: bool = False) -> dict[StorePath, Any]:
        from pyarrow.fs import FileSelector

        found = self.store.attempt(
            lambda: self.store.fs.get_file_info(FileSelector(self.inner, True, recursive))
        )
        return {self / info.path.removeprefix(self.inner).lstrip("/"): info for info in found}

    def glob(self, pattern: str) -> Iterator[StorePath]:
        *above, last = pattern.split("/")
        return (path for path in (self / "/".join(above)).listing() if fnmatchcase(path.name, last))

    def rglob(self, pattern: str) -> Iterator[StorePath]:
        return (path for path in self.listing(recursive=True) if fnmatchcase(path.name, pattern))

    def read_bytes(self) -> bytes:
        def read() -> bytes:
            with self.store.fs.open_input_file(self.inner) as file:
                return file.read()

        return self.store.attempt(read)

    def open(self, _: str) -> io.BytesIO:
        return io.BytesIO(self.read_bytes())

    def put(self, content: bytes) -> None:
        """One try. An object appears whole or not at all, so it needs no rename."""
        if self.store.fs.type_name not in ("s3", "gcs"):  # others have real folders
            self.store.fs.create_dir(self.parent.inner)
        with self.store.fs.open_output_stream(self.inner, compression=None) as file:
            file.write(content)

    def change(self, change: Callable[[], None]) -> None:
        def fenced() -> None:
            for prefix, fence in list(self.store.fences.items()):
                if self.key.is_relative_to(prefix):
                    fence()
            change()

        self.store.attempt(fenced)

    def write_bytes(self, content: bytes) -> None:
        self.change(lambda: self.put(content))

    def copy_to(self, target: StorePath) -> None:
        """Inside the store."""
        target.change(lambda: self.store.fs.copy_file(self.inner, target.inner))

    def unlink(self, missing_ok: bool = True) -> None:
        """One that is missing is never an error: an earlier try may have removed it."""
        with suppress(FileNotFoundError):
            self.change(lambda: self.store.fs.delete_file(self.inner))


Place = Path | StorePath
Given = str | os.PathLike[str] | StorePath


def is_uri(text: object) -> bool:
    return isinstance(text, str) and bool(URI.fullmatch(text))


def place(given: Given) -> Place:
    """A path or a URI. What follows the bucket is taken letter for letter, up to a `?` with the store's options."""
    if isinstance(given, StorePath):
        return given
    if not isinstance(given, str) or not (found := URI.fullmatch(given)):
        if re.match(r"(s3|gs|gcs|abfss?|hdfs):/", text := os.fspath(given)):
            raise InputError(
                f"{text} looks like a URI that has lost a slash. Give it as text: scheme://bucket/key."
            )
        return Path(given)
    base, key, query = (
        found["base"],
        PurePosixPath("/", found["key"].lstrip("/")),
        found["query"] or "",
    )
    if re.match(r"\w+://([^/@]*:[^@]*@)", given) or re.search(r"[?&]sig=", query):
        raise InputError(
            "A URI must hold no password, since results show it. Give it in the store's own variables."
        )
    if base == "file://":
        return Path(key)
    if base.endswith("//") or ".." in key.parts:
        raise InputError(f"{given} needs a bucket, and no `..`.")
    return StorePath(base, key, query)
