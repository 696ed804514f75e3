"""A run's wait for room on a cluster."""

import time
from collections import Counter
from collections.abc import Callable

import ray

from fedkin.core.errors import RunError
from fedkin_actors.capacity import Capacity, Demand, NodeType
from fedkin_actors.reservation import Reservation
from fedkin_actors.settings import Cluster

SETTLE_SECONDS = 0.5
"""An elastic run begins once no more room has come for this long."""
POLL_SECONDS = 0.02
PROGRESS_SECONDS = 15
"""How often the user is told that a run still waits."""


def current_capacity(count_gpus: bool = True) -> Capacity:
    """Return the capacity of the nodes that are up now."""
    sizes: Counter[tuple[float, int]] = Counter()
    for node in ray.nodes():
        if node["Alive"]:
            cpus = node["Resources"].get("CPU", 0)
            gpus = int(node["Resources"].get("GPU", 0)) if count_gpus else 0
            sizes[cpus, gpus] += 1
    return Capacity(
        [NodeType("node", cpus, gpus, count) for (cpus, gpus), count in sorted(sizes.items())]
    )


def has_room(reservation: Reservation, wanted: int, or_fewer: bool) -> bool:
    """Wait a moment for the room of `wanted` actors. With `or_fewer`, any that has come will do."""
    granted = 0
    until = time.monotonic() + SETTLE_SECONDS
    while time.monotonic() < until:
        places = len(reservation.places())
        if places >= wanted:
            return True
        if places > granted:
            granted = places
            until = time.monotonic() + SETTLE_SECONDS
        time.sleep(POLL_SECONDS)
    return or_fewer and granted > 0


class Wait:
    """One run's wait for room. Time in a queue behind fedkin's other runs does not count."""

    def __init__(self, settings: Cluster, say: Callable[[str], None]) -> None:
        self._limit = settings.wait
        self._say = say
        self._began = time.monotonic()
        self._counted_from = self._began
        self._next_progress = 0.0

    @property
    def seconds(self) -> float:
        """The time since the wait began."""
        return time.monotonic() - self._began

    def go_on(self, demand: Demand, may_end: bool) -> None:
        """Tell the user of the wait now and then, and raise `RunError` once it is too long."""
        if not may_end:
            self._counted_from = time.monotonic()
        counted = time.monotonic() - self._counted_from
        if self.seconds >= self._next_progress:
            how_long = f"{counted:.0f} of {self._limit:g} s" if may_end else "in a queue"
            self._say(f"Waiting for {demand} ({how_long}). Up: {current_capacity()}.")
            self._next_progress = self.seconds + PROGRESS_SECONDS
        if may_end and counted > self._limit:
            raise RunError(
                f"After cluster.wait = {self._limit:g} s, {demand} still wait."
                f" Up: {current_capacity()}."
            )
