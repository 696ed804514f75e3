"""Runs the rounds and calls of a run that has conditions, such as privacy, faults or a clock."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from fedkin.aggregation.aggregators import Gathered
from fedkin.aggregation.origins import candidate_starts
from fedkin.aggregation.pending_mean import CallFacts
from fedkin.aggregation.stages import Memory, UpdatePipeline
from fedkin.aggregation.update import Update
from fedkin.core import trees
from fedkin.core.conditions import ConditionRefused, Conditions, Cost
from fedkin.core.errors import RunError
from fedkin.core.seeding import rng
from fedkin.core.settings import Training
from fedkin.core.weights import Weights
from fedkin.data.population import EVERYONE
from fedkin.participation import sampling
from fedkin.participation.clock import Clock, Spent
from fedkin.participation.picking import CohortPicker, LossQuery, RoundCohort, Schedule
from fedkin.privacy.rules import rules_for
from fedkin.privacy.sealed import SealedCohort
from fedkin.rounds.client_call import NON_FINITE, SENDS_SOME_ENTRIES
from fedkin.rounds.dispatch import Dispatch
from fedkin.rounds.messages import (
    CallOptions,
    CallOrder,
    ClientWork,
    Each,
    HostReply,
    differ_by_client,
    received,
)


@dataclass
class Accounts:
    """All that the coordinator keeps between rounds. It is part of a checkpoint.

    Attributes:
        memory: What the stages of aggregation keep.
        spent: The simulated time.
        schedule: What the picking of cohorts keeps.
        calls: The number of calls so far. It keys the noise, which no two calls may share.
        steps: Each client's steps of DP-SGD.
        sent: In asynchronous training, the arguments of each round whose clients still train.
    """

    memory: Memory = field(default_factory=Memory)
    spent: Spent = field(default_factory=Spent)
    schedule: Schedule = field(default_factory=Schedule)
    calls: int = 0
    steps: dict[int, int] = field(default_factory=dict)
    sent: dict[int, tuple[Any, ...]] = field(default_factory=dict)


CHECKPOINTED = (Accounts, Memory, Spent, Schedule, Cost)
"""The classes that a checkpoint of `Accounts` holds."""


def mean_cost(work: Mapping[int, ClientWork], sizes: Any) -> Cost:
    """Return the mean cost of a client in one round, given each client's work and training rows."""
    costs = [
        Cost(done.down, done.up, done.rows / int(sizes[client]), done.other_rows)
        for client, done in sorted(work.items())
    ]
    return Cost(*map(statistics.fmean, zip(*costs)))


class RoundCoordinator:
    """Stands between `Federation` and the hosts, in a run that has conditions.

    The server calls `open` before a round of training and `close` after it. In between,
    `Federation` passes each of the method's calls to `call`.

    Args:
        conditions: The run's conditions.
        train: The config's `train` section.
        seed: The run's seed.
        dispatch: The way to the clients.
        initial_of: Gives the initial weights of a client's model.

    Attributes:
        accounts: All that is kept between rounds.
        work: The work that each client has done in the current round, by client id.
        last_work: The same for the round that was closed last.
        has_averaged: Whether any client has ever sent to a mean.
    """

    def __init__(
        self,
        conditions: Conditions,
        train: Training,
        seed: int,
        dispatch: Dispatch,
        initial_of: Callable[[int], Weights],
    ) -> None:
        self.conditions = conditions
        self._train = train
        self._seed = seed
        self._dispatch = dispatch
        self._ledger = dispatch.ledger
        self._initial_of = initial_of
        self._faulty = set(dispatch.population.faulty)
        self._privacy = rules_for(conditions, dispatch.population.newcomers)
        self._pipeline = UpdatePipeline(conditions, self._privacy)

        self.accounts = Accounts()
        self.last_work: dict[int, ClientWork] = {}
        self.has_averaged = False
        self._round = 0
        self._expected_clients = 1.0
        self._reset_round()

    def _reset_round(self) -> None:
        self.work: dict[int, ClientWork] = {}
        self._drawn: RoundCohort | None = None
        self._nobody_drawn = False
        self._has_released = False
        self._call_seconds = 0.0

    @cached_property
    def clock(self) -> Clock:
        """The simulated clock, which only a run with a `time` section has."""
        return Clock(self.conditions, self._dispatch.population.shares["train"].sizes, self._seed)

    @property
    def _sizes(self) -> np.ndarray:
        """The number of training rows of every client in the current round."""
        return self._dispatch.population.at(self._round).shares["train"].sizes

    # The beginning of a round.

    def open(self, round: int, members: Sequence[int], losses: LossQuery) -> None:
        """Draw the cohort of a round of training.

        Args:
            round: The number of the round.
            members: The ids of the clients who may be drawn.
            losses: Gives the training losses of some clients, where those decide who is drawn.
        """
        self._round = round
        self._expected_clients = sampling.wanted(self._train, len(members), self.conditions.time)
        if self.conditions.picks:
            self._drawn = self._pick_by_clock(members, losses)
            return
        if self.conditions.unit == "client":
            clients = sampling.poisson(self._seed, round, self._train, members)
            self._expected_clients *= 1 - self._train.dropout
            # An empty round releases noise all the same. One member stands in to show its shape.
            self._nobody_drawn = not clients
            clients = clients or list(members[:1])
        else:
            clients = sampling.fixed(self._seed, round, self._train, members)
        self._drawn = RoundCohort(dict.fromkeys(clients, round))

    def _pick_by_clock(self, members: Sequence[int], losses: LossQuery) -> RoundCohort:
        self.clock.sizes = self._sizes
        self.clock.learn(self.accounts.spent.costs)
        picker = CohortPicker(
            self.clock,
            self.accounts.spent,
            self.accounts.schedule,
            self._train,
            members,
            self.conditions.most_turns,
            self._round,
        )
        if self.conditions.is_async:
            cohort = picker.pick_asynchronously(int(self._expected_clients))
        else:
            cohort = picker.pick_synchronously(losses)
        self._ledger.count(bytes_down=int(cohort.missed * self.clock.cost.down))
        if not cohort.versions:
            self._ledger.tell(
                "Some rounds had too few replies, and changed nothing; see `replies` by round."
            )
        return cohort

    def cohort(self) -> list[int] | None:
        """Return the round's clients as the method sees them, or None if no round is open."""
        if self._drawn is None:
            return None
        if self._privacy.hides_cohort:
            return SealedCohort()
        return list(self._drawn.versions)

    def charge_loss_query(self, clients: list[int], bytes_down: int) -> None:
        """Count the bytes and the time of asking clients for their loss, at `bytes_down` each."""
        sizes = self._sizes
        # A forward pass is a third of the work of training.
        durations = [
            self.clock.seconds(client, bytes_down, trees.NUMBER_BYTES, sizes[client] / 3)
            for client in clients
        ]
        self._ledger.count(
            bytes_down=bytes_down * len(clients), bytes_up=trees.NUMBER_BYTES * len(clients)
        )
        self.accounts.spent.now += float(max(durations))
        self.accounts.spent.busy += float(sum(durations))

    # The end of a round.

    def close(self) -> None:
        """Settle the accounts after a round, after `start`, or after `after_rounds`."""
        if self.conditions.time:
            self._advance_clock()
            if self._drawn:
                self._record_turns(self._drawn)
            self._log_time()
        if self._drawn and self.accounts.memory.clip:
            self._ledger.row["clip"] = self.accounts.memory.clip
        self.last_work = self.work
        self._reset_round()

    def _advance_clock(self) -> None:
        """Move the clock on by the slowest client of each call, and learn what a round costs."""
        spent = self.accounts.spent
        if self._drawn is None:
            spent.now += self._call_seconds
        elif not self.conditions.is_async:  # there, picking the cohort has moved the clock
            spent.now += max(self._drawn.least_seconds, self._call_seconds)
        if self._drawn and self.work:
            spent.costs = [*spent.costs[-2:], mean_cost(self.work, self._sizes)]
        self.clock.learn(spent.costs)

    def _repliers(self, drawn: RoundCohort) -> list[int]:
        return [] if self._nobody_drawn else list(drawn.versions)

    def _record_turns(self, drawn: RoundCohort) -> None:
        turns = self.accounts.spent.turns
        for client in self._repliers(drawn):
            turns[client] = turns.get(client, 0) + 1
        if self.clock.time.select == "oort":
            sizes = self._sizes
            utilities = {
                client: float(sizes[client]) * work.loss for client, work in self.work.items()
            }
            self.accounts.schedule.record_utilities(utilities, self._round)

    def _log_time(self) -> None:
        row = self._ledger.row
        if self.work or self._drawn:
            row["simulated_seconds"] = self.accounts.spent.now
        if self._drawn:
            row["replies"] = len(self._repliers(self._drawn))
            row["missed"] = self._drawn.missed

    # A call.

    def call(
        self,
        function: Callable[..., Any],
        clients: Iterable[int],
        args: tuple[Any, ...],
        round: int,
        evaluating: bool,
    ) -> tuple[list[int], HostReply]:
        """Have clients run a function under the conditions. The arguments are `Dispatch.ask`'s.

        Returns:
            The clients that the call went to, and their reply. Where a condition works on single
            updates, the reply holds one update for each mean, which stands for all of them.
        """
        self.accounts.calls += 1
        gathered_for = None if self._ledger.phase.admitting else self.conditions.gathered_for
        is_void = self._nobody_drawn and isinstance(clients, SealedCohort)
        clients, is_cohort = self._resolve_clients(clients)
        self._refuse_central_training(clients, gathered_for)
        downloaded = self._as_downloaded(args, is_cohort)

        options = CallOptions(self.accounts.calls, gather=bool(gathered_for), void=is_void)
        reply = self._dispatch.ask(
            CallOrder, function, clients, downloaded, round, evaluating, options
        )

        if not is_void:
            self._account_for(reply.work, downloaded)
        if reply.aggregator:
            self.has_averaged = True
        if gathered_for:
            self._check_returned(list(reply.values.values()), gathered_for)
            updates = self._checked_updates(reply, is_cohort, gathered_for)
            means = self._combine(updates, reply, downloaded, args, round)
            reply.aggregator = Gathered(Update(0, to, mean, 1.0) for to, mean in means.items())
        if is_void:
            reply.bytes_up = 0
            reply.notes = {}
            return [], reply
        return clients, reply

    def _resolve_clients(self, clients: Iterable[int]) -> tuple[list[int], bool]:
        """Return the ids that `clients` stands for, and whether they are the round's cohort."""
        if self._drawn is None:
            return list(clients), False
        cohort = list(self._drawn.versions)
        if isinstance(clients, SealedCohort):
            return cohort, True
        clients = list(clients)
        return clients, not self._privacy.hides_cohort and clients == cohort

    def _refuse_central_training(self, clients: list[int], gathered_for: str | None) -> None:
        if clients != [EVERYONE]:
            return
        why = "it trains on all rows in one place"
        if gathered_for:
            raise ConditionRefused(gathered_for, why)
        if self.conditions.faulty:
            raise ConditionRefused("faulty", why)
        if self.conditions.time:
            raise ConditionRefused("time", why)

    def _as_downloaded(self, args: tuple[Any, ...], is_cohort: bool) -> tuple[Any, ...]:
        """Return the arguments as the clients hold them.

        In asynchronous training, each client has those of the round in which its turn began.
        """
        if self._drawn is None or not self.conditions.is_async:
            return args
        condition = f"time.mode={self.clock.time.mode}"
        if not is_cohort or self._round in self.accounts.sent or differ_by_client(args):
            raise ConditionRefused(
                condition, "its round is not one call that sends the same to all who are drawn"
            )

        sent = self.accounts.sent | {self._round: args}
        still_needed = {self._round, *self.accounts.schedule.versions_under_way()}
        self.accounts.sent = {version: sent[version] for version in sent if version in still_needed}

        by_client = {client: sent[version] for client, version in self._drawn.versions.items()}
        if any(len(older_args) != len(args) for older_args in by_client.values()):
            raise ConditionRefused(condition, "what it sends changes its form from round to round")
        return tuple(
            Each({client: older_args[position] for client, older_args in by_client.items()})
            for position in range(len(args))
        )

    def _account_for(self, work: dict[int, ClientWork], args: Sequence[Any]) -> None:
        """Add the clients' work in one call to the round's, to their steps and to the clock."""
        personal = [arg for arg in args if isinstance(arg, Each)]
        common_bytes = trees.nbytes([arg for arg in args if not isinstance(arg, Each)])
        is_timed = self.conditions.time and not self._ledger.phase.admitting
        durations = [0.0]
        for client, done in sorted(work.items()):
            done = done._replace(down=common_bytes + trees.nbytes(received(personal, client)))
            self.work[client] = self.work.get(client, ClientWork()).plus(done)
            self._count_private_steps(client, done.private_steps)
            self._privacy.check_upload(done.up)
            if is_timed:
                rows = done.rows + done.other_rows
                durations.append(self.clock.seconds(client, done.down, done.up, rows))
        self._call_seconds += max(durations)
        self.accounts.spent.busy += sum(durations)

    def _count_private_steps(self, client: int, steps: int) -> None:
        if steps:
            self.accounts.steps[client] = self.accounts.steps.get(client, 0) + steps
            self._privacy.check_steps(client, self.accounts.steps[client])

    def _check_returned(self, returned: list[Any], condition: str) -> None:
        """Refuse return values that would carry a client's model past the stages."""
        self._privacy.check_returned(returned)
        has_tensors = any(isinstance(leaf, Tensor) for leaf in trees.leaves(returned))
        if any(trees.weights_in(returned)) or (has_tensors and self.conditions.is_async):
            raise ConditionRefused(
                condition,
                "its server reads single clients' models or tensors, and not only their mean",
            )
        if has_tensors:
            self._ledger.tell(
                f"What clients return one by one is outside {condition}, which acts on means."
            )

    def _checked_updates(self, reply: HostReply, is_cohort: bool, condition: str) -> list[Update]:
        """Return the updates that have any weight, and refuse those that the stages cannot take."""
        # If the call went to nobody, no host has made a `Gathered`.
        updates = reply.aggregator.updates if isinstance(reply.aggregator, Gathered) else []
        if not updates:
            # Only a private release leaves forms, with which a round can go on without updates.
            if reply.dropped and not self.accounts.memory.forms:
                raise RunError(f"In round {self._round}, for every client {NON_FINITE}")
            return []
        sizes = self._sizes
        for update in updates:
            if update.is_mask:
                raise ConditionRefused(condition, SENDS_SOME_ENTRIES)
            has_usual_weight = update.weight in (1, sizes[update.client])
            if not has_usual_weight and self.conditions.weighs_clients_equally:
                raise ConditionRefused(condition, "it weighs its clients by a rule of its own")
        self._privacy.check_release(not self._has_released, is_cohort)
        self._has_released = True
        return [update for update in updates if update.weight > 0]

    def _combine(
        self,
        updates: list[Update],
        reply: HostReply,
        downloaded: Sequence[Any],
        args: Sequence[Any],
        round: int,
    ) -> dict[Any, Weights]:
        """Pass the updates through the stages, and return the weights that stand for each mean."""
        if reply.dropped:
            self._ledger.tell("Some clients' updates were not finite, and were left out.")
        all_dropped = bool(reply.dropped and not updates)
        if all_dropped:
            updates = self._stand_in_updates(min(reply.work), args)
        if not updates:
            return {}
        if self.conditions.robust and min(Counter(update.to for update in updates).values()) < 3:
            self._ledger.tell(
                "Some means had under three updates, among which no rule can tell a faulty one."
            )
        self._privacy.check_arguments(differ_by_client(args))

        facts = CallFacts(
            round=round,
            received_starts=partial(self._candidate_starts, downloaded),
            current_starts=partial(self._candidate_starts, args),
            staleness=self._staleness(round),
            expected_clients=self._expected_clients,
            faulty=self._faulty,
            is_empty=self._nobody_drawn or all_dropped,
            random=rng(self._seed, "uploads", self.accounts.calls),
        )
        return self._pipeline.combine(updates, facts, self.accounts.memory)

    def _stand_in_updates(self, client: int, args: Sequence[Any]) -> list[Update]:
        """Return updates in the form of the last private release, since this round counts too."""
        available = list(trees.weights_in([args, self._initial_of(client)]))
        updates = []
        for to, model, keys in self.accounts.memory.forms:
            fitting = next(
                weights
                for weights in available
                if weights.layout.model == model and weights.keys() >= set(keys)
            )
            updates.append(Update(client, to, fitting.only(keys), weight=1.0, start=0))
        return updates

    def _candidate_starts(self, args: Sequence[Any], update: Update) -> list[Weights]:
        arguments = received(args, update.client)
        return candidate_starts(update.values, arguments, self._initial_of(update.client))

    def _staleness(self, round: int) -> dict[int, int]:
        if self._drawn is None or not self.conditions.is_async:
            return {}
        return {client: round - version for client, version in self._drawn.versions.items()}
