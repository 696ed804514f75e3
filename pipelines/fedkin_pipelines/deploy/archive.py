"""A job's results on the head, and their way back through the logs of short jobs.

Ray's Jobs API has no download. So the head prints a zip archive in pieces, as marked lines of
base64, and the submitter reads them from the log.
"""

import base64
import hashlib
import json
import os
import re
import shutil
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MARK = "fedkin-results:"
"""What each line of a piece begins with, which tells it from Ray's own lines."""
JOBS_FOLDER = re.compile(r".+-[0-9a-f]{32}")
KEPT_SECONDS = 30 * 86_400
PIECE_BYTES = 24 << 20
LINE_BYTES = 3 << 12
"""This is a multiple of three, so that the lines' base64 needs no padding and can be joined."""


class ArchivePiece(NamedTuple):
    """One piece of an archive, with the size and the SHA-256 of the whole."""

    content: bytes
    total_size: int
    sha256: str


def folder_of(name: str) -> Path:
    """Return where the head keeps the results of this name."""
    return Path(os.environ.get("FEDKIN_RESULTS") or Path.home() / "fedkin-results") / name


def make_folder(name: str) -> Path:
    """Make a job's folder, which no other account can read, and remove the long unused ones."""
    folder = folder_of(name)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.touch()
    for other in folder.parent.iterdir():
        if JOBS_FOLDER.fullmatch(other.name):
            _remove_if_unused(other)
    return folder


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):  # It may be another account's, or another job may be removing it.
        last_use = max(path.stat().st_mtime for path in (folder, *folder.glob("*/*/*")))
        if last_use < time.time() - KEPT_SECONDS:
            shutil.rmtree(folder)


def send(name: str, offset: int) -> None:
    """Print the piece of a results folder's archive that starts at `offset`.

    The archive is made for the first piece, and removed after the last.
    """
    folder = folder_of(name)
    archive = folder / ".results.zip"
    if offset == 0:
        _pack(folder, archive)
    size = archive.stat().st_size
    with archive.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(offset)
        piece = file.read(PIECE_BYTES)
    print(MARK + json.dumps({"size": size, "sha256": sha256}))
    for start in range(0, len(piece), LINE_BYTES):
        print(MARK + base64.b64encode(piece[start : start + LINE_BYTES]).decode())
    if offset + len(piece) == size:
        archive.unlink()


def piece_in(log: str) -> ArchivePiece | None:
    """Return the piece that `send` has printed into a job's log, or None if it has none."""
    lines = [line.removeprefix(MARK) for line in log.splitlines() if line.startswith(MARK)]
    if not lines:
        return None
    header = json.loads(lines[0])
    return ArchivePiece(base64.b64decode("".join(lines[1:])), header["size"], header["sha256"])


def _pack(folder: Path, archive: Path) -> None:
    """Zip a results folder. Checkpoints and hidden files stay behind."""
    with zipfile.ZipFile(archive, "w") as zipped:
        for path in sorted(folder.rglob("*")):
            relative = path.relative_to(folder)
            stays_behind = "checkpoint" in relative.parts or path.name.startswith(".")
            if path.is_file() and not stays_behind:
                zipped.write(path, relative)
