"""The analyst's session with FLARE, as a process of its own. `FlareTransport` is the other end.

As a process, a session that has lost its server can be replaced whole, and its job is ended even
when the driver is killed. It imports little of the library, so it starts quickly.

Here sites go by the names that FLARE knows them by, and orders and answers are base64 text.
"""

import json
import os
import shutil
import sys
import time
from base64 import b64decode, b64encode
from collections.abc import Collection
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nvflare.fuel.flare_api import api_spec, flare_api

from fedkin_pipelines.network import relay
from fedkin_pipelines.network.delivery import Delivery, HubLink

LOGIN_SECONDS = 10
COMMAND_SECONDS = 15
SLOWEST_BYTES_A_SECOND = 16_000
"""A request gets the time that its pieces would take at this rate, however fast the link was."""
ABORT_SECONDS = 3
START_SECONDS = 90
"""How long a job may take to start at the server and the sites."""
RETRY_SECONDS = 60
"""A site at which a job did not start causes no new job for this long."""

JOB_IS_STARTING = (api_spec.JobNotRunning, api_spec.NoReply, api_spec.InternalError)
"""What a job that is still starting answers with."""


class FlareSession:
    """Keeps one relay job running at all the sites that are there, and sends orders through it.

    Args:
        workspace: The analyst's scratch folder, which holds its keys.
        analyst: The name to log in with.
        driver: The connection to the driver. A wait ends early if the driver closes it.
    """

    def __init__(self, workspace: Path, analyst: str, driver: Connection) -> None:
        self._workspace = workspace
        self._driver = driver
        self._session = flare_api.new_secure_session(analyst, str(workspace), timeout=LOGIN_SECONDS)
        self._link = HubLink(self._ask_hub)
        self._job: str | None = None
        self._members: set[str] = set()
        """The sites that run the job. One that has restarted never comes back to it."""
        self._failed_at: dict[str, float] = {}
        """When each site was given a job that did not start there."""

    def connected(self, sites: list[str]) -> list[str]:
        """Return those of some sites that answer now."""
        return sorted(self._jobs_at(self._listed(sites)))

    def exchange(
        self, orders: dict[str, str], seconds: float, sites: list[str], doubted: list[str]
    ) -> dict[str, str]:
        """Send each site its order, and return the answers that come in time.

        If a site is there and lacks the job, a new job is first started at all sites.

        Args:
            orders: The order for each site.
            seconds: How long to wait for a site. Time in which its bytes move does not count.
            sites: All sites of the consortium.
            doubted: The sites that did not answer last time.
        """
        uncertain = {site for site in orders if site in doubted or site not in self._members}
        resting = self._resting_sites()
        if uncertain:
            without_job = self._drop_lost_members(uncertain)
            if without_job - resting:
                self._restart_job(sites)
        sendable = {site: b64decode(text) for site, text in orders.items() if site in self._members}
        answers = self._deliver(sendable, seconds)
        return {site: b64encode(answer).decode() for site, answer in answers.items()}

    def end_job(self) -> None:
        """Abort the job, if there is one."""
        job = self._job
        self._job = None
        self._members = set()
        with suppress(Exception):  # It may be over, or its server gone.
            self._session.set_timeout(ABORT_SECONDS)
            if job:
                self._session.abort_job(job)
        self._session.set_timeout(COMMAND_SECONDS)

    def _listed(self, sites: Collection[str]) -> set[str]:
        """Return those of some sites that the server lists. It lists a lost site for a while."""
        self._session.set_timeout(COMMAND_SECONDS)
        clients = self._session.get_system_info().client_info
        return {client.name for client in clients}.intersection(sites)

    def _jobs_at(self, sites: set[str]) -> dict[str, set[str]]:
        """Return the ids of the jobs at each of these sites that answers now."""
        jobs: dict[str, set[str]] = {}
        if not sites:
            return jobs
        self._session.unset_timeout()
        with suppress(api_spec.NoClientsAvailable, api_spec.InvalidTarget, api_spec.NoReply):
            for row in self._session.get_client_job_status(sorted(sites)) or ():
                if row.get("status") != "no_reply":
                    jobs.setdefault(row["client_name"], set()).add(row.get("job_id", ""))
        self._session.set_timeout(COMMAND_SECONDS)
        return jobs

    def _drop_lost_members(self, sites: set[str]) -> set[str]:
        """Forget those of some sites that have left the job, and return those that could rejoin."""
        listed = self._listed(sites)
        jobs_by_site = self._jobs_at(listed)
        without_job = {site for site, jobs in jobs_by_site.items() if self._job not in jobs}
        self._members -= without_job | (sites - listed)
        return without_job

    def _resting_sites(self) -> set[str]:
        """Return the sites at which the job has just failed to start, unless it runs nowhere."""
        if not self._members:
            return set()
        now = time.monotonic()
        return {site for site, moment in self._failed_at.items() if now < moment + RETRY_SECONDS}

    def _restart_job(self, sites: list[str]) -> None:
        """Replace the job by one at all the sites that answer, and wait until it has started."""
        answering = self.connected(sites)
        if not answering:
            return
        self.end_job()
        folder = self._workspace / "job"
        _write_job(folder, answering)
        self._job = self._session.submit_job(str(folder))
        deadline = time.monotonic() + START_SECONDS
        while not self._driver.poll(0.3):
            try:
                self._members = set(answering)
                empty_orders = dict.fromkeys(answering, b"")  # A site answers one by itself.
                self._members = set(self._deliver(empty_orders, START_SECONDS))
                self._failed_at = dict.fromkeys(set(answering) - self._members, time.monotonic())
                return
            except JOB_IS_STARTING:
                if time.monotonic() > deadline:
                    raise

    def _deliver(self, orders: dict[str, bytes], seconds: float) -> dict[str, bytes]:
        """Send orders, and collect answers until all have come, or none can come any more."""
        delivery = Delivery(self._link, orders, seconds)
        while delivery.awaited and not self._driver.poll():
            is_moving = delivery.step()
            if delivery.awaited and not is_moving:
                self._drop_lost_members(delivery.awaited)
                delivery.awaited &= self._members
        return delivery.answers

    def _ask_hub(self, request: dict[str, Any]) -> dict[str, Any]:
        size = request["limit"] + sum(len(part["piece"]) for part in request["orders"].values())
        self._session.set_timeout(COMMAND_SECONDS + size / SLOWEST_BYTES_A_SECOND)
        return self._session.do_app_command(self._job, "exchange", request)


def _write_job(folder: Path, sites: list[str]) -> None:
    """Write the definition of a job that runs the relay at the server and at these sites."""
    contents = {
        "meta.json": {
            "name": "fedkin",
            "deploy_map": {"app": ["server", *sorted(sites)]},
            "min_clients": 1,
        },
        "app/config/config_fed_server.json": {
            "format_version": 2,
            "workflows": [{"id": "hub", "path": f"{relay.__name__}.Hub"}],
        },
        "app/config/config_fed_client.json": {
            "format_version": 2,
            "executors": [{"tasks": ["none"], "executor": {"path": f"{relay.__name__}.Door"}}],
        },
    }
    for name, content in contents.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content))


def main(workspace: str, analyst: str, descriptor: str) -> None:
    """Answer the driver's requests until it closes the connection, or until anything fails."""
    driver = Connection(int(descriptor))
    session = None
    try:
        session = FlareSession(Path(workspace), analyst, driver)
        actions: dict[str, Any] = {"exchange": session.exchange, "connected": session.connected}
        while True:
            request = json.loads(driver.recv_bytes())
            action = actions[request.pop("do")]
            driver.send_bytes(json.dumps({"result": action(**request)}).encode())
    except Exception as error:
        with suppress(OSError):
            driver.send_bytes(json.dumps({"error": f"{type(error).__name__}: {error}"}).encode())
    finally:
        if session:
            session.end_job()
        # The workspace holds the key, and a killed driver cannot remove it.
        shutil.rmtree(workspace, ignore_errors=True)
        os._exit(0)  # FLARE's threads would keep the process alive.


if __name__ == "__main__":
    main(*sys.argv[1:])
