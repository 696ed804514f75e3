"""Who takes part in a round."""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedkin.core.conditions import Time
from fedkin.core.seeding import rng
from fedkin.core.settings import Training
from fedkin.participation.clock import Clock, Spent

LOOKED_AT, PACE = 10_000, 20
Losses = Callable[[list[int]], dict[int, float]]


def fixed(seed: int, round: int, train: Training, members: Sequence[int]) -> list[int]:
    """`train.per_round` of them, less those who drop out."""
    if train.per_round is not None and train.per_round < len(members):
        places = rng(seed, round, "server", "sample").choice(
            len(members), train.per_round, replace=False
        )
        members = [members[place] for place in places]
    stays = rng(seed, round, "server", "dropout").random(len(members)) >= train.dropout
    return sorted(client for client, present in zip(members, stays) if present)


def wanted(train: Training, members: int, time: Time | None = None) -> int:
    """The clients of a round; or with `time`, the updates of one step of the server."""
    count = min(train.per_round or members, members)
    return (
        count
        if time is None
        else {"sync": count, "fedbuff": min(time.buffer, count), "fedasync": 1}[time.mode]
    )


def chance(train: Training, members: int) -> float:
    return wanted(train, members) / members


def poisson(seed: int, round: int, train: Training, members: Sequence[int]) -> list[int]:
    """Each by itself, as the privacy account assumes."""
    drawn = rng(seed, round, "server", "poisson").random(len(members))
    return [
        members[place]
        for place in np.flatnonzero(
            drawn < chance(train, len(members)) * (1 - train.dropout)
        ).tolist()
    ]


class RoundCohort(NamedTuple):
    versions: dict[int, int]
    """Those whose work counts, each with the round in which it was sent its model."""
    waits: float = 0.0
    """Seconds before which the round cannot close."""
    missed: int = 0
    """How many were sent a model in vain."""


@dataclass
class Schedule:
    """What picking keeps between rounds."""

    flying: list[tuple[float, int, int]] = field(default_factory=list)
    """Without `sync`: the end of each turn that is under way, its client and its version."""
    utility: dict[int, tuple[float, int]] = field(default_factory=dict)
    """For Oort: each client's latest, and its round."""
    totals: list[float] = field(default_factory=list)
    percentile: float = 30.0


@dataclass
class CohortPicker:
    """For one round. A turn's length is foreseen from an ordinary round's counts, so late work need not be done."""

    clock: Clock
    spent: Spent
    schedule: Schedule
    train: Training
    members: Sequence[int]
    most_turns: int | None
    round: int

    def __post_init__(self) -> None:
        self.time, self.random = self.clock.time, rng(self.clock.seed, self.round, "server", "time")
        self.wanted = wanted(self.train, len(self.members))

    def _available(self, count: int, busy: Collection[int] = (), wait: bool = True) -> list[int]:
        """Up to `count` at random. If nobody is online, the clock may jump to when somebody is."""
        size = min(len(self.members), max(LOOKED_AT, 10 * count))
        drawn = (
            self.members[place]
            for place in self.random.choice(len(self.members), size, replace=False).tolist()
        )
        free = [
            i
            for i in drawn
            if i not in busy and self.spent.turns.get(i, 0) < (self.most_turns or math.inf)
        ]
        found = list(
            itertools.islice((i for i in free if self.clock.is_online(i, self.spent.now)), count)
        )
        if found or not (free and wait and count):
            return found
        self.spent.now, first = min((self.clock.next_online(i, self.spent.now), i) for i in free)
        return [first]

    def _arrives(self, client: int, end: float) -> bool:
        return bool(self.random.random() >= self.train.dropout) and self.clock.is_online(
            client, end
        )

    def _waste(self, seconds: float) -> None:
        self.spent.busy += seconds
        self.spent.wasted += seconds

    def _oort(self, count: int) -> list[int]:
        known, totals = self.schedule.utility, self.schedule.totals
        if len(totals) >= 2 * PACE and not len(totals) % PACE:
            recent, before = sum(totals[-PACE:]), sum(totals[-2 * PACE : -PACE])
            self.schedule.percentile = min(
                100, self.schedule.percentile + 5 * (abs(recent - before) <= 0.1 * before)
            )
        online = self._available(max(LOOKED_AT, count))
        tried, new = [i for i in online if i in known], [i for i in online if i not in known]
        again = min(
            len(tried), count - min(len(new), math.ceil(count * max(0.3, 0.9 * 0.98**self.round)))
        )
        if not again:
            return new[:count]
        (utility, last), lengths = (
            np.array([known[i] for i in tried]).T,
            np.array(list(map(self.clock.expected, tried))),
        )
        utility = np.minimum(utility, np.percentile(utility, 90))
        scores = (utility - utility.min()) / max(np.ptp(utility), 1e-12) + np.sqrt(
            0.1 * np.log(self.round) / last
        )
        scores *= (
            np.minimum(1, np.percentile(lengths, self.schedule.percentile) / lengths.clip(1e-12))
            ** 2
            + 1e-12
        )
        return [
            *self.random.choice(tried, again, False, scores / scores.sum()).tolist(),
            *new[: count - again],
        ]

    def _highest_loss(self, count: int, losses: Losses) -> list[int]:
        online = self._available(max(LOOKED_AT, count))
        if len(online) <= count:
            return online
        sizes = self.clock.sizes[online]
        asked = losses(
            self.random.choice(
                online, min(len(online), 2 * count), False, sizes / sizes.sum()
            ).tolist()
        )
        return sorted(asked, key=lambda client: -asked[client])[:count]

    def in_step(self, losses: Losses) -> RoundCohort:
        """The round closes at the last reply that is wanted, or at the deadline."""
        count = math.ceil(self.time.invite * self.wanted - 1e-9)
        if self.time.select == "random":
            invited = self._available(count)
        else:
            invited = (
                self._oort(count)
                if self.time.select == "oort"
                else self._highest_loss(count, losses)
            )
        lengths, deadline = (
            {client: self.clock.expected(client) for client in invited},
            self.time.deadline or math.inf,
        )
        arrive = [
            i
            for i in invited
            if self._arrives(i, self.spent.now + lengths[i]) and lengths[i] <= deadline
        ]
        taken = sorted(arrive, key=lengths.__getitem__)[: self.wanted]
        whole = len(taken) in (self.wanted, len(invited))
        closes = max((lengths[i] for i in (taken if whole else invited)), default=0.0)
        closes = closes if whole or self.time.deadline is None else deadline
        taken = taken * (len(taken) >= self.time.quorum)
        for client in set(invited) - set(taken):
            self._waste(min(lengths[client], closes))
            self.schedule.utility.setdefault(
                client, (0.0, self.round)
            ) if self.time.select == "oort" else None
        return RoundCohort(
            dict.fromkeys(sorted(taken), self.round),
            closes * (not whole or not taken),
            len(invited) - len(taken),
        )

    def buffered(self, size: int) -> RoundCohort:
        """`wanted` clients train at all times. One whose update waits in the buffer is not asked again."""
        flying, versions, missed = self.schedule.flying, dict[int, int](), 0
        while len(versions) < size:
            busy = {*versions, *(client for _, client, _ in flying)}
            for client in self._available(self.wanted - len(flying), busy, wait=not flying):
                heapq.heappush(
                    flying, (self.spent.now + self.clock.expected(client), client, self.round)
                )
            if not flying:
                break
            self.spent.now, client, version = heapq.heappop(flying)
            if self._arrives(client, self.spent.now):
                versions[client] = version
            else:
                missed += 1
                self._waste(self.clock.expected(client))
        return RoundCohort(dict(sorted(versions.items())), 0.0, missed)
