"""Sends an experiment through Ray's Jobs API, and brings its results back the same way."""

import base64
import hashlib
import io
import json
import os
import shlex
import shutil
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from fedkin.core import usercode
from fedkin.core.errors import InputError, RunError
from fedkin.storage import files
from fedkin_actors import startup
from fedkin_pipelines.config import loading, schema
from fedkin_pipelines.deploy.archive import MARK
from fedkin_pipelines.planning import components, fingerprint
from fedkin_pipelines.planning.experiment import Experiment
from fedkin_pipelines.results import ownership

POLL_SECONDS, MAX_UPLOAD_BYTES = 0.5, 500 << 20


def bundle(raw: loading.Raw, experiment: Experiment, folder: Path) -> dict[str, str]:
    """Copy what the config names into `folder`, beside a config that names the copies. Returns where each came from."""
    origins: dict[str, str] = {}

    def copy(path: Path) -> str:
        home = Path(f"inputs-{fingerprint.hash_of(str(path.parent))[:8]}")
        origins[home.name] = str(path.parent)
        near = usercode.files_of(path) if path.suffix == ".py" else []
        inside = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        if sum(file.stat().st_size for file in inside) > MAX_UPLOAD_BYTES:
            raise InputError(
                f"{path} is over the {MAX_UPLOAD_BYTES >> 20} MB that a job carries. Copy it to the head and run there."
            )
        for file in (*inside, *near):
            target = folder / home / file.relative_to(path.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        return (home / path.name).as_posix()

    sent = loading.put(loading.map_paths("", raw, copy), "cluster.address", "auto")
    if not str(experiment.config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")).startswith("http"):
        sent = loading.put(sent, "tracking.enabled", False)  # the results are logged here once they are back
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
            with startup.environment(RAY_ADDRESS=address, RAY_API_SERVER_ADDRESS=address):  # else they win over it
                self.client = JobSubmissionClient(address)
            self.client.list_jobs()
        except Exception as error:
            raise InputError(f"Ray at {address} refuses the connection: {error}") from error

    def run(self, arguments: list[str], show: Callable[[str], None] | None = None, **options: Any) -> tuple[int, str]:
        """Run `fedkin_pipelines.remote` on the head, and return its exit status and its log."""
        entrypoint, shown = shlex.join(["python", "-m", "fedkin_pipelines.remote", *arguments]), 0
        job = self.client.submit_job(entrypoint=entrypoint, submission_id=f"fedkin-{uuid.uuid4().hex[:12]}", **options)
        try:
            while True:
                info = self.client.get_job_info(job)
                log = self.client.get_job_logs(job) if show or info.status.is_terminal() else ""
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
                raise RunError(f"The results are on the head, but could not be fetched: {log[-500:]}")
            about = json.loads(lines[0])
            archive, total = archive + base64.b64decode("".join(lines[1:])), about["size"]
        if hashlib.sha256(archive).hexdigest() != about["sha256"]:
            raise RunError("The results were damaged on the way. Submit again; finished runs are not repeated.")
        return archive


def _at_home(value: Any, origins: dict[str, str]) -> Any:
    """A config with the paths of this machine in place of the job's."""

    def original(path: Path) -> Path:
        at = next((i for i, part in enumerate(path.parts) if part in origins), None)
        return path if at is None else Path(origins[path.parts[at]], *path.parts[at + 1 :])

    return loading.map_paths("", value, original)


def submit(
    raw: loading.Raw, experiment: Experiment, address: str, out: Path, fresh: bool, show: Callable[[str], None]
) -> tuple[int, Any]:
    """The job's exit status, and its summary if it has one. The other files of the results are put into `out`."""
    name = (
        components.slug(experiment.config.name)
        + "-"
        + fingerprint.hash_of(str(out.absolute()), uuid.uuid4().hex * fresh)[:10]
    )
    with tempfile.TemporaryDirectory() as scratch:
        origins, jobs = bundle(raw, experiment, Path(scratch)), Jobs(address)
        try:
            with startup.environment(RAY_RUNTIME_ENV_IGNORE_GITIGNORE="1"):
                status, _ = jobs.run(["run", name], show, runtime_env={"working_dir": scratch})
            archive = zipfile.ZipFile(io.BytesIO(jobs.fetch(name))) if status in (0, 1) else None
        except (OSError, RuntimeError) as error:
            raise RunError(f"The job on {address} was lost from sight: {error}. Submit again to resume it.") from error
    if archive is None or "summary.json" not in archive.namelist():
        return status or 1, None
    own = {"cluster.address": experiment.config.cluster.address, "tracking": experiment.specs[0].resolved()["tracking"]}

    def localised(found: Any) -> Any:
        for key, value in own.items():
            found = loading.put(found, key, value)
        return _at_home(found, origins)

    ownership.check(out)  # again, for a job can take days
    for member in archive.namelist():
        content, target = archive.read(member), out / member
        if not target.resolve().is_relative_to(out.resolve()):
            raise RunError(f"The job sent a file outside its results: {member}")
        if target.name == "config.yaml":
            content = yaml.safe_dump(localised(yaml.safe_load(content)), sort_keys=False, allow_unicode=True).encode()
        if member != "summary.json":
            files.write(target, content)
    summary = json.loads(archive.read("summary.json"))
    for run in summary["runs"]:
        run["config"] = localised(run["config"])
    return status, summary
