"""What a method's server code works with: the only way to the clients, and where bytes are counted."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedkin.api import fitting
from fedkin.api.client import Trainer
from fedkin.api.fitting import Learner
from fedkin.api.scenario import Scenario
from fedkin.core import lending, seeding, trees
from fedkin.core.conditions import ConditionRefused
from fedkin.core.errors import RunError
from fedkin.core.rows import Rows
from fedkin.core.settings import OptimiserSettings
from fedkin.core.threads import threads
from fedkin.core.weights import Weights
from fedkin.data.population import EVERYONE
from fedkin.engine.context import require_keys
from fedkin.engine.runner import Engine, JobFailure
from fedkin.inspection.handling import load
from fedkin.inspection.head_split import View
from fedkin.participation import sampling
from fedkin.privacy import sealed
from fedkin.rounds.coordinator import RoundCoordinator
from fedkin.rounds.dispatch import Dispatch
from fedkin.rounds.messages import (
    ENTRIES,
    CallOptions,
    CallOrder,
    Each,
    HostReply,
    ScoreOrder,
    SharedModelOrder,
    received,
)
from fedkin.tasks.scores import Scores, pooled
from fedkin.user_code.interleaving import Job, as_if_alone, usual_torch_modes


class Replies(dict[int, Any]):
    """What each client's function returned, in the order of ids, and the means of what they sent."""

    def __init__(self, answer: HostReply, sizes: Mapping[int, int]) -> None:
        super().__init__(sorted(lending.lend(answer.values).items()))
        self.sizes = sizes
        self.means = answer.means()
        """The weighted mean for each `to` that was sent to."""
        self._senders = {
            to: self.means.pop((ENTRIES, to))
            for to in list(self.means)
            if (ENTRIES, to) in self.means
        }
        for to, senders in self._senders.items():
            if any(
                share < 0.999999 * answer.sums[to].shares[key]
                for key, share in answer.sums[ENTRIES, to].shares.items()
            ):
                raise RunError("All who send to one mean must give a mask, or none of them.")
            self.means[to] = self.means[to].map(lambda total, share: total / share, senders)

    def mean(self, to: Hashable = None, otherwise: Weights | None = None) -> Weights:
        """Under masks, an entry that nobody sent is `otherwise`'s, or NaN."""
        if to not in self.means:
            raise RunError(
                "No client called `client.send`" + ("." if to is None else f" with to={to!r}.")
            )
        if otherwise is None or to not in self._senders:
            return self.means[to]
        return self.means[to].map(
            lambda new, old, share: new.where(share > 0, old), otherwise, self._senders[to]
        )

    def average(self) -> float:
        """The mean of the numbers returned, weighted by the clients' sizes."""
        return float(
            np.average(list(self.values()), weights=[self.sizes[client] for client in self])
        )


SealedReplies, SealedSizes = (
    sealed.unreadable(x, "its server looks at who has replied") for x in (Replies, dict)
)


class Federation:
    everyone = (EVERYONE,)
    """In place of clients: one trainer that holds all their training rows."""

    def __init__(
        self,
        scenario: Scenario,
        dispatch: Dispatch,
        device: str = "cpu",
        server_threads: int = 1,
        rounds: int | None = None,
        course: RoundCoordinator | None = None,
    ) -> None:
        self._course = course
        self._rounds, self.batch = rounds, scenario.train.batch
        self.models = tuple(dict.fromkeys(scenario.dealt))
        """The names of the clients' architectures."""
        self._scenario, self._device, self._threads = scenario, device, server_threads
        self._dispatch, self._ledger = dispatch, dispatch.ledger
        self.round = 0
        """Counted from 1; 0 during `start`."""
        self._clients = scenario.population.members
        self.task, self.classes = scenario.task, scenario.task.classes
        self.evaluating = False
        """Whether this round will be evaluated, and so whether costly diagnostics are wanted."""

    @property
    def clients(self) -> list[int]:
        """The ids of all who take part. What a method does to this list is forgotten when its function returns."""
        phase = self._ledger.phase
        if phase.clients is None:
            phase.clients = list(self._clients)
        return phase.clients

    @clients.setter
    def clients(self, clients: list[int]) -> None:
        self._clients = clients
        self._ledger.phase.clients = None

    @property
    def public(self) -> Rows:
        """The unlabelled pool that everyone holds."""
        return Rows(self._scenario.population.pool.copy())

    @property
    def rounds(self) -> int:
        """T: how many rounds the run has."""
        if self._rounds is None:
            raise TypeError(
                "A method that uses fed.rounds must say `reads_rounds = True`, so that no shorter run is continued."
            )
        return self._rounds

    @property
    def scored(self) -> list[int]:
        """The ids of those whom `score` visits: all, or the sample of `train.eval_clients`."""
        usual = self._clients if self._ledger.admitting else self._scenario.population.scored
        return list(self._ledger.asking or usual)

    @property
    def optimiser(self) -> OptimiserSettings:
        """The clients', with this round's `lr`."""
        return self._scenario.train.optimiser(self.round)

    def rng(self, purpose: str) -> np.random.Generator:
        """The server's stream for this round and purpose, from its start."""
        return seeding.rng(self._scenario.seed, self.round, "server", purpose)

    def sample(self) -> list[int]:
        """This round's participants: the same for every method, and never empty inside `round`."""
        if self._ledger.admitting:
            return list(self._clients)
        if self._course and (cohort := self._course.cohort()) is not None:
            return cohort
        return sampling.fixed(self._scenario.seed, self.round, self._scenario.train, self._clients)

    def initial_weights(self, model: str | None = None, draw: int = 0) -> Weights:
        """θ_0 of the clients' (largest) architecture, or of a model or module. Another `draw` is another start."""
        return lending.lend(self._scenario.initial(model, draw))

    def call(self, function: Callable[..., Any], clients: Iterable[int], *args: Any) -> Replies:
        """Run `function(client, *args)` on each of `clients`. The arguments count as traffic to each of them."""
        args = lending.detached(args)
        if self._course:
            clients, answer = self._course.call(
                function, clients, args, self.round, self.evaluating
            )
        else:
            answer = self._dispatch.ask(
                CallOrder, function, clients := list(clients), args, self.round, self.evaluating
            )
        if clients != [EVERYONE]:
            down = sum(
                sum(trees.nbytes(arg[i]) for i in clients)
                if isinstance(arg, Each)
                else len(clients) * trees.nbytes(arg)
                for arg in args
            )
            self._ledger.count(bytes_down=down, bytes_up=answer.bytes_up)
        self._ledger.changed.update(answer.stateful)
        self._ledger.count(client_steps=int(sum(answer.notes.pop("client_steps", {}).values())))
        sizes = self._sizes("train")
        self._ledger.log_means(answer, sizes)
        if self._scenario.conditions.unit == "client" and not self._ledger.admitting:
            return SealedReplies(answer, SealedSizes())
        return Replies(answer, {client: int(sizes[client]) for client in clients})

    def score(
        self, function: Callable[..., Any], *args: Any, shared_model: Weights | None = None
    ) -> Scores:
        """Score the `Predictor` that `function(client, *args)` gives on each scored client's held-out rows.

        Nothing is counted and no state changes. `shared_model` is also scored, on the common test set.
        """
        if self._ledger.training and (unit := self._scenario.conditions.unit):
            raise ConditionRefused(
                f"privacy.unit={unit}", "it trains by scores, which have no noise"
            )
        args, shared_model = lending.detached((args, shared_model))
        self._ledger.scored = function, args
        if self._course and (asked := self._ledger.asking):
            terms = CallOptions(on_training=True)
            marks = self._dispatch.ask(
                ScoreOrder, function, asked, args, self.round, False, terms=terms
            ).values
            self._course.asked(asked, trees.nbytes(received(args, asked[0])))
            return Scores(self.task, dict(sorted(marks.items())))
        answer = self._dispatch.ask(
            ScoreOrder,
            function,
            self.scored,
            args,
            self.round,
            self.evaluating,
            final=self._ledger.final,
        )
        self._ledger.log_means(answer, self._sizes("test"))
        marks, population = (
            dict(sorted(answer.values.items())),
            self._scenario.population.at(self.round),
        )
        if shared_model is None or not len(common := population.common()):
            return Scores(self.task, marks, shared_model=shared_model)
        hands = {
            host: rows
            for host, rows in enumerate(np.array_split(common, len(self._dispatch.hosts)))
            if len(rows)
        }
        parts = self._dispatch.hosts.ask(SharedModelOrder(self.round, shared_model), hands).values
        predictions = np.concatenate([parts[int(rows[0])] for rows in hands.values()])
        names = self.task.measures if self._ledger.final else self.task.brief
        shared = self.task.mark(predictions, population.truth(common), names)
        return Scores(self.task, marks, shared, shared_model, predictions)

    def measure(self, function: Callable[..., Any], *args: Any) -> Any:
        """As `score`, for a diagnostic: the pooled headline figure of other predictors, for `log` alone."""
        began = time.perf_counter()
        args = lending.take_back(args)
        marks = self._dispatch.ask(
            ScoreOrder, function, self.scored, args, self.round, self.evaluating
        ).values
        self._ledger.scoring_seconds += time.perf_counter() - began
        found = pooled(self.task, [marks[client].test for client in self.scored], self.task.metric)
        return sealed.ForLog(found) if self._scenario.conditions.privacy else found

    def trainer(self, name: object) -> Trainer:
        """A trainer on the server, for coroutines passed to `run`. Its name keys its randomness."""
        return Trainer(self._scenario, self.round, f"server:{name}")

    def run(self, coroutines: Iterable[Job]) -> list[Any]:
        """Run coroutines on the server, with the clients' engine, and return their results in order."""
        key = (self._scenario.seed, self.round, "server", self._ledger.phase.next_occasion())
        device = self._engine.space.device
        coroutines = list(
            coroutines
        )  # what a generator of them draws must not depend on the engine's waves
        results = {}
        try:
            with threads(self._threads), seeding.seeded(*key, device=device), usual_torch_modes():
                jobs = (
                    (place, as_if_alone(job, (*key, place), device))
                    for place, job in enumerate(coroutines)
                )
                for place, result in self._engine.run(jobs):
                    results[place] = lending.lend(trees.owned(lending.take_back(result)))
        except JobFailure as failure:
            raise RunError(
                f"In round {self.round}, the server's job {failure.owner}: {failure}"
            ) from failure
        self._ledger.note(self._engine.used, self._engine.notices)
        return [results[place] for place in range(len(results))]

    def module(self, weights: Weights, *, head: bool = False) -> nn.Module:
        """A plain module with these weights, in eval mode and without gradients; or its `head`, from features."""
        return self._module(weights, "head" if head else "whole").eval().requires_grad_(False)

    def _module(self, weights: Weights, view: View) -> nn.Module:
        require_keys(weights, view)
        load(
            module := self._scenario.models[weights.layout.model].view(view).copy(),
            weights.current(),
        )
        return module

    def fit(
        self,
        start: Learner,
        losses: fitting.Losses,
        optimizer: fitting.Optimizer,
        *,
        head: bool = False,
        clip: float | None = None,
        schedule: Callable[[int], float] | None = None,
    ) -> Learner:
        """Train on the server: a step of `optimizer(parameters)` for each loss that `losses(module)` yields.

        torch's own randomness is seeded meanwhile. `schedule(step)` is a factor on the rate.
        """
        space, key = (
            self._engine.space,
            (self._scenario.seed, self.round, "server", start.weights.layout.model),
        )
        module = self._module(start.weights, "head" if head else "whole").to(space.device)
        with (
            threads(self._threads),
            seeding.seeded(*key, device=space.device),
            space.repeatable(),
            space.on_device(),
        ):
            return fitting.fit(module, start, losses, optimizer, clip, schedule)

    def pool(self, positions: Any) -> Tensor:
        """Some of the public rows, as a model takes them."""
        return self._engine.space.inputs.take(self._scenario.population.pool[positions].copy())

    def note(self, notice: str) -> None:
        """Say something to the user, once, and in the report."""
        self._ledger.note(set(), [notice])

    def log(self, diagnostics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add numbers, text or lists of them to this round's row."""
        for name, value in {**(diagnostics or {}), **more}.items():
            value = value.inside if isinstance(value, sealed.ForLog) else value
            self._ledger.row[name] = (
                value.tolist()
                if isinstance(value, Tensor | np.ndarray | np.generic)
                else lending.lend(value)
            )

    @cached_property
    def _engine(self) -> Engine:
        return self._scenario.engine(self._scenario.population.inputs, self._device)

    def _sizes(self, part: Any) -> np.ndarray:
        return self._scenario.population.at(self.round).shares[part].sizes
