"""The driver's way to the sites: deadlines, the quorum, and who is away."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedkin.core.errors import RunError
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.wire import Message, SiteRefusal

PING_SECONDS, PAUSE_SECONDS = 2.0, 0.2
SETUP_SECONDS = 60.0
"""The least that a site gets to read its file or to build a run, however short a round's deadline is."""


class Transport(Protocol):
    """Moves bytes, and understands none of them."""

    sites: list[str]

    def exchange(self, orders: Mapping[str, bytes], seconds: float) -> dict[str, bytes]:
        """The answers that came in time."""

    def close(self) -> None:
        """It opens again when it is next used."""


def order(kind: str, common: Any = None, own: Any = None, pack: bytes = b"") -> bytes:
    """`common` is what all sites are told."""
    return Message({"kind": kind, "common": common, "own": own}, pack).encode()


def listed(sites: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(sites)))


def read(site: str, asked: bytes, data: bytes) -> Message:
    try:
        answer = wire.decode(data)
        if answer.head.get("order") != wire.id_of(asked):
            raise SiteRefusal("it is the answer to another order")
    except SiteRefusal as error:
        raise SiteRefusal(f"The answer of the site {site!r} is not taken: {error}.") from error
    if "refusal" in answer.head:
        raise SiteRefusal(f"The site {site!r} refuses: {answer.head['refusal']!s:.500}.")
    if "answer" not in answer.head:
        raise RunError(
            f"The site {site!r} met an error. Its text may quote rows, so it stays there: the site's administrator"
            f" finds it in errors.log, under {wire.id_of(asked)}."
        )
    return answer


@dataclass
class SitePool:
    carrier: Transport
    deadline: float
    quorum: int
    wait: float
    """For how long a study that cannot go on waits."""
    say: Callable[[str], None]
    away: set[str] = field(default_factory=set)
    """The sites that missed their last order."""
    _awaited: set[str] = field(default_factory=set)
    """Those of them that have been given a whole deadline to come back."""

    def exchange(
        self, orders: Mapping[str, bytes], seconds: float | None = None
    ) -> dict[str, bytes]:
        found = self.carrier.exchange(orders, seconds or self.deadline) if orders else {}
        for site in orders:
            if (site in found) == (site in self.away):
                self.say(f"The site {site!r} {'is back' if site in found else 'does not answer'}.")
        self.away = (self.away | orders.keys()) - found.keys()
        self._awaited &= self.away
        return found

    def ask(self, orders: Mapping[str, bytes], seconds: float | None = None) -> dict[str, Message]:
        """The answers that came before the deadline. A refusal or an error is raised."""
        found = self.exchange(orders, seconds)
        return {site: read(site, orders[site], found[site]) for site in orders if site in found}

    def insist(self, orders: Mapping[str, bytes], why: str) -> dict[str, Message]:
        """All answers. A site that has done the work already gives its stored answer."""
        found, until = self.ask(orders), time.monotonic() + self.wait
        while missing := [site for site in orders if site not in found]:
            self._pause(until, missing, why)
            found |= self.ask({site: orders[site] for site in missing})
        return {site: found[site] for site in orders}

    def ping(self, sites: Collection[str]) -> None:
        self.ask(dict.fromkeys(sorted(sites), order("ping")), min(self.deadline, PING_SECONDS))

    def await_all(self, sites: Collection[str]) -> None:
        """Those who are away get one deadline to come, once in each absence."""
        until = time.monotonic() + self.deadline
        self.ping(self.away.intersection(sites))
        while (late := self.away.intersection(sites) - self._awaited) and time.monotonic() < until:
            time.sleep(min(PAUSE_SECONDS, self.deadline))
            self.ping(late)
        self._awaited |= self.away.intersection(sites)

    def await_quorum(self, sites: Collection[str]) -> None:
        until = time.monotonic() + self.wait
        while len(sites) - len(missing := self.away.intersection(sites)) < self.quorum:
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
