"""Runs experiments on cron expressions.

A firing is one execution of a schedule. Each schedule, and the record of its latest firing, is a
JSON file in one folder, which the service reads again every second.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import platformdirs
from cronsim import CronSim, CronSimError
from filelock import BaseFileLock, Timeout

from fedkin.core.errors import InputError, RunError, unknown
from fedkin.storage import files, formats
from fedkin.storage.stores import Place, place

TICK_SECONDS = 1.0
PRIVATE = 0o700
"""The mode of a folder that only its owner can read."""

Firing = dict[str, Any]
"""A firing's record: its `schedule`, when it `started`, its `out` folder, `status` and `exit`."""
Say = Callable[[str], None]


@dataclass(frozen=True)
class CronSchedule:
    """An experiment, and when to run it.

    Attributes:
        name: The schedule's name.
        config: The absolute path of the config.
        cron: The cron expression.
        timezone: The zone in which the expression is read, such as Europe/Berlin.
        out: The folder or store in which each firing gets a results folder.
        workdir: The working folder of each firing.
        added: When the schedule was added, in ISO format.
        address: A Ray head's host:port, or its dashboard's URL. With None, the config decides.
        register: The name in MLflow's model registry for each firing's predictors, if any.
        keep_days: For how long a firing keeps its runs. With None, it keeps them for ever.
    """

    name: str
    config: str
    cron: str
    timezone: str
    out: str
    workdir: str
    added: str
    address: str | None = None
    register: str | None = None
    keep_days: int | None = None

    @property
    def identity(self) -> str:
        """What tells this schedule from an earlier one of the same name."""
        return f"{self.name} {self.added}"

    def after(self, moment: datetime) -> datetime:
        """Return the time of the first firing after `moment`. Clock changes follow Debian's cron.

        Raises:
            InputError: If the expression or the time zone is not valid.
        """
        try:
            candidates = CronSim(self.cron, moment.astimezone(ZoneInfo(self.timezone)))
            # In the hour that repeats, a time that has passed can come up again.
            return next(when for when in candidates if when.timestamp() > moment.timestamp())
        except (CronSimError, StopIteration) as error:
            raise InputError(
                f"{self.cron!r} is not a cron expression that ever fires: {error}"
            ) from error
        except (ZoneInfoNotFoundError, ValueError, OSError) as error:
            raise InputError(
                f"Unknown time zone {self.timezone!r}; write one such as Europe/Berlin."
            ) from error

    def command(self, out: str) -> list[str]:
        """Return the arguments of `fedkin` for one firing, whose results go to `out`."""
        if not self.address:
            return ["run", self.config, "--out", out]
        if self.address.startswith("http"):
            return ["submit", self.config, "--address", self.address, "--fresh", "--out", out]
        return ["run", self.config, f"cluster.address={self.address!r}", "--out", out]


class ScheduleStore:
    """The folder of schedules. By default it is FEDKIN_SCHEDULES, or else in the user's data."""

    def __init__(self, folder: Path | None = None) -> None:
        default = platformdirs.user_data_path("fedkin") / "schedules"
        self.folder = Path(folder or os.environ.get("FEDKIN_SCHEDULES") or default).absolute()

    def names(self) -> list[str]:
        """Return the names of all schedules, in order."""
        paths = self.folder.glob("*.schedule.json")
        return sorted(path.name.removesuffix(".schedule.json") for path in paths)

    def get(self, name: str) -> CronSchedule:
        """Return a schedule, or raise `InputError` if it is unknown or damaged."""
        path = self._existing_path(name)
        try:
            fields = files.read_versioned(path, formats.SCHEDULE)
            return CronSchedule(**{key: value for key, value in fields.items() if key != "format"})
        except TypeError as error:
            raise InputError(f"{path} is damaged.") from error

    def add(self, schedule: CronSchedule) -> None:
        """Add a schedule, or raise `InputError` if its name is taken or it could not fire."""
        if self._path(schedule.name).exists():
            raise InputError(
                f"There is a schedule named {schedule.name!r} already. Remove it first."
            )
        # Each of these four raises an error if something is in the way of a firing.
        self.lock(schedule.name)
        self.last(schedule.name)
        out = place(schedule.out)
        files.require_folder(out)
        out.exists()  # A store must answer.
        self.folder.mkdir(PRIVATE, parents=True, exist_ok=True)
        files.write_versioned(self._path(schedule.name), formats.SCHEDULE, asdict(schedule))

    def remove(self, name: str) -> None:
        """Remove a schedule. Its results stay, and a firing that has begun goes on."""
        self._existing_path(name).unlink()
        self._path(name, "last.json").unlink(missing_ok=True)

    def lock(self, name: str) -> BaseFileLock:
        """Return the lock that a firing's own process holds, also while the service restarts."""
        return files.lock(self._path(name, "lock"))

    def is_firing(self, name: str) -> bool:
        """Return whether a firing of this schedule is running now."""
        try:
            with self.lock(name).acquire(timeout=0):
                return False
        except Timeout:
            return True

    def record(self, name: str, firing: Firing) -> None:
        """Write a firing's record, both beside its schedule and into its results folder."""
        out = place(firing["out"])
        # This comes first, so that a store that is down fails one firing, and not each tick.
        if self._path(name).exists():
            files.write_versioned(self._path(name, "last.json"), formats.SCHEDULE, firing)
        if isinstance(out, Path):
            files.write_versioned(out / "firing.json", formats.SCHEDULE, firing)
        elif firing["status"] != "running":
            files.write_versioned(out / "firing.json", formats.SCHEDULE, firing)
            files.write(out / "log.txt", self.log(name, out).read_bytes())

    def log(self, name: str, out: Place) -> Path:
        """Return the file that a firing prints to. A store gets a copy when the firing ends."""
        return out / "log.txt" if isinstance(out, Path) else self._path(name, "log.txt")

    def last(self, name: str) -> Firing | None:
        """Return the record of a schedule's latest firing, or None if it has never fired."""
        path = self._path(name, "last.json")
        files.require_regular(path)
        return files.read_versioned(path, formats.SCHEDULE, "started") if path.exists() else None

    def due(self, name: str) -> datetime:
        """Return when a schedule is to fire next, which may be in the past.

        Firings that were missed, while the service was down or one was still running, become a
        single one.
        """
        schedule = self.get(name)
        last = self.last(name)
        since = max(schedule.added, last["started"]) if last else schedule.added
        return schedule.after(datetime.fromisoformat(since))

    def _path(self, name: str, suffix: str = "schedule.json") -> Path:
        if not re.fullmatch(r"\w[\w .-]{0,79}", name):
            raise InputError(
                "A schedule's name takes up to 80 letters, digits, spaces, '.', '_' and '-',"
                f" not {name!r}."
            )
        return self.folder / f"{name}.{suffix}"

    def _existing_path(self, name: str) -> Path:
        path = self._path(name)
        if not path.exists():
            raise unknown("schedule", name, self.names())
        return path


class _RunningFiring(NamedTuple):
    process: subprocess.Popen[bytes]
    record: Firing


def now() -> datetime:
    """Return the present time in UTC."""
    return datetime.now(UTC)


def conclude(firing: Firing, status: int) -> Firing:
    """Return a firing's record as it is once the firing has ended with this exit status."""
    return firing | {"status": "failed" if status else "finished", "exit": status}


def serve(store: ScheduleStore, say: Say) -> None:
    """Fire the schedules until interrupted.

    A firing is a process of its own, and its failure is only recorded.

    Raises:
        InputError: If another service has this folder.
    """
    store.folder.mkdir(PRIVATE, parents=True, exist_ok=True)
    try:
        service_lock = files.lock(store.folder / "serve.lock.only").acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another `fedkin schedule serve` has {store.folder}.") from error
    running: dict[str, _RunningFiring] = {}
    say(f"Serving {len(store.names())} schedule(s) from {store.folder}.")
    with service_lock:
        try:
            _tick_for_ever(store, running, say)
        finally:
            for firing in running.values():
                firing.process.terminate()
            for name, firing in running.items():
                _finish(store, name, firing, say)


def _tick_for_ever(store: ScheduleStore, running: dict[str, _RunningFiring], say: Say) -> None:
    reported_errors: set[str] = set()
    while True:
        for name in sorted({*running, *store.names()}):
            try:
                _tend(store, name, running, say)
            except (InputError, RunError, OSError) as error:
                if str(error) not in reported_errors:
                    reported_errors.add(str(error))
                    say(f"{name}: {error}")
        time.sleep(TICK_SECONDS)


def _tend(store: ScheduleStore, name: str, running: dict[str, _RunningFiring], say: Say) -> None:
    """Record a schedule's firing if it has ended, or start one if it is due."""
    if name in running:
        if running[name].process.poll() is not None:
            _finish(store, name, running.pop(name), say)
    elif store.due(name) <= now() and not store.is_firing(name):
        running[name] = _launch(store, store.get(name), say)


def _launch(store: ScheduleStore, schedule: CronSchedule, say: Say) -> _RunningFiring:
    started = now()
    out = place(schedule.out) / started.strftime("%Y-%m-%dT%H%M%SZ")
    record = {
        "schedule": schedule.identity,
        "started": started.isoformat(),
        "out": str(out),
        "status": "running",
        "exit": None,
    }
    if isinstance(out, Path):
        out.parent.mkdir(PRIVATE, parents=True, exist_ok=True)
        out.mkdir(PRIVATE)  # The folder must be new, so that nothing in it is replaced.
    store.record(schedule.name, record)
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
    return _RunningFiring(process, record)


def _finish(store: ScheduleStore, name: str, firing: _RunningFiring, say: Say) -> None:
    record = conclude(firing.record, firing.process.wait())
    store.record(name, record)
    message = f"{name}: {record['status']}"
    if record["exit"]:
        log = store.log(name, place(record["out"]))
        message += f" with exit status {record['exit']}; see {log}"
    say(message)
