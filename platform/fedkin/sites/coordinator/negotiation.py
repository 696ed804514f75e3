"""The driver's side of the agreement: from the sites' summaries to the classes, the split and the preprocessing."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from fedkin.core.errors import InputError, RunError
from fedkin.core.names import NUMBER, fold, place_of
from fedkin.data import labels
from fedkin.data.settings import ENOUGH, Data, Split
from fedkin.data.tabular.cells import STRAIGHT
from fedkin.data.tabular.columns import Field
from fedkin.sites.coordinator.site_pool import SETUP_SECONDS, SitePool, listed, order, read
from fedkin.sites.protocol import masked_sums, wire
from fedkin.sites.protocol.agreement import Agreement, MaskedSumsReply, Outline, Survey
from fedkin.sites.protocol.wire import Kind
from fedkin.storage import files

MOST_CODES = 50


@dataclass
class Negotiation:
    link: SitePool
    memory: Path
    """Earlier answers, by which a study resumes while one of its sites is away."""
    notices: dict[str, None] = dataclasses.field(default_factory=dict)

    def _compare(self, column: str, told: Mapping[str, Sequence[str]]) -> None:
        """Each of two sites has a value that the other does not tell of."""
        told = {site: own for site, own in told.items() if own}
        if (
            not any(own[1:] for own in told.values())
            or len(set().union(*told.values())) > MOST_CODES
        ):
            return
        for (one, first), (other, second) in itertools.combinations(told.items(), 2):
            mine, theirs = (
                [x for x in a if place_of(x, b) is None]
                for a, b in ((first, second), (second, first))
            )
            if mine and theirs:
                self.notices[
                    f"The sites disagree in column {column!r}: {one!r} has {listed(mine)}, and {other!r} has"
                    f" {listed(theirs)}. If they are spellings of the same things, set data.recode."
                ] = None
                return

    def _ask(
        self, kind: type[Kind], sites: Sequence[str], step: str, agreed: Agreement, **more: Any
    ) -> dict[str, Kind]:
        """Of a survey, only the answers that there are."""
        asked, link = order(step, {"agreement": agreed, **more}), self.link
        kept = {site: self.memory / wire.name_of(site, wire.id_of(asked)) for site in sites}
        found = link.exchange(
            {site: asked for site in sites if site not in link.away},
            max(link.deadline, SETUP_SECONDS),
        )
        found = {site: path.read_bytes() for site, path in kept.items() if path.exists()} | found
        answers = {site: read(site, asked, found[site]) for site in sites if site in found}
        if step != "survey":
            why = f"a new split needs all who began the study. Without {self.memory}, it begins among those who are there"
            answers |= link.insist({site: asked for site in sites if site not in found}, why)
        for site, answer in answers.items():
            files.write(kept[site], answer.encode())
        return {
            site: wire.typed(kind, answers[site].head["answer"])
            for site in sites
            if site in answers
        }

    def _total(self, step: str, agreed: Agreement, **more: Any) -> list[Fraction]:
        answers = self._ask(MaskedSumsReply, agreed.names, step, agreed, **more).values()
        if (found := masked_sums.total(step, (answer.hidden for answer in answers))) is None:
            raise RunError("A site's answer lacks its sums.")
        return found

    def begin(self, data: Data, split: Split, pool: str | None) -> Agreement:
        """Who takes part, the columns and the labels."""
        link, agreed = self.link, Agreement(data, Split(by=split.by, column=split.column))
        sites = list(link.carrier.sites)
        link.ping(sites)
        link.await_all(sites)
        link.await_quorum(sites)
        found = self._ask(Survey, sites, "survey", agreed)
        if len(found) < 2:
            raise RunError(
                f"A study needs two sites, and no answer came from {listed(set(sites) - found.keys())}."
            )
        for site, own in found.items():
            if own.member.name != site:
                raise RunError(f"The site {site!r} answers under another name.")
            if pool and own.pool != pool:
                has = "another file as its pool" if own.pool else "no pool"
                raise InputError(
                    f"The site {site!r} has {has}. It must join with --pool, and a copy of data.pool."
                )
        _check_names(data, found.values())
        found = {site: found[site] for site in (in_order(found) if data.client else sorted(found))}
        agreed = replace(
            agreed, members=[own.member for own in found.values()], pool=pool, fields=_fields(found)
        )
        agreed = replace(agreed, labels=_labels(agreed, found.values()))
        self._compare(data.labels[0], {site: own.classes for site, own in found.items()})
        if sites := [site for site, own in found.items() if own.unlabelled]:
            self.notices[f"At {listed(sites)}, some rows have no label and are left out."] = None
        if sites := [site for site, own in found.items() if own.noted]:
            self.notices[
                f"At {listed(sites)}, the site's own console has notes on its file. Ask for them."
            ] = None
        if agreed.task.has_row_classes and len(agreed.labels) == 2:
            either = {
                labels.positive(data.positive, np.array([0, 1, x]), agreed.labels) for x in (0, 1)
            }
            if len(either) > 1:  # the classes' totals would give away a site's small count
                raise InputError(
                    f"On real sites, set data.positive to the outcome: one of {listed(agreed.labels)}."
                )
            return replace(agreed, positive=either.pop())
        if data.positive is not None and not agreed.task.has_times:
            raise InputError(
                "data.positive is for a label with two classes. data.recode can merge classes."
            )
        return agreed

    def complete(self, agreed: Agreement, split: Split, seed: int, balanced: bool) -> Agreement:
        """One split's sizes, and what `Preprocessing.fit` would find on its pooled training rows."""
        agreed = replace(agreed, split=split, seed=seed)
        outlines = list(self._ask(Outline, agreed.names, "outline", agreed).values())
        if any(
            {len(x.categories), len(x.gaps), len(x.enough)} != {len(agreed.fields)}
            for x in outlines
        ):
            raise RunError("A site's outline is not of the agreed columns.")
        numeric = [place for place, field in enumerate(agreed.fields) if field.numeric]
        large = {place: sum(own.enough[place] for own in outlines) for place in numeric}
        unsure = [place for place in numeric if large[place] < min(2, len(outlines) - 1)]
        few = dict(zip(unsure, self._total("few", agreed, places=unsure))) if unsure else {}
        # A mean takes in a site's few values only if enough people of the other sites hide them.
        everyone = [
            i
            for i in numeric
            if large[i] > 1 or few.get(i, 0) >= (ENOUGH if large[i] else 2 * ENOUGH - 1)
        ]
        places = [place for place in numeric if place in everyone or large[place]]
        sums = self._total("moments", agreed, places=places, everyone=everyone)
        scales = [_scale(*sums[start : start + 3]) for start in range(0, len(sums), 3)]
        columns: list[dict[str, Any]] = []
        for place, field in enumerate(agreed.fields):
            gaps = any(own.gaps[place] for own in outlines)
            if not field.numeric:
                self._compare(
                    field.name,
                    {site: x.categories[place] for site, x in zip(agreed.names, outlines)},
                )
                columns.append(
                    {
                        "categories": sorted(
                            {*[""] * gaps}.union(*(x.categories[place] for x in outlines))
                        )
                    }
                )
            elif place in places:
                columns.append(
                    dict(zip(("mean", "deviation"), scales[places.index(place)]), gaps=gaps)
                )
            else:
                columns.append({"unused": True})
        balanced = balanced and agreed.task.counts_labels
        return replace(
            agreed,
            sizes=[own.sizes for own in outlines],
            events=[own.events for own in outlines],
            columns=columns,
            scale=scales[-1] if agreed.task.has_measurement else None,
            balance=list(map(int, self._total("balance", agreed))) if balanced else None,
        )


def _scale(count: Fraction, total: Fraction, squares: Fraction) -> tuple[float, float]:
    mean = total / count
    deviation = math.sqrt(max(float(squares / count - mean**2), 0))
    return float(mean), 1.0 if deviation <= max(1e-12 * abs(mean), 1e-36) else deviation


def in_order(names: Iterable[str]) -> list[str]:
    """As the values of a column are."""
    numeric = all(NUMBER.fullmatch(fold(name)) for name in names)
    return sorted(
        names,
        key=lambda name: (
            float(fold(name)) if numeric else 0,
            fold(name).translate(STRAIGHT),
            name,
        ),
    )


def _check_names(data: Data, surveys: Iterable[Survey]) -> None:
    known = {name for survey in surveys for name in survey.known}
    for key in ("rename", "drop", "categorical", "recode", "trust"):
        for name in (name for name in getattr(data, key) or () if name not in known):
            raise InputError(f"data.{key} names the column {name!r}, which no site has.")


def _fields(surveys: dict[str, Survey]) -> list[Field]:
    theirs = {
        site: {fold(field.name): field for field in survey.fields}
        for site, survey in surveys.items()
    }
    found = []
    for key in sorted(set().union(*theirs.values())):
        (site, first), *others = ((site, own[key]) for site, own in theirs.items() if key in own)
        for other in (
            x
            for x, own in theirs.items()
            if key not in own and key not in map(fold, surveys[x].empty)
        ):
            raise InputError(
                f"The site {site!r} has the column {first.name!r} and {other!r} does not. Give two names of one column"
                " the same name in data.rename: {old: new}, or name it in data.drop."
            )
        for other, field in (pair for pair in others if pair[1].kind != first.kind):
            raise InputError(
                f"Column {first.name!r} is a {first.kind} at the site {site!r} and a {field.kind} at {other!r}. Name it"
                " in data.categorical or data.drop, or give its odd cells a value in data.recode."
            )
        every = [first, *(field for _, field in others)]
        if len(units := {field.unit for field in every} - {""}) > 1:
            raise InputError(
                f"The sites have column {first.name!r} in different units: {listed(units)}."
            )
        found.append(
            replace(first, unit=min(units, default=""), limits=any(field.limits for field in every))
        )
    if not found:
        raise InputError("The sites have no column left to predict from.")
    return found


def _labels(agreed: Agreement, surveys: Iterable[Survey]) -> list[str]:
    if not agreed.task.has_row_classes:
        return list(agreed.task.fixed_labels or agreed.data.labels)
    found: list[str] = []
    for survey in surveys:
        alike = Counter(map(fold, survey.classes))
        for name in survey.classes:
            is_kept_apart = alike[fold(name)] > 1 and name not in found
            if is_kept_apart or place_of(name, found) is None:
                found.append(name)
    if len(found) < 2:
        raise InputError(
            f"data.label has {len(found)} class(es) with {ENOUGH} people at one site, and two are needed."
            " For a measurement, set data.task=regression."
        )
    return in_order(found)
