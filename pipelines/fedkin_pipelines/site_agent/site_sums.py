"""A site's side of a secure sum: it stores its vector, checks the roster, and masks.

Two totals over different sites would show the vector of the sites between them. So a site notes
each roster on disk before it answers, and never answers another for the same occasion.
"""

import hmac
import secrets
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedkin.sites.local.masking import SiteKey
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.refusal import SiteRefusal
from fedkin.sites.protocol.sums import (
    FEWEST_SITES,
    WORD,
    Ready,
    Roster,
    SumsRule,
    Term,
    Vector,
    VectorLayout,
    smallest_roster,
)
from fedkin.storage import files, formats
from fedkin_pipelines.site_agent.approvals import Proposal
from fedkin_pipelines.site_agent.journal import Journal

ROSTERS_FOLDER = "rosters"


class Summands(NamedTuple):
    """A site's part of a sum, and the rosters that it may go to."""

    vector: Vector
    occasion: str
    """The hash of all that the sites were told alike, without the names of study and folder."""
    members: list[str]
    """The sites of the run."""
    needs_all: bool
    """Whether the roster must have all of them, as for any statistic."""


class SiteSums:
    """The vectors and the rosters in a site's folder."""

    def __init__(self, folder: Path, key: SiteKey, journal: Journal) -> None:
        self._rosters = folder / ROSTERS_FOLDER
        self._key = key
        self._journal = journal

    def store(self, summands: Summands, study_id: str) -> str:
        """Store a vector under a fresh nonce, and return that."""
        nonce = secrets.token_hex(32)
        terms = sorted(summands.vector)
        head = summands._asdict() | {"vector": terms, "study": study_id}
        words = b"".join(summands.vector[term].tobytes() for term in terms)
        self._journal.put("vector", nonce, wire.Message(head, words).encode())
        return nonce

    def ready(self, nonce: str) -> Ready:
        """Return what the site says of a stored vector."""
        summands, _ = self._load(nonce)
        return Ready(nonce, sorted(summands.vector), self._answered(summands.occasion))

    def masked(self, roster: Roster, proposal: Proposal, rule: SumsRule) -> bytes:
        """Return the site's vector under its masks, or raise `SiteRefusal` for a bad roster."""
        own = roster.ready.get(self._key.site)
        if own is None:
            raise SiteRefusal("it is not on the roster")
        summands, study_id = self._load(own.nonce)
        keys = proposal.study.keys
        if study_id != proposal.id or sorted(own.terms) != sorted(summands.vector):
            raise SiteRefusal("the roster does not describe its vector")
        if not roster.ready.keys() <= keys.keys() & set(summands.members):
            raise SiteRefusal("the roster has a site that is not in the study")
        if summands.needs_all and roster.ready.keys() != set(summands.members):
            raise SiteRefusal("this sum needs every site of the study")
        if rule != "open":
            self._check_roster(roster, proposal, rule)
            if not summands.needs_all:
                self._bind(summands.occasion, roster.names)

        layout = VectorLayout(roster.terms())
        words = layout.flatten(summands.vector)
        peers = {site: keys[site] for site in roster.names}
        return self._key.mask(words, layout, peers, roster.context(summands.occasion)).tobytes()

    def _check_roster(self, roster: Roster, proposal: Proposal, rule: SumsRule) -> None:
        keys = proposal.study.keys
        fewest = smallest_roster(len(keys))
        if len(roster.ready) < fewest or roster.fewest < FEWEST_SITES:
            raise SiteRefusal(f"its policy says `sums: {rule}`, and a sum needs {fewest} sites")
        if rule == "quorum":
            return
        for site in sorted(keys.keys() - roster.ready.keys()):
            proof = roster.excuses.get(site, {}).get(self._key.site, "")
            if not hmac.compare_digest(proof, self._key.excuse(keys[site], site, proposal.id)):
                raise SiteRefusal(
                    f"its policy says `sums: all`, and the sum lacks {site!r}, which has not"
                    " refused the study"
                )

    def _bind(self, occasion: str, names: list[str]) -> None:
        answered = self._answered(occasion)
        if answered is None:
            files.write_versioned(self._rosters / occasion, formats.ROSTERS, {"sites": names})
        elif answered != names:
            raise SiteRefusal("it has given this sum over other sites, and gives it over no others")

    def _answered(self, occasion: str) -> list[str] | None:
        path = self._rosters / occasion
        return (
            files.read_versioned(path, formats.ROSTERS, "sites")["sites"] if path.exists() else None
        )

    def _load(self, nonce: str) -> tuple[Summands, str]:
        """Return a stored vector, and the id of its study."""
        stored = self._journal.get("vector", nonce)
        if stored is None:
            raise SiteRefusal("it holds no vector under the roster's nonce")
        head, data = wire.decode(stored)
        terms = [Term(**term) for term in head["vector"]]
        ends = np.cumsum([term.words for term in terms], dtype=np.int64)
        vector = dict(zip(terms, np.split(np.frombuffer(data, WORD), ends)))
        return Summands(vector, head["occasion"], head["members"], head["needs_all"]), head["study"]
