"""Which files in a results folder are fedkin's, whole or damaged. A command that would replace another is refused."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from fedkin.core.errors import InputError
from fedkin.storage import checkpoints, files, formats
from fedkin.storage.stores import Place

SUMMARY, TRACKING, REPORT, VERDICT = "summary.json", "tracking.json", "report.html", "verdict.json"
SELECTED = "selected"
"""In a stage: for each variant, a folder with the checkpoint from which its best round is reached."""
KEYS = {
    SUMMARY: (formats.RESULTS, "runs"),
    TRACKING: (formats.TRACKING, "token"),
    VERDICT: (formats.VERDICT, "federations"),
}
MARK = b'<meta name="fedkin-format"'
STARTS = {
    SUMMARY: b'{"format":1,"name":',
    TRACKING: b'{"format":1,"token":',
    VERDICT: b'{"format":1,"federations":',
    REPORT: b'<!doctypehtml><htmllang="en"><head><metacharset="utf-8">'
    b'<metaname="viewport"content="width=device-width,initial-scale=1"><metaname="fedkin-format"',
}
"""How each file begins, without its spaces."""
STAGE = re.compile(r".+-[0-9a-f]{10}(-r\d+(n\d+)?(v\d+)?)?")
IN_STAGE = re.compile(
    r"config\.yaml|result\.json|revision\.txt|(rounds|clients|layers|predictions|importance)\.parquet|predictors/(index\.json|code/.+\.py)"
    rf"|(predictors|checkpoint)/({checkpoints.NAMES.pattern})"
)


def _stages(folder: Place) -> Iterator[Place]:
    return (
        path
        for kind in ("runs", "stages")
        for path in folder.glob(f"{kind}/*")
        if STAGE.fullmatch(path.name)
    )


def _is_whole(path: Place) -> bool:
    """Raises for a later format."""
    if path.name == REPORT:
        return MARK in path.read_bytes()
    try:
        return bool(files.read_versioned(path, *KEYS[path.name]))
    except files.Unreadable:
        return False


def _is_debris(name: str, content: bytes) -> bool:
    """Whether nobody can have meant this as a file of its kind."""
    if name == REPORT:
        binary = (
            re.search(rb"[\x00-\x08\x0e-\x1f]", content)
            and b"html" not in content.replace(b"\0", b"").lower()
        )
        return bool(binary) or STARTS[name].startswith(b"".join(content.split()))
    try:
        json.loads(content)
    except ValueError:
        return True
    return False


def _is_damaged(path: Place) -> bool:
    """Debris is fedkin's if it begins as fedkin's, or lies among fedkin's runs."""
    content = path.read_bytes()
    begun = b"".join(content.split()).startswith(STARTS[path.name])
    return _is_debris(path.name, content) and (begun or any(_stages(path.parent)))


def check_file(path: Place) -> None:
    files.require_regular(path)
    if path.exists() and not _is_whole(path) and not _is_damaged(path):
        raise InputError(
            f"{path} is not fedkin's, and would be lost. Move it, or choose another folder."
        )


def check(folder: Place) -> None:
    """Stages are named by a hash, so the files that have fedkin's names in them are its own."""
    for name in STARTS:
        check_file(folder / name)
    for kind in ("runs", "stages"):
        files.require_folder(folder / kind)
    for stage in (
        _stages(folder) if isinstance(folder, Path) else ()
    ):  # a store has no links or pipes
        files.require_folder(stage / "predictors")
        files.require_folder(stage / "checkpoint")
        files.require_folder(stage / SELECTED)
        for path in (
            *stage.glob("*"),
            *stage.glob("checkpoint/*"),
            *(stage / "predictors").rglob("*"),
        ):
            if IN_STAGE.fullmatch(path.relative_to(stage).as_posix()):
                files.require_regular(path)
