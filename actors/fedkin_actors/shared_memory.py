"""A shortcut for weights between actors of one machine.

The object store costs about 3 ms each way for a small model, which is a tenth of a fast round. Here
Ray carries only a handle, and the receiver reads the message from the sender's memory. This works
on Linux only; everything else takes Ray's usual way.
"""

import os
import secrets
from typing import NamedTuple

INLINE_BYTES = 100_000
"""Ray sends a message of up to this size inside the call itself."""
MAX_BYTES = 16 << 20
"""A larger message goes through the object store."""


class SharedMemoryHandle(NamedTuple):
    """Where to read a message in another process's memory.

    Attributes:
        path: The sender's memory file, under /proc.
        stamp: Random bytes that come before the message, and tell it from any other.
        size: The message's length in bytes.
    """

    path: str
    stamp: bytes
    size: int

    def read(self) -> bytes:
        """Return the message, or raise `OSError` if its sender is gone or on another machine."""
        with open(self.path, "rb", buffering=0) as file:
            if file.read(len(self.stamp)) != self.stamp:
                raise OSError("the message is not the one that was announced")
            return file.read(self.size)


Posted = bytes | SharedMemoryHandle
"""A message as it is handed to Ray: either itself, or a handle on it."""


class Outbox:
    """A piece of shared memory that holds one message, until the next one is written."""

    def __init__(self) -> None:
        self._file = os.memfd_create("fedkin") if hasattr(os, "memfd_create") else None

    def write(self, message: bytes) -> SharedMemoryHandle | None:
        """Store a message and return its handle, or None if this system has no such memory."""
        if self._file is None:
            return None
        stamp = secrets.token_bytes(16)
        os.pwritev(self._file, [stamp, message], 0)
        return SharedMemoryHandle(f"/proc/{os.getpid()}/fd/{self._file}", stamp, len(message))

    def post(self, message: bytes) -> Posted:
        """Return a handle on the message if that is the quicker way, and else the message."""
        if INLINE_BYTES < len(message) <= MAX_BYTES:
            return self.write(message) or message
        return message


def collect(posted: Posted) -> bytes:
    """Return the message that `Outbox.post` was given."""
    return posted.read() if isinstance(posted, SharedMemoryHandle) else posted
