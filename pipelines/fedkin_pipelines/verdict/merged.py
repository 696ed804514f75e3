"""Evidence from real sites, whose predictions stay with them: the sums that intervals need, for each two runs."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedkin.data.settings import ENOUGH
from fedkin.storage import files, formats
from fedkin.storage.stores import Place

FILE, FEWEST = "evidence.json", ENOUGH


@dataclass(frozen=True)
class Subject:
    """A run's predictions, or the trivial predictor's on its rows."""

    name: str
    run: str
    guessed: bool
    split: str
    metric: str
    family: str
    """Shared by the splits that differ only in their seed and fold."""
    roster: list[str]
    """The sites that have a score."""


@dataclass(frozen=True)
class Inquiry:
    study: str
    token: str
    subjects: list[Subject]
    reported: dict[str, dict[str, Any]]
    """The command's runs, and what sets each apart."""
    totals: dict[str, list[float]] = field(default_factory=dict)


def name_of(run: Mapping[str, Any]) -> str:
    """It changes with whatever could change the run's predictions."""
    config = run["config"]
    facts = [
        run[key]
        for key in ("digest", "unscored_sites", "selected_round", "partition_digest", "metric")
    ]
    return files.digest(
        json.dumps(
            [facts, config["method"], config["model"], config["train"]], sort_keys=True
        ).encode()
    )[:16]


def key(*names: str | None) -> str:
    return " ".join(sorted(set(filter(None, names))))


def pairs(subjects: Sequence[Subject]) -> Iterator[tuple[Subject, Subject | None]]:
    """Each by itself, and each two that were tested on the same rows."""
    yield from ((subject, None) for subject in subjects)
    for one, other in itertools.combinations(subjects, 2):
        if (one.split, one.metric) == (other.split, other.metric):
            yield one, other


class InfluenceSums(NamedTuple):
    """In a `Sample`, it takes the place of each row's influence."""

    name: str
    split: str
    rows: int
    spreads: Mapping[str, Sequence[float]]
    """By the `key` of a subject or of a pair: sums of the 2nd and 4th powers of people's centred influence."""
    shared: Mapping[str, int]
    """By the `key` of a split or of two: the people that both test."""
    distinct: Mapping[str, int]
    """By the `key` of all splits of a family: the people that any tests."""

    def minus(self, other: "InfluenceSums") -> "InfluenceSums | None":
        gap = (
            (0.0, 0.0) if other.name == self.name else self.spreads.get(key(self.name, other.name))
        )
        return self._replace(spreads={self.name: gap}) if gap else None


def times_tested(splits: Sequence[InfluenceSums]) -> tuple[float, float] | None:
    """How often a person is tested, and how often again beside a given time. Of some splits, the first is a bound."""
    both = [
        one.shared.get(key(one.split, other.split))
        for one, other in itertools.product(splits, repeat=2)
    ]
    if None in both:
        return None
    tests, squares = sum(own.shared[own.split] for own in splits), sum(filter(None, both))
    people = splits[0].distinct.get(key(*(own.split for own in splits))) or tests**2 / squares
    return tests / people, squares / tests - 1


def stored(folder: Place, run: Mapping[str, Any]) -> dict[str, Any]:
    """A run's evidence, as far as it is there and is this run's."""
    with suppress(files.Unreadable):
        found = files.read_versioned(
            folder / FILE, formats.EVIDENCE, "name", "split", "sites", "overall", "trivial"
        )
        if found["name"] == name_of(run):
            return found
    return {"sites": {}, "overall": None, "trivial": None}


def sums_of(evidence: Mapping[str, Any], own: Mapping[str, Any]) -> InfluenceSums:
    """`own` is one site's part of the evidence, or that of all."""
    return InfluenceSums(
        evidence["name"],
        evidence["split"],
        own["rows"],
        own["spreads"],
        own["shared"],
        own["distinct"],
    )
