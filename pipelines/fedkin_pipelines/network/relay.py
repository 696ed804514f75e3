"""The only two classes that FLARE may run: one on the server, and one at each site. They pass bytes on unread."""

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

TASK, IDLE_SECONDS = "order", 120
"""A job whose driver has gone ends by itself."""


class Hub(Controller):
    """`post` gives sites their orders in place of any earlier ones. It and `collect` return what has come since."""

    def start_controller(self, fl_ctx: Any) -> None:
        self._arrival, self._used = threading.Condition(), time.monotonic()
        self._tasks: dict[str, Task] = {}
        self._answers: dict[str, str] = {}
        fl_ctx.get_engine().register_app_command("post", self._post)
        fl_ctx.get_engine().register_app_command("collect", self._collect)

    def control_flow(self, abort_signal: Any, fl_ctx: Any) -> None:
        while not abort_signal.triggered and time.monotonic() < self._used + IDLE_SECONDS:
            time.sleep(0.2)

    def stop_controller(self, fl_ctx: Any) -> None:
        self.cancel_all_tasks()

    def process_result_of_unknown_task(self, *_: Any, **__: Any) -> None:
        """It came too late."""

    def _keep(
        self, answers: dict[str, str], client_task: Any, fl_ctx: Any
    ) -> None:  # called by these keywords
        if isinstance(data := client_task.result.get("bytes"), bytes):
            with self._arrival:
                answers[client_task.client.name] = b64encode(data).decode()
                self._arrival.notify_all()

    def _post(self, topic: str, request: dict[str, Any], fl_ctx: Any) -> dict[str, Any]:
        for task in self._tasks.values():
            if task.completion_status is None:
                self.cancel_task(task)
        self._answers, self._tasks = {}, {}
        for site, text in request["orders"].items():
            keep = partial(self._keep, self._answers)
            self._tasks[site] = Task(
                TASK, Shareable({"bytes": b64decode(text)}), result_received_cb=keep
            )
            self.broadcast(self._tasks[site], fl_ctx, [site])
        return self._collect(topic, request | {"sites": list(self._tasks)}, fl_ctx)

    def _collect(self, _: str, request: dict[str, Any], __: Any) -> dict[str, Any]:
        self._used, answers = time.monotonic(), self._answers
        with self._arrival:
            self._arrival.wait_for(
                lambda: answers.keys() >= set(request["sites"]), request["seconds"]
            )
            return {
                "answers": {site: answers[site] for site in request["sites"] if site in answers}
            }


class Door(Executor):
    """To `fedkin sites join`. An empty order only asks whether the job has started here."""

    def execute(
        self, task_name: str, shareable: Shareable, fl_ctx: Any, abort_signal: Any
    ) -> Shareable:
        if not (order := shareable["bytes"]):
            return Shareable({"bytes": b""})
        with Client(os.environ["FEDKIN_DOOR"], "AF_UNIX") as site:
            site.send_bytes(order)
            return Shareable({"bytes": site.recv_bytes()})
