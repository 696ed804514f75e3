"""Allows one writer for a prefix of an object store, which has no locks.

A command writes a claim of its own and then lists all claims, so of two commands that start
together at least one sees the other. The holder keeps renewing its claim. Ages are by the store's
clock, so machines need not agree on the time.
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

Key = TypeVar("Key")
FOLDER = ".claims"
RENEW_SECONDS = 3.0
LEASE_SECONDS = 15.0
"""A claim that has not been renewed for so long is dead."""


@contextmanager
def claimed(prefix: StorePath, say: Callable[[str], None]) -> Iterator[None]:
    """Hold a prefix for a block. If another command takes it over, writes under it then fail.

    Args:
        prefix: The place in the store.
        say: Is told if there is a wait to see whether another command still lives.

    Raises:
        InputError: Another command holds the prefix, or it cannot be written.
    """
    claim = _acquire(prefix, say)
    stop = threading.Event()
    keeper = threading.Thread(
        target=claim.keep_renewing, args=[stop], name="fedkin-claim", daemon=True
    )
    prefix.store.fences[prefix.key] = claim.fence
    keeper.start()
    try:
        yield
    finally:
        stop.set()
        keeper.join()
        del prefix.store.fences[prefix.key]
        with suppress(OSError):  # a claim that cannot be removed runs out
            prefix.store.fs.delete_file(claim.path.inner)


def _live_rivals(renewals: dict[Key, float], ours: Key) -> dict[Key, float]:
    """Return the other claims that have not run out, from the time of each claim's renewal.

    `ours` was just written, so its time is the present by the store's clock.
    """
    now = renewals.get(ours, 0.0)
    return {
        path: renewed
        for path, renewed in renewals.items()
        if path != ours and now - renewed <= LEASE_SECONDS
    }


class _Claim:
    """This command's claim on a prefix. Making one writes it."""

    def __init__(self, prefix: StorePath) -> None:
        self.prefix = prefix
        self.path = prefix / FOLDER / uuid.uuid4().hex
        self._renewed = time.time()
        self._lost = False
        self._lock = threading.Lock()
        try:
            # It is written in place, since a draft beside it would pass for another claim.
            self.path.change(lambda: self.path.put(socket.gethostname().encode()))
        except StoreLost as error:
            raise InputError(f"Cannot write results to {prefix}: {error.__cause__}") from error

    def renew(self) -> None:
        """Write the claim again, or raise `StoreLost` if another command has taken the prefix."""
        with self._lock:
            began = time.time()
            # Whoever takes a prefix over removes the dead claim first.
            if not self._lost and not self.path.store.fs.get_file_info(self.path.inner).is_file:
                self._lost = True
            if not self._lost:
                self.path.put(socket.gethostname().encode())
                self._lost = self._has_lapsed() and self._has_lasting_rival()
            if self._lost:
                raise StoreLost(
                    f"This command lost touch with {self.prefix}, and another has claimed it since."
                )
            self._renewed = began

    def fence(self) -> None:
        """Raise `StoreLost` unless this command may still write. It runs before every write."""
        if self._lost or self._has_lapsed():
            self.renew()

    def keep_renewing(self, stop: threading.Event) -> None:
        """Renew the claim at intervals until `stop` is set."""
        while not stop.wait(RENEW_SECONDS):
            with suppress(OSError, StoreLost):  # the next write finds out
                self.renew()

    def _has_lapsed(self) -> bool:
        return abs(time.time() - self._renewed) > LEASE_SECONDS - 2 * RENEW_SECONDS

    def _has_lasting_rival(self) -> bool:
        """Look twice, since a claim that is only being tried is gone a moment later."""
        at_first = self._rivals()
        time.sleep(RENEW_SECONDS / 2)
        return bool(at_first & self._rivals())

    def _rivals(self) -> set[str]:
        from pyarrow.fs import FileSelector

        infos = self.path.store.fs.get_file_info(FileSelector(self.path.parent.inner))
        renewals = {info.path: info.mtime_ns / 1e9 for info in infos}
        return set(_live_rivals(renewals, self.path.inner))


def _acquire(prefix: StorePath, say: Callable[[str], None]) -> _Claim:
    """Try until no other claim is live. Give up once another is seen to be renewed."""
    earlier_rivals: dict[StorePath, float] = {}
    while True:
        claim = _Claim(prefix)
        listing = claim.path.parent.listing()
        renewals = {path: info.mtime_ns / 1e9 for path, info in listing.items() if info.is_file}
        rivals = _live_rivals(renewals, claim.path)
        if not rivals:
            for dead in renewals.keys() - {claim.path}:
                dead.unlink()
            return claim
        claim.path.unlink()
        if any(earlier_rivals.get(path, renewed) != renewed for path, renewed in rivals.items()):
            raise InputError(
                f"Another command is writing to {prefix}. Wait for it, or choose another --out."
            )
        if not earlier_rivals:
            say(
                f"{prefix} is claimed. Waiting up to {LEASE_SECONDS:g} s"
                " to see whether that command still lives."
            )
        earlier_rivals = rivals
        time.sleep(random.SystemRandom().uniform(0.2, 0.5) * RENEW_SECONDS)
