"""Writes numbers as the report shows them."""

import math

from fedkin_pipelines.verdict.comparison import Comparison

NONE = "–"
"""What a table shows where there is no figure."""


def format_bytes(count: float) -> str:
    """Return a number of bytes with three digits and a decimal unit, such as `1.25 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def format_optional(value: float | None, spec: str) -> str:
    """Format a number by a format specification, or return a dash for None."""
    return NONE if value is None else format(value, spec)


def decimal_places(comparison: Comparison) -> int:
    """Return three, or for an error in the outcome's units as many places as give four digits."""
    is_error = comparison.sign < 0
    typical_error = comparison.leader.score if is_error and comparison.scored else None
    if not typical_error:
        return 3
    magnitude = math.floor(math.log10(typical_error))
    return min(12, max(0, 3 - magnitude))


def format_score(comparison: Comparison, value: float | None, interval: float | None = None) -> str:
    """Format a value of the comparison's metric, with `± interval` if there is one."""
    spec = f".{decimal_places(comparison)}f"
    text = format_optional(value, spec)
    return text if interval is None else f"{text} ± {interval:{spec}}"
