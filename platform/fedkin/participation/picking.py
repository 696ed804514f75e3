"""Picks the clients of a round by the simulated clock: who is online, and who replies in time."""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedkin.core.seeding import rng
from fedkin.core.settings import Training
from fedkin.participation import sampling
from fedkin.participation.clock import Clock, Spent

CANDIDATE_POOL = 10_000
"""In a large federation, only about so many random members are considered for a round."""
PACER_ROUNDS = 20
"""Oort's pacer compares the utility of the last so many rounds with that of those before."""

LossQuery = Callable[[list[int]], dict[int, float]]
"""Asks some clients for their training loss, and returns it by client id."""


class RoundCohort(NamedTuple):
    """The clients of one round.

    Attributes:
        versions: The clients whose work counts, each with the round in which it was sent its model.
        least_seconds: The time before which the round cannot close.
        missed: How many clients were sent a model in vain.
    """

    versions: dict[int, int]
    least_seconds: float = 0.0
    missed: int = 0


@dataclass
class Schedule:
    """What picking keeps between rounds. It is part of a checkpoint.

    Attributes:
        flying: In asynchronous training, a heap of the turns that are under way. Each has its end,
            its client, and the round in which that was sent its model.
        utility: For Oort, each client's latest utility and the round that it is from.
        totals: For Oort, the total utility of each round so far.
        percentile: For Oort, the percentile of turn lengths beyond which a client is penalised.
    """

    flying: list[tuple[float, int, int]] = field(default_factory=list)
    utility: dict[int, tuple[float, int]] = field(default_factory=dict)
    totals: list[float] = field(default_factory=list)
    percentile: float = 30.0

    def versions_under_way(self) -> set[int]:
        """Return the rounds whose models clients are still training from."""
        return {version for _, _, version in self.flying}

    def record_utilities(self, utilities: Mapping[int, float], round: int) -> None:
        """Note Oort's utility of each client who has trained in this round."""
        for client, utility in utilities.items():
            self.utility[client] = (utility, round)
        self.totals.append(sum(utilities.values()))


@dataclass
class CohortPicker:
    """Picks the cohort of one round, and updates `spent` and `schedule` in place.

    The length of a turn is foreseen from the costs of an ordinary round, so work that would come
    too late need not be done.

    Attributes:
        clock: The simulated clock.
        spent: The simulated time so far.
        schedule: What picking keeps between rounds.
        train: The config's `train` section.
        members: The ids of the clients who may be picked.
        most_turns: The most turns that privacy allows each client, if it sets a limit.
        round: The number of the round.
    """

    clock: Clock
    spent: Spent
    schedule: Schedule
    train: Training
    members: Sequence[int]
    most_turns: int | None
    round: int

    def __post_init__(self) -> None:
        self._time = self.clock.time
        self._random = rng(self.clock.seed, self.round, "server", "time")
        self._wanted = sampling.wanted(self.train, len(self.members))

    def pick_synchronously(self, losses: LossQuery) -> RoundCohort:
        """Pick for a round that closes at the last reply that is wanted, or at the deadline."""
        invited = self._invite(losses)
        lengths = {client: self.clock.turn_seconds(client) for client in invited}
        deadline = self._time.deadline or math.inf
        in_time = [
            client
            for client in invited
            if self._arrives(client, self.spent.now + lengths[client])
            and lengths[client] <= deadline
        ]
        accepted = sorted(in_time, key=lengths.__getitem__)[: self._wanted]

        is_complete = len(accepted) in (self._wanted, len(invited))
        if is_complete:
            closes_after = max((lengths[client] for client in accepted), default=0.0)
        elif self._time.deadline is None:
            closes_after = max(lengths.values(), default=0.0)
        else:
            closes_after = deadline
        if len(accepted) < self._time.quorum:
            accepted = []

        for client in set(invited) - set(accepted):
            self._waste(min(lengths[client], closes_after))
            if self._time.select == "oort":
                self.schedule.utility.setdefault(client, (0.0, self.round))
        return RoundCohort(
            versions=dict.fromkeys(sorted(accepted), self.round),
            least_seconds=0.0 if is_complete and accepted else closes_after,
            missed=len(invited) - len(accepted),
        )

    def pick_asynchronously(self, buffer_size: int) -> RoundCohort:
        """Move the clock on until `buffer_size` updates have arrived, and pick their clients.

        `train.per_round` clients train at all times. One whose update waits in the buffer is not
        asked again.
        """
        under_way = self.schedule.flying
        versions: dict[int, int] = {}
        missed = 0
        while len(versions) < buffer_size:
            self._start_turns(waiting=versions)
            if not under_way:
                break
            self.spent.now, client, version = heapq.heappop(under_way)
            if self._arrives(client, self.spent.now):
                versions[client] = version
            else:
                missed += 1
                self._waste(self.clock.turn_seconds(client))
        return RoundCohort(dict(sorted(versions.items())), missed=missed)

    def _start_turns(self, waiting: Collection[int]) -> None:
        """Send the current model to free clients, until as many train as are wanted."""
        under_way = self.schedule.flying
        busy = {*waiting, *(client for _, client, _ in under_way)}
        for client in self._available(self._wanted - len(under_way), busy, wait=not under_way):
            end = self.spent.now + self.clock.turn_seconds(client)
            heapq.heappush(under_way, (end, client, self.round))

    def _available(self, count: int, busy: Collection[int] = (), wait: bool = True) -> list[int]:
        """Return up to `count` random clients who are online, are not `busy`, and have turns left.

        If nobody is online and `wait` is true, the clock jumps to the moment when somebody is.
        """
        pool_size = min(len(self.members), max(CANDIDATE_POOL, 10 * count))
        positions = self._random.choice(len(self.members), pool_size, replace=False)
        pool = [self.members[position] for position in positions.tolist()]
        most_turns = self.most_turns or math.inf
        free = [
            client
            for client in pool
            if client not in busy and self.spent.turns.get(client, 0) < most_turns
        ]
        online = (client for client in free if self.clock.is_online(client, self.spent.now))
        available = list(itertools.islice(online, count))
        if available or not (free and wait and count):
            return available
        returns = [(self.clock.next_online(client, self.spent.now), client) for client in free]
        self.spent.now, first = min(returns)
        return [first]

    def _arrives(self, client: int, end: float) -> bool:
        """Draw whether a turn that ends at `end` reaches the server."""
        stays = bool(self._random.random() >= self.train.dropout)
        return stays and self.clock.is_online(client, end)

    def _waste(self, seconds: float) -> None:
        self.spent.busy += seconds
        self.spent.wasted += seconds

    def _invite(self, losses: LossQuery) -> list[int]:
        count = math.ceil(self._time.invite * self._wanted - 1e-9)
        if self._time.select == "random":
            return self._available(count)
        if self._time.select == "oort":
            return self._invite_by_oort(count)
        return self._invite_by_loss(count, losses)

    def _invite_by_loss(self, count: int, losses: LossQuery) -> list[int]:
        """Apply power-of-choice: of twice as many candidates, take those with the highest loss."""
        online = self._available(max(CANDIDATE_POOL, count))
        if len(online) <= count:
            return online
        sizes = self.clock.sizes[online]
        candidates = self._random.choice(
            online, min(len(online), 2 * count), replace=False, p=sizes / sizes.sum()
        )
        loss_of = losses(candidates.tolist())
        return sorted(loss_of, key=lambda client: -loss_of[client])[:count]

    def _invite_by_oort(self, count: int) -> list[int]:
        """Explore clients who have never trained, and draw the rest by their utility and speed."""
        self._pace_oort()
        online = self._available(max(CANDIDATE_POOL, count))
        tried = [client for client in online if client in self.schedule.utility]
        untried = [client for client in online if client not in self.schedule.utility]
        exploration = max(0.3, 0.9 * 0.98**self.round)
        explored = min(len(untried), math.ceil(count * exploration))
        exploited = min(len(tried), count - explored)
        if not exploited:
            return untried[:count]
        scores = self._oort_scores(tried)
        drawn = self._random.choice(tried, exploited, replace=False, p=scores / scores.sum())
        return [*drawn.tolist(), *untried[: count - exploited]]

    def _pace_oort(self) -> None:
        """Allow slower clients once the utility of the rounds has stopped changing."""
        totals = self.schedule.totals
        if len(totals) < 2 * PACER_ROUNDS or len(totals) % PACER_ROUNDS:
            return
        recent = sum(totals[-PACER_ROUNDS:])
        before = sum(totals[-2 * PACER_ROUNDS : -PACER_ROUNDS])
        if abs(recent - before) <= 0.1 * before:
            self.schedule.percentile = min(100, self.schedule.percentile + 5)

    def _oort_scores(self, clients: list[int]) -> np.ndarray:
        """Return each client's utility, with a bonus for a long absence and a penalty if slow."""
        utility, last_round = np.array([self.schedule.utility[client] for client in clients]).T
        utility = np.minimum(utility, np.percentile(utility, 90))
        scaled = (utility - utility.min()) / max(np.ptp(utility), 1e-12)
        bonus = np.sqrt(0.1 * np.log(self.round) / last_round)

        lengths = np.array([self.clock.turn_seconds(client) for client in clients])
        preferred_length = np.percentile(lengths, self.schedule.percentile)
        penalty = np.minimum(1, preferred_length / lengths.clip(1e-12)) ** 2 + 1e-12
        return (scaled + bonus) * penalty
