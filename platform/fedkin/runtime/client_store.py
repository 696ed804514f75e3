"""The private state of a host's clients, in memory up to a budget and on disk beyond it."""

import tempfile
from pathlib import Path
from typing import Any, NoReturn

from fedkin.core import trees
from fedkin.core.errors import RunError
from fedkin.storage import packs


class Scratch:
    """Blobs on the host's own disk. The file has no name, so it goes with the process however that ends."""

    def __init__(self) -> None:
        self._file: Any = None
        self._places: dict[object, tuple[int, int, int]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def put(self, key: object, data: bytes) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            start, _, room = self._places.get(key, (0, 0, 0))
            if len(data) > room:
                start, room = self._file.seek(0, 2), len(data) + 256
                self._file.truncate(start + room)
            self._file.seek(start)
            self._file.write(data)
        except OSError as error:
            folder = Path(tempfile.gettempdir())
            raise RunError(
                f"Cannot spill to {folder}: {error.strerror}. TMPDIR chooses another folder."
            ) from error
        self._places[key] = start, len(data), room

    def get(self, key: object) -> bytes:
        start, size, _ = self._places[key]
        self._file.seek(start)
        return self._file.read(size)


class ClientStore:
    def __init__(self, budget: int, unpack: packs.Unpacker) -> None:
        self.budget, self.unpack = budget, unpack
        self._held: dict[int, tuple[dict[str, Any], int]] = {}
        self._bytes = 0
        self._spilled = Scratch()

    def get(self, client: int) -> dict[str, Any]:
        if client in self._held:
            return self._held[client][0]
        return self.unpack(self._spilled.get(client))["state"] if client in self._spilled else {}

    def put(self, client: int, state: dict[str, Any]) -> None:
        """Keep `state`, and spill those that were put longest ago while the budget is exceeded."""
        size = trees.nbytes(state)
        self._bytes += size - self._held.pop(client, ({}, 0))[1]
        self._held[client] = trees.owned(state), size
        while self._bytes > self.budget:
            oldest = next(iter(self._held))
            state, size = self._held.pop(oldest)
            self._spilled.put(oldest, packs.pack(state=state))
            self._bytes -= size


class ReadOnlyState(dict[str, Any]):
    """A client's state while it is scored, which must not depend on how often that happens."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "client.state cannot change while a client is scored. Change it in a function of `fed.call`."
        )

    __setitem__ = __delitem__ = __ior__ = setdefault = update = pop = popitem = clear = _refuse
