"""The server's side of an exchange with one site: it takes the order, and fetches the answer."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fedkin_pipelines.network.pieces import Pace, Parcel

ORDER = "fedkin.order"
ANSWER = "fedkin.answer"
"""The topics of the two requests that a site's `Door` serves."""
RETRY_SECONDS = 0.2


@dataclass
class SiteLink:
    """The server's link to a site, which outlasts an exchange.

    Attributes:
        ask: Sends a request on a topic, and returns the reply, or None if none has come.
        to_site: The pace of orders.
        from_site: The pace of answers.
        orders: How many orders have set out. By its number, a site tells a new order from an old.
    """

    ask: Callable[[str, dict[str, Any]], dict[str, Any] | None]
    to_site: Pace = field(default_factory=Pace)
    from_site: Pace = field(default_factory=Pace)
    orders: int = 0


class Courier:
    """Moves an order and its answer piece by piece, and repeats a piece that was lost.

    Args:
        link: The link to the site.
        order: The whole order.
        patience: The seconds without a piece after which the site is late.
        on_progress: Is called when more of the answer has come.
        clock: Returns the time in seconds.
    """

    def __init__(
        self,
        link: SiteLink,
        order: bytes,
        patience: float,
        on_progress: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.answer = Parcel()
        self._link = link
        self._order = order
        self._patience = patience
        self._on_progress = on_progress
        self._clock = clock
        link.orders += 1
        self._number = link.orders
        self._last_progress = clock()
        self._is_withdrawn = False

    @property
    def has_failed(self) -> bool:
        """Whether the answer is no longer awaited, and has not come."""
        is_late = self._clock() > self._last_progress + self._patience
        return not self.answer.is_whole and (is_late or self._is_withdrawn)

    def withdraw(self) -> None:
        """Stop after the piece that is on its way."""
        self._is_withdrawn = True

    def run(self) -> None:
        """Carry the order and the answer, and return when that is done or has failed."""
        self._send_order()
        try:
            self._fetch_answer()
        except ValueError:
            self.withdraw()

    def _send_order(self) -> None:
        offset = 0
        while not self.has_failed:
            piece = self._order[offset : offset + self._link.to_site.size]
            started = self._clock()
            reply = self._ask(ORDER, size=len(self._order), offset=offset, piece=piece)
            if reply is None:
                self._link.to_site.record_loss()
                continue
            self._link.to_site.record(len(piece), self._clock() - started)
            self._last_progress = self._clock()
            offset += len(piece)
            if offset == len(self._order):
                return

    def _fetch_answer(self) -> None:
        while not self.answer.is_whole and not self.has_failed:
            offset = len(self.answer.content)
            limit = self._link.from_site.size
            started = self._clock()
            reply = self._ask(ANSWER, offset=offset, limit=limit)
            if reply is None:
                self._link.from_site.record_loss()
                continue
            if "piece" not in reply:  # The site is still at work.
                continue
            self.answer.add(reply.get("size"), offset, reply["piece"])
            if len(reply["piece"]) < limit and not self.answer.is_whole:
                raise ValueError("a site that sent a byte at a time could hold a study for ever")
            if offset:  # The wait for the first piece includes the site's work.
                self._link.from_site.record(len(reply["piece"]), self._clock() - started)
            self._last_progress = self._clock()
            self._on_progress()

    def _ask(self, topic: str, **request: Any) -> dict[str, Any] | None:
        reply = self._link.ask(topic, {"number": self._number, **request})
        if reply is None:
            time.sleep(RETRY_SECONDS)
        return reply
