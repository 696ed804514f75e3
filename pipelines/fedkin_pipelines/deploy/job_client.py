"""Runs `fedkin_pipelines.remote` on a cluster's head, through Ray's Jobs API."""

import hashlib
import os
import shlex
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fedkin.core.errors import InputError, RunError
from fedkin.user_code.variables import environment
from fedkin_actors import node_code, startup
from fedkin_pipelines.deploy import archive

POLL_SECONDS = 0.5
PACKAGES = (*node_code.ACTORS_PACKAGES, "fedkin_pipelines")
"""A job runs this machine's fedkin, whatever the head has installed."""


def new_job_id() -> str:
    """Return an id that no job has had."""
    return f"fedkin-{uuid.uuid4().hex[:12]}"


class JobClient:
    """A connection to the Jobs API at the URL of Ray's dashboard.

    Args:
        address: That URL.
        wait: The seconds for which the head may fail to answer before a job is lost from sight.

    Raises:
        InputError: If nothing answers at `address`, or if it refuses the token.
    """

    def __init__(self, address: str, wait: float) -> None:
        self._wait = wait
        if not address.startswith(("http://", "https://")):
            raise InputError(
                "--address must be the URL of Ray's dashboard, such as http://127.0.0.1:8265,"
                f" not {address}."
            )
        startup.require_listener(address, 443 if address.startswith("https") else 80)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        from ray.job_submission import JobSubmissionClient

        try:
            # Ray lets these variables win over the address that it is given.
            with environment(RAY_ADDRESS=address, RAY_API_SERVER_ADDRESS=address):
                self._client = JobSubmissionClient(address)
            self._client.list_jobs()
        except Exception as error:
            raise InputError(f"Ray at {address} refuses the connection: {error}") from error

    def start(self, job: str, arguments: list[str], **runtime_env: Any) -> None:
        """Start `fedkin_pipelines.remote` as a job, with its arguments and runtime environment."""
        with environment(RAY_RUNTIME_ENV_IGNORE_GITIGNORE="1"):
            self._client.submit_job(
                entrypoint=shlex.join(["python", "-m", "fedkin_pipelines.remote", *arguments]),
                submission_id=job,
                runtime_env=node_code.runtime_env(PACKAGES) | runtime_env,
            )

    def is_running(self, job: str | None) -> bool:
        """Return whether the cluster has a job of this id that has not ended."""
        jobs = self._client.list_jobs()
        return any(x.submission_id == job and not x.status.is_terminal() for x in jobs if job)

    def follow(self, job: str, show: Callable[[str], None] | None = None) -> tuple[int, str]:
        """Wait for a job, and return its exit status and its whole log. An interrupt stops the job.

        Args:
            job: Its id.
            show: Is given each new part of the log, while the job runs.

        Raises:
            OSError: If the head stops answering.
        """
        try:
            return self._follow(job, show)
        except (KeyboardInterrupt, SystemExit):
            self._client.stop_job(job)
            raise

    def fetch(self, name: str) -> bytes:
        """Return a zip archive of the results that the head keeps under this name.

        Raises:
            RunError: If the archive does not arrive whole.
        """
        content = b""
        while True:
            job = new_job_id()
            self.start(job, ["send", name, str(len(content))])
            status, log = self.follow(job)
            with suppress(Exception):  # Its log holds the results, and the dashboard would show it.
                self._client.delete_job(job)
            piece = None if status else archive.piece_in(log)
            if piece is None:
                raise RunError(
                    f"The results are on the head, but could not be fetched: {log[-500:]}"
                )
            content += piece.content
            if len(content) >= piece.total_size:
                break
        if hashlib.sha256(content).hexdigest() != piece.sha256:
            raise RunError(
                "The results were damaged on the way. Submit again; finished runs are not repeated."
            )
        return content

    def _follow(self, job: str, show: Callable[[str], None] | None) -> tuple[int, str]:
        shown = 0
        while True:
            info, log = self._poll(job, show)
            if show:
                show(log[shown:])
                shown = max(shown, len(log))
            if info.status.is_terminal():
                break
            time.sleep(POLL_SECONDS)
        if info.driver_exit_code is not None:
            return info.driver_exit_code, log
        if show:  # The job has no status of its own, so Ray's message must say what happened.
            show(f"{info.message}\n")
        return 1, log

    def _poll(self, job: str, show: Callable[[str], None] | None) -> tuple[Any, str]:
        """Return Ray's record of a job and its log, and retry while the head does not answer."""
        give_up_at = None
        while True:
            try:
                info = self._client.get_job_info(job)
                if show or info.status.is_terminal():
                    return info, self._client.get_job_logs(job)
                return info, ""
            except OSError as error:
                if give_up_at is None:
                    give_up_at = time.monotonic() + self._wait
                    if show:
                        show(
                            "The connection to the head has dropped. The job goes on without it.\n"
                        )
                if time.monotonic() > give_up_at:
                    raise OSError(f"{error}. If its head lives, it goes on as {job}") from error
                time.sleep(POLL_SECONDS)
