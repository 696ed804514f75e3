"""A site's records: the audit log of orders, the texts of errors, and the work that it has done."""

import json
import os
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedkin.storage import files, formats

AUDIT_FILE = "audit.jsonl"
ERRORS_FILE = "errors.log"
WORK_FOLDER = "work"
WORK_KINDS = ("state", "answer", "vector", "held")
"""The suffixes of a client's states, replies to calls, parts of sums, and test predictions."""
DIGEST_LENGTH = 64
"""Each file of work starts with a hash of the rest, in so many hexadecimal digits."""
SECONDS_PER_DAY = 86_400


class Journal:
    """The records in a site's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def audit(self, entry: dict[str, Any], order: bytes, reply: bytes) -> None:
        """Log an order, with its reply's size and hash. This must come before the reply leaves."""
        sizes = {"order_bytes": len(order), "answer_bytes": len(reply)}
        self.note(entry | sizes | {"answer_sha256": files.digest(reply)})

    def note(self, entry: dict[str, Any]) -> None:
        """Add a line to the audit log."""
        line = {"format": formats.AUDIT.version, "time": now(), **entry}
        self._append(AUDIT_FILE, json.dumps(line))

    def error(self, order_id: str, text: str) -> None:
        """Log the text of the error that an order has met."""
        self._append(ERRORS_FILE, f"{now()} {order_id}\n{text}")

    def put(self, kind: str, name: str, content: bytes) -> None:
        """Store a piece of work.

        Args:
            kind: One of `WORK_KINDS`.
            name: A hash in hexadecimal.
            content: A pack or a message, either of which says its own format.
        """
        files.write(self._path(kind, name), files.digest(content).encode() + content)

    def get(self, kind: str, name: str) -> bytes | None:
        """Return what `put` stored, or None if that is gone or damaged."""
        path = self._path(kind, name)
        if not path.exists():
            return None
        path.touch()  # work that is in use is not forgotten
        stored = path.read_bytes()
        content = stored[DIGEST_LENGTH:]
        is_intact = stored[:DIGEST_LENGTH] == files.digest(content).encode()
        return content if is_intact else None

    def forget(self, days: float) -> None:
        """Delete the work that nothing has used for so many days."""
        oldest_kept = time.time() - days * SECONDS_PER_DAY
        for kind in WORK_KINDS:
            for path in list(self.folder.glob(f"{WORK_FOLDER}/*.{kind}")):
                if path.stat().st_mtime < oldest_kept:
                    path.unlink()

    def _path(self, kind: str, name: str) -> Path:
        if not re.fullmatch("[0-9a-f]{32,96}", name):
            raise ValueError(f"{name!r:.100} is no hash.")
        return self.folder / WORK_FOLDER / f"{name}.{kind}"

    def _append(self, name: str, text: str) -> None:
        with (self.folder / name).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())


def now() -> str:
    """Return the time as the site's records give it."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")
