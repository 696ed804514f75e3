"""The coordinator's side of the agreement: it asks the sites, and has their summaries merged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

from fedkin.core.errors import InputError, RunError
from fedkin.data.settings import ENOUGH, Data, Split
from fedkin.sites.coordinator.site_pool import SitePool
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.agreement import Agreement, Outline, Survey
from fedkin.sites.protocol.masked_sums import MaskedSum
from fedkin.sites.protocol.messages import MaskedSumsReply, decode_reply, encode_order
from fedkin.sites.protocol.placeholder_data import PARTS
from fedkin.sites.protocol.wire import Kind, Message
from fedkin.sites.quoting import listed
from fedkin.sites.site_data import SiteData
from fedkin.storage import files


class Negotiation:
    """Brings the sites to an agreement: `begin` once for a study, and `complete` for each split.

    Args:
        sites: The way to the sites.
        site_data: Their kind of data.
        reply_folder: Where their replies are kept, so that a study resumes while a site is away.
    """

    def __init__(self, sites: SitePool, site_data: SiteData, reply_folder: Path) -> None:
        self.sites = sites
        self.site_data = site_data
        self._reply_folder = reply_folder
        self._notices: dict[str, None] = {}

    def begin(self, data: Data, split: Split, pool: str | None) -> Agreement:
        """Agree on who takes part, on the inputs and on the labels.

        Args:
            data: How the sites are to read their files.
            split: Only the columns that it names matter here.
            pool: The digest of the public file that every site must hold, if there is one.
        """
        draft = Agreement(data, Split(by=split.by, column=split.column))
        names = list(self.sites.transport.sites)
        self.sites.ping(names)
        self.sites.await_all(names)
        self.sites.await_quorum(names)

        order = encode_order("survey", {"agreement": draft})
        surveys = self._keep_and_read(Survey, order, self._available_replies(order, names))
        if len(surveys) < 2:
            silent = set(names) - surveys.keys()
            raise RunError(f"A study needs two sites, and no answer came from {listed(silent)}.")
        for site, survey in surveys.items():
            _check_survey(site, survey, pool)
        return self.site_data.merge_surveys(replace(draft, pool=pool), surveys, self._note)

    def complete(self, draft: Agreement, split: Split, seed: int, balanced: bool) -> Agreement:
        """Agree on one split's sizes and preprocessing.

        Args:
            draft: What `begin` gave.
            split: How each site is to split its rows.
            seed: The seed of that split.
            balanced: Whether the run weights its classes, and so needs their counts.
        """
        agreement = replace(draft, split=split, seed=seed)
        outlines = self._ask_members(Outline, "outline", agreement)
        total = partial(self._masked_total, agreement)
        return self.site_data.merge(agreement, outlines, total, self._note, balanced)

    def notices_of(self, agreement: Agreement) -> Iterator[str]:
        """Yield what the analyst should know of a complete agreement."""
        yield from self._notices
        absent = set(self.sites.transport.sites) - set(agreement.names)
        if absent:
            yield f"{listed(absent)} did not answer at the start, and has no part in this study."
        yield from _small_part_notices(agreement)
        yield from self.site_data.notices(agreement)
        if agreement.split.stratify and not agreement.task.strata_by_row:
            yield (
                "Each site stratifies by its own labels alone, so the split is not the one that a"
                " simulation draws."
            )

    def _note(self, notice: str) -> None:
        self._notices[notice] = None

    def _masked_total(self, agreement: Agreement, statistic: str, **details: Any) -> list[Fraction]:
        replies = self._ask_members(MaskedSumsReply, statistic, agreement, **details)
        masked = {site: reply.hidden for site, reply in replies.items()}
        total = MaskedSum(statistic, agreement.names).total(masked)
        if total is None:
            raise RunError("A site's answer lacks its sums.")
        return total

    def _ask_members(
        self, reply_type: type[Kind], kind: str, agreement: Agreement, **details: Any
    ) -> dict[str, Kind]:
        """Return every member's reply to an order, and wait for those that have none stored."""
        order = encode_order(kind, {"agreement": agreement, **details})
        replies = self._available_replies(order, agreement.names)
        missing = [site for site in agreement.names if site not in replies]
        why = (
            f"a new split needs all who began the study. Without {self._reply_folder}, it begins"
            " among those who are there"
        )
        replies |= self.sites.insist(dict.fromkeys(missing, order), why)
        in_order = {site: replies[site] for site in agreement.names}
        return self._keep_and_read(reply_type, order, in_order)

    def _available_replies(self, order: bytes, names: Sequence[str]) -> dict[str, Message]:
        """Return the replies of the sites that are there, and the stored ones of the others."""
        orders = dict.fromkeys(self.sites.present(names), order)
        fresh = self.sites.exchange(orders, self.sites.setup_deadline)
        replies = {}
        for site in names:
            stored = self._reply_path(site, order)
            if site in fresh:
                replies[site] = decode_reply(site, order, fresh[site])
            elif stored.exists():
                replies[site] = decode_reply(site, order, stored.read_bytes())
        return replies

    def _keep_and_read(
        self, reply_type: type[Kind], order: bytes, replies: Mapping[str, Message]
    ) -> dict[str, Kind]:
        for site, reply in replies.items():
            files.write(self._reply_path(site, order), reply.encode())
        return {
            site: wire.typed(reply_type, reply.head["answer"]) for site, reply in replies.items()
        }

    def _reply_path(self, site: str, order: bytes) -> Path:
        return self._reply_folder / wire.name_of(site, wire.id_of(order))


def _check_survey(site: str, survey: Survey, pool: str | None) -> None:
    if survey.member.name != site:
        raise RunError(f"The site {site!r} answers under another name.")
    if pool and survey.pool != pool:
        problem = "another file as its pool" if survey.pool else "no pool"
        raise InputError(
            f"The site {site!r} has {problem}. It must join with --pool, and a copy of data.pool."
        )


def _small_part_notices(agreement: Agreement) -> Iterator[str]:
    shares = {"validation": agreement.split.validation, "test": agreement.split.test}
    for place, part in enumerate(PARTS):
        small = [
            site for site, sizes in zip(agreement.names, agreement.sizes) if sizes[place] < ENOUGH
        ]
        if shares.get(part) and small:
            yield (
                f"With under {ENOUGH} {part} rows, {listed(small)} tells no {part} score, and is"
                " in no total."
            )
