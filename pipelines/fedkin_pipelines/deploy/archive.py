"""A job's results on the head, and their way back through the logs of short jobs."""

import base64
import hashlib
import json
import os
import zipfile
from pathlib import Path

MARK, PIECE_BYTES, LINE_BYTES = "fedkin-results:", 24 << 20, 3 << 12


def folder_of(name: str) -> Path:
    return Path(os.environ.get("FEDKIN_RESULTS") or Path.home() / "fedkin-results") / name


def send(name: str, offset: str) -> None:
    """Print one piece of the results' archive. Checkpoints stay behind."""
    folder = folder_of(name)
    archive = folder.with_name(f"{name}.zip")
    if offset == "0":
        with zipfile.ZipFile(archive, "w") as packed:
            for path in sorted(folder.rglob("*")):
                relative = path.relative_to(folder)
                if (
                    path.is_file()
                    and "checkpoint" not in relative.parts
                    and not path.name.startswith(".")
                ):
                    packed.write(path, relative)
    with archive.open("rb") as file:
        size = archive.stat().st_size
        print(
            MARK
            + json.dumps({"size": size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()})
        )
        file.seek(int(offset))
        piece = file.read(PIECE_BYTES)
    for start in range(0, len(piece), LINE_BYTES):
        print(MARK + base64.b64encode(piece[start : start + LINE_BYTES]).decode())
    if int(offset) + len(piece) == size:
        archive.unlink()
