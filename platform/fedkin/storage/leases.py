"""Locks for a file system without `flock`, as those of many clusters are.

The lock's file then names its holder, who keeps renewing it. A dead holder on this machine is
noticed at once. One on another machine is noticed when the lease has run out.
"""

import _thread
import errno
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from filelock import SoftFileLease

RENEW_SECONDS = 2.0
LEASE_SECONDS = 30.0
"""A lease that has not been renewed for so long is dead."""
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)
"""How file systems refuse `flock`. The last is the kernel's ENOTSUPP, which Python cannot name."""
HOLDER = re.compile(rb"filelock/\S+\n(\S+\n)*|\d+\n\S+\n(\d+\n)?")
"""What filelock writes into a lease, or into the plainer lock that it falls back on by itself."""
LONGEST_HOLDER_BYTES = 1024


def has_flock(path: Path) -> bool:
    """Say whether a file at this path could be locked by the operating system."""
    if sys.platform == "win32":
        return True
    import fcntl

    folder = next(folder for folder in path.absolute().parents if folder.exists())
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in NO_FLOCK
    return True


def is_lock_file(path: Path) -> bool:
    """Say whether a file is missing, is empty, or holds nothing but the name of a lock's holder."""
    try:
        with path.open("rb") as file:
            content = file.read(LONGEST_HOLDER_BYTES + 1)
    except FileNotFoundError:
        return True
    if len(content) > LONGEST_HOLDER_BYTES:
        return False
    return not content or bool(HOLDER.fullmatch(content))


class Lease(SoftFileLease):
    """A lock that its holder has to keep renewing."""

    def __init__(self, lock_file: Path) -> None:
        super().__init__(
            lock_file,
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=RENEW_SECONDS,
            on_compromise=_stop_command,
        )

    def acquire(self, timeout: float | None = None, *arguments: Any, **options: Any) -> Any:
        """Take the lock. With a `timeout` of 0, wait only to learn whether its holder lives.

        Raises:
            filelock.Timeout: Another process holds it.
        """
        if timeout != 0:
            return super().acquire(timeout, *arguments, **options)
        last_renewal = self._renewed()
        return super().acquire(
            LEASE_SECONDS + 2 * RENEW_SECONDS,
            cancel_check=lambda: self._renewed() not in (last_renewal, None),
        )

    def _renewed(self) -> int | None:
        try:
            return Path(self.lock_file).stat().st_mtime_ns
        except FileNotFoundError:
            return None


def _stop_command(loss: Any) -> None:
    """Interrupt this process, so that it does not write beside the lease's new holder."""
    print(f"Error: This command has lost the lock {loss.lock_file}, and stops.", file=sys.stderr)
    _thread.interrupt_main()
