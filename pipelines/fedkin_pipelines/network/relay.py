"""The only two classes that FLARE may run: one on the server, and one at each site.

They pass bytes on unread. Jobs and FLARE's settings name them by their path, so neither they nor
this module can be renamed.
"""

import os
import threading
import time
from base64 import b64decode, b64encode
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from multiprocessing.connection import Client
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable, make_reply

from fedkin_pipelines.network.courier import ANSWER, ORDER, Courier, SiteLink
from fedkin_pipelines.network.pieces import Parcel

IDLE_SECONDS = 120
"""A job that has had no command for this long ends by itself, since its driver has gone."""
POLL_SECONDS = 3
"""How long a request may wait for an answer, before it is told that there is none yet."""
LOST_SECONDS = 20
"""A piece that a site has not confirmed within this time is sent again."""
TICK_SECONDS = 0.1


class Hub(Controller):
    """The relay on the server, which serves the one command of the analyst's session.

    A request to `exchange` has these keys, and its pieces are base64 text:

    - `id` names the exchange. A new one withdraws all earlier orders.
    - `seconds` is how long a site may go without taking or giving a piece.
    - `orders` has the `size`, `offset` and `piece` of some sites' orders.
    - `received` has, for each site whose answer is wanted now, how many bytes of it have come.
    - `limit` is the most bytes of answers to return.

    The reply has pieces of `answers`, the sites that have `failed`, and the seconds it `waited`.
    """

    def start_controller(self, fl_ctx: Any) -> None:
        """Register the command."""
        self._flare = fl_ctx.get_engine()
        self._arrival = threading.Event()
        self._last_command = time.monotonic()
        self._exchange_id = None
        self._links: dict[str, SiteLink] = {}
        self._orders: dict[str, Parcel] = {}
        self._couriers: dict[str, Courier] = {}
        self._flare.register_app_command("exchange", self._exchange)

    def control_flow(self, abort_signal: Any, fl_ctx: Any) -> None:
        """Keep the job alive until it is aborted, or has been idle for too long."""
        while not abort_signal.triggered and time.monotonic() < self._last_command + IDLE_SECONDS:
            time.sleep(TICK_SECONDS)

    def stop_controller(self, fl_ctx: Any) -> None:
        """Withdraw the orders that are still open."""
        self._withdraw_orders()

    def process_result_of_unknown_task(self, *_: Any, **__: Any) -> None:
        """Ignore the result of a task, since the relay sets none."""

    def _exchange(self, topic: str, request: dict[str, Any], fl_ctx: Any) -> dict[str, Any]:
        self._last_command = time.monotonic()
        if request["id"] != self._exchange_id:
            self._withdraw_orders()
            self._exchange_id = request["id"]
        for site, part in request["orders"].items():
            self._take_piece(site, part, request["seconds"])
        received = request["received"]
        started = time.monotonic()
        self._await_answers(received, request["limit"])
        return {
            "waited": time.monotonic() - started,
            "failed": [site for site in received if self._couriers[site].has_failed],
            "answers": self._pieces_of_answers(received, request["limit"]),
        }

    def _withdraw_orders(self) -> None:
        for courier in self._couriers.values():
            courier.withdraw()
        self._orders = {}
        self._couriers = {}

    def _take_piece(self, site: str, part: dict[str, Any], patience: float) -> None:
        """Store a piece of a site's order, and send the order on its way once it is whole."""
        if site in self._couriers:
            return
        order = self._orders.setdefault(site, Parcel())
        order.add(part["size"], part["offset"], b64decode(part["piece"]))
        if order.is_whole:
            del self._orders[site]
            link = self._links.setdefault(site, SiteLink(partial(self._ask_site, site)))
            courier = Courier(link, bytes(order.content), patience, self._arrival.set)
            self._couriers[site] = courier
            threading.Thread(target=courier.run, daemon=True).start()

    def _ask_site(self, site: str, topic: str, request: dict[str, Any]) -> dict[str, Any] | None:
        with self._flare.new_context() as context:
            replies = self._flare.send_aux_request(
                [site], topic, Shareable(request), LOST_SECONDS, context, optional=True
            )
        reply = (replies or {}).get(site)
        if reply is None or reply.get_return_code() != ReturnCode.OK:
            return None
        return reply

    def _await_answers(self, received: dict[str, int], limit: int) -> None:
        """Wait a little, until no more will come from these sites, or `limit` bytes are here."""
        couriers = [self._couriers[site] for site in received]
        end = time.monotonic() + POLL_SECONDS
        while time.monotonic() < end:
            self._arrival.clear()
            arrived = sum(len(courier.answer.content) for courier in couriers)
            is_over = all(courier.answer.is_whole or courier.has_failed for courier in couriers)
            if is_over or arrived - sum(received.values()) >= limit:
                return
            self._arrival.wait(TICK_SECONDS)

    def _pieces_of_answers(self, received: dict[str, int], limit: int) -> dict[str, Any]:
        parts = {}
        for site, offset in received.items():
            answer = self._couriers[site].answer
            piece = answer.content[offset : offset + limit]
            if piece or answer.is_whole:
                parts[site] = {"size": answer.size, "piece": b64encode(piece).decode()}
                limit -= len(piece)
        return parts


class Door(Executor):
    """The relay at a site, which hands each order to `fedkin sites join` through a socket.

    It holds only the latest order. One that is replaced before its turn has come is never run.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(max_workers=1)
        self._number = 0
        self._order = Parcel()
        self._answer: Future[bytes] | None = None

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        """Begin to serve the server's requests when the job starts, and stop when it ends."""
        if event_type == EventType.START_RUN:
            fl_ctx.get_engine().register_aux_message_handler(ORDER, self._take_piece)
            fl_ctx.get_engine().register_aux_message_handler(ANSWER, self._give_piece)
        elif event_type == EventType.END_RUN:
            self._worker.shutdown(wait=False, cancel_futures=True)

    def execute(self, *_: Any, **__: Any) -> Shareable:
        """Refuse a task. FLARE's tasks travel whole, so the relay sets none."""
        return make_reply(ReturnCode.TASK_UNKNOWN)

    def _take_piece(self, topic: str, request: Shareable, fl_ctx: Any) -> Shareable:
        with self._lock:
            if request["number"] < self._number:
                return make_reply(ReturnCode.BAD_REQUEST_DATA)
            if request["number"] > self._number:
                self._begin_order(request["number"])
            self._order.add(request["size"], request["offset"], request["piece"])
            if self._order.is_whole and self._answer is None:
                self._answer = self._worker.submit(_hand_over, self._order.content)
        return Shareable()

    def _begin_order(self, number: int) -> None:
        if self._answer:
            self._answer.cancel()
        self._number = number
        self._order = Parcel()
        self._answer = None

    def _give_piece(self, topic: str, request: Shareable, fl_ctx: Any) -> Shareable:
        """Return a piece of the answer, or an empty reply if there is no answer yet."""
        with self._lock:
            pending = self._answer if request["number"] == self._number else None
        if pending is None:
            return make_reply(ReturnCode.BAD_REQUEST_DATA)
        if not wait([pending], POLL_SECONDS).done:
            return Shareable()
        if pending.cancelled() or pending.exception():
            return make_reply(ReturnCode.EXECUTION_EXCEPTION)
        answer = pending.result()
        offset = request["offset"]
        return Shareable({"size": len(answer), "piece": answer[offset : offset + request["limit"]]})


def _hand_over(order: bytearray) -> bytes:
    """Return the site's answer. An empty order only asks whether the job has started here."""
    if not order:
        return b""
    with Client(os.environ["FEDKIN_DOOR"], "AF_UNIX") as site:
        site.send_bytes(order)
        return site.recv_bytes()
