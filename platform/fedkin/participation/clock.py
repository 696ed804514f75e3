"""A virtual clock. It follows from counts and seeded draws, and never from measured time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedkin.core.conditions import Conditions, Cost
from fedkin.core.seeding import rng


@dataclass
class Spent:
    now: float = 0.0
    busy: float = 0.0
    """Seconds, over all devices."""
    wasted: float = 0.0
    """Of those, the ones in turns that were late, cut off or dropped."""
    turns: dict[int, int] = field(default_factory=dict)
    costs: list[Cost] = field(default_factory=list)
    """Of the last few rounds."""


class Clock:
    def __init__(self, conditions: Conditions, sizes: np.ndarray, seed: int) -> None:
        assert conditions.time and conditions.profiles is not None
        self.time, self.profiles = conditions.time, conditions.profiles
        self.cost = self._rehearsed = conditions.cost
        self.sizes, self.seed = sizes, seed

    def learn(self, costs: Sequence[Cost]) -> None:
        """An ordinary round is the median of the last three, for which the rehearsal stands in at first."""
        self.cost = Cost(*np.median(([self._rehearsed] * 3 + list(costs))[-3:], 0).tolist())

    def seconds(self, client: int, down: float, up: float, rows: float) -> float:
        for_row, mbps_down, mbps_up = self.profiles[client].tolist()
        return 8e-6 * (down / mbps_down + up / mbps_up) + rows * for_row

    def rows(self, client: int) -> float:
        return self.cost.epochs * int(self.sizes[client]) + self.cost.other_rows

    def expected(self, client: int) -> float:
        """The length of its turn in an ordinary round."""
        return self.seconds(client, self.cost.down, self.cost.up, self.rows(client))

    def next_online(self, client: int, moment: float) -> float:
        """`moment` itself if it is online then. Spells on and off alternate, and their lengths are exponential."""
        if (share := self.time.online) == 1:
            return moment
        random, end = rng(self.seed, "spells", client), 0.0
        first_on = bool(random.random() < share)
        means = self.time.spell * np.tile(
            [1, 1 / share - 1] if first_on else [1 / share - 1, 1], 32
        )
        while True:
            ends = end + (means * random.exponential(size=len(means))).cumsum()
            if (spell := int(ends.searchsorted(moment, "right"))) < len(ends):
                return moment if (spell % 2 == 0) == first_on else float(ends[spell])
            end = ends[-1]

    def is_online(self, client: int, moment: float) -> bool:
        return self.next_online(client, moment) == moment
