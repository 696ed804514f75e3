"""Finds ε from the noise and the noise from ε, by `dp-accounting`'s privacy loss distributions."""

import functools
import math
from collections.abc import Iterable

from fedkin.core.errors import InputError

Event = tuple[float, int]
"""A series of Gaussian releases: the chance that a unit joins each one, and their number."""

LEAST_NOISE = 0.2
"""Under this noise multiplier, no ε is stated."""
MOST_NOISE = 10_000.0


@functools.lru_cache(4096)
def epsilon(noise: float, event: Event, delta: float) -> float:
    """Return an upper bound on the ε that `event` spends, at this noise multiplier and δ."""
    import dp_accounting as dp

    chance, steps = event
    if not steps:
        return 0.0
    if noise < LEAST_NOISE:
        return math.inf
    if chance == 1:
        return float(dp.get_epsilon_gaussian(noise / math.sqrt(steps), delta))
    accountant = dp.pld.PLDAccountant(value_discretization_interval=_grid_interval(noise, steps))
    release = dp.PoissonSampledDpEvent(chance, dp.GaussianDpEvent(noise))
    return float(accountant.compose(release, steps).get_epsilon(delta))


def _grid_interval(noise: float, steps: int) -> float:
    """Return the accountant's resolution.

    A coarser grid only loosens the bound, and is taken where a fine one would be slow.
    """
    for_steps = min(1e-3 * (1000 / steps) ** 0.5, 2e-3)
    for_little_noise = max(1, 1 / noise**3)
    for_much_noise = max(1, noise / 2)
    return for_steps * for_little_noise / for_much_noise / 2


def _worst_first(events: Iterable[Event]) -> list[Event]:
    """Sort events by their likely cost, without those that another exceeds in chance and steps."""
    undominated = []
    most_steps = 0
    for chance, steps in sorted(set(events), reverse=True):
        if steps > most_steps:
            undominated.append((chance, steps))
            most_steps = steps
    return sorted(undominated, key=lambda event: -(event[0] ** 2) * event[1])


def largest(noise: float, events: Iterable[Event], delta: float) -> float:
    """Return the largest ε that any of `events` spends."""
    return max((epsilon(noise, event, delta) for event in _worst_first(events)), default=0.0)


def noise_for(target: float, events: Iterable[Event], delta: float) -> float:
    """Return the least noise multiplier, to three digits, at which no event spends over `target`.

    Without any event, no noise is needed.

    Raises:
        InputError: If no noise is enough.
    """
    noise = 0.0
    for event in _worst_first(events):
        if not noise or epsilon(noise, event, delta) > target:
            noise = _bisect_noise(target, event, delta, low=max(noise, LEAST_NOISE))
    return noise


def _bisect_noise(target: float, event: Event, delta: float, low: float) -> float:
    high = MOST_NOISE
    if epsilon(high, event, delta) > target:
        raise InputError(
            f"No noise gives privacy.epsilon={target:g} over {event[1]:,} steps. Raise it."
        )
    while True:
        middle = float(f"{math.sqrt(low * high):.3g}")
        if not low < middle < high:
            return high
        if epsilon(middle, event, delta) > target:
            low = middle
        else:
            high = middle


def of_rows(rows: int, batch: int, steps: int) -> Event:
    """Return the event of so many steps of DP-SGD, with batches of `batch` out of `rows` rows."""
    return min(1.0, batch / max(rows, 1)), int(steps)
