"""ε from noise and noise from ε, by `dp-accounting`'s privacy loss distributions."""

import functools
import math
from collections.abc import Iterable

from fedkin.core.errors import InputError

Event = tuple[float, int]
"""So many Gaussian releases, each of which a unit joins with that chance."""
LEAST_NOISE, MOST_NOISE = 0.2, 10_000.0


@functools.lru_cache(4096)
def epsilon(noise: float, event: Event, delta: float) -> float:
    """An upper bound. A coarser grid only loosens it, and is taken where the fine one would be slow."""
    import dp_accounting as dp

    chance, steps = event
    if not steps or noise < LEAST_NOISE:
        return math.inf if steps else 0.0
    gaussian, grid = (
        dp.GaussianDpEvent(noise),
        min(1e-3 * (1000 / steps) ** 0.5, 2e-3) * max(1, 1 / noise**3),
    )
    if chance == 1:
        return float(dp.get_epsilon_gaussian(noise / math.sqrt(steps), delta))
    accountant = dp.pld.PLDAccountant(value_discretization_interval=grid / max(1, noise / 2) / 2)
    return float(
        accountant.compose(dp.PoissonSampledDpEvent(chance, gaussian), steps).get_epsilon(delta)
    )


def _worst_first(events: Iterable[Event]) -> list[Event]:
    """Without those that another exceeds in both its chance and its steps."""
    kept, most = [], 0
    for chance, steps in sorted(set(events), reverse=True):
        if steps > most:
            kept.append((chance, most := steps))
    return sorted(kept, key=lambda event: -(event[0] ** 2) * event[1])


def largest(noise: float, events: Iterable[Event], delta: float) -> float:
    return max((epsilon(noise, event, delta) for event in _worst_first(events)), default=0.0)


def noise_for(target: float, events: Iterable[Event], delta: float) -> float:
    """The least, to three digits, under which no event exceeds `target`. Without an event, none is needed."""
    found = 0.0
    for event in _worst_first(events):
        if found and epsilon(found, event, delta) <= target:
            continue
        low, high = max(found, LEAST_NOISE), MOST_NOISE
        if epsilon(high, event, delta) > target:
            raise InputError(
                f"No noise gives privacy.epsilon={target:g} over {event[1]:,} steps. Raise it."
            )
        while low < (middle := float(f"{math.sqrt(low * high):.3g}")) < high:
            low, high = (middle, high) if epsilon(middle, event, delta) > target else (low, middle)
        found = high
    return found


def of_rows(rows: int, batch: int, steps: int) -> Event:
    return min(1.0, batch / max(rows, 1)), int(steps)
