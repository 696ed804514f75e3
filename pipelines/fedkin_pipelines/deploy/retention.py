"""Removes the bulky files of a schedule's old firings.

A firing's summary, report, log and scores always stay. So does every file that fedkin did not
write. In an object store nothing is removed, since stores have their own rules for that.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from filelock import Timeout

from fedkin.storage import checkpoints, files
from fedkin.storage.stores import place
from fedkin_pipelines.deploy.schedules import CronSchedule
from fedkin_pipelines.report.schedule.firings import RECORD, StoredFiring, firings_in
from fedkin_pipelines.results import ownership

CHECKPOINT_DAYS = 30
"""For how long a finished firing keeps its checkpoints, which serve only to train it further."""
LATEST_KEPT = 3
"""So many of the latest finished firings stay whole, however old they are."""
KEEP = "keep"
"""A firing whose folder has a file of this name stays whole."""
CHECKPOINT_FILES = re.compile(
    rf"({ownership.SELECTED}/[^/]+/)?checkpoint/({checkpoints.NAMES.pattern})"
)
RUN_FILES = re.compile(f"{ownership.IN_STAGE.pattern}|{CHECKPOINT_FILES.pattern}")


def remove_old(schedule: CronSchedule, now: datetime) -> None:
    """Remove old checkpoints, and the runs of firings that are older than `keep_days`."""
    out = place(schedule.out)
    if not isinstance(out, Path):
        return
    own = [firing for firing in firings_in(out) if _is_own(firing, schedule)]
    finished = [each for each in own if each.record and each.record["status"] == "finished"]
    for firing in own:
        assert firing.record and isinstance(firing.folder, Path)
        if firing in finished[-LATEST_KEPT:] or _is_kept_by_user(firing.folder):
            continue
        age = now - datetime.fromisoformat(firing.record["started"])
        if schedule.keep_days is not None and age > timedelta(schedule.keep_days):
            _remove(firing.folder, RUN_FILES)
        elif firing in finished and age > timedelta(CHECKPOINT_DAYS):
            _remove(firing.folder, CHECKPOINT_FILES)


def _is_own(firing: StoredFiring, schedule: CronSchedule) -> bool:
    """Say whether this very schedule made a firing, and not another with its name or its folder."""
    return bool(firing.record and firing.record.get("schedule") == schedule.identity)


def _is_kept_by_user(folder: Path) -> bool:
    """Say whether the user has marked a firing, moved it behind a link, or run more in it."""
    if folder.is_symlink() or os.path.lexists(folder / KEEP):
        return True
    summary = folder / ownership.SUMMARY
    return summary.exists() and summary.stat().st_mtime_ns > (folder / RECORD).stat().st_mtime_ns


def _remove(folder: Path, names: re.Pattern[str]) -> None:
    """Remove the files with these names from a firing's runs, unless a command is at work there."""
    with suppress(Timeout), files.lock(folder / ".lock").acquire(timeout=0):
        for stage in _stages(folder):
            for parent, _, file_names in os.walk(stage, topdown=False):  # It follows no link.
                for name in file_names:
                    path = Path(parent, name)
                    is_named = names.fullmatch(path.relative_to(stage).as_posix())
                    if is_named and not path.is_symlink():
                        path.unlink()
                with suppress(OSError):  # A folder that still has files stays.
                    os.rmdir(parent)


def _stages(folder: Path) -> Iterator[Path]:
    for stage in [*folder.glob("runs/*"), *folder.glob("stages/*")]:
        is_linked = stage.is_symlink() or stage.parent.is_symlink()
        if ownership.STAGE.fullmatch(stage.name) and not is_linked:
            yield stage
