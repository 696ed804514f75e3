"""From what real sites say of their held-out rows to the evidence that `merged` reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from fedkin.sites.protocol import masked_sums
from fedkin.sites.protocol.masked_sums import MaskedValues
from fedkin.tasks.measure import Measure
from fedkin.tasks.scores import defined
from fedkin_pipelines.verdict import merged
from fedkin_pipelines.verdict.merged import Inquiry, Subject


@dataclass(frozen=True)
class EvidenceReply:
    hidden: MaskedValues
    samples: dict[str, tuple[float | None, float, int]] | None = None
    """For each subject: the site's own score, its step and its rows."""
    spreads: dict[str, tuple[float, float]] | None = None
    shared: dict[str, int] | None = None
    distinct: dict[str, int] | None = None


def total_of(
    name: str, roster: Sequence[str], said: Mapping[str, EvidenceReply]
) -> list[Fraction] | None:
    return masked_sums.total(name, (said[site].hidden if site in said else {} for site in roster))


def _centred(count: Fraction, *sums: Fraction) -> list[float]:
    one, two, three, four = sums
    mean = one / count
    return [
        max(float(x), 0)
        for x in (two - mean * one, four - 4 * mean * three + 6 * mean**2 * two - 3 * mean**3 * one)
    ]


def evidence_of(
    inquiry: Inquiry,
    own: Subject,
    trivial: Subject,
    measure: Measure,
    said: Mapping[str, EvidenceReply],
) -> dict[str, Any]:
    keys = [
        merged.key(own.name, other.name) for other in inquiry.subjects if other.split == own.split
    ]
    sites: dict[str, dict[str, Any]] = {}
    for site, told in said.items():
        if sample := (told.samples or {}).get(own.name):
            spreads = {key: spread for key, spread in (told.spreads or {}).items() if key in keys}
            shared = {
                key: count for key, count in (told.shared or {}).items() if own.split in key.split()
            }
            sites[site] = dict(
                zip(("value", "step", "rows"), sample),
                spreads=spreads,
                shared=shared,
                distinct=told.distinct,
            )
    found: dict[str, Any] = {
        "name": own.name,
        "split": own.split,
        "sites": sites,
        "overall": None,
        "trivial": None,
    }
    if (
        not own.roster
        or sites.keys() != set(own.roster)
        or not total_of(own.name, own.roster, said)
    ):
        return found
    rosters = {merged.key(own.name, other.name): other.roster for other in inquiry.subjects}
    totals = {key: total_of(key, own.roster, said) for key in keys if rosters[key] == own.roster}
    values, steps, rows = np.array(
        [[x["value"], x["step"], x["rows"]] for x in sites.values()], float
    ).T
    if measure.merge == "sums":
        step = measure.step(np.zeros(int(rows.sum()))) if measure.step else 0.0
    else:
        step = float(np.nan_to_num(measure.shares(values, rows) * steps).max())
    overall: dict[str, Any] = {"step": step, "rows": int(rows.sum())}
    overall["spreads"] = {key: _centred(*total) for key, total in totals.items() if total}
    for name in ("shared", "distinct"):
        first, *others = every = [site[name] for site in sites.values()]
        overall[name] = {
            key: sum(x[key] for x in every) for key in first if all(key in x for x in others)
        }
    if total := inquiry.totals.get(trivial.name):
        guess = (
            measure.result(np.array(total))
            if measure.merge == "sums"
            else total[0] / (total[1] or np.nan)
        )
        found["trivial"] = {"name": trivial.name, "value": defined(float(guess))}
    return found | {"overall": overall}
