"""Numbers as the report writes them."""

import math

from fedkin_pipelines.verdict.comparison import Comparison

NONE = "–"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def shown(value: float | None, form: str) -> str:
    return NONE if value is None else format(value, form)


def places(contest: Comparison) -> int:
    """Three, or for an error in the outcome's units as many as give four digits."""
    typical = contest.leader.mean(contest.score) if contest.scored and contest.sign < 0 else None
    return min(12, max(0, 3 - math.floor(math.log10(typical)))) if typical else 3


def number(contest: Comparison, value: float | None, interval: float | None = None) -> str:
    form = f".{places(contest)}f"
    return shown(value, form) + ("" if interval is None else f" ± {interval:{form}}")
