"""Checkpoints on disk: packs named by their content, and a manifest for each round that says which are its own."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Protocol

from fedkin.storage import files, formats
from fedkin.storage.stores import Place
from fedkin.user_code.opened_files import Digests, first_changed

KEPT = 2
NAMES = re.compile(r"round-\d+\.json|[0-9a-f]{32}\.safetensors|\.[0-9a-f]{32}\.part")
"""Of the files that are written here. Any other is left alone."""


def store_pack(folder: Place, pack: bytes) -> str:
    name = f"{hashlib.sha256(pack).hexdigest()[:32]}.safetensors"
    files.write(folder / name, pack)
    return name


def is_intact(path: Place) -> bool:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32] == path.stem
    except OSError:
        return False


@dataclass(frozen=True)
class Manifest:
    round: int
    hosts: int
    server: str
    clients: dict[str, list[int]]
    """For each pack, the clients whose latest state is in it."""
    written: dict[str, int]
    """For each pack, how many clients it was written with."""
    opened_files: Digests = field(default_factory=dict)
    """The files that users' code had read by then. The checkpoint holds only while they are unchanged."""

    @property
    def packs(self) -> list[str]:
        return [self.server, *self.clients]


class Saved(Protocol):
    """What a checkpoint is taken of. Packs pass through one at a time, so nobody holds all clients' state."""

    def snapshot(self) -> tuple[int, bytes, list[int]]: ...

    def restore(self, round: int, pack: bytes) -> None: ...

    def dump_clients(self, clients: list[int]) -> tuple[bytes, list[int]]: ...

    def load_clients(self, pack: bytes, clients: list[int]) -> None: ...


class Checkpoints:
    """One run's checkpoints."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self.latest: Manifest | None = None

    def _paths(self) -> list[Place]:
        found = (path for path in self.folder.glob("round-*.json") if NAMES.fullmatch(path.name))
        return sorted(found, key=str, reverse=True)

    def _read(self, path: Place) -> Manifest | None:
        try:
            content = json.loads(path.read_bytes())
            version = content.pop("format")
        except (OSError, ValueError, KeyError, AttributeError, TypeError):
            return None
        formats.CHECKPOINT.check(version, str(path))
        try:
            return Manifest(**content)
        except TypeError:
            return None

    def newest(
        self, notice: Callable[[str], None] = lambda _: None, *, up_to: float = float("inf")
    ) -> Manifest | None:
        """The newest checkpoint whose every byte is as it was written, and whose run would read the same files now."""
        for path in self._paths():
            manifest = self._read(path)
            if manifest and manifest.round > up_to:
                continue
            if manifest and (changed := first_changed(manifest.opened_files)):
                notice(
                    f"{changed} has changed since {self.folder.parent.name} read it, so that is computed again."
                )
                continue
            if manifest and all(is_intact(self.folder / name) for name in manifest.packs):
                return manifest
            notice(
                f"The checkpoint {path} is damaged; going back to the one before, or to the start."
            )
        return None

    def is_damaged(self, round: int) -> bool:
        """Whether something is here, but no whole checkpoint of that round."""
        newest = self.newest()
        return not (newest and newest.round == round) and any(
            NAMES.fullmatch(p.name) for p in self.folder.glob("*")
        )

    def restore(self, manifest: Manifest, server: Saved) -> None:
        server.restore(manifest.round, (self.folder / manifest.server).read_bytes())
        for name, clients in manifest.clients.items():
            server.load_clients((self.folder / name).read_bytes(), clients)
        self.latest = manifest

    def save(self, server: Saved, hosts: int, opened_files: Digests | None = None) -> None:
        """Write what changed. The checkpoint counts from the moment its manifest is in place."""
        round, pack, changed = server.snapshot()
        pending, clients, written = set(changed), {}, {}
        for name, held in self.latest.clients.items() if self.latest else ():
            assert self.latest
            live = [client for client in held if client not in pending]
            if (
                2 * len(live) < self.latest.written[name]
            ):  # a pack that is mostly stale is written anew
                pending.update(live)
            else:
                clients[name], written[name] = live, self.latest.written[name]
        try:
            while pending:
                states, taken = server.dump_clients(sorted(pending))
                name = store_pack(self.folder, states)
                clients[name], written[name] = taken, len(taken)
                pending.difference_update(taken)
            manifest = Manifest(
                round,
                hosts,
                store_pack(self.folder, pack),
                clients,
                written,
                dict(opened_files or {}),
            )
            self._commit(manifest)
        finally:
            self._tidy()

    def adopt(self, other: "Checkpoints", manifest: Manifest) -> None:
        """Go on from another run's checkpoint. Either folder can be removed afterwards."""
        for name in manifest.packs:
            files.duplicate(other.folder / name, self.folder / name)
        self._commit(manifest)
        self._tidy()

    def _commit(self, manifest: Manifest) -> None:
        path = self.folder / f"round-{manifest.round:08}.json"
        files.write(path, json.dumps({"format": formats.CHECKPOINT.version, **asdict(manifest)}))
        self.latest = manifest
        for later in self._paths():
            if later.name > path.name:  # only a damaged or outdated one can be ahead of the run
                later.unlink()

    def _tidy(self) -> None:
        kept = [(path, manifest) for path in self._paths() if (manifest := self._read(path))][:KEPT]
        needed = {name for path, manifest in kept for name in (path.name, *manifest.packs)}
        for path in sorted(
            list[Place](self.folder.glob("*")), key=lambda path: path.suffix != ".json"
        ):
            if path.name not in needed and NAMES.fullmatch(path.name):
                path.unlink()
