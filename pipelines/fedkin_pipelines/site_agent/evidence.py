"""A site's part in the verdict: sums over its held-out predictions, from which the analyst gets the same intervals."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from fedkin.data.settings import ENOUGH
from fedkin.sites.protocol import wire
from fedkin.sites.protocol.masked_sums import MaskedValues, Masks
from fedkin.storage import packs
from fedkin.tasks.measure import Measure
from fedkin.tasks.scores import ClientMetrics, defined
from fedkin.tasks.task import Task
from fedkin_pipelines.results.predictions import Predictions
from fedkin_pipelines.site_agent.journal import Journal
from fedkin_pipelines.site_agent.runtime import SiteRuntime
from fedkin_pipelines.verdict import evidence, merged
from fedkin_pipelines.verdict.intervals import Sample
from fedkin_pipelines.verdict.merged import Inquiry, Subject

WIDEST_STEP = 0.5


def keep(journal: Journal, token: str, name: str, run: SiteRuntime, marks: ClientMetrics) -> None:
    """Apart from the site's results, where another analyst's run of the same name would replace them."""
    task, rows, test = run.setup.task, run.rows, run.rows.parts["test"]
    held = Predictions(
        test,
        np.zeros_like(test),
        test if rows.groups is None else rows.groups[test],
        (marks.held or {})["test"],
        rows.labels[test],
    )
    about = {"labels": task.labels, "task": task.described(), "metric": task.metric}
    pack = packs.pack(
        held=list(held), about=about, trivial=task.trivial(rows.labels[rows.parts["train"]])
    )
    journal.put("held", wire.name_of(token, name), pack)


class SiteEvidence:
    def __init__(self, journal: Journal, inquiry: Inquiry, masks: Masks) -> None:
        self._inquiry, self._masks = inquiry, masks
        self._held: dict[str, tuple[Subject, Measure, Predictions]] = {}
        for subject in (x for x in inquiry.subjects if masks.site in x.roster):
            if pack := journal.get("held", wire.name_of(inquiry.token, subject.run)):
                found = packs.Unpacker({})(pack)
                task, held = evidence.task_of(found["about"]), Predictions(*found["held"])
                if subject.guessed:
                    held = held._replace(
                        predictions=task.constant(found["trivial"], held.predictions)
                    )
                if len(held.rows) >= merged.FEWEST:
                    self._held[subject.name] = subject, _discreet(task, held.labels), held

    def totals(self) -> dict[str, Any]:
        """Towards each subject's score over all sites."""
        hidden = MaskedValues()
        for name, (subject, measure, held) in self._held.items():
            value, weight = measure.value(held.predictions, held.labels), _weight(measure, held)
            stat = measure.stat(held.predictions, held.labels).tolist()
            hidden |= self._masks.hide(
                name,
                subject.roster,
                stat if measure.merge == "sums" else [weight and weight * value, weight],
            )
        return {"hidden": hidden}

    def _in_total(self, name: str) -> Sample | None:
        """This site's rows' influence on the score over all sites."""
        (_, measure, held), total = self._held[name], np.array(self._inquiry.totals.get(name, ()))
        if not len(total):
            return None
        if measure.merge == "sums":
            falls = measure.result(total) - measure.result(
                total - measure.terms(held.predictions, held.labels)
            )
            return Sample(0, 0, np.where(np.isfinite(falls), falls, 0), held.units)
        share = _weight(measure, held) / total[1] if total[1] else 0.0
        return Sample(0, 0, share * measure.influence(held.predictions, held.labels)[1], held.units)

    def _pairs(self, samples: dict[str, Any]) -> Iterator[tuple[str, str | None, np.ndarray]]:
        """For each subject and each of its rivals, every person's influence on the gap."""
        for one, other in merged.pairs([self._held[name][0] for name in samples if samples[name]]):
            own = samples[one.name]
            influence = own.influence - (samples[other.name].influence if other else 0)
            yield (
                one.name,
                other.name if other else None,
                np.bincount(np.unique(own.units, return_inverse=True)[1], influence),
            )

    def spreads(self) -> dict[str, Any]:
        own = {
            name: evidence.sample_of(measure, held, 0)
            for name, (_, measure, held) in self._held.items()
        }
        hidden, rosters = (
            MaskedValues(),
            {name: subject.roster for name, (subject, *_) in self._held.items()},
        )
        for one, other, sums in self._pairs({name: self._in_total(name) for name in self._held}):
            if other is None or rosters[one] == rosters[other]:
                powers = [Fraction(float((sums**power).sum())) for power in range(5)]
                hidden |= self._masks.hide(merged.key(one, other), rosters[one], powers)
        real = {name: sample for name, sample in own.items() if not self._held[name][0].guessed}
        spreads = {
            merged.key(one, other): [
                float(((sums - sums.mean()) ** power).sum()) for power in (2, 4)
            ]
            for one, other, sums in self._pairs(real)
        }
        tested = {
            subject.split: set(held.units.tolist()) for subject, _, held in self._held.values()
        }
        families = {subject.split: subject.family for subject, *_ in self._held.values()}
        return {
            "hidden": hidden,
            "samples": {name: [defined(x.value), x.step, len(x.units)] for name, x in real.items()},
            "spreads": spreads,
            "shared": {
                merged.key(a, b): len(tested[a] & tested[b])
                for a, b in itertools.combinations_with_replacement(tested, 2)
                if families[a] == families[b]
            },
            "distinct": {
                merged.key(*splits): len(set().union(*map(tested.__getitem__, splits)))
                for splits in (
                    [x for x in tested if families[x] == family]
                    for family in set(families.values())
                )
            },
        }


def _discreet(task: Task, labels: np.ndarray) -> Measure:
    """A step such as AUROC's tells the count of the rarest outcome. If that is small, the widest is given for it."""
    measure, counts = task.measures[task.metric], task.counts(labels)
    counts = (
        np.array([task.events(labels) or 0])
        if counts is None
        else np.append(counts, len(labels) - counts)
    )
    few = measure.step and measure.merge == "rows" and ((counts > 0) & (counts < ENOUGH)).any()
    return replace(measure, step=lambda _: WIDEST_STEP) if few else measure


def _weight(measure: Measure, held: Predictions) -> int:
    if np.isnan(measure.value(held.predictions, held.labels)):
        return 0
    return 1 if measure.merge == "clients" else len(held.rows)
