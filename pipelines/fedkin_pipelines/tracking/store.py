"""MLflow's client behind plain values, so that it can live in a process of its own and leave the driver its core."""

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

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # `MlflowSync` retries by itself
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
Pairs = Iterable[tuple[str, str]]
_started: list["MlflowProcess"] = []


def import_mlflow() -> Any:
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    return mlflow


def sqlite_uri(path: Path) -> str:
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")


class FoundRun(NamedTuple):
    id: str
    tags: dict[str, str]
    params: dict[str, str]


class MlflowStore:
    def __init__(self) -> None:
        self._mlflow, self._experiment = import_mlflow(), ""
        self._client: Any = None

    def connect(self, uri: str, name: str) -> None:
        if uri.startswith("sqlite:///"):
            self._create(uri)
        self._client = client = self._mlflow.MlflowClient(uri)
        while (found := client.get_experiment_by_name(name)) and found.lifecycle_stage != "active":
            name += "+"  # a deleted experiment keeps its name
        self._experiment = found.experiment_id if found else client.create_experiment(name)

    def _empty(self) -> bytes:
        """A new SQLite store. It takes seconds of migrations, so the user's cache keeps one."""
        cache = caches.data()
        kept = cache.folder / "mlflow" / f"{self._mlflow.__version__}.db"
        if content := cache.read(kept):
            return content
        with tempfile.TemporaryDirectory() as scratch:
            self._mlflow.MlflowClient(
                sqlite_uri(path := Path(scratch, "new.db"))
            ).search_experiments()
            with contextlib.closing(sqlite3.connect(path)) as database, database:
                database.execute(
                    "DELETE FROM experiments"
                )  # the default one names this folder, and is made anew
            content = path.read_bytes()
        cache.write(kept, content)
        return content

    def _create(self, uri: str) -> None:
        """MLflow's own creation is safe neither between processes nor against a kill, so it happens aside."""
        from sqlalchemy.engine import make_url

        if not (path := Path(str(make_url(uri).database))).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (part := path.with_name(f".{path.name}.{uuid.uuid4().hex}")).write_bytes(self._empty())
            try:
                os.link(part, path)
            except OSError:
                if not path.exists():  # a file system without links
                    part.replace(path)
            part.unlink(missing_ok=True)

    def search(self, condition: str, most: int) -> list[FoundRun]:
        found = self._client.search_runs([self._experiment], condition, max_results=most)
        return [FoundRun(run.info.run_id, run.data.tags, run.data.params) for run in found]

    def create(self, tags: dict[str, str]) -> FoundRun:
        run = self._client.create_run(self._experiment, tags=tags)
        return FoundRun(run.info.run_id, run.data.tags, {})

    def reopen(self, run: str) -> set[int]:
        """Returns the rounds that it has."""
        self._client.update_run(run, "RUNNING")
        return {metric.step for metric in self._client.get_metric_history(run, "round")}

    def log(
        self,
        run: str,
        metrics: Sequence[tuple[str, float, int, int]],
        params: Pairs = (),
        tags: Pairs = (),
    ) -> None:
        kinds = (
            self._mlflow.entities.Metric,
            self._mlflow.entities.Param,
            self._mlflow.entities.RunTag,
        )
        self._client.log_batch(
            run, *([kind(*x) for x in own] for kind, own in zip(kinds, (metrics, params, tags)))
        )

    def log_dataset(self, run: str, dataset: dict[str, str]) -> None:
        self._client.log_inputs(
            run, [self._mlflow.entities.DatasetInput(self._mlflow.entities.Dataset(**dataset))]
        )

    def log_files(self, run: str, contents: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in contents.items():
                (path := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            self._client.log_artifacts(run, scratch)

    def end(self, run: str, status: str) -> None:
        self._client.set_terminated(run, status)


class MlflowProcess:
    """Stands in for a `MlflowStore` in a child process, which ends with this one."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            code = f"from {__name__} import serve; serve({theirs.fileno()})"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={"OMP_NUM_THREADS": "1", **os.environ},
                start_new_session=True,  # after Ctrl-C it has still to note that the runs were killed
            )
        self._connection = Connection(ours.detach())

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, *message: Any) -> Any:
        self._connection.send(message)
        if isinstance(answer := self._connection.recv(), Exception):
            raise answer
        return answer

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def serve(descriptor: int) -> None:
    os.nice(5)  # training goes first
    gc.set_threshold(200_000)
    connection, store = Connection(descriptor), MlflowStore()
    with contextlib.suppress(ImportError):
        import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
    with contextlib.suppress(EOFError, OSError):
        while True:
            name, *arguments = connection.recv()
            try:
                answer = getattr(store, name)(*arguments)
            except Exception as error:  # as a plain one, which the driver can read without MLflow
                answer = RuntimeError(str(error))
                vars(answer)["error_code"] = getattr(error, "error_code", "")
            connection.send(answer)
    os._exit(0)


def start_early() -> None:
    """Start one ahead of need. Without that, MLflow is imported by the driver."""
    if sys.platform == "linux" and not _started:
        _started.append(MlflowProcess())


def take() -> Any:
    return _started.pop() if _started else MlflowStore()


def close_unused() -> None:
    while _started:
        _started.pop().close()
