"""How sites come to prepare one kind of data in the same way, without sharing a row.

Each site summarises its own rows. The coordinator merges the summaries into an agreement, and
both ends apply that agreement.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, Protocol

from fedkin.data.federating.federate import FederatedData
from fedkin.sites.protocol.agreement import Agreement, LocalRows, Outline, Survey


class SumOverSites(Protocol):
    """Asks all members of a study for a masked sum, of which only the total is learned."""

    def __call__(self, statistic: str, **details: Any) -> list[Fraction]:
        """Return the total of what `SiteData.summands` gives at each site."""


class SiteData(Protocol):
    """One kind of data at real sites, such as tables. `note` takes a notice for the analyst."""

    statistics: Sequence[str]
    """The names of the masked sums that `merge` may ask for."""

    def merge_surveys(
        self, draft: Agreement, by_site: Mapping[str, Survey], note: Callable[[str], None]
    ) -> Agreement:
        """Add the members, inputs and labels to a draft, from each site's survey of its file."""

    def summarise(self, rows: LocalRows, agreement: Agreement) -> Outline:
        """Describe one site's rows under a split, in a form that may leave the site."""

    def summands(
        self, rows: LocalRows, agreement: Agreement, statistic: str, details: Mapping[str, Any]
    ) -> Sequence[float | Fraction]:
        """Return one site's part of a sum. It leaves the site only under a mask."""

    def merge(
        self,
        agreement: Agreement,
        outlines: Mapping[str, Outline],
        total: SumOverSites,
        note: Callable[[str], None],
        balanced: bool,
    ) -> Agreement:
        """Add the sizes and the preprocessing to an agreement, from each site's summary.

        With `balanced`, the counts that class weights need are added too.
        """

    def apply(self, agreement: Agreement, rows: LocalRows | None = None) -> FederatedData:
        """Return the federation's data, with placeholders for all but a site's own `rows`."""

    def notices(self, agreement: Agreement) -> Iterable[str]:
        """Yield what the analyst should know of the inputs under a complete agreement."""
