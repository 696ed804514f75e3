from dataclasses import dataclass


@dataclass(frozen=True)
class Route:
    """Which of the stacked paths to take."""

    fast: bool = True
    """With fused updates and kernels."""
    apart: bool = False
    """With a custom loss run once for each client."""
    widest: int = 1 << 30
