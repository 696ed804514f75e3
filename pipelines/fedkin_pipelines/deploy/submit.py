"""Sends an experiment through Ray's Jobs API. Its results come back the same way, or through a store."""

import base64
import hashlib
import io
import json
import os
import shlex
import shutil
import sys
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml

from fedkin.core.errors import InputError, RunError
from fedkin.core.names import slug
from fedkin.data import folders
from fedkin.storage import files, formats
from fedkin.storage.stores import Place, StorePath
from fedkin.user_code import user_files
from fedkin_actors import startup
from fedkin_actors.ray_environment import environment
from fedkin_pipelines.config import loading, schema
from fedkin_pipelines.deploy.archive import MARK
from fedkin_pipelines.planning import fingerprint
from fedkin_pipelines.planning.experiment import Experiment
from fedkin_pipelines.results import ownership
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.results.ownership import SUMMARY
from fedkin_pipelines.results.tables import read_result
from fedkin_pipelines.running import command

POLL_SECONDS, SILENT_SECONDS, MAX_UPLOAD_BYTES = 0.5, 10, 100 << 20
ENTRY_BYTES = 200  # of a file in the archive, beside its name and content


def bundle(raw: loading.Raw, experiment: Experiment, folder: Path) -> dict[str, str]:
    """Copy what the config names into `folder`, beside a config that names the copies. Returns where each came from."""
    if not experiment.backend.is_simulation:
        raise InputError("A study on real sites is no Ray job. Use `fedkin run`.")
    origins, sizes = dict[str, str](), dict[Path, int]()

    def copy(path: Path) -> str:
        home = Path(f"inputs-{fingerprint.hash_of(str(path.parent))[:8]}")
        origins[home.name] = str(path.parent)
        near = user_files.files_of(path) if path.suffix == ".py" else []
        inside = folders.visible_files(path, ("",)) if path.is_dir() else [path]
        sizes.update(
            {
                file: file.stat().st_size + ENTRY_BYTES + 2 * len(str(file))
                for file in (*inside, *near)
            }
        )
        if (total := sum(sizes.values()) + loading.MAX_CONFIG_BYTES // 16) > MAX_UPLOAD_BYTES:
            raise InputError(
                f"With {path} the job has {total / 2**20:,.1f} MiB, and Ray takes {MAX_UPLOAD_BYTES >> 20} MiB."
                " Put the data in a store and give its URI as data.source, or copy it to the head and run there."
            )
        for file in (*inside, *near):
            target = folder / home / file.relative_to(path.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        return (home / path.name).as_posix()

    sent = loading.put(loading.map_paths("", raw, copy), "cluster.address", "auto")
    if not str(experiment.config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")).startswith(
        "http"
    ):
        sent = loading.put(
            sent, "tracking.enabled", False
        )  # the results are logged here once they are back
    elif not experiment.config.tracking.uri:
        sent = loading.put(sent, "tracking.uri", os.environ["MLFLOW_TRACKING_URI"])
    (folder / "config.yaml").write_text(
        yaml.safe_dump(schema.plain({"name": experiment.config.name} | sent), sort_keys=False)
    )
    return origins


class Jobs:
    def __init__(self, address: str) -> None:
        if not address.startswith(("http://", "https://")):
            raise InputError(
                f"--address must be the URL of Ray's dashboard, such as http://127.0.0.1:8265, not {address}."
            )
        startup.require_listener(address, 443 if address.startswith("https") else 80)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        from ray.job_submission import JobSubmissionClient

        try:
            with environment(
                RAY_ADDRESS=address, RAY_API_SERVER_ADDRESS=address
            ):  # else they win over it
                self.client = JobSubmissionClient(address)
            self.client.list_jobs()
        except Exception as error:
            raise InputError(f"Ray at {address} refuses the connection: {error}") from error

    def run(
        self, arguments: list[str], show: Callable[[str], None] | None = None, **options: Any
    ) -> tuple[int, str]:
        """Run `fedkin_pipelines.remote` on the head, and return its exit status and its log."""
        entrypoint, shown = shlex.join(["python", "-m", "fedkin_pipelines.remote", *arguments]), 0
        job = self.client.submit_job(
            entrypoint=entrypoint, submission_id=f"fedkin-{uuid.uuid4().hex[:12]}", **options
        )
        answered = time.monotonic()
        try:
            while True:
                try:
                    info = self.client.get_job_info(job)
                    log = self.client.get_job_logs(job) if show or info.status.is_terminal() else ""
                except OSError as error:
                    if time.monotonic() - answered > SILENT_SECONDS:
                        raise OSError(f"{error}. If its head lives, it goes on as {job}") from error
                    time.sleep(POLL_SECONDS)
                    continue
                answered = time.monotonic()
                if show:
                    show(log[shown:])
                    shown = max(shown, len(log))
                if info.status.is_terminal():
                    if info.driver_exit_code is None and show:
                        show(f"{info.message}\n")
                    return 1 if info.driver_exit_code is None else info.driver_exit_code, log
                time.sleep(POLL_SECONDS)
        except (KeyboardInterrupt, SystemExit):
            self.client.stop_job(job)
            raise

    def fetch(self, name: str) -> bytes:
        """The API has no download, so the archive comes in pieces through the logs of short jobs."""
        archive, total = b"", 1
        while len(archive) < total:
            status, log = self.run(["send", name, str(len(archive))])
            lines = [line.removeprefix(MARK) for line in log.splitlines() if line.startswith(MARK)]
            if status or not lines:
                raise RunError(
                    f"The results are on the head, but could not be fetched: {log[-500:]}"
                )
            about = json.loads(lines[0])
            archive, total = archive + base64.b64decode("".join(lines[1:])), about["size"]
        if hashlib.sha256(archive).hexdigest() != about["sha256"]:
            raise RunError(
                "The results were damaged on the way. Submit again; finished runs are not repeated."
            )
        return archive


def _at_home(value: Any, origins: dict[str, str]) -> Any:
    """A config with the paths of this machine in place of the job's."""

    def original(path: Path) -> Path:
        at = next((i for i, part in enumerate(path.parts) if part in origins), None)
        return path if at is None else Path(origins[path.parts[at]], *path.parts[at + 1 :])

    return loading.map_paths("", value, original)


def _through_logs(jobs: Jobs, name: str, out: Path) -> Any:
    """Puts the job's files into `out`, and returns its summary."""
    archive = zipfile.ZipFile(io.BytesIO(jobs.fetch(name)))
    if SUMMARY not in archive.namelist():
        return None
    ownership.check(out)  # again, for a job can take days
    for member in archive.namelist():
        if not (out / member).resolve().is_relative_to(out.resolve()):
            raise RunError(f"The job sent a file outside its results: {member}")
        if member != SUMMARY:
            files.write(out / member, archive.read(member))
    return json.loads(archive.read(SUMMARY))


def _adopted(
    experiment: Experiment, out: Place, summary: Any, origins: dict[str, str]
) -> ResultsFolder:
    if {run["data_digest"] for run in summary["runs"]} - {
        spec.data_key for spec in experiment.specs
    }:
        print(
            "Note: the job has read other data than data.source gives on this machine.",
            file=sys.stderr,
        )
    own = {
        "cluster.address": experiment.config.cluster.address,
        "tracking": experiment.specs[0].resolved()["tracking"],
    }

    def localised(found: Any) -> Any:
        for key, value in own.items():
            found = loading.put(found, key, value)
        return _at_home(found, origins)

    for name in {
        run["id"] for run in (*summary["runs"], *summary["baselines"], *summary["tuning"])
    }:
        if (path := out / "runs" / name / "config.yaml").exists():
            config = localised(yaml.safe_load(path.read_bytes()))
            files.write(path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    for run in (*summary["runs"], *summary["baselines"]):
        run["config"] = localised(run["config"])
    return command.adopt(experiment, out, summary)


def submit(
    raw: loading.Raw,
    experiment: Experiment,
    address: str,
    out: Place,
    fresh: bool,
    show: Callable[[str], None],
) -> tuple[int, ResultsFolder | None]:
    """The job's exit status, and its results if it has any. A store is written by the job itself, which claims it."""
    with ExitStack() as stack:
        if isinstance(out, Path):
            stack.enter_context(command.locked(out))
            key = fingerprint.hash_of(str(out.absolute()), "")
            name = f"{slug(experiment.config.name)}-{key[:10]}"
        else:
            ownership.check(out)
            if fresh and (out / "runs").exists():
                raise InputError(
                    f"{out} has runs, from which a job always resumes. For --fresh, choose another --out."
                )
            name, before = str(out), (out / SUMMARY).info().mtime_ns
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        origins, jobs = bundle(raw, experiment, Path(scratch)), Jobs(address)
        try:
            with environment(RAY_RUNTIME_ENV_IGNORE_GITIGNORE="1"):
                status, _ = jobs.run(
                    ["run", name, *["fresh"] * fresh], show, runtime_env={"working_dir": scratch}
                )
            summary = (
                _through_logs(jobs, name, out)
                if status in (0, 1) and isinstance(out, Path)
                else None
            )
        except (OSError, RuntimeError) as error:
            raise RunError(
                f"The job on {address} was lost from sight: {error}. Submit again to resume it."
            ) from error
        if isinstance(out, StorePath) and status in (0, 1):
            if (out / SUMMARY).info().mtime_ns != before:
                stack.enter_context(command.locked(out))
                summary = read_result(out / SUMMARY, formats.RESULTS, "runs")
            elif status == 0:
                raise RunError(
                    f"The job has finished, but {out} has nothing new. Does the head reach another store?"
                )
        return (
            (status, _adopted(experiment, out, summary, origins))
            if summary
            else (status or 1, None)
        )
