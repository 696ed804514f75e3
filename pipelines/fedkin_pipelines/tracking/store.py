"""MLflow's client behind plain values, so that it can live in a process of its own.

The driver then keeps its core, and never has to import MLflow.
"""

import contextlib
import gc
import logging
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from fedkin.storage import caches

QUIET_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # `MlflowSync` retries by itself.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}

Pairs = Iterable[tuple[str, str]]
MetricPoint = tuple[str, float, int, int]
"""A metric's name, its value, its timestamp in milliseconds, and its step."""

_started_early: list["MlflowProcess"] = []


def import_mlflow() -> Any:
    """Import and return MLflow, with its telemetry, retries and chatter off."""
    for name, value in QUIET_SETTINGS.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    return mlflow


def sqlite_uri(path: Path) -> str:
    """Return the tracking URI of a SQLite file."""
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")


def experiment_name_at(uri: str, name: str) -> str:
    """Return the name that an experiment has at a tracking URI.

    Databricks takes only absolute paths, so there a plain name goes into the user's own folder.
    """
    scheme, _, profile = uri.partition("://")
    if scheme != "databricks" or name.startswith("/"):
        return name
    from databricks.sdk import WorkspaceClient  # MLflow depends on it.

    user = WorkspaceClient(profile=profile or None).current_user.me()
    return f"/Users/{user.user_name}/{name}"


class MlflowRun(NamedTuple):
    """A run as MLflow holds it."""

    id: str
    tags: dict[str, str]
    params: dict[str, str]


class MlflowStore:
    """The calls of MLflow that fedkin makes. They take and return only values that pickle."""

    def __init__(self) -> None:
        self._mlflow = import_mlflow()
        self._client: Any = None
        self._experiment_id = ""

    def connect(self, uri: str, experiment_name: str) -> None:
        """Open the store at `uri`, and find or create the experiment that later calls use."""
        if uri.startswith("sqlite:///"):
            self._create_database(uri)
        self._client = self._mlflow.MlflowClient(uri)
        experiment_name = experiment_name_at(uri, experiment_name)
        experiment = self._client.get_experiment_by_name(experiment_name)
        while experiment and experiment.lifecycle_stage != "active":
            experiment_name += "+"  # A deleted experiment keeps its name.
            experiment = self._client.get_experiment_by_name(experiment_name)
        if experiment:
            self._experiment_id = experiment.experiment_id
        else:
            self._experiment_id = self._client.create_experiment(experiment_name)

    def search(self, condition: str, limit: int) -> list[MlflowRun]:
        """Return up to `limit` runs that meet a condition in MLflow's filter syntax."""
        runs = self._client.search_runs([self._experiment_id], condition, max_results=limit)
        return [MlflowRun(run.info.run_id, run.data.tags, run.data.params) for run in runs]

    def create(self, tags: dict[str, str]) -> MlflowRun:
        """Create a run with these tags."""
        run = self._client.create_run(self._experiment_id, tags=tags)
        return MlflowRun(run.info.run_id, run.data.tags, {})

    def reopen(self, run_id: str) -> set[int]:
        """Mark a run as running again, and return the rounds that it has."""
        self._client.update_run(run_id, "RUNNING")
        return {metric.step for metric in self._client.get_metric_history(run_id, "round")}

    def log(
        self, run_id: str, metrics: Sequence[MetricPoint] = (), params: Pairs = (), tags: Pairs = ()
    ) -> None:
        """Add metrics, parameters and tags to a run, in one request."""
        entities = self._mlflow.entities
        self._client.log_batch(
            run_id,
            [entities.Metric(*metric) for metric in metrics],
            [entities.Param(*param) for param in params],
            [entities.RunTag(*tag) for tag in tags],
        )

    def log_dataset(self, run_id: str, dataset: dict[str, str]) -> None:
        """Record a run's data set, given as the arguments of MLflow's `Dataset`."""
        entities = self._mlflow.entities
        self._client.log_inputs(run_id, [entities.DatasetInput(entities.Dataset(**dataset))])

    def log_files(self, run_id: str, contents: dict[str, bytes]) -> None:
        """Add artifacts to a run, given by their relative paths."""
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in contents.items():
                path = Path(scratch, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            self._client.log_artifacts(run_id, scratch)

    def end(self, run_id: str, status: str) -> None:
        """End a run as FINISHED, FAILED or KILLED."""
        self._client.set_terminated(run_id, status)

    def _create_database(self, uri: str) -> None:
        """Create a SQLite store aside and move it into place, unless there is one.

        MLflow's own creation is safe neither between processes nor against a kill.
        """
        from sqlalchemy.engine import make_url

        path = Path(str(make_url(uri).database))
        if path.exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        draft.write_bytes(self._empty_database())
        try:
            os.link(draft, path)  # Unlike a rename, this fails if another process came first.
        except OSError:
            if not path.exists():  # The file system has no links.
                draft.replace(path)
        draft.unlink(missing_ok=True)

    def _empty_database(self) -> bytes:
        """Return a new SQLite store. Its migrations take seconds, so the user's cache keeps one."""
        cache = caches.data()
        cached_path = cache.folder / "mlflow" / f"{self._mlflow.__version__}.db"
        content = cache.read(cached_path)
        if content:
            return content
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "new.db")
            self._mlflow.MlflowClient(sqlite_uri(path)).search_experiments()
            with contextlib.closing(sqlite3.connect(path)) as database, database:
                # The default experiment names this folder. MLflow will make it anew.
                database.execute("DELETE FROM experiments")
            content = path.read_bytes()
        cache.write(cached_path, content)
        return content


class MlflowProcess:
    """Has the methods of an `MlflowStore` that lives in a child process.

    The child ends when this is closed, or when this process ends.
    """

    def __init__(self) -> None:
        parents_end, childs_end = socket.socketpair()
        with childs_end:
            code = f"from {__name__} import serve; serve({childs_end.fileno()})"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[childs_end.fileno()],
                env={"OMP_NUM_THREADS": "1", **os.environ},
                start_new_session=True,  # After Ctrl-C it has still to mark the runs as killed.
            )
        self._connection = Connection(parents_end.detach())

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def close(self) -> None:
        """End the child."""
        self.process.kill()
        self.process.wait()

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        self._connection.send((method, arguments, keywords))
        answer = self._connection.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer


def serve(descriptor: int) -> None:
    """Be the child of an `MlflowProcess`, and answer the calls that come through this socket."""
    os.nice(5)  # Training goes first.
    gc.set_threshold(200_000)
    connection = Connection(descriptor)
    store = MlflowStore()
    with contextlib.suppress(ImportError):  # The first call would have to wait for this import.
        import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
    with contextlib.suppress(EOFError, OSError):
        while True:
            method, arguments, keywords = connection.recv()
            try:
                answer = getattr(store, method)(*arguments, **keywords)
            except Exception as error:
                answer = _as_plain_error(error)
            connection.send(answer)
    os._exit(0)


def _as_plain_error(error: Exception) -> RuntimeError:
    """Return a copy of an error that the driver can unpickle without importing MLflow."""
    plain = RuntimeError(str(error))
    vars(plain)["error_code"] = getattr(error, "error_code", "")
    return plain


def start_early() -> None:
    """Start an `MlflowProcess` before it is needed. Without one, the driver imports MLflow."""
    if sys.platform == "linux" and not _started_early:
        _started_early.append(MlflowProcess())


def take() -> MlflowProcess | MlflowStore:
    """Return the process that was started early, or else a store in this process."""
    return _started_early.pop() if _started_early else MlflowStore()


def close_unused() -> None:
    """End a process that was started early and never taken."""
    while _started_early:
        _started_early.pop().close()
