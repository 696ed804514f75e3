"""The coordinator's way to the sites: deadlines, the quorum, and who is away."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from fedkin.core.errors import RunError
from fedkin.sites.protocol.messages import decode_reply, encode_order
from fedkin.sites.protocol.wire import Message
from fedkin.sites.quoting import listed

PING_SECONDS = 2.0
PAUSE_SECONDS = 0.2
"""The wait between two tries to reach a site that is away."""
SETUP_SECONDS = 60.0
"""The least time that a site gets to read its file or build a run, whatever the deadline is."""


class Transport(Protocol):
    """Moves bytes to the sites and back, and understands none of them."""

    sites: list[str]

    def exchange(self, orders: Mapping[str, bytes], seconds: float) -> dict[str, bytes]:
        """Send each site its order, and return the replies that came within `seconds`."""

    def close(self) -> None:
        """End the connection. It opens again when it is next used."""


@dataclass
class SitePool:
    """The sites of a study. Orders and replies are given by the name of their site."""

    transport: Transport
    deadline: float
    """The seconds that a site has for an order."""
    quorum: int
    """The fewest sites with which a study goes on."""
    wait: float
    """The seconds for which a study that cannot go on waits before it stops."""
    say: Callable[[str], None]
    away: set[str] = field(default_factory=set)
    """The sites that missed their last order."""
    _awaited: set[str] = field(default_factory=set)
    """Those of the absent sites that have been given a whole deadline to come back."""

    @property
    def setup_deadline(self) -> float:
        """The seconds that a site has to read its file, or to build a run."""
        return max(self.deadline, SETUP_SECONDS)

    def present(self, sites: Iterable[str]) -> list[str]:
        """Return those of some sites that are not away."""
        return [site for site in sites if site not in self.away]

    def exchange(
        self, orders: Mapping[str, bytes], seconds: float | None = None
    ) -> dict[str, bytes]:
        """Return the bytes of the replies that came in time, and note who is away."""
        replies = self.transport.exchange(orders, seconds or self.deadline) if orders else {}
        for site in orders:
            if site in replies and site in self.away:
                self.say(f"The site {site!r} is back.")
            elif site not in replies and site not in self.away:
                self.say(f"The site {site!r} does not answer.")
        self.away = (self.away | orders.keys()) - replies.keys()
        self._awaited &= self.away
        return replies

    def ask(self, orders: Mapping[str, bytes], seconds: float | None = None) -> dict[str, Message]:
        """Return the replies that came in time. A site's refusal or error is raised."""
        replies = self.exchange(orders, seconds)
        return {
            site: decode_reply(site, order, replies[site])
            for site, order in orders.items()
            if site in replies
        }

    def insist(self, orders: Mapping[str, bytes], why: str) -> dict[str, Message]:
        """Repeat orders until all have a reply. A site that has done the work gives its stored one.

        Raises:
            RunError: If a site stays away for longer than `wait`. Its text includes `why`.
        """
        replies = self.ask(orders)
        until = time.monotonic() + self.wait
        while missing := [site for site in orders if site not in replies]:
            self._pause(until, missing, why)
            replies |= self.ask({site: orders[site] for site in missing})
        return {site: replies[site] for site in orders}

    def ping(self, sites: Collection[str]) -> None:
        """Find out which of some sites are there."""
        orders = dict.fromkeys(sorted(sites), encode_order("ping"))
        self.ask(orders, min(self.deadline, PING_SECONDS))

    def ping_absent(self, sites: Collection[str]) -> None:
        """Find out whether any of some sites have come back."""
        self.ping(self.away.intersection(sites))

    def await_all(self, sites: Collection[str]) -> None:
        """Give the sites that are away one deadline to come back, but only once in each absence."""
        until = time.monotonic() + self.deadline
        self.ping_absent(sites)
        while time.monotonic() < until:
            late = self.away.intersection(sites) - self._awaited
            if not late:
                break
            time.sleep(min(PAUSE_SECONDS, self.deadline))
            self.ping(late)
        self._awaited |= self.away.intersection(sites)

    def await_quorum(self, sites: Collection[str]) -> None:
        """Wait until a quorum of some sites is there, or raise `RunError` after `wait`."""
        until = time.monotonic() + self.wait
        while len(self.present(sites)) < self.quorum:
            missing = self.away.intersection(sites)
            self._pause(until, missing, f"the quorum is {self.quorum} of {len(sites)} sites")
            self.ping(missing)

    def _pause(self, until: float, missing: Collection[str], why: str) -> None:
        if time.monotonic() >= until:
            self.wait = 0  # the command's other runs need not wait again
            raise RunError(
                f"No answer came from {listed(missing)} within cluster.wait, and {why}."
                " Run the command again when they are back: it goes on from where it was."
            )
        time.sleep(PAUSE_SECONDS)
