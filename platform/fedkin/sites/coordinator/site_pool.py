"""The coordinator's way to the sites: deadlines, the quorum, who is away, and secure sums."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from fedkin.core import trees
from fedkin.core.errors import RunError
from fedkin.sites.protocol.messages import OrderHead, SiteReply, decode_reply, not_taken
from fedkin.sites.protocol.sums import FEWEST_SITES, Roster, SumsRule, SumTotals, VectorLayout
from fedkin.sites.protocol.wire import Message
from fedkin.sites.quoting import listed

NEEDS_EVERY_SITE = "a site's policy says `sums: all`, so every sum needs every site"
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


class SitesGone(RunError):
    """Some sites that a step needs have stayed away for as long as the study waits."""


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
    study: str = ""
    """The id of the study, once it has been proposed."""
    members: list[str] = field(default_factory=list)
    """The sites that have approved it."""
    sums: SumsRule = "all"
    """The strictest rule for sums among them."""
    smallest_roster: int = FEWEST_SITES
    """The fewest sites over which they give a secure sum of weights."""
    excuses: dict[str, dict[str, str]] = field(default_factory=dict)
    """The proofs with which the other sites have declined the study."""
    away: set[str] = field(default_factory=set)
    """The sites that missed their last order."""
    _awaited: set[str] = field(default_factory=set)
    """Those of the absent sites that have been given a whole deadline to come back."""

    @property
    def setup_deadline(self) -> float:
        """The seconds that a site has to read its file, or to build a run."""
        return max(self.deadline, SETUP_SECONDS)

    def order(self, kind: str, common: Any = None, own: Any = None, pack: bytes = b"") -> bytes:
        """Return an order of this study as bytes. The arguments are those of `OrderHead`."""
        return Message(trees.fields_of(OrderHead(kind, self.study, common, own)), pack).encode()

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

    def ask(
        self, orders: Mapping[str, bytes], seconds: float | None = None
    ) -> dict[str, SiteReply]:
        """Return the replies that came in time. A site's refusal or error is raised."""
        replies = self.exchange(orders, seconds)
        return {
            site: decode_reply(site, order, replies[site])
            for site, order in orders.items()
            if site in replies
        }

    def insist(self, orders: Mapping[str, bytes], why: str) -> dict[str, SiteReply]:
        """Repeat orders until all have a reply. A site that has done the work gives its stored one.

        Raises:
            RunError: If a site stays away for longer than `wait`. Its text includes `why`.
        """
        replies = self.ask(orders)
        for missing in self.waiting_for(lambda: orders.keys() - replies.keys(), why):
            replies.update(self.ask({site: orders[site] for site in orders if site in missing}))
        return {site: replies[site] for site in orders}

    def sum(self, replies: Mapping[str, SiteReply], why: str | None = None) -> SumTotals:
        """Return the totals of the vectors that some sites have stored along with their replies.

        The roster is never made smaller, since two totals would show the vector of the site
        between them. With a `why`, a site that is lost now is waited for.

        Raises:
            SitesGone: If a site does not give its part.
        """
        ready = {}
        for site, reply in replies.items():
            if reply.ready is None:
                raise not_taken(site, "it has no part of the sum")
            ready[site] = reply.ready
        roster = Roster(ready, 1 if self.sums == "open" else FEWEST_SITES, self.excuses)
        terms = roster.terms()
        if not terms:
            return SumTotals()
        orders = dict.fromkeys(ready, self.order("sum", roster))
        masked = self.insist(orders, why) if why else self.ask(orders)
        if len(masked) < len(orders):
            raise SitesGone(f"No answer came from {listed(orders.keys() - masked.keys())}.")
        return VectorLayout(terms).totals({site: reply.pack for site, reply in masked.items()})

    def ping(self, sites: Collection[str]) -> None:
        """Find out which of some sites are there."""
        orders = dict.fromkeys(sorted(sites), self.order("ping"))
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

        def lacking() -> Collection[str]:
            return self.away.intersection(sites) if len(self.present(sites)) < self.quorum else ()

        why = f"the quorum is {self.quorum} of {len(sites)} sites"
        if self.study and self.sums == "all":
            why = NEEDS_EVERY_SITE
        for missing in self.waiting_for(lacking, why):
            self.ping(missing)

    def waiting_for(
        self, missing: Callable[[], Collection[str]], why: str
    ) -> Iterator[Collection[str]]:
        """Yield the sites that are `missing` after each pause, until there are none.

        Raises:
            SitesGone: After `wait` seconds. Its text includes `why`.
        """
        until = time.monotonic() + self.wait
        while sites := missing():
            if time.monotonic() >= until:
                self.wait = 0  # the command's other runs need not wait again
                raise SitesGone(
                    f"No answer came from {listed(sites)} within cluster.wait, and {why}."
                    " Run the command again when they are back: it goes on from where it was."
                )
            time.sleep(PAUSE_SECONDS)
            yield sites
