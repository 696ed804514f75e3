"""The only two classes that FLARE may run: one on the server, and one at each site.

They pass bytes on unread. Jobs and FLARE's settings name them by their path, so neither they nor
this module can be renamed.
"""

import os
import threading
import time
from base64 import b64decode, b64encode
from functools import partial
from multiprocessing.connection import Client
from typing import Any

from nvflare.apis.controller_spec import Task
from nvflare.apis.executor import Executor
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable

TASK = "order"
IDLE_SECONDS = 120
"""A job that has had no command for this long ends by itself, since its driver has gone."""


class Hub(Controller):
    """The relay on the server, which serves two commands of the analyst's session.

    `post` gives sites their orders, in place of any earlier ones. Both it and `collect` wait a
    little, and return the answers that have come since. Orders and answers are base64 text.
    """

    def start_controller(self, fl_ctx: Any) -> None:
        """Register the two commands."""
        self._arrival = threading.Condition()
        self._last_command = time.monotonic()
        self._tasks: dict[str, Task] = {}
        self._answers: dict[str, str] = {}
        fl_ctx.get_engine().register_app_command("post", self._post)
        fl_ctx.get_engine().register_app_command("collect", self._collect)

    def control_flow(self, abort_signal: Any, fl_ctx: Any) -> None:
        """Keep the job alive until it is aborted, or has been idle for too long."""
        while not abort_signal.triggered and time.monotonic() < self._last_command + IDLE_SECONDS:
            time.sleep(0.2)

    def stop_controller(self, fl_ctx: Any) -> None:
        """Withdraw the orders that are still open."""
        self.cancel_all_tasks()

    def process_result_of_unknown_task(self, *_: Any, **__: Any) -> None:
        """Ignore an answer that has come too late."""

    def _post(self, topic: str, request: dict[str, Any], fl_ctx: Any) -> dict[str, Any]:
        for task in self._tasks.values():
            if task.completion_status is None:
                self.cancel_task(task)
        self._tasks = {}
        self._answers = {}  # A late answer to an earlier order goes into the earlier dict.
        on_answer = partial(self._store_answer, self._answers)
        for site, text in request["orders"].items():
            order = Shareable({"bytes": b64decode(text)})
            self._tasks[site] = Task(TASK, order, result_received_cb=on_answer)
            self.broadcast(self._tasks[site], fl_ctx, [site])
        return self._collect(topic, request | {"sites": list(self._tasks)}, fl_ctx)

    def _store_answer(self, answers: dict[str, str], client_task: Any, fl_ctx: Any) -> None:
        """Keep a site's answer. FLARE passes the last two arguments by these names."""
        answer = client_task.result.get("bytes")
        if isinstance(answer, bytes):
            with self._arrival:
                answers[client_task.client.name] = b64encode(answer).decode()
                self._arrival.notify_all()

    def _collect(self, topic: str, request: dict[str, Any], fl_ctx: Any) -> dict[str, Any]:
        self._last_command = time.monotonic()
        answers = self._answers
        sites = request["sites"]
        with self._arrival:
            self._arrival.wait_for(lambda: answers.keys() >= set(sites), request["seconds"])
            return {"answers": {site: answers[site] for site in sites if site in answers}}


class Door(Executor):
    """The relay at a site, which hands each order to `fedkin sites join` through a socket."""

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: Any, abort_signal: Any
    ) -> Shareable:
        """Return the site's answer. An empty order only asks whether the job has started here."""
        order = shareable["bytes"]
        if not order:
            return Shareable({"bytes": b""})
        with Client(os.environ["FEDKIN_DOOR"], "AF_UNIX") as site:
            site.send_bytes(order)
            return Shareable({"bytes": site.recv_bytes()})
