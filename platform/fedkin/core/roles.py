"""What a method stands for in the verdict on whether joining pays."""

from collections.abc import Iterable
from typing import Literal

Role = Literal["alone", "pooled", "federated"]
"""A client by itself, all rows in one place, or joining the federation."""


def of_blend(members: Iterable[Role]) -> Role:
    """Return the role of a blend, which is that of the member that needs most from others."""
    roles = set(members)
    if "pooled" in roles:
        return "pooled"
    return "alone" if roles == {"alone"} else "federated"
