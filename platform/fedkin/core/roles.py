"""What a method stands for in the verdict: a client by itself, all rows in one place, or joining the federation."""

from collections.abc import Iterable
from typing import Literal

Role = Literal["alone", "pooled", "federated"]


def of_blend(members: Iterable[Role]) -> Role:
    """Return the role of a blend, which is that of the member that needs most from the other clients."""
    roles = set(members)
    if "pooled" in roles:
        return "pooled"
    return "alone" if roles == {"alone"} else "federated"
