"""The private state of a host's clients, on its GPU and in memory up to a budget, then on disk."""

import os
import tempfile
from typing import Any, NamedTuple, NoReturn

from fedkin.core import trees, uploads
from fedkin.core.errors import RunError
from fedkin.storage import packs

SPARE_BYTES = 256
"""The room that is left after a blob, so that a slightly longer one can replace it in place."""


class _Extent(NamedTuple):
    start: int = 0
    size: int = 0
    capacity: int = 0


class ScratchFile:
    """Blobs on the host's own disk, by key.

    The file has no name, so it goes with the process, however that ends.
    """

    def __init__(self) -> None:
        self._file: Any = None
        self._extents: dict[object, _Extent] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._extents

    def put(self, key: object, data: bytes) -> None:
        """Store a blob, in place of any that has this key."""
        start, _, capacity = self._extents.get(key, _Extent())
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            if len(data) > capacity:
                start = self._file.seek(0, os.SEEK_END)
                capacity = len(data) + SPARE_BYTES
                self._file.truncate(start + capacity)
            self._file.seek(start)
            self._file.write(data)
        except OSError as error:
            raise RunError(
                f"Cannot spill to {tempfile.gettempdir()}: {error.strerror}."
                " TMPDIR chooses another folder."
            ) from error
        self._extents[key] = _Extent(start, len(data), capacity)

    def get(self, key: object) -> bytes:
        """Return the blob that has this key."""
        extent = self._extents[key]
        self._file.seek(extent.start)
        return self._file.read(extent.size)


class ClientStore:
    """The state of each client that lives on one host.

    Args:
        budget: The bytes of state that may stay in memory.
        unpack: Reads a state back from a pack.
        device_budget: The bytes of state that may stay on a GPU. Those who come first keep their
            place there, since taking turns would move every state in every round.
    """

    def __init__(self, budget: int, unpack: packs.Unpacker, device_budget: int = 0) -> None:
        self.budget = budget
        self.unpack = unpack
        self._in_memory: dict[int, dict[str, Any]] = {}
        self._sizes: dict[int, int] = {}
        """The bytes that each state takes of the CPU's memory, if any, with the oldest first."""
        self._device_sizes: dict[int, int] = {}
        self._device_room = device_budget
        self._bytes = 0
        self._spilled = ScratchFile()

    def get(self, client: int) -> dict[str, Any]:
        """Return a client's state, which the caller must not change. It is empty at first."""
        if client in self._in_memory:
            return self._in_memory[client]
        if client in self._spilled:
            return self.unpack(self._spilled.get(client))["state"]
        return {}

    def put(self, client: int, state: dict[str, Any]) -> None:
        """Keep `state`, and spill those that were put longest ago while the budget is exceeded."""
        size = trees.nbytes(state)
        if client in self._in_memory:
            self._remove(client)
        on_device = trees.device_bytes(state) if uploads.are_in_use() else 0
        if on_device and on_device > self._device_room:
            state = trees.on_cpu(state)
            on_device = 0
        self._in_memory[client] = trees.owned(state)
        if on_device:
            self._device_sizes[client] = on_device
            self._device_room -= on_device
        if size > on_device:
            self._sizes[client] = size - on_device
            self._bytes += size - on_device
        while self._bytes > self.budget:
            oldest = next(iter(self._sizes))
            self._spilled.put(oldest, packs.pack(state=self._remove(oldest)))

    def _remove(self, client: int) -> dict[str, Any]:
        self._bytes -= self._sizes.pop(client, 0)
        self._device_room += self._device_sizes.pop(client, 0)
        return self._in_memory.pop(client)


class ReadOnlyState(dict[str, Any]):
    """A client's state while it is scored. A run must not depend on how often that happens."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "client.state cannot change while a client is scored."
            " Change it in a function of `fed.call`."
        )

    __setitem__ = __delitem__ = __ior__ = setdefault = update = pop = popitem = clear = _refuse
