"""The choice among the forms of the stacked path."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Route:
    """How far some requests have stepped down from the fastest form of stack."""

    fast: bool = True
    """Whether fused updates and kernels may be used."""
    loss_per_client: bool = False
    """Whether a custom loss runs once for each client, and not once for the whole stack."""
    max_width: int = 1 << 30
    """The most clients in one stack."""
