"""Tables at real sites. Their preprocessing is what a simulation would fit on the pooled rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from fractions import Fraction
from typing import Any

from fedkin.core.errors import RunError
from fedkin.data.federating.federate import FederatedData
from fedkin.data.settings import ENOUGH
from fedkin.data.tabular.preprocessing import Preprocessing
from fedkin.sites.protocol import placeholder_data
from fedkin.sites.protocol.agreement import Agreement, LocalRows, Outline, Survey
from fedkin.sites.site_data import SumOverSites
from fedkin.sites.tables import summaries, surveys

Scale = tuple[float, float]
"""A mean and a standard deviation."""


class TableSiteData:
    """The `SiteData` of tables. A column is named by its place in `Agreement.fields`."""

    statistics: Sequence[str] = ("few", "moments", "balance")

    def merge_surveys(
        self, draft: Agreement, by_site: Mapping[str, Survey], note: Callable[[str], None]
    ) -> Agreement:
        """Add the members, the columns and the labels to a draft."""
        return surveys.merge(draft, by_site, note)

    def summarise(self, rows: LocalRows, agreement: Agreement) -> Outline:
        """Describe one site's sizes, categories and gaps under a split."""
        return summaries.outline(rows, agreement)

    def summands(
        self, rows: LocalRows, agreement: Agreement, statistic: str, details: Mapping[str, Any]
    ) -> Sequence[float | Fraction]:
        """Return one site's part of one of the `statistics`."""
        if statistic == "balance":
            return summaries.label_counts(rows, agreement)
        # A column that is asked for twice counts once.
        places = list(dict.fromkeys(details.get("places", ())))
        if statistic == "few":
            return summaries.small_counts(rows, places)
        return summaries.moments(rows, agreement, places, details["everyone"])

    def merge(
        self,
        agreement: Agreement,
        outlines: Mapping[str, Outline],
        total: SumOverSites,
        note: Callable[[str], None],
        balanced: bool,
    ) -> Agreement:
        """Add the sizes, and what `Preprocessing.fit` would find on all training rows."""
        for outline in outlines.values():
            lengths = {len(outline.categories), len(outline.gaps), len(outline.enough)}
            if lengths != {len(agreement.fields)}:
                raise RunError("A site's outline is not of the agreed columns.")
        scales, label_scale = _scales(agreement, list(outlines.values()), total)

        columns: list[dict[str, Any]] = []
        for place, field in enumerate(agreement.fields):
            has_gaps = any(outline.gaps[place] for outline in outlines.values())
            if not field.numeric:
                by_site = {site: outline.categories[place] for site, outline in outlines.items()}
                surveys.note_other_spellings(field.name, by_site, note)
                categories: set[str] = set().union(*by_site.values())
                if has_gaps:
                    categories.add("")
                columns.append({"categories": sorted(categories)})
            elif place in scales:
                mean, deviation = scales[place]
                columns.append({"mean": mean, "deviation": deviation, "gaps": has_gaps})
            else:
                columns.append({"unused": True})

        balance = None
        if balanced and agreement.task.counts_labels:
            balance = [int(count) for count in total("balance")]
        return replace(
            agreement,
            sizes=[outline.sizes for outline in outlines.values()],
            events=[outline.events for outline in outlines.values()],
            columns=columns,
            scale=label_scale,
            balance=balance,
        )

    def apply(self, agreement: Agreement, rows: LocalRows | None = None) -> FederatedData:
        """Encode a site's own rows as agreed, and put placeholders for all others."""
        fields = [column.field for column in rows.columns] if rows else agreement.fields
        columns = [
            asdict(field) | fitted for field, fitted in zip(fields, agreement.columns, strict=True)
        ]
        preprocessing = Preprocessing.of(columns, None)
        features = preprocessing.encode(rows.columns) if rows else None
        return placeholder_data.federated(agreement, preprocessing, rows, features)

    def notices(self, agreement: Agreement) -> Iterator[str]:
        """Yield a notice for each column that is no input, since no site may tell its values."""
        for field, fitted in zip(agreement.fields, agreement.columns):
            has_no_category = not field.numeric and not any(fitted["categories"])
            if fitted.get("unused") or has_no_category:
                yield (
                    f"Column {field.name!r} has too few values at each site for them to be told,"
                    " and is no input."
                )


def _scales(
    agreement: Agreement, outlines: list[Outline], total: SumOverSites
) -> tuple[dict[int, Scale], Scale | None]:
    """Return the scale of each numeric column that has enough values, and of a measured label."""
    numeric = [place for place, field in enumerate(agreement.fields) if field.numeric]
    large_sites = {place: sum(outline.enough[place] for outline in outlines) for place in numeric}
    unsure = [place for place in numeric if large_sites[place] < min(2, len(outlines) - 1)]
    people_at_small_sites = dict(zip(unsure, total("few", places=unsure))) if unsure else {}

    def hides_small_sites(place: int) -> bool:
        """Return whether each small site's values are among enough people of other sites."""
        if large_sites[place] > 1:
            return True
        needed = ENOUGH if large_sites[place] else 2 * ENOUGH - 1
        return people_at_small_sites.get(place, 0) >= needed

    everyone = [place for place in numeric if hides_small_sites(place)]
    places = [place for place in numeric if place in everyone or large_sites[place]]
    sums = total("moments", places=places, everyone=everyone)
    scales = [_scale(*sums[start : start + 3]) for start in range(0, len(sums), 3)]
    label_scale = scales[-1] if agreement.task.has_measurement else None
    return {place: scales[rank] for rank, place in enumerate(places)}, label_scale


def _scale(count: Fraction, total: Fraction, squares: Fraction) -> Scale:
    mean = total / count
    deviation = math.sqrt(max(float(squares / count - mean**2), 0))
    is_constant = deviation <= max(1e-12 * abs(mean), 1e-36)
    return float(mean), 1.0 if is_constant else deviation
