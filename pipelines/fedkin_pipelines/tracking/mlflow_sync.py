"""Keeps MLflow in step with what the driver knows, from a thread of its own.

The driver only changes entries in memory. An outage therefore leaves MLflow behind, and does no
other harm.
"""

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
from fedkin_pipelines.tracking.store import MetricPoint, MlflowRun, sqlite_uri

SYNC_SECONDS = 3.0
"""How often the thread looks for something to send."""
PATIENCE_SECONDS = 20.0
"""How long `flush` waits for a sign of life."""
WORKING_SHARE = 0.0025
"""A thread that gets this much of a core is computing, however slowly, and is not waiting."""

# MLflow's limits on one request.
MAX_METRICS = 1000
MAX_PARAMS = 100
MAX_RESULTS = 50_000

# The names of tags.
KEY = "fedkin.key"
COMPLETE = "fedkin.complete"
REPORTED = "fedkin.reported"
PARENT = "mlflow.parentRunId"


def tracking_uri(setting: str | None) -> str:
    """Return where to log, given the value of `tracking.uri`."""
    return setting or os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(Path.cwd() / "mlflow.db")


def safe_key(name: str) -> str:
    """Return a name that MLflow accepts for a metric, a parameter or a tag.

    One that has to change gets a hash, so that two names never become one.
    """
    if name == ".":
        return "_"
    clean = re.sub(r"[^A-Za-z0-9_. -]", "_", name)[:230]
    is_odd_as_path = not name.strip(" ") or name.startswith("..")  # MLflow reads names as paths.
    if clean == name and not is_odd_as_path:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    return f"{clean.lstrip('.')}_{digest[:8]}"


def safe_text(value: object, limit: int = 5000) -> str:
    """Return a value as text that MLflow can store, of at most `limit` characters."""
    text = str(value).encode(errors="replace").decode().replace("\0", "")
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _safe_pairs(values: dict[str, Any]) -> dict[str, str]:
    return {safe_key(name): safe_text(value) for name, value in values.items()}


def _batches(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _metric_points(values: dict[str, Any], row: dict[str, Any]) -> list[MetricPoint]:
    """Return the finite numbers among `values`, at the round and the time of `row`.

    `round` comes last, since it marks a row as sent. A value that is sent twice with one timestamp
    is stored once.
    """
    names = [
        name
        for name, value in values.items()
        if name != "timestamp" and isinstance(value, int | float) and math.isfinite(value)
    ]
    names.sort(key=lambda name: name == "round")
    timestamp = int(row["timestamp"] * 1000)
    return [(safe_key(str(name)), float(values[name]), timestamp, row["round"]) for name in names]


@dataclass(frozen=True)
class Origin:
    """What a run was made from. It is logged once.

    Attributes:
        tags: The tags that name the git commit.
        code: The text of the user's source files, by relative path.
        dataset: The arguments of MLflow's `Dataset`.
    """

    tags: dict[str, str] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    dataset: dict[str, str] | None = None


@dataclass
class MlflowEntry:
    """What one MLflow run should hold, and how much of that it has.

    Sending an entry again sends only what is missing.

    Attributes:
        key: What the run is found by, also in later commands.
        name: The run's name.
        parent: The entry of the run that it is nested in.
        params: Its parameters, which never change.
        tags: Its tags. They follow the latest command, also in a run that is complete.
        origin: What it was made from.
        rows: Each round's figures, by round.
        final: The figures of the whole run.
        artifacts: The files to upload when it ends.
        status: RUNNING, FINISHED, FAILED or KILLED.
        reported_children: For a parent, the keys of the children that are in its table.
        version: How often the fields above have been changed.
        sent_version: The version that MLflow has.
        run_id: MLflow's id, once the run is found or created.
        sent_rounds: The rounds that MLflow has.
        sent_tags: The tags that MLflow has.
    """

    key: str
    name: str
    parent: "MlflowEntry | None" = None
    params: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    rows: dict[int, dict[str, Any]] = field(default_factory=dict)
    final: dict[str, Any] = field(default_factory=dict)
    artifacts: list[Place] = field(default_factory=list)
    status: str = "RUNNING"
    reported_children: set[str] | None = None

    version: int = 0
    sent_version: int = -1
    run_id: str | None = None
    sent_rounds: set[int] = field(default_factory=set)
    sent_tags: dict[str, str] = field(default_factory=dict)

    @property
    def behind(self) -> bool:
        """Whether MLflow lacks some of it."""
        return self.sent_version < self.version


class MlflowSync:
    """Sends entries to MLflow in the background, and retries for as long as it lives.

    Args:
        uri: The tracking URI.
        experiment: The name of the MLflow experiment.
        say: Shows a line to the user. It is called once, at the first failure.
    """

    def __init__(self, uri: str, experiment: str, say: Callable[[str], None]) -> None:
        self.down = False
        """Whether `flush` has given up."""
        self._uri = uri
        self._experiment = safe_text(experiment, 250).strip() or "fedkin"
        self._say = say
        self._store = store.take()
        self._entries: dict[str, MlflowEntry] = {}
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._is_connected = False
        self._is_closed = False
        self._failures = 0
        self._last_progress = time.monotonic()
        self._thread_clock: int | None = None
        threading.Thread(target=self._send_until_closed, name="fedkin-mlflow", daemon=True).start()

    def update(self, entry: MlflowEntry, **changes: Any) -> None:
        """Set some fields of an entry, and have it sent soon."""
        with self._lock:
            for name, value in changes.items():
                setattr(entry, name, value)
            entry.version += 1
            self._entries[entry.key] = entry

    def flush(self) -> None:
        """Wait until all is sent, or until MLflow has failed twice more or stopped answering."""
        earlier_failures = self._failures
        cpu_seconds = self._cpu_seconds()
        self._note_progress()
        while self._pending():
            if self._cpu_seconds() - cpu_seconds > WORKING_SHARE * PATIENCE_SECONDS:
                cpu_seconds = self._cpu_seconds()
                self._note_progress()
            is_silent = time.monotonic() - self._last_progress > PATIENCE_SECONDS
            if is_silent or self._failures >= earlier_failures + 2:
                self._note_failure(TimeoutError("it does not answer"))
                self.down = True
                return
            self._wake.set()
            time.sleep(0.05)

    def close(self) -> None:
        """Stop sending, whether or not all is sent."""
        self._is_closed = True
        self._wake.set()
        if isinstance(self._store, store.MlflowProcess):
            self._store.close()

    def _pending(self) -> list[MlflowEntry]:
        entries = list(self._entries.values())  # Another thread may add one meanwhile.
        return [entry for entry in entries if entry.behind]

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def _note_failure(self, error: Exception) -> None:
        if not self._failures and not self._is_closed:
            reason = without_password(str(error))[:200]
            self._say(
                f"MLflow at {without_password(self._uri)} is not taking updates ({reason})."
                " The runs go on and nothing is lost;"
                " run the command again later to send what is missing."
            )
        self._failures += 1

    def _cpu_seconds(self) -> float:
        """Return MLflow's CPU time, where its low priority can starve it on a busy machine."""
        if isinstance(self._store, store.MlflowProcess):
            times = psutil.Process(self._store.process.pid).cpu_times()
            return times.user + times.system
        if self._thread_clock is not None:
            with contextlib.suppress(OSError):  # The thread has ended.
                return time.clock_gettime(self._thread_clock)
        return 0.0

    # All that follows runs in the thread.

    def _send_until_closed(self) -> None:
        if sys.platform == "linux" and isinstance(self._store, store.MlflowStore):
            # MLflow computes in this thread, and training goes first.
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), max(10, os.nice(0)))
            self._thread_clock = time.pthread_getcpuclockid(threading.get_ident())
        while not self._is_closed:
            self._wake.clear()
            self._send_pending()
            self._wake.wait(SYNC_SECONDS)

    def _send_pending(self) -> None:
        try:
            if not self._is_connected:
                self._connect()
        except Exception as error:
            self._note_failure(error)
            return
        for entry in self._pending():
            try:
                self._send(entry)
            except Exception as error:
                self._note_failure(error)
                only_this_run_is_at_fault = getattr(error, "error_code", "").startswith("INVALID")
                if not only_this_run_is_at_fault:
                    return

    def _connect(self) -> None:
        self._store.connect(self._uri, self._experiment)
        self._is_connected = True
        self._note_progress()

    def _send(self, entry: MlflowEntry) -> None:
        """Send what MLflow lacks of an entry."""
        if entry.parent and not entry.parent.run_id:
            self._send(entry.parent)
        run_id = entry.run_id or self._attach(entry)
        with self._lock:
            snapshot = copy.copy(entry)  # The driver may change the entry meanwhile.

        if COMPLETE not in entry.sent_tags:
            self._send_metrics(run_id, snapshot, entry.sent_rounds)
            if snapshot.status != "RUNNING":
                self._end_run(run_id, snapshot)
        tags = _tags_of(snapshot)
        if snapshot.status == "FINISHED":
            tags[COMPLETE] = "true"
        changed_tags = list(tags.items() - entry.sent_tags.items())
        if changed_tags:
            self._store.log(run_id, tags=changed_tags)
        if snapshot.reported_children is not None:
            self._unreport_other_children(run_id, snapshot.reported_children)

        entry.sent_tags = entry.sent_tags | tags
        entry.sent_version = snapshot.version
        self._note_progress()

    def _attach(self, entry: MlflowEntry) -> str:
        """Find or create an entry's run, learn what it has, and return its id."""
        existing = self._store.search(f"tags.`{KEY}` = '{entry.key}'", 1)
        run = existing[0] if existing else self._store.create(_tags_of(entry) | entry.origin.tags)
        entry.sent_tags = dict(run.tags)
        if not entry.parent:  # Every command brings the parent up to date.
            entry.sent_tags.pop(COMPLETE, None)
        if COMPLETE not in entry.sent_tags:
            self._send_origin_and_params(run, entry)
            if existing:
                entry.sent_rounds = self._store.reopen(run.id)
        entry.run_id = run.id
        return run.id

    def _send_origin_and_params(self, run: MlflowRun, entry: MlflowEntry) -> None:
        if entry.origin.dataset:
            self._store.log_dataset(run.id, entry.origin.dataset)
        if entry.origin.code:
            code = {f"code/{name}": text.encode() for name, text in entry.origin.code.items()}
            self._store.log_files(run.id, code)
        params = _safe_pairs(entry.params)
        missing = [(name, value) for name, value in params.items() if name not in run.params]
        for batch in _batches(missing, MAX_PARAMS):
            self._store.log(run.id, params=batch)

    def _send_metrics(self, run_id: str, entry: MlflowEntry, sent_rounds: set[int]) -> None:
        """Send the final figures and the rounds that are not in `sent_rounds`, and add them."""
        new_rows = [row for step, row in sorted(entry.rows.items()) if step not in sent_rounds]
        points = [point for row in new_rows for point in _metric_points(row, row)]
        if entry.final and entry.rows:
            last_row = entry.rows[max(entry.rows)]
            final = {name: value for name, value in entry.final.items() if name not in last_row}
            points += _metric_points(final, last_row)
        for batch in _batches(points, MAX_METRICS):
            self._store.log(run_id, metrics=batch)
            self._note_progress()
        sent_rounds.update(row["round"] for row in new_rows)

    def _end_run(self, run_id: str, entry: MlflowEntry) -> None:
        contents = {path.name: path.read_bytes() for path in entry.artifacts if path.exists()}
        self._store.log_files(run_id, contents)
        self._note_progress()
        self._store.end(run_id, entry.status)

    def _unreport_other_children(self, parent_id: str, reported_keys: set[str]) -> None:
        """Untag the runs that an earlier command had in the table, and this one has not."""
        condition = f"tags.`{PARENT}` = '{parent_id}' and tags.`{REPORTED}` = 'true'"
        for run in self._store.search(condition, MAX_RESULTS):
            if run.tags.get(KEY) not in reported_keys:
                self._store.log(run.id, tags=[(REPORTED, "false")])


def _tags_of(entry: MlflowEntry) -> dict[str, str]:
    """Return the tags of an entry's run. Its parent, if it has one, must have an id already."""
    tags = _safe_pairs(entry.tags)
    tags[KEY] = entry.key
    tags["mlflow.runName"] = safe_text(entry.name, 250)
    if entry.parent:
        tags[PARENT] = str(entry.parent.run_id)
    return tags
