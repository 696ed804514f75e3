"""The head's side of `fedkin submit`. Results stay in ~/fedkin-results there, so a job that is sent again resumes."""

import base64
import hashlib
import json
import os
import sys
import zipfile
from pathlib import Path

MARK, PIECE_BYTES, LINE_BYTES = "fedkin-results:", 24 << 20, 3 << 12


def _folder(name: str) -> Path:
    return Path(os.environ.get("FEDKIN_RESULTS") or Path.home() / "fedkin-results") / name


def run(name: str) -> None:
    from fedkin_pipelines import cli

    (_folder(name) / "summary.json").unlink(missing_ok=True)  # so that an earlier job's is never taken for this one's
    cli.main(["run", "config.yaml", "--out", str(_folder(name)), "--no-table"])


def send(name: str, offset: str) -> None:
    """Print one piece of the results' archive. Checkpoints stay behind."""
    folder = _folder(name)
    archive = folder.with_name(f"{name}.zip")
    if offset == "0":
        with zipfile.ZipFile(archive, "w") as packed:
            for path in sorted(folder.rglob("*")):
                relative = path.relative_to(folder)
                if path.is_file() and "checkpoint" not in relative.parts and not path.name.startswith("."):
                    packed.write(path, relative)
    with archive.open("rb") as file:
        size = archive.stat().st_size
        print(MARK + json.dumps({"size": size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}))
        file.seek(int(offset))
        piece = file.read(PIECE_BYTES)
    for start in range(0, len(piece), LINE_BYTES):
        print(MARK + base64.b64encode(piece[start : start + LINE_BYTES]).decode())
    if int(offset) + len(piece) == size:
        archive.unlink()


if __name__ == "__main__":
    run(*sys.argv[2:]) if sys.argv[1] == "run" else send(*sys.argv[2:])
