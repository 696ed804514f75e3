"""The analyst's side of an exchange: it sends orders to the relay's hub, and fetches answers."""

import time
import uuid
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fedkin_pipelines.network.pieces import Pace, Parcel


@dataclass
class HubLink:
    """The analyst's link to the server, which outlasts an exchange.

    Attributes:
        ask: Sends a request to `relay.Hub`, which describes it, and returns the reply.
        to_hub: The pace of orders.
        from_hub: The pace of answers.
    """

    ask: Callable[[dict[str, Any]], dict[str, Any]]
    to_hub: Pace = field(default_factory=Pace)
    from_hub: Pace = field(default_factory=Pace)


class Delivery:
    """One exchange, made in steps of a few seconds at most. A small one takes a single step.

    Args:
        link: The link to the server.
        orders: The order for each site.
        seconds: How long a site may go without taking or giving a piece.

    Attributes:
        awaited: The sites whose answers may still come. The caller may take sites out of it.
        answers: The answers that have come whole.
    """

    def __init__(self, link: HubLink, orders: dict[str, bytes], seconds: float) -> None:
        self.awaited = set(orders)
        self.answers: dict[str, bytes] = {}
        self._link = link
        self._orders = orders
        self._seconds = seconds
        self._id = uuid.uuid4().hex
        self._sent = dict.fromkeys(orders, 0)
        """How many bytes have been sent of each order that the hub does not have whole."""
        self._arriving = {site: Parcel() for site in orders}

    def step(self) -> bool:
        """Send the next pieces of the orders, or fetch those of the answers.

        Returns:
            Whether bytes are moving over the analyst's link, so that the next step should follow
            at once.
        """
        parts, sent = self._next_pieces()
        wanted = [] if self._sent else sorted(self.awaited)
        request = {
            "id": self._id,
            "seconds": self._seconds,
            "orders": parts,
            "received": {site: len(self._arriving[site].content) for site in wanted},
            "limit": self._link.from_hub.size,
        }
        started = time.monotonic()
        reply = self._link.ask(request)
        on_the_way = time.monotonic() - started - reply["waited"]
        fetched = self._store(reply["answers"])
        self.awaited -= {*reply["failed"], *self.answers}
        if sent > fetched:
            self._link.to_hub.record(sent, on_the_way)
        elif fetched:
            self._link.from_hub.record(fetched, on_the_way)
        return bool(self._sent or fetched)

    def _next_pieces(self) -> tuple[dict[str, Any], int]:
        """Return as much of the unsent orders as suits the link, and how many bytes that is."""
        parts = {}
        room = self._link.to_hub.size
        for site, offset in list(self._sent.items()):
            order = self._orders[site]
            piece = order[offset : offset + room]
            parts[site] = {"size": len(order), "offset": offset, "piece": b64encode(piece).decode()}
            room -= len(piece)
            self._sent[site] += len(piece)
            if self._sent[site] < len(order):
                break
            del self._sent[site]
        return parts, self._link.to_hub.size - room

    def _store(self, parts: dict[str, Any]) -> int:
        """Keep pieces of answers, and return how many bytes they have."""
        fetched = 0
        for site, part in parts.items():
            answer = self._arriving[site]
            piece = b64decode(part["piece"])
            answer.add(part["size"], len(answer.content), piece)
            fetched += len(piece)
            if answer.is_whole:
                self.answers[site] = bytes(self._arriving.pop(site).content)
        return fetched
