"""The analyst's session with FLARE, as a process of its own.

A session that has lost its server is replaced whole, and its job is ended even when the driver is killed. It imports
nothing of the library, so it starts quickly.
"""

import json
import os
import shutil
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nvflare.fuel.flare_api import api_spec, flare_api

from fedkin_pipelines.network import relay

LOGIN_SECONDS, POLL_SECONDS, COMMAND_SECONDS, START_SECONDS, RETRY_SECONDS = 10, 3, 15, 90, 60
BYTES_A_SECOND = 200_000
"""The slowest line to the server that is still taken as working."""


class FlareSession:
    def __init__(self, home: Path, analyst: str, driver: Connection) -> None:
        self.home, self.driver = home, driver
        self.session = flare_api.new_secure_session(analyst, str(home), timeout=LOGIN_SECONDS)
        self.job: str | None = None
        self.members: set[str] = set()
        """The sites that run the job. One that has restarted never comes back to it."""
        self._failed: dict[str, float] = {}
        """When a site was given a job that did not start there."""

    def look(self, sites: Collection[str]) -> tuple[set[str], dict[str, set[str]]]:
        """Those that the server lists; and those that answer now, with their jobs."""
        self.session.set_timeout(COMMAND_SECONDS)
        listed = {
            client.name for client in self.session.get_system_info().client_info
        }.intersection(sites)
        jobs: dict[str, set[str]] = {}
        self.session.unset_timeout()
        with suppress(api_spec.NoClientsAvailable, api_spec.InvalidTarget, api_spec.NoReply):
            for row in self.session.get_client_job_status(sorted(listed)) or () if listed else ():
                if row.get("status") != "no_reply":
                    jobs.setdefault(row["client_name"], set()).add(row.get("job_id", ""))
        self.session.set_timeout(COMMAND_SECONDS)
        return listed, jobs

    def _forget_lost(self, sites: Collection[str]) -> set[str]:
        """Returns those that answer and lack the job."""
        listed, jobs = self.look(sites)
        idle = {site for site, own in jobs.items() if self.job not in own}
        self.members -= idle | (set(sites) - listed)
        return idle

    def _submit(self, sites: Collection[str]) -> None:
        self.end_job()
        hub = {
            "server": {"task_request_interval": 0.05},
            "workflows": [{"id": "hub", "path": f"{relay.__name__}.Hub"}],
        }
        door = {
            "executors": [{"tasks": [relay.TASK], "executor": {"path": f"{relay.__name__}.Door"}}]
        }
        for name, content in {
            "meta.json": {
                "name": "fedkin",
                "deploy_map": {"app": ["server", *sorted(sites)]},
                "min_clients": 1,
            },
            "app/config/config_fed_server.json": {"format_version": 2, **hub},
            "app/config/config_fed_client.json": {"format_version": 2, **door},
        }.items():
            (path := self.home / "job" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(content))
        self.job, until = (
            self.session.submit_job(str(self.home / "job")),
            time.monotonic() + START_SECONDS,
        )
        while not self.driver.poll(0.3):
            try:
                self.members = set(sites)
                self.members = set(self._carry(dict.fromkeys(sites, ""), START_SECONDS))
                self._failed = dict.fromkeys(set(sites) - self.members, time.monotonic())
                return
            except (
                api_spec.JobNotRunning,
                api_spec.NoReply,
                api_spec.InternalError,
            ):  # as a job that is starting does
                if time.monotonic() > until:
                    raise

    def _carry(self, orders: dict[str, str], seconds: float) -> dict[str, str]:
        until, patience = (
            time.monotonic() + seconds,
            COMMAND_SECONDS + sum(map(len, orders.values())) / BYTES_A_SECOND,
        )
        topic, request, answers = "post", dict[str, Any](orders=orders), dict[str, str]()
        while True:
            self.session.set_timeout(patience)
            request["seconds"] = max(0, min(POLL_SECONDS, until - time.monotonic()))
            answers |= self.session.do_app_command(self.job, topic, request)["answers"]
            if (
                not (missing := orders.keys() - answers.keys())
                or time.monotonic() >= until
                or self.driver.poll()
            ):
                return answers
            self._forget_lost(missing)
            if not (missing := missing & self.members):
                return answers
            topic, request = "collect", {"sites": sorted(missing)}

    def exchange(
        self, orders: dict[str, str], seconds: float, sites: list[str], doubted: list[str]
    ) -> dict[str, str]:
        """`doubted` are the sites that did not answer last time."""
        unsure = orders.keys() & (set(doubted) | (orders.keys() - self.members))
        resting = {
            site
            for site, when in self._failed.items()
            if self.members and time.monotonic() < when + RETRY_SECONDS
        }
        if unsure and self._forget_lost(unsure) - resting and (live := self.look(sites)[1]):
            self._submit(live)
        orders = {site: order for site, order in orders.items() if site in self.members}
        return self._carry(orders, seconds) if orders else {}

    def connected(self, sites: list[str]) -> list[str]:
        return sorted(self.look(sites)[1])

    def end_job(self) -> None:
        job, self.job, self.members = self.job, None, set()
        with suppress(Exception):  # it may be over, or its server gone
            self.session.set_timeout(POLL_SECONDS)
            if job:
                self.session.abort_job(job)
        self.session.set_timeout(COMMAND_SECONDS)


def main(home: str, analyst: str, descriptor: str) -> None:
    driver, courier = Connection(int(descriptor)), None
    try:
        courier = FlareSession(Path(home), analyst, driver)
        while True:
            request = json.loads(driver.recv_bytes())
            serving: Any = {"exchange": courier.exchange, "connected": courier.connected}[
                request.pop("do")
            ]
            driver.send_bytes(json.dumps({"result": serving(**request)}).encode())
    except Exception as error:
        with suppress(OSError):
            driver.send_bytes(json.dumps({"error": f"{type(error).__name__}: {error}"}).encode())
    finally:
        if courier:
            courier.end_job()
        shutil.rmtree(
            home, ignore_errors=True
        )  # it holds the key, and a killed driver cannot remove it
        os._exit(0)  # FLARE's threads would keep it alive


if __name__ == "__main__":
    main(*sys.argv[1:])
