"""A site's records: every order with its answer's size and hash, the errors' texts, and the work that it has done."""

import json
import os
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedkin.storage import files, formats

AUDIT, ERRORS, WORK = "audit.jsonl", "errors.log", "work"
SEAL = 64


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())

    def audit(self, entry: dict[str, Any], order: bytes, answer: bytes) -> None:
        """Before the answer leaves."""
        sizes = {
            "order_bytes": len(order),
            "answer_bytes": len(answer),
            "answer_sha256": files.digest(answer),
        }
        self._append(
            AUDIT, json.dumps({"format": formats.AUDIT.version, "time": _now(), **entry, **sizes})
        )

    def error(self, order: str, text: str) -> None:
        self._append(ERRORS, f"{_now()} {order}\n{text}")

    def _path(self, kind: str, name: str) -> Path:
        if not re.fullmatch("[0-9a-f]{32,96}", name):
            raise ValueError(f"{name!r:.100} is no hash.")
        return self.folder / WORK / f"{name}.{kind}"

    def put(self, kind: str, name: str, content: bytes) -> None:
        """A pack or a message, each of which says its format, under the hash of its bytes."""
        files.write(self._path(kind, name), files.digest(content).encode() + content)

    def get(self, kind: str, name: str) -> bytes | None:
        """None unless it is there, and whole."""
        if not (path := self._path(kind, name)).exists():
            return None
        path.touch()
        content = path.read_bytes()
        return content[SEAL:] if content[:SEAL] == files.digest(content[SEAL:]).encode() else None

    def forget(self, days: float) -> None:
        """The work that nothing has used for so long."""
        for path in [
            path
            for kind in ("state", "answer", "held")
            for path in self.folder.glob(f"{WORK}/*.{kind}")
        ]:
            if path.stat().st_mtime < time.time() - days * 86_400:
                path.unlink()


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
