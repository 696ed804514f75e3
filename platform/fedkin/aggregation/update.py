"""The unit of aggregation: the weights that one client sends to one mean."""

from collections.abc import Hashable
from typing import NamedTuple

from fedkin.core.weights import Weights

_ENTRIES = "the share who sent each entry of"


class Update(NamedTuple):
    """The weights that one client sends to one of the server's means.

    Attributes:
        client: The id of the sender.
        to: The name of the mean.
        values: The weights that were sent.
        weight: The update's weight in the mean, which is usually the client's number of rows.
        start: What `values` was trained from, as a position among `origins.candidate_starts`. It
            is None if `values` is a change already, or if no stage needs to know.
    """

    client: int
    to: Hashable
    values: Weights
    weight: float
    start: int | None = None

    @property
    def is_mask(self) -> bool:
        """Whether `values` only marks the entries that the client has sent to another mean."""
        return isinstance(self.to, tuple) and self.to[:1] == (_ENTRIES,)


def masks_of(to: Hashable) -> Hashable:
    """Return the name under which the masks of the updates to the mean `to` are averaged."""
    return _ENTRIES, to
