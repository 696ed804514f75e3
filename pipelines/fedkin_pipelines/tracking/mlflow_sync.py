"""Keeps MLflow in step with what the driver knows, from a thread of its own. An outage only leaves it behind."""

import contextlib
import copy
import hashlib
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from fedkin.storage.stores import Place
from fedkin_pipelines.config.sections import without_password
from fedkin_pipelines.tracking import store
from fedkin_pipelines.tracking.store import sqlite_uri

SYNC_SECONDS, PATIENCE_SECONDS = 3.0, 20.0
WORKING_SHARE = 0.0025
"""A thread that gets this much of a core is computing, however slowly, and not waiting for an answer."""
KEY, COMPLETE, REPORTED, PARENT = (
    "fedkin.key",
    "fedkin.complete",
    "fedkin.reported",
    "mlflow.parentRunId",
)


def tracking_uri(given: str | None) -> str:
    return given or os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(Path.cwd() / "mlflow.db")


def safe_key(name: str) -> str:
    """A name that MLflow accepts. One that had to change gets a hash, so that two never become one."""
    clean = re.sub(r"[^A-Za-z0-9_. -]", "_", name)[:230]
    if (
        clean == name and name.strip(" ") and not name.startswith("..")
    ):  # MLflow reads such names as paths
        return name if name != "." else "_"
    return f"{clean.lstrip('.')}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def safe_text(value: object, limit: int = 5000) -> str:
    text = str(value).encode(errors="replace").decode().replace("\0", "")
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _batches(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


@dataclass(frozen=True)
class Origin:
    """What a run was made from. It is logged once."""

    tags: dict[str, str] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    dataset: dict[str, str] | None = None


@dataclass
class MlflowEntry:
    """What one MLflow run should hold. Sending it again sends only what is missing."""

    key: str
    name: str
    parent: "MlflowEntry | None" = None
    params: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    """They follow the latest command, also in a run that is complete."""
    origin: Origin = field(default_factory=Origin)
    rows: dict[int, dict[str, Any]] = field(default_factory=dict)
    final: dict[str, Any] = field(default_factory=dict)
    artifacts: list[Place] = field(default_factory=list)
    status: str = "RUNNING"
    version: int = 0
    sent: int = -1
    run_id: str | None = None
    steps: set[int] = field(default_factory=set)
    """The rounds that MLflow has."""
    held: dict[str, str] = field(default_factory=dict)
    """The tags that MLflow has."""
    reports: set[str] | None = None
    """Of a parent, the keys of the children that are in its table."""

    @property
    def behind(self) -> bool:
        return self.sent < self.version


class MlflowSync:
    def __init__(self, uri: str, experiment: str, say: Callable[[str], None]) -> None:
        self.uri, self.experiment, self.say = (
            uri,
            safe_text(experiment, 250).strip() or "fedkin",
            say,
        )
        self._store = store.take()
        self._entries: dict[str, MlflowEntry] = {}
        self._connected = False
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._closed, self._failures, self._beat = False, 0, time.monotonic()
        self._cpu_clock: int | None = None
        self.down = False
        """Whether `flush` has given up."""
        self._thread = threading.Thread(target=self._loop, name="fedkin-mlflow", daemon=True)
        self._thread.start()

    def update(self, entry: MlflowEntry, **changes: Any) -> None:
        with self._lock:
            for name, value in changes.items():
                setattr(entry, name, value)
            entry.version += 1
            self._entries[entry.key] = entry

    def flush(self) -> None:
        """Wait until all is sent, or until MLflow has failed twice more or stopped answering."""
        failures, worked, self._beat = self._failures, self._worked(), time.monotonic()
        while any(entry.behind for entry in list(self._entries.values())):
            if self._worked() - worked > WORKING_SHARE * PATIENCE_SECONDS:
                worked, self._beat = self._worked(), time.monotonic()
            if self._failures > failures + 1 or time.monotonic() - self._beat > PATIENCE_SECONDS:
                self._failed(TimeoutError("it does not answer"))
                self.down = True
                return
            self._wake.set()
            time.sleep(0.05)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if isinstance(self._store, store.MlflowProcess):
            self._store.close()

    def _worked(self) -> float:
        """MLflow's CPU seconds, where its low priority can starve it on a busy machine."""
        if isinstance(self._store, store.MlflowProcess):
            return sum(psutil.Process(self._store.process.pid).cpu_times()[:2])
        if self._cpu_clock is not None:
            with contextlib.suppress(OSError):  # the thread has ended
                return time.clock_gettime(self._cpu_clock)
        return 0.0

    def _loop(self) -> None:
        if sys.platform == "linux" and isinstance(
            self._store, store.MlflowStore
        ):  # training goes before this thread
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), max(10, os.nice(0)))
            self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        while not self._closed:
            self._wake.clear()
            try:
                self._connected = self._connected or self._connect()
                pending = [entry for entry in list(self._entries.values()) if entry.behind]
            except Exception as error:
                self._failed(error)
                pending = []
            for entry in pending:
                try:
                    self._send(entry)
                except Exception as error:
                    self._failed(error)
                    if not getattr(error, "error_code", "").startswith(
                        "INVALID"
                    ):  # else only this run is at fault
                        break
            self._wake.wait(SYNC_SECONDS)

    def _failed(self, error: Exception) -> None:
        if not self._failures and not self._closed:
            self.say(
                f"MLflow at {without_password(self.uri)} is not taking updates ({without_password(str(error))[:200]})."
                " The runs go on and nothing is lost; run the command again later to send what is missing."
            )
        self._failures += 1

    def _connect(self) -> bool:
        self._store.connect(self.uri, self.experiment)
        self._beat = time.monotonic()
        return True

    def _tags(self, entry: MlflowEntry) -> dict[str, str]:
        if entry.parent and not entry.parent.run_id:
            self._send(entry.parent)
        tags = {safe_key(name): safe_text(value) for name, value in entry.tags.items()}
        tags |= {KEY: entry.key, "mlflow.runName": safe_text(entry.name, 250)}
        return tags | ({PARENT: str(entry.parent.run_id)} if entry.parent else {})

    def _attach(self, entry: MlflowEntry) -> None:
        """Find or create the run."""
        tags, found = self._tags(entry), self._store.search(f"tags.`{KEY}` = '{entry.key}'", 1)
        run = found[0] if found else self._store.create(tags | entry.origin.tags)
        entry.held = {
            name: value for name, value in run.tags.items() if entry.parent or name != COMPLETE
        }
        if COMPLETE not in entry.held:
            if entry.origin.dataset:
                self._store.log_dataset(run.id, entry.origin.dataset)
            if entry.origin.code:
                self._store.log_files(
                    run.id, {f"code/{name}": x.encode() for name, x in entry.origin.code.items()}
                )
            params = {safe_key(name): safe_text(value) for name, value in entry.params.items()}
            for batch in _batches(
                [pair for pair in params.items() if pair[0] not in run.params], 100
            ):
                self._store.log(run.id, (), batch)
            if found:
                entry.steps = self._store.reopen(run.id)
        entry.run_id = run.id

    def _send(self, entry: MlflowEntry) -> None:
        if not entry.run_id:
            self._attach(entry)
        with self._lock:
            now = copy.copy(entry)
        if COMPLETE not in entry.held:
            self._send_results(entry, now.rows, now.final, now.artifacts, now.status)
        tags = self._tags(now) | ({COMPLETE: "true"} if now.status == "FINISHED" else {})
        if changed := list(tags.items() - entry.held.items()):
            self._store.log(entry.run_id, (), (), changed)
        if now.reports is not None:
            for run in self._store.search(
                f"tags.`{PARENT}` = '{entry.run_id}' and tags.`{REPORTED}` = 'true'", 50_000
            ):
                if run.tags.get(KEY) not in now.reports:
                    self._store.log(run.id, (), (), [(REPORTED, "false")])
        entry.held, entry.sent, self._beat = entry.held | tags, now.version, time.monotonic()

    def _send_results(
        self,
        entry: MlflowEntry,
        rows: dict[int, dict[str, Any]],
        final: dict[str, Any],
        artifacts: list[Place],
        status: str,
    ) -> None:
        new = [row for step, row in sorted(rows.items()) if step not in entry.steps]
        # `round` goes last and marks a row as sent. A value sent twice with one timestamp is stored once.
        metrics = [metric for row in new for metric in _metrics(row, row)]
        if final and rows:
            last = rows[max(rows)]
            metrics += _metrics(
                {name: value for name, value in final.items() if name not in last}, last
            )
        for batch in _batches(metrics, 1000):
            self._store.log(entry.run_id, batch)
            self._beat = time.monotonic()
        entry.steps.update(row["round"] for row in new)
        if status != "RUNNING":
            self._store.log_files(
                entry.run_id, {path.name: path.read_bytes() for path in artifacts if path.exists()}
            )
            self._beat = time.monotonic()
            self._store.end(entry.run_id, status)


def _metrics(values: dict[str, Any], row: dict[str, Any]) -> list[tuple[str, float, int, int]]:
    numbers = {
        name: v for name, v in values.items() if isinstance(v, int | float) and math.isfinite(v)
    }
    numbers.pop("timestamp", None)
    ordered, stamp = sorted(numbers, key=lambda name: name == "round"), int(row["timestamp"] * 1000)
    return [(safe_key(str(name)), float(numbers[name]), stamp, row["round"]) for name in ordered]
