"""Submits an experiment as a Slurm job, and follows it until it ends.

The job's nodes see the same files as this machine, so nothing is uploaded or fetched. Each
submission has a folder of its own, with its script, its config and its log. `slurm_job` is what
the script runs.
"""

import codecs
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import yaml

from fedkin.core.errors import InputError, RunError
from fedkin.core.names import slug
from fedkin.storage import files, formats
from fedkin.storage.stores import Place
from fedkin_pipelines.config import loading, schema
from fedkin_pipelines.deploy import slurm_commands
from fedkin_pipelines.deploy.slurm_commands import JobStatus, SlurmError
from fedkin_pipelines.planning.experiment import Experiment
from fedkin_pipelines.results.folder import ResultsFolder
from fedkin_pipelines.results.ownership import SUMMARY
from fedkin_pipelines.running import command

SCRIPT = "job.sh"
CONFIG = "config.yaml"
LOG = "log.txt"
RECORD = "job.json"
LOG_SECONDS = 0.25
"""How often the log is read."""
LONGEST_POLL_SECONDS = 10.0
"""How often Slurm's controller, which all users share, is asked once nothing changes."""
FILE_DELAY_SECONDS = 90.0
"""For how long a network file system may hide a file that another node has written."""
ADVICE = {
    "TIMEOUT": "Submit again to resume it, with a longer --time in --sbatch.",
    "OUT_OF_MEMORY": "Submit again to resume it, with a larger --mem in --sbatch.",
}

Show = Callable[[str], None]


class _Job(NamedTuple):
    """A submitted job."""

    id: str
    folder: Path
    options: list[str]
    """The user's options for `sbatch`."""
    earlier_summary: int | None
    """When the results' summary had been written before the job, if there was one."""


def submit(
    raw: loading.Raw, experiment: Experiment, sbatch: str, out: Place, fresh: bool, show: Show
) -> tuple[int, ResultsFolder | None]:
    """Run an experiment as a Slurm job, and wait for it. An interrupt cancels the job.

    If the same experiment's job for `out` is still queued or running, that one is followed.

    Args:
        raw: The config as the user gave it.
        experiment: The experiment that was planned from it here.
        sbatch: The user's options for `sbatch`, as one text.
        out: Where the job writes its results.
        fresh: Whether the user wants nothing to be resumed.
        show: Is given each new part of the job's log.

    Returns:
        The job's exit status, and its results if it has any.

    Raises:
        InputError: If the job cannot be submitted.
        RunError: If Slurm has ended the job, or its results do not appear.
    """
    if not experiment.backend.is_simulation:
        raise InputError("A study on real sites is no Slurm job. Use `fedkin run`.")
    if fresh and (out / "runs").exists():
        raise InputError(
            f"{out} has runs, from which a job always resumes. For --fresh, choose another --out."
        )
    options = slurm_commands.sbatch_options(sbatch)
    slurm_commands.call("sbatch", "--version")  # Without Slurm, no folder is to be made.
    out = out.absolute()
    config = _config_for_job(raw, experiment)
    jobs = _jobs_folder(out)
    with files.lock(jobs / ".lock"):
        job = _unfinished_job(jobs)
        if job:
            _require_same(job, config, options, out)
            show(f"Following Slurm job {job.id}, which was submitted earlier.\n")
        else:
            job = _new_job(jobs, experiment.config.name, config, options, out)
            show(f"Submitted Slurm job {job.id}. Its log is {job.folder / LOG}\n")
    try:
        status = _follow(job, show)
    except KeyboardInterrupt:
        slurm_commands.call("scancel", job.id)
        show(f"Cancelled Slurm job {job.id}. Submit again to resume it.\n")
        raise
    return _outcome(job, status, out)


def _config_for_job(raw: loading.Raw, experiment: Experiment) -> str:
    """Return the config as YAML, without any other cluster that it names."""
    config = {"name": experiment.config.name} | raw
    if experiment.config.cluster.address or experiment.config.cluster.file:
        config = loading.put(config, "cluster", {"address": None, "file": None})
    return yaml.safe_dump(schema.plain(config), sort_keys=False)


def _jobs_folder(out: Place) -> Path:
    """Return the folder of all submissions for `out`. Slurm cannot write a log to a store."""
    if isinstance(out, Path):
        folder = out / "slurm"
    else:
        folder = Path.cwd() / "results" / "slurm" / files.digest(str(out).encode())[:10]
    if "\\" in str(folder):
        raise InputError(f"Slurm cannot write a log to {folder}, whose path has a backslash.")
    files.require_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _unfinished_job(jobs: Path) -> _Job | None:
    """Return the latest submission, if its job is still queued or running."""
    records = list(jobs.glob(f"*/{RECORD}"))
    if not records:
        return None
    path = max(records, key=lambda record: record.stat().st_mtime_ns)
    record = files.read_versioned(path, formats.SLURM_JOB, "id", "options", "earlier_summary")
    job = _Job(record["id"], path.parent, record["options"], record["earlier_summary"])
    status = slurm_commands.status_of(job.id)
    if not status or status.has_ended:
        return None
    is_ours = f"/{job.folder.name}/{SCRIPT}" in status.description  # Slurm uses its ids again.
    return job if is_ours else None


def _require_same(job: _Job, config: str, options: list[str], out: Place) -> None:
    if (job.folder / CONFIG).read_text() != config or job.options != options:
        raise InputError(
            f"Slurm job {job.id} is to write to {out}, with other settings."
            f" Wait for it, end it with `scancel {job.id}`, or choose another --out."
        )


def _new_job(jobs: Path, name: str, config: str, options: list[str], out: Place) -> _Job:
    """Write a job into a new folder that only this user can read, and hand it to Slurm."""
    with command.locked(out):  # What would stop the job is found before it waits in the queue.
        earlier_summary = _summary_written(out)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%dT%H%M%S-"), dir=jobs))
    files.write(folder / CONFIG, config)
    files.write(folder / SCRIPT, os.fsencode(_script(folder / CONFIG, out)))
    defaults = [
        "--parsable",
        f"--job-name=fedkin-{slug(name)}",
        "--requeue",
        "--open-mode=append",
        "--output=" + str(folder / LOG).replace("%", "%%"),
    ]
    try:
        answer = slurm_commands.call("sbatch", *defaults, *options, str(folder / SCRIPT))
    except SlurmError as error:
        raise InputError(f"Slurm did not take the job: {error}") from error
    job_id = answer.rpartition("\n")[2].partition(";")[0]  # The cluster's name may follow it.
    if not job_id.isdigit():
        raise InputError(f"sbatch gave no job's number, but: {answer}")
    record = {"id": job_id, "options": options, "earlier_summary": earlier_summary}
    files.write_versioned(folder / RECORD, formats.SLURM_JOB, record)
    return _Job(job_id, folder, options, earlier_summary)


def _script(config: Path, out: Place) -> str:
    program = [sys.executable, "-P", "-m", "fedkin_pipelines.deploy.slurm_job"]
    return f"#!/bin/sh\nexec {shlex.join([*program, str(config), str(out)])}\n"


def _summary_written(out: Place) -> int | None:
    """Return when the summary in `out` was written, or None if there is none."""
    path = out / SUMMARY
    if not path.exists():
        return None
    return path.stat().st_mtime_ns if isinstance(path, Path) else path.info().mtime_ns


class _LogReader:
    """Reads a log while it grows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def news(self) -> str:
        """Return what has been added since the last call."""
        try:
            # Only opening it anew makes a network file system look for more.
            with self._path.open("rb") as file:
                file.seek(self._position)
                content = file.read()
        except FileNotFoundError:
            return ""
        self._position += len(content)
        return self._decoder.decode(content)


def _follow(job: _Job, show: Show) -> JobStatus:
    """Show a job's log and its waits, through any requeue, and return the status it ends with."""
    log = _LogReader(job.folder / LOG)
    last_state = ""
    pause = 1.0
    while True:
        next_poll = time.monotonic() + pause
        while time.monotonic() < next_poll:
            show(log.news())
            time.sleep(LOG_SECONDS)
        try:
            status = slurm_commands.status_of(job.id)
        except SlurmError as error:  # Jobs go on while their controller restarts.
            state = f"is out of sight, and is asked for again: {error}"
        else:
            show(log.news())
            if status is None:
                raise RunError(
                    f"Slurm has forgotten job {job.id}. Submit again to get or resume its results."
                )
            if status.has_ended:
                return status
            state = f"waits in the queue ({status.reason})" if status.state == "PENDING" else ""
        if state and state != last_state:
            show(f"Slurm job {job.id} {state}.\n")
        last_state = state
        pause = min(1.1 * pause, LONGEST_POLL_SECONDS)


def _outcome(job: _Job, status: JobStatus, out: Place) -> tuple[int, ResultsFolder | None]:
    """Return an ended job's exit status, and the results if this very job has written them."""
    if status.state not in ("COMPLETED", "FAILED"):
        advice = ADVICE.get(status.state, "Submit again to resume it.")
        raise RunError(f"Slurm job {job.id} has ended as {status.state}. {advice}")
    if status.state == "FAILED":
        if not (job.folder / LOG).exists():
            raise RunError(
                f"Slurm job {job.id} has failed without a log. Can its nodes write to {job.folder}?"
            )
        has_results = _summary_written(out) != job.earlier_summary
        return status.exit_status or 1, ResultsFolder(out) if has_results else None
    deadline = time.monotonic() + FILE_DELAY_SECONDS
    while _summary_written(out) == job.earlier_summary:
        if time.monotonic() > deadline:
            raise RunError(
                f"Slurm job {job.id} has finished, but {out} has nothing new."
                " Do its nodes see the same files as this machine?"
            )
        time.sleep(1)
    return 0, ResultsFolder(out)
