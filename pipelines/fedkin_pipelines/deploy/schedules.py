"""Experiments on cron expressions. A schedule and its latest firing are JSON files in one folder."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import platformdirs
from cronsim import CronSim, CronSimError
from filelock import FileLock, Timeout

from fedkin.core.errors import InputError, RunError, unknown
from fedkin.storage import files, formats
from fedkin.storage.stores import Place, place

TICK_SECONDS = 1.0


@dataclass(frozen=True)
class CronSchedule:
    name: str
    config: str
    cron: str
    timezone: str
    out: str
    workdir: str
    added: str
    address: str | None = None

    def after(self, moment: datetime) -> datetime:
        """The first firing after `moment`. Clock changes follow Debian's cron."""
        try:
            times = CronSim(self.cron, moment.astimezone(ZoneInfo(self.timezone)))
            # In the hour that repeats, a time that has passed can come up again.
            return next(found for found in times if found.timestamp() > moment.timestamp())
        except (CronSimError, StopIteration) as error:
            raise InputError(
                f"{self.cron!r} is not a cron expression that ever fires: {error}"
            ) from error
        except (ZoneInfoNotFoundError, ValueError, OSError) as error:
            raise InputError(
                f"Unknown time zone {self.timezone!r}; write one such as Europe/Berlin."
            ) from error

    def command(self, out: str) -> list[str]:
        if self.address and self.address.startswith("http"):
            return ["submit", self.config, "--address", self.address, "--fresh", "--out", out]
        return [
            "run",
            self.config,
            *([f"cluster.address={self.address!r}"] if self.address else []),
            "--out",
            out,
        ]


class ScheduleStore:
    def __init__(self, folder: Path | None = None) -> None:
        default = (
            os.environ.get("FEDKIN_SCHEDULES")
            or platformdirs.user_data_path("fedkin") / "schedules"
        )
        self.folder = Path(folder or default).absolute()

    def _path(self, name: str, kind: str = "schedule.json") -> Path:
        if not re.fullmatch(r"\w[\w .-]{0,79}", name):
            raise InputError(
                f"A schedule's name takes up to 80 letters, digits, spaces, '.', '_' and '-', not {name!r}."
            )
        return self.folder / f"{name}.{kind}"

    def names(self) -> list[str]:
        return sorted(
            path.name.removesuffix(".schedule.json") for path in self.folder.glob("*.schedule.json")
        )

    def get(self, name: str) -> CronSchedule:
        if not self._path(name).exists():
            raise unknown("schedule", name, self.names())
        try:
            return CronSchedule(
                **{
                    k: v
                    for k, v in files.read_versioned(self._path(name), formats.SCHEDULE).items()
                    if k != "format"
                }
            )
        except TypeError as error:
            raise InputError(f"{self._path(name)} is damaged.") from error

    def add(self, schedule: CronSchedule) -> None:
        if self._path(schedule.name).exists():
            raise InputError(
                f"There is a schedule named {schedule.name!r} already. Remove it first."
            )
        self.lock(schedule.name)  # these three refuse what is in the way of a firing
        self.last(schedule.name)
        files.require_folder(out := place(schedule.out))
        out.exists()  # a store must answer
        files.write_versioned(self._path(schedule.name), formats.SCHEDULE, asdict(schedule))

    def remove(self, name: str) -> None:
        """Its results stay, and a firing that has begun goes on."""
        if not self._path(name).exists():
            raise unknown("schedule", name, self.names())
        self._path(name).unlink()
        self._path(name, "last.json").unlink(missing_ok=True)

    def lock(self, name: str) -> FileLock:
        """Held by a firing's own process, so that it outlasts a restart of the service."""
        return files.lock(self._path(name, "lock"))

    def is_firing(self, name: str) -> bool:
        try:
            with self.lock(name).acquire(timeout=0):
                return False
        except Timeout:
            return True

    def record(self, name: str, firing: dict[str, Any]) -> None:
        out = place(firing["out"])
        if self._path(
            name
        ).exists():  # first, so that a store that is down fails one firing, and not each tick
            files.write_versioned(self._path(name, "last.json"), formats.SCHEDULE, firing)
        if isinstance(out, Path) or firing["status"] != "running":
            files.write_versioned(out / "firing.json", formats.SCHEDULE, firing)
        if not isinstance(out, Path) and firing["status"] != "running":
            files.write(out / "log.txt", self.log(name, out).read_bytes())

    def log(self, name: str, out: Place) -> Path:
        """A store gets a copy when the firing ends."""
        return out / "log.txt" if isinstance(out, Path) else self._path(name, "log.txt")

    def last(self, name: str) -> dict[str, Any] | None:
        path = self._path(name, "last.json")
        files.require_regular(path)
        return files.read_versioned(path, formats.SCHEDULE, "started") if path.exists() else None

    def due(self, name: str) -> datetime:
        """Firings that were missed, while the service was down or one was still running, become a single one."""
        schedule, last = self.get(name), self.last(name)
        return schedule.after(
            datetime.fromisoformat(max(schedule.added, last["started"] if last else ""))
        )


def now() -> datetime:
    return datetime.now(UTC)


def serve(store: ScheduleStore, say: Callable[[str], None]) -> None:
    """Fire schedules until interrupted. A firing is a process of its own, and its failure is only recorded."""
    store.folder.mkdir(parents=True, exist_ok=True)
    try:
        only_service = files.lock(store.folder / "serve.lock.only").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another `fedkin schedule serve` has {store.folder}.") from error
    running: dict[str, tuple[subprocess.Popen[bytes], dict[str, Any]]] = {}
    broken: set[str] = set()
    say(f"Serving {len(store.names())} schedule(s) from {store.folder}.")
    with only_service:
        try:
            while True:
                for name in sorted({*running, *store.names()}):
                    try:
                        if name in running:
                            if running[name][0].poll() is not None:
                                _finish(store, name, *running.pop(name), say)
                        elif store.due(name) <= now() and not store.is_firing(name):
                            running[name] = _launch(store, store.get(name), say)
                    except (InputError, RunError, OSError) as error:
                        if str(error) not in broken:
                            broken.add(str(error))
                            say(f"{name}: {error}")
                time.sleep(TICK_SECONDS)
        finally:
            for process, _ in running.values():
                process.terminate()
            for name, (process, firing) in running.items():
                _finish(store, name, process, firing, say)


def _launch(
    store: ScheduleStore, schedule: CronSchedule, say: Callable[[str], None]
) -> tuple[subprocess.Popen[bytes], dict[str, Any]]:
    started = now()
    out = place(schedule.out) / started.strftime("%Y-%m-%dT%H%M%SZ")
    firing = {"started": started.isoformat(), "out": str(out), "status": "running", "exit": None}
    if isinstance(out, Path):
        out.mkdir(parents=True)  # a new folder holds nothing to replace
    store.record(schedule.name, firing)
    arguments = ["schedule", "fire", schedule.name, "--store", str(store.folder)]
    with store.log(schedule.name, out).open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "fedkin_pipelines", *arguments],
            cwd=schedule.workdir,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    say(f"{schedule.name}: started, into {out}")
    return process, firing


def _finish(
    store: ScheduleStore,
    name: str,
    process: subprocess.Popen[bytes],
    firing: dict[str, Any],
    say: Callable[[str], None],
) -> None:
    ended = conclude(firing, process.wait())
    store.record(name, ended)
    say(
        f"{name}: {ended['status']}"
        + (
            f" with exit status {ended['exit']}; see {store.log(name, place(firing['out']))}"
            if ended["exit"]
            else ""
        )
    )


def conclude(firing: dict[str, Any], status: int) -> dict[str, Any]:
    return firing | {"status": "failed" if status else "finished", "exit": status}
