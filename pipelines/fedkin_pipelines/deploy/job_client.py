"""Runs `fedkin_pipelines.remote` on a cluster's head, through Ray's Jobs API."""

import hashlib
import os
import shlex
import time
import uuid
from collections.abc import Callable
from typing import Any

from fedkin.core.errors import InputError, RunError
from fedkin_actors import startup
from fedkin_actors.ray_environment import environment
from fedkin_pipelines.deploy import archive

POLL_SECONDS = 0.5
SILENT_SECONDS = 10
"""How long the head may fail to answer before a job is given up."""


class JobClient:
    """A connection to the Jobs API at the URL of Ray's dashboard.

    Raises:
        InputError: If nothing answers at `address`, or if it refuses the token.
    """

    def __init__(self, address: str) -> None:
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

    def run(
        self, arguments: list[str], show: Callable[[str], None] | None = None, **options: Any
    ) -> tuple[int, str]:
        """Run `fedkin_pipelines.remote` as a job, and wait for it. An interrupt stops the job.

        Args:
            arguments: Its command line.
            show: Is given each new part of the log, while the job runs.
            **options: Further arguments for Ray's `submit_job`.

        Returns:
            The job's exit status, and its whole log.

        Raises:
            OSError: If the head stops answering.
        """
        job = self._client.submit_job(
            entrypoint=shlex.join(["python", "-m", "fedkin_pipelines.remote", *arguments]),
            submission_id=f"fedkin-{uuid.uuid4().hex[:12]}",
            **options,
        )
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
            status, log = self.run(["send", name, str(len(content))])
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
            info, log = self._poll(job, wants_live_log=show is not None)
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

    def _poll(self, job: str, wants_live_log: bool) -> tuple[Any, str]:
        """Return Ray's record of a job and its log, and retry while the head is briefly silent."""
        give_up_at = time.monotonic() + SILENT_SECONDS
        while True:
            try:
                info = self._client.get_job_info(job)
                if wants_live_log or info.status.is_terminal():
                    return info, self._client.get_job_logs(job)
                return info, ""
            except OSError as error:
                if time.monotonic() > give_up_at:
                    raise OSError(f"{error}. If its head lives, it goes on as {job}") from error
                time.sleep(POLL_SECONDS)
