"""A shortcut for weights between actors of one machine.

The object store costs about 3 ms each way for a small model, which is a tenth of a fast round. Here Ray carries only a
note, and the receiver reads the message from the sender's memory. Linux only; all else takes Ray's usual way.
"""

import os
import secrets
from typing import NamedTuple

INLINE_BYTES, MOST_BYTES = 100_000, 16 << 20  # Ray sends what is smaller inside the call itself


class SharedMemoryHandle(NamedTuple):
    path: str
    stamp: bytes
    size: int

    def read(self) -> bytes:
        """Raises `OSError` if the sender is gone, or on another machine."""
        with open(self.path, "rb", buffering=0) as file:
            if file.read(len(self.stamp)) != self.stamp:
                raise OSError("the message is not the one that was announced")
            return file.read(self.size)


class Outbox:
    """Holds one message, until the next one."""

    def __init__(self) -> None:
        self._file = os.memfd_create("fedkin") if hasattr(os, "memfd_create") else None

    def note(self, message: bytes) -> SharedMemoryHandle | None:
        if self._file is None:
            return None
        stamp = secrets.token_bytes(16)
        os.pwritev(self._file, [stamp, message], 0)
        return SharedMemoryHandle(f"/proc/{os.getpid()}/fd/{self._file}", stamp, len(message))

    def post(self, message: bytes) -> bytes | SharedMemoryHandle:
        return (INLINE_BYTES < len(message) <= MOST_BYTES and self.note(message)) or message


def collect(posted: bytes | SharedMemoryHandle) -> bytes:
    return posted.read() if isinstance(posted, SharedMemoryHandle) else posted
