"""One writer for a prefix of a store, which has no locks.

A command writes a claim of its own and then lists them all, so of two that start together at least one sees the other.
The holder renews its claim. Ages are by the store's clock, so machines need not agree on the time.
"""

import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from fedkin.core.errors import InputError
from fedkin.storage.stores import StoreLost, StorePath

T = TypeVar("T")
FOLDER = ".claims"
RENEW_SECONDS, LEASE_SECONDS = 3.0, 15.0


def _claims(folder: StorePath) -> dict[StorePath, float]:
    return {path: info.mtime_ns / 1e9 for path, info in folder.listing().items() if info.is_file}


def _live(claims: dict[T, float], own: T) -> dict[T, float]:
    """The others that have not run out. `own` was just written, so its time is the store's clock."""
    now = claims.get(own, 0.0)
    return {
        path: renewed
        for path, renewed in claims.items()
        if path != own and now - renewed <= LEASE_SECONDS
    }


class _Claim:
    def __init__(self, prefix: StorePath) -> None:
        self.prefix, self.path = prefix, prefix / FOLDER / uuid.uuid4().hex
        self._renewed, self._lost, self._lock = time.time(), False, threading.Lock()
        try:
            self.path.write_bytes(socket.gethostname().encode())
        except StoreLost as error:
            raise InputError(f"Cannot write results to {prefix}: {error.__cause__}") from error

    def _has_lapsed(self) -> bool:
        return abs(time.time() - self._renewed) > LEASE_SECONDS - 2 * RENEW_SECONDS

    def _rivals(self, after: float = 0.0) -> set[str]:
        """The other live claims. One that is only being tried is gone a moment later."""
        from pyarrow.fs import FileSelector

        time.sleep(after / 2)
        found = {
            x.path: x.mtime_ns / 1e9
            for x in self.path.store.fs.get_file_info(FileSelector(self.path.parent.inner))
        }
        return set(_live(found, self.path.inner))

    def renew(self) -> None:
        """Whoever takes a prefix over removes the dead claim first, so one that is still there was never replaced."""
        with self._lock:
            began, fs = time.time(), self.path.store.fs
            self._lost = self._lost or not fs.get_file_info(self.path.inner).is_file
            if not self._lost:
                self.path.put(socket.gethostname().encode())
                self._lost = self._has_lapsed() and bool(
                    self._rivals() & self._rivals(RENEW_SECONDS)
                )
            if self._lost:
                raise StoreLost(
                    f"This command lost touch with {self.prefix}, and another has claimed it since."
                )
            self._renewed = began

    def fence(self) -> None:
        if self._lost or self._has_lapsed():
            self.renew()

    def keep(self, stop: threading.Event) -> None:
        while not stop.wait(RENEW_SECONDS):
            with suppress(OSError, StoreLost):  # the next write finds out
                self.renew()


def _acquire(prefix: StorePath, say: Callable[[str], None]) -> _Claim:
    seen: dict[StorePath, float] = {}
    while True:
        own = _Claim(prefix)
        every = _claims(own.path.parent)
        live = _live(every, own.path)
        for path in [own.path] if live else every.keys() - {own.path}:
            path.unlink()
        if not live:
            return own
        if any(seen.get(path, renewed) != renewed for path, renewed in live.items()):
            raise InputError(
                f"Another command is writing to {prefix}. Wait for it, or choose another --out."
            )
        if not seen:
            say(
                f"{prefix} is claimed. Waiting up to {LEASE_SECONDS:g} s to see whether that command still lives."
            )
        seen = live
        time.sleep(random.SystemRandom().uniform(0.2, 0.5) * RENEW_SECONDS)


@contextmanager
def claimed(prefix: StorePath, say: Callable[[str], None]) -> Iterator[None]:
    own, stop = _acquire(prefix, say), threading.Event()
    keeper = threading.Thread(target=own.keep, args=[stop], name="fedkin-claim", daemon=True)
    prefix.store.fences[prefix.key] = own.fence
    keeper.start()
    try:
        yield
    finally:
        stop.set()
        keeper.join()
        del prefix.store.fences[prefix.key]
        with suppress(OSError):  # else it runs out
            prefix.store.fs.delete_file(own.path.inner)
