"""A simulated clock. It follows from counts and seeded draws, and never from measured time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedkin.core.conditions import Conditions, Cost
from fedkin.core.seeding import rng

MEGABITS_PER_BYTE = 8e-6
SPELL_PAIRS_AT_ONCE = 32


@dataclass
class Spent:
    """The simulated time that a run has taken. It is part of a checkpoint.

    Attributes:
        now: The seconds since the run began.
        busy: The seconds for which devices have worked, summed over all of them.
        wasted: The part of `busy` that went into turns that were late, cut off or dropped.
        turns: How many turns of each client have counted.
        costs: The mean cost of a client in each of the last few rounds.
    """

    now: float = 0.0
    busy: float = 0.0
    wasted: float = 0.0
    turns: dict[int, int] = field(default_factory=dict)
    costs: list[Cost] = field(default_factory=list)


class Clock:
    """Says how long a client's work takes, and when the client is online.

    Args:
        conditions: The run's conditions, which must have a `time` section and profiles.
        sizes: The number of training rows of every client.
        seed: The run's seed.

    Attributes:
        cost: What an ordinary round costs a client.
    """

    def __init__(self, conditions: Conditions, sizes: np.ndarray, seed: int) -> None:
        assert conditions.time and conditions.profiles is not None
        self.time = conditions.time
        self.profiles = conditions.profiles
        self.sizes = sizes
        self.seed = seed
        self.cost = conditions.cost
        self._dry_run_cost = conditions.cost

    def learn(self, costs: Sequence[Cost]) -> None:
        """Set `cost` to the median of the last three rounds. At first, the dry run stands in."""
        last_three = ([self._dry_run_cost] * 3 + list(costs))[-3:]
        self.cost = Cost(*np.median(last_three, 0).tolist())

    def seconds(self, client: int, down: float, up: float, rows: float) -> float:
        """Return the time that a client takes to move so many bytes, and train on so many rows."""
        seconds_per_row, mbps_down, mbps_up = self.profiles[client].tolist()
        return MEGABITS_PER_BYTE * (down / mbps_down + up / mbps_up) + rows * seconds_per_row

    def turn_seconds(self, client: int) -> float:
        """Return the length of a client's turn in an ordinary round."""
        rows = self.cost.epochs * int(self.sizes[client]) + self.cost.other_rows
        return self.seconds(client, self.cost.down, self.cost.up, rows)

    def next_online(self, client: int, moment: float) -> float:
        """Return the first time from `moment` on at which a client is online.

        Its spells online and offline alternate, and their lengths are exponential.
        """
        online_share = self.time.online
        if online_share == 1:
            return moment
        random = rng(self.seed, "spells", client)
        starts_online = bool(random.random() < online_share)
        offline_ratio = 1 / online_share - 1
        pair = [1, offline_ratio] if starts_online else [offline_ratio, 1]
        mean_lengths = self.time.spell * np.tile(pair, SPELL_PAIRS_AT_ONCE)

        ends = np.zeros(1)
        while ends[-1] <= moment:
            lengths = mean_lengths * random.exponential(size=len(mean_lengths))
            ends = ends[-1] + lengths.cumsum()
        spell = int(ends.searchsorted(moment, "right"))
        is_online = (spell % 2 == 0) == starts_online
        return moment if is_online else float(ends[spell])

    def is_online(self, client: int, moment: float) -> bool:
        """Return whether a client is online at this moment."""
        return self.next_online(client, moment) == moment
