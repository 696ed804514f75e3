"""The start of a study: the sites introduce themselves, and each decides whether it takes part."""

import time
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from fedkin.core.errors import RunError
from fedkin.sites.coordinator.site_pool import SitePool
from fedkin.sites.coordinator.stored_replies import StoredReplies
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.refusal import SiteRefusal
from fedkin.sites.protocol.study import Decision, Introduction, Study
from fedkin.sites.protocol.sums import SumsRule, smallest_roster
from fedkin.sites.quoting import listed
from fedkin.storage import files, formats

POLL_SECONDS = 2.0
"""The wait between two questions to a site whose administrator has not decided yet."""
Introductions = Mapping[str, Introduction]


@dataclass(frozen=True)
class Enrolment:
    """Who takes part in a study, and who does not."""

    members: Introductions
    notices: list[str]
    """A sentence for each site that is out."""

    @property
    def sums(self) -> SumsRule:
        """The strictest rule for sums among the members."""
        return strictest(self.members)

    @property
    def with_budget(self) -> list[str]:
        """The members that have a privacy budget."""
        return [site for site, introduction in self.members.items() if introduction.has_budget]


def strictest(sites: Introductions) -> SumsRule:
    """Return the strictest of some sites' rules for sums."""
    rules = {introduction.sums for introduction in sites.values()}
    return min(rules, key=get_args(SumsRule).index, default="open")


def introduce(sites: SitePool, file: Path) -> dict[str, Introduction]:
    """Return what each site says of itself. For one that is away, `file` has what it last said."""
    names = list(sites.transport.sites)
    known = {}
    if file.exists():
        stored = files.read_versioned(file, formats.SITE_KEYS, "sites")["sites"]
        known = {site: wire.typed(Introduction, stored[site]) for site in names if site in stored}
    sites.ping(names)
    sites.await_all(names)
    sites.await_quorum(names)
    orders = dict.fromkeys(sites.present(names), sites.order("introduce"))
    replies = sites.ask(orders, sites.setup_deadline)
    known |= {site: reply.typed(Introduction) for site, reply in replies.items()}
    content = {site: asdict(introduction) for site, introduction in known.items()}
    files.write_versioned(file, formats.SITE_KEYS, {"sites": content})
    return dict(sorted(known.items()))


def enrol(
    sites: SitePool, replies: StoredReplies, study: Study, invited: Introductions
) -> Enrolment:
    """Propose a study, wait for the sites' decisions, and set the pool up for those who approve.

    Raises:
        SiteRefusal: If so many sites decline that the others cannot go on.
        RunError: If they have not decided within the pool's `wait`.
    """
    sites.study = wire.name_of(study)
    decisions = _await_decisions(sites, replies, study, invited)
    members = {site: invited[site] for site in sorted(_in_state(decisions, "approved"))}
    undecided = invited.keys() - members.keys() - _in_state(decisions, "declined")
    sums = strictest(members)
    quorum = _quorum(sites, sums, len(invited))
    if undecided and (sums == "all" or len(members) < quorum):
        raise RunError(_why_stuck(sites, undecided))

    excuses = {site: decisions[site].excuse for site in _in_state(decisions, "declined")}
    sites.members = list(members)
    sites.excuses = excuses
    sites.sums = sums
    sites.quorum = len(members) if sums == "all" else quorum
    sites.smallest_roster = smallest_roster(len(invited))
    notices = [
        f"{site!r} is out of this study: {decisions[site].reason}." for site in sorted(excuses)
    ]
    absent = sites.away.intersection(sites.transport.sites) - members.keys() - excuses.keys()
    if absent:
        notices.append(
            f"{listed(absent)} did not answer at the start, and took no part in this study."
        )
    if undecided - absent:
        notices.append(
            f"{listed(undecided - absent)} did not decide in time, and took no part in this study."
        )
    return Enrolment(members, notices)


def _await_decisions(
    sites: SitePool, replies: StoredReplies, study: Study, invited: Introductions
) -> dict[str, Decision]:
    """Ask again and again, until nobody is left to wait for or the time is up."""
    order = sites.order("propose", study)
    until = time.monotonic() + sites.wait
    decisions: dict[str, Decision] = {}
    undecided = list(invited)
    announced = None
    while True:
        answers = replies.available(order, undecided)
        decisions |= {site: reply.typed(Decision) for site, reply in answers.items()}
        declined = _in_state(decisions, "declined")
        remaining = {site: invited[site] for site in invited if site not in declined}
        sums = strictest(remaining)
        quorum = _quorum(sites, sums, len(invited))
        if declined and len(remaining) < quorum:
            raise SiteRefusal(_too_few_left(decisions, len(remaining), quorum))

        undecided = [site for site in remaining if site not in _in_state(decisions, "approved")]
        present = sites.present(undecided)
        needs_the_absent = sums == "all" or len(remaining) - len(undecided) + len(present) < quorum
        awaited = undecided if needs_the_absent else present
        if present and present != announced:
            sites.say(
                f"Waiting for {listed(present)} to approve the study {sites.study[:8]}."
                " A site's administrator sees it with `fedkin sites review`."
            )
        announced = present
        if not awaited or time.monotonic() >= until:
            return decisions
        time.sleep(min(POLL_SECONDS, sites.wait))
        sites.ping_absent(undecided)


def _in_state(decisions: Mapping[str, Decision], state: str) -> set[str]:
    return {site for site, decision in decisions.items() if decision.state == state}


def _quorum(sites: SitePool, sums: SumsRule, invited: int) -> int:
    """Return the fewest sites with which the study can go on."""
    if sums == "open":
        return max(sites.quorum, min(2, invited))
    return max(sites.quorum, smallest_roster(invited))


def _too_few_left(decisions: Mapping[str, Decision], remaining: int, quorum: int) -> str:
    sites_by_reason: dict[str, list[str]] = {}
    for site in sorted(_in_state(decisions, "declined")):
        sites_by_reason.setdefault(decisions[site].reason, []).append(site)
    refusals = [
        f"The site {names[0]!r} refuses: {reason}."
        + (f" The same holds at {listed(names[1:])}." if names[1:] else "")
        for reason, names in sites_by_reason.items()
    ]
    return f"{' '.join(refusals)} That leaves {remaining} site(s), and the study needs {quorum}."


def _why_stuck(sites: SitePool, undecided: Collection[str]) -> str:
    present = sites.present(undecided)
    absent = set(undecided).difference(present)
    causes = []
    if present:
        causes.append(f"no decision on the study {sites.study[:8]} came from {listed(present)}")
    if absent:
        causes.append(f"no answer came from {listed(absent)}")
    return (
        f"Within cluster.wait, {' and '.join(causes)}. The study cannot begin without them."
        " Run the same command again when they have decided: the study still waits for them."
    )
