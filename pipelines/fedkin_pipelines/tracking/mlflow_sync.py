"""Keeps MLflow in step with what the driver knows, from a thread of its own. An outage only leaves it behind."""

import contextlib
import copy
import hashlib
import logging
import math
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedkin.storage import files
from fedkin.storage.stores import Place
from fedkin_pipelines.config.sections import without_password

SYNC_SECONDS, PATIENCE_SECONDS = 3.0, 20.0
WORKING_SHARE = 0.0025
"""A thread that gets this much of a core is computing, however slowly, and not waiting for an answer."""
KEY, COMPLETE, REPORTED, PARENT = "fedkin.key", "fedkin.complete", "fedkin.reported", "mlflow.parentRunId"
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # `MlflowSync` retries by itself
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def import_mlflow() -> Any:
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    return mlflow


def tracking_uri(given: str | None) -> str:
    return given or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{_escaped(Path.cwd() / 'mlflow.db')}"


def _escaped(path: Path) -> str:
    return str(path).replace("%", "%25").replace("?", "%3F")


def safe_key(name: str) -> str:
    """A name that MLflow accepts. One that had to change gets a hash, so that two never become one."""
    clean = re.sub(r"[^A-Za-z0-9_. -]", "_", name)[:230]
    if clean == name and name.strip(" ") and not name.startswith(".."):  # MLflow reads such names as paths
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
class Entry:
    """What one MLflow run should hold. Sending it again sends only what is missing."""

    key: str
    name: str
    parent: "Entry | None" = None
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
        self.uri, self.experiment, self.say = uri, safe_text(experiment, 250).strip() or "fedkin", say
        self._mlflow = import_mlflow()
        self._entries: dict[str, Entry] = {}
        self._client: Any = None
        self._experiment_id = ""
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._closed, self._failures, self._beat = False, 0, time.monotonic()
        self._cpu_clock: int | None = None
        self.down = False
        """Whether `flush` has given up."""
        self._thread = threading.Thread(target=self._loop, name="fedkin-mlflow", daemon=True)
        self._thread.start()

    def update(self, entry: Entry, **changes: Any) -> None:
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

    def _worked(self) -> float:
        """The thread's CPU seconds, where its low priority can starve it on a busy machine."""
        if self._cpu_clock is not None:
            with contextlib.suppress(OSError):  # the thread has ended
                return time.clock_gettime(self._cpu_clock)
        return 0.0

    def _loop(self) -> None:
        if sys.platform == "linux":  # where a thread has a priority of its own, training goes first
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), max(10, os.nice(0)))
            self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        while not self._closed:
            self._wake.clear()
            try:
                self._client = self._client or self._connect()
                pending = [entry for entry in list(self._entries.values()) if entry.behind]
            except Exception as error:
                self._failed(error)
                pending = []
            for entry in pending:
                try:
                    self._send(entry)
                except Exception as error:
                    self._failed(error)
                    if not getattr(error, "error_code", "").startswith("INVALID"):  # else only this run is at fault
                        break
            self._wake.wait(SYNC_SECONDS)

    def _failed(self, error: Exception) -> None:
        if not self._failures:
            self.say(
                f"MLflow at {without_password(self.uri)} is not taking updates ({without_password(str(error))[:200]})."
                " The runs go on and nothing is lost; run the command again later to send what is missing."
            )
        self._failures += 1

    def _connect(self) -> Any:
        if self.uri.startswith("sqlite:///"):
            self._create_store()
        client, name = self._mlflow.MlflowClient(self.uri), self.experiment
        while (found := client.get_experiment_by_name(name)) and found.lifecycle_stage != "active":
            name += "+"  # a deleted experiment keeps its name
        self._experiment_id = found.experiment_id if found else client.create_experiment(name)
        return client

    def _create_store(self) -> None:
        """MLflow's own creation is safe neither between processes nor against a kill, so it happens aside."""
        from sqlalchemy.engine import make_url

        path = Path(str(make_url(self.uri).database))
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as scratch:
                self._mlflow.MlflowClient(f"sqlite:///{_escaped(Path(scratch) / 'new.db')}").search_experiments()
                part = path.with_name(f".{path.name}.{Path(scratch).name}")
                shutil.copyfile(Path(scratch) / "new.db", part)
            try:
                os.link(part, path)
            except OSError:
                if not path.exists():  # a file system without links
                    part.replace(path)
            part.unlink(missing_ok=True)
        self._beat = time.monotonic()

    def _tags(self, entry: Entry) -> dict[str, str]:
        if entry.parent and not entry.parent.run_id:
            self._send(entry.parent)
        tags = {safe_key(name): safe_text(value) for name, value in entry.tags.items()}
        tags |= {KEY: entry.key, "mlflow.runName": safe_text(entry.name, 250)}
        return tags | ({PARENT: str(entry.parent.run_id)} if entry.parent else {})

    def _attach(self, entry: Entry) -> None:
        """Find or create the run."""
        client, entities, tags = self._client, self._mlflow.entities, self._tags(entry)
        found = client.search_runs([self._experiment_id], f"tags.`{KEY}` = '{entry.key}'", max_results=1)
        run = found[0] if found else client.create_run(self._experiment_id, tags=tags | entry.origin.tags)
        entry.held = {name: value for name, value in run.data.tags.items() if entry.parent or name != COMPLETE}
        if COMPLETE in entry.held:
            entry.run_id = run.info.run_id
            return
        if entry.origin.dataset:
            client.log_inputs(run.info.run_id, [entities.DatasetInput(entities.Dataset(**entry.origin.dataset))])
        for name, text in entry.origin.code.items():
            client.log_text(run.info.run_id, text, f"code/{name}")
        params = {safe_key(name): safe_text(value) for name, value in entry.params.items()}
        missing = [entities.Param(name, value) for name, value in params.items() if name not in run.data.params]
        for batch in _batches(missing, 100):
            client.log_batch(run.info.run_id, params=batch)
        if found:
            entry.steps = {metric.step for metric in client.get_metric_history(run.info.run_id, "round")}
            client.update_run(run.info.run_id, "RUNNING")
        entry.run_id = run.info.run_id

    def _send(self, entry: Entry) -> None:
        if not entry.run_id:
            self._attach(entry)
        with self._lock:
            now = copy.copy(entry)
        if COMPLETE not in entry.held:
            self._send_results(entry, now.rows, now.final, now.artifacts, now.status)
        tags = self._tags(now) | ({COMPLETE: "true"} if now.status == "FINISHED" else {})
        if changed := [self._mlflow.entities.RunTag(*tag) for tag in tags.items() - entry.held.items()]:
            self._client.log_batch(entry.run_id, tags=changed)
        if now.reports is not None:
            reported = f"tags.`{PARENT}` = '{entry.run_id}' and tags.`{REPORTED}` = 'true'"
            for run in self._client.search_runs([self._experiment_id], reported, max_results=50_000):
                if run.data.tags.get(KEY) not in now.reports:
                    self._client.set_tag(run.info.run_id, REPORTED, "false")
        entry.held, entry.sent, self._beat = entry.held | tags, now.version, time.monotonic()

    def _send_results(
        self, entry: Entry, rows: dict[int, dict[str, Any]], final: dict[str, Any], artifacts: list[Place], status: str
    ) -> None:
        client, new = self._client, [row for step, row in sorted(rows.items()) if step not in entry.steps]
        # `round` goes last and marks a row as sent. A value sent twice with one timestamp is stored once.
        metrics = [metric for row in new for metric in self._metrics(row, row)]
        if final and rows:
            last = rows[max(rows)]
            metrics += self._metrics({name: value for name, value in final.items() if name not in last}, last)
        for batch in _batches(metrics, 1000):
            client.log_batch(entry.run_id, metrics=batch)
            self._beat = time.monotonic()
        entry.steps.update(row["round"] for row in new)
        if status != "RUNNING":
            for path in (path for path in artifacts if path.exists()):
                with tempfile.TemporaryDirectory() as scratch:
                    files.duplicate(path, own := Path(scratch, path.name))
                    client.log_artifact(entry.run_id, str(own))
                self._beat = time.monotonic()
            client.set_terminated(entry.run_id, status)

    def _metrics(self, values: dict[str, Any], row: dict[str, Any]) -> list[Any]:
        numbers = {name: v for name, v in values.items() if isinstance(v, int | float) and math.isfinite(v)}
        numbers.pop("timestamp", None)
        stamp, make = int(row["timestamp"] * 1000), self._mlflow.entities.Metric
        ordered = sorted(numbers, key=lambda name: name == "round")
        return [make(safe_key(str(name)), float(numbers[name]), stamp, row["round"]) for name in ordered]
