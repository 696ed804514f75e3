"""A run's rounds and calls under its conditions: who takes part, what becomes of their uploads, and the accounts."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from fedkin.aggregation import changes, uploads
from fedkin.aggregation.uploads import Memory, Upload
from fedkin.core import trees
from fedkin.core.conditions import ConditionRefused, Conditions, Cost
from fedkin.core.errors import RunError
from fedkin.core.seeding import rng
from fedkin.core.settings import Training
from fedkin.core.weights import Weights
from fedkin.data.population import EVERYONE
from fedkin.inspection.architecture import Architecture
from fedkin.participation import sampling
from fedkin.participation.clock import Clock, Spent
from fedkin.participation.sampling import CohortPicker, Losses, RoundCohort, Schedule
from fedkin.privacy import sealed
from fedkin.rounds.client_call import NON_FINITE
from fedkin.rounds.dispatch import Dispatch
from fedkin.rounds.messages import (
    ENTRIES,
    CallOptions,
    CallOrder,
    ClientWork,
    Each,
    HostReply,
    received,
)


@dataclass
class Accounts:
    """All that is checkpointed."""

    memory: Memory = field(default_factory=Memory)
    spent: Spent = field(default_factory=Spent)
    schedule: Schedule = field(default_factory=Schedule)
    calls: int = 0
    """It keys the noise, which no two calls may share."""
    steps: dict[int, int] = field(default_factory=dict)
    """Each client's steps of DP-SGD."""
    sent: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    """Without `sync`: the arguments of the rounds whose clients are still training."""


CHECKPOINTED = (Accounts, Memory, Spent, Schedule, Cost)


def cost_of(work: Mapping[int, ClientWork], sizes: Any) -> Cost:
    """The mean of one round's."""
    counts = [
        (own.down, own.up, own.rows / int(sizes[i]), own.other_rows)
        for i, own in sorted(work.items())
    ]
    return Cost(*map(statistics.fmean, zip(*counts)))


class RoundCoordinator:
    def __init__(
        self,
        conditions: Conditions,
        train: Training,
        seed: int,
        dispatch: Dispatch,
        model_of: Callable[[int], Architecture],
    ) -> None:
        self.conditions, self._train, self._seed, self._model_of = conditions, train, seed, model_of
        self._dispatch, self._ledger, self._faulty = (
            dispatch,
            dispatch.ledger,
            set(dispatch.population.faulty),
        )
        self.accounts = Accounts()
        self.work: dict[int, ClientWork] = {}
        """Each client's, in the round in hand."""
        self.last = self.work
        self.summed = False
        """Whether anything has gone to a mean."""
        self._round, self._expected, self._elapsed = 0, 1.0, 0.0
        self._drawn: RoundCohort | None = None
        self._absent = self._released = False

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.conditions, self._dispatch.population.shares["train"].sizes, self._seed)

    def open(self, round: int, members: Sequence[int], losses: Losses) -> None:
        """Before a round of training."""
        conditions, accounts, train = self.conditions, self.accounts, self._train
        self._round, self._expected = round, sampling.wanted(train, len(members), conditions.time)
        if conditions.time and conditions.picks:
            self.clock.sizes = self._sizes(round)
            self.clock.learn(accounts.spent.costs)
            picker = CohortPicker(
                self.clock,
                accounts.spent,
                accounts.schedule,
                train,
                members,
                conditions.most_turns,
                round,
            )
            self._drawn = (
                picker.buffered(int(self._expected))
                if conditions.is_async
                else picker.in_step(losses)
            )
            self._ledger.count(bytes_down=int(self._drawn.missed * self.clock.cost.down))
            if not self._drawn.versions:
                self._ledger.note(
                    set(),
                    [
                        "Some rounds had too few replies, and changed nothing; see `replies` by round."
                    ],
                )
        elif conditions.unit == "client":
            drawn = sampling.poisson(self._seed, round, train, members)
            self._drawn, self._absent = (
                RoundCohort(dict.fromkeys(drawn or members[:1], round)),
                not drawn,
            )
            self._expected *= 1 - train.dropout
        else:
            self._drawn = RoundCohort(
                dict.fromkeys(sampling.fixed(self._seed, round, train, members), round)
            )

    def cohort(self) -> list[int] | None:
        """None outside the rounds of training."""
        if self._drawn is None:
            return None
        secret = self.conditions.unit == "client" and not self.conditions.picks
        return sealed.Cohort() if secret else list(self._drawn.versions)

    def asked(self, clients: list[int], down: int) -> None:
        """These clients were sent so many bytes each, and told their loss. A pass is a third of training's work."""
        rows = self._sizes(self._round)
        lengths = [
            self.clock.seconds(client, down, trees.NUMBER_BYTES, rows[client] / 3)
            for client in clients
        ]
        self._ledger.count(
            bytes_down=down * len(clients), bytes_up=trees.NUMBER_BYTES * len(clients)
        )
        self.accounts.spent.now += float(max(lengths))
        self.accounts.spent.busy += float(sum(lengths))

    def close(self) -> None:
        """After a round, `start` or `after_rounds`: the clock moves on by the slowest client of each call."""
        drawn, spent, schedule, row = (
            self._drawn,
            self.accounts.spent,
            self.accounts.schedule,
            self._ledger.row,
        )
        if time := self.conditions.time:
            spent.now += (
                0
                if drawn and self.conditions.is_async
                else max(drawn.waits if drawn else 0.0, self._elapsed)
            )
            if drawn and self.work:
                spent.costs = [*spent.costs[-2:], cost_of(self.work, self._sizes(self._round))]
            self.clock.learn(spent.costs)
            for client in drawn.versions if drawn and not self._absent else ():
                spent.turns[client] = spent.turns.get(client, 0) + 1
            if time.select == "oort" and drawn:
                sizes = self._sizes(self._round)
                found = {
                    i: (float(sizes[i]) * own.loss, self._round) for i, own in self.work.items()
                }
                schedule.utility |= found
                schedule.totals.append(sum(utility for utility, _ in found.values()))
            row |= {"simulated_seconds": spent.now} if self.work or drawn else {}
            row |= (
                {"replies": len(drawn.versions) * (not self._absent), "missed": drawn.missed}
                if drawn
                else {}
            )
        if drawn and self.accounts.memory.clip:
            row["clip"] = self.accounts.memory.clip
        self.last, self.work, self._elapsed = self.work, {}, 0.0
        self._drawn, self._absent, self._released = None, False, False

    def _sizes(self, round: int) -> Any:
        return self._dispatch.population.at(round).shares["train"].sizes

    def call(
        self,
        function: Callable[..., Any],
        clients: Iterable[int],
        args: tuple[Any, ...],
        round: int,
        evaluating: bool,
    ) -> tuple[list[int], HostReply]:
        """The clients that it went to, and their answer with one upload for each mean."""
        drawn, name = self._drawn, None if self._ledger.admitting else self.conditions.on_sums
        secret = isinstance(clients, sealed.Cohort)
        clients = list(drawn.versions) if secret and drawn else list(clients)
        self.accounts.calls += 1
        if clients == [EVERYONE] and (
            apart := name
            or next((x for x in ("faulty", "time") if getattr(self.conditions, x)), None)
        ):
            raise ConditionRefused(apart, "it trains on all rows in one place")
        is_cohort = drawn is not None and (
            secret or (type(self.cohort()) is list and clients == self.cohort())
        )
        given = self._as_downloaded(args, is_cohort) if drawn and self.conditions.is_async else args
        void = self._absent and secret
        terms = CallOptions(self.accounts.calls, bool(name), void)
        answer = self._dispatch.ask(
            CallOrder, function, clients, given, round, evaluating, terms=terms
        )
        self._account({} if void else answer.work, given)
        self.summed |= bool(answer.uploads or answer.sums)
        if name:
            self._check(answer, is_cohort, name)
            answer.uploads = [
                (0, to, own, 1.0) for to, own in self._combined(answer, given, args, round).items()
            ]
        if void:
            answer.bytes_up, answer.notes = 0, {}
        return [] if void else clients, answer

    def _account(self, work: dict[int, ClientWork], given: Sequence[Any]) -> None:
        lengths, common = [0.0], trees.nbytes([arg for arg in given if not isinstance(arg, Each)])
        for client, own in sorted(work.items()):
            own = own._replace(
                down=common + trees.nbytes([arg[client] for arg in given if isinstance(arg, Each)])
            )
            self.work[client] = self.work.get(client, ClientWork()).plus(own)
            self._count_steps(client, own.private_steps)
            if own.up and self.conditions.silent:
                raise ConditionRefused(
                    sealed.ROW,
                    "its clients begin to send only after they have trained without noise",
                )
            if self.conditions.time and not self._ledger.admitting:
                lengths.append(
                    self.clock.seconds(client, own.down, own.up, own.rows + own.other_rows)
                )
        self._elapsed += max(lengths)
        self.accounts.spent.busy += sum(lengths)

    def _count_steps(self, client: int, steps: int) -> None:
        if steps:
            total = self.accounts.steps[client] = self.accounts.steps.get(client, 0) + steps
            if (
                self.conditions.most_steps is not None
                and total > self.conditions.most_steps[client]
            ):
                raise RunError(
                    "The method trains more than it did in its rehearsal, so it would pass privacy.epsilon."
                    " Give privacy.noise in its place, and the run reports its ε."
                )

    def _as_downloaded(self, args: tuple[Any, ...], is_cohort: bool) -> tuple[Any, ...]:
        assert self._drawn
        if (
            not is_cohort
            or self._round in self.accounts.sent
            or any(isinstance(arg, Each) for arg in args)
        ):
            why = "its round is not one call that sends the same to all who are drawn"
            raise ConditionRefused(f"time.mode={self.clock.time.mode}", why)
        sent, versions = self.accounts.sent | {self._round: args}, self._drawn.versions
        needed = {self._round, *(version for *_, version in self.accounts.schedule.flying)}
        self.accounts.sent = {version: own for version, own in sent.items() if version in needed}
        if any(len(sent[version]) != len(args) for version in versions.values()):
            raise ConditionRefused(
                f"time.mode={self.clock.time.mode}",
                "what it sends changes its form from round to round",
            )
        return tuple(
            Each({i: sent[version][place] for i, version in versions.items()})
            for place in range(len(args))
        )

    def _check(self, answer: HostReply, is_cohort: bool, name: str) -> None:
        private, returned = self.conditions.unit == "client", list(answer.values.values())
        tensors = any(isinstance(leaf, Tensor) for leaf in trees.leaves(returned))
        if private and any(value is not None for value in returned):
            raise ConditionRefused(name, "its server reads what single clients return")
        if any(trees.weights_in(returned)) or (tensors and self.conditions.is_async):
            raise ConditionRefused(
                name, "its server reads single clients' models or tensors, and not only their mean"
            )
        if tensors:
            self._ledger.note(
                set(), [f"What clients return one by one is outside {name}, which acts on means."]
            )
        if not answer.uploads:
            if answer.dropped and not (private and self.accounts.memory.forms):
                raise RunError(f"In round {self._round}, for every client {NON_FINITE}")
            return
        sizes = self._sizes(self._round)
        for client, to, _, share in answer.uploads:
            if isinstance(to, tuple) and to[:1] == (ENTRIES,):
                raise ConditionRefused(name, "its clients send only some entries of a tensor")
            if share not in (1, sizes[client]) and (
                private or self.conditions.robust or self.conditions.is_async
            ):
                raise ConditionRefused(name, "it weighs its clients by a rule of its own")
        if private and (self._released or not is_cohort):
            raise ConditionRefused(
                name, "it takes a mean more than once a round, or not of those who were drawn"
            )
        self._released = True

    def _combined(
        self, answer: HostReply, given: Sequence[Any], args: Sequence[Any], round: int
    ) -> dict[Any, Weights]:
        def starts(upload: Upload, now: bool) -> list[Weights]:
            own = received(args if now else given, upload.client)
            return changes.starts(upload.weights, own, self._model_of(upload.client).initial)

        if answer.dropped:
            self._ledger.note(set(), ["Some clients' updates were not finite, and were left out."])
        found = [
            Upload(*upload, answer.starts[upload[:2]]) for upload in answer.uploads if upload[3] > 0
        ]
        if absent := bool(answer.dropped and not found):  # a private round counts all the same
            client = min(answer.work)
            known = list(trees.weights_in([args, self._model_of(client).initial]))
            for to, model, keys in self.accounts.memory.forms:
                like = next(
                    own for own in known if own.layout.model == model and own.keys() >= set(keys)
                )
                found.append(Upload(client, to, like.only(keys), 1.0, 0))
        if not found:
            return {}
        if self.conditions.robust and min(Counter(upload.to for upload in found).values()) < 3:
            self._ledger.note(
                set(),
                ["Some means had under three updates, among which no rule can tell a faulty one."],
            )
        if self.conditions.unit == "client" and any(isinstance(arg, Each) for arg in args):
            raise ConditionRefused(sealed.CLIENT, "it sends each client something of its own")
        versions = self._drawn.versions if self._drawn and self.conditions.is_async else {}
        staleness, random = (
            {i: round - x for i, x in versions.items()},
            rng(self._seed, "uploads", self.accounts.calls),
        )
        facts = uploads.Round(
            round, starts, staleness, self._expected, self._faulty, self._absent or absent, random
        )
        return uploads.combined(found, self.conditions, facts, self.accounts.memory)
