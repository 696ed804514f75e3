"""What a method's server code works with: the only way to the clients, and where bytes are counted."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from fedkin import seeding, trees
from fedkin.client import Trainer
from fedkin.dealer import Dealer
from fedkin.engine.runner import Engine, Failure, Work
from fedkin.errors import RunError
from fedkin.messages import Answer, Hosts, Order
from fedkin.metrics import Scores, pooled
from fedkin.population import EVERYONE
from fedkin.rows import Rows
from fedkin.run_setup import Setup
from fedkin.threads import threads
from fedkin.weights import Weights


class Each(dict[int, Any]):
    """An argument of which each client gets its own: `Each({client: value})`."""


class Replies(dict[int, Any]):
    """What each client's function returned, in the order of ids, and the means of what they sent."""

    def __init__(self, answer: Answer, sizes: Mapping[int, int]) -> None:
        super().__init__(sorted(answer.values.items()))
        self.sizes = sizes
        self.means = answer.means()
        """The weighted mean for each `to` that was sent to."""

    def mean(self, to: Hashable = None) -> Weights:
        if to not in self.means:
            raise RunError("No client called `client.send`" + ("." if to is None else f" with to={to!r}."))
        return self.means[to]

    def average(self) -> float:
        """The mean of the numbers returned, weighted by the clients' sizes."""
        return float(np.average(list(self.values()), weights=[self.sizes[client] for client in self]))


class Federation:
    everyone = (EVERYONE,)
    """In place of clients: one trainer that holds all their training rows."""

    def __init__(self, setup: Setup, hosts: Hosts, device: str = "cpu", server_threads: int = 1) -> None:
        self._setup, self._hosts, self._device, self._threads = setup, hosts, device, server_threads
        self._dealer = Dealer(len(hosts), len(setup.population.names))
        self.round = 0
        """Counted from 1; 0 during `start`."""
        self.clients = setup.population.members
        """The ids of all who take part."""
        self.public = Rows(setup.population.pool)
        self.classes = setup.task.classes
        self.evaluating = False
        """Whether this round will be evaluated, and so whether costly diagnostics are wanted."""
        self._admitting = self._final = False
        self._row: dict[str, Any] = {}
        self._scoring_seconds = 0.0
        self._scored: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
        self._changed: set[int] = set()
        self._engines: set[str] = set()
        self._notices: dict[str, None] = {}

    def rng(self, purpose: str) -> np.random.Generator:
        """The server's stream for this round and purpose, from its start."""
        return seeding.rng(self._setup.seed, self.round, "server", purpose)

    def sample(self) -> list[int]:
        """This round's participants: the same for every method, and never empty inside `round`."""
        train, chosen = self._setup.train, self.clients
        if self._admitting:
            return list(chosen)
        if train.per_round is not None and train.per_round < len(chosen):
            chosen = [chosen[i] for i in self.rng("sample").choice(len(chosen), train.per_round, replace=False)]
        stays = self.rng("dropout").random(len(chosen)) >= train.dropout
        return sorted(client for client, present in zip(chosen, stays) if present)

    def initial_weights(self, model: str | None = None, draw: int = 0) -> Weights:
        """θ_0 of the clients' (largest) architecture, or of `model`. Another `draw` is another initialisation."""
        models = self._setup.models
        return models[model or max(self._setup.dealt, key=lambda name: models[name].nbytes)].draw(draw)

    def call(self, function: Callable[..., Any], clients: Iterable[int], *args: Any) -> Replies:
        """Run `function(client, *args)` on each of `clients`. The arguments count as traffic to each of them."""
        clients = list(clients)
        answer = self._ask("call", function, clients, args)
        if clients != [EVERYONE]:
            down = sum(
                sum(trees.nbytes(arg[i]) for i in clients)
                if isinstance(arg, Each)
                else len(clients) * trees.nbytes(arg)
                for arg in args
            )
            self._count(bytes_down=down, bytes_up=answer.bytes_up)
        self._changed.update(answer.stateful)
        self._count(client_steps=int(sum(answer.notes.pop("client_steps", {}).values())))
        sizes = self._sizes("train")
        self._log_notes(answer, sizes)
        return Replies(answer, {client: int(sizes[client]) for client in clients})

    def score(self, function: Callable[..., Any], *args: Any, shared_model: Weights | None = None) -> Scores:
        """Score the `Predictor` that `function(client, *args)` gives on every client's held-out rows.

        Nothing is counted and no state changes. `shared_model` is also scored, on the common test set.
        """
        self._scored = function, args
        answer = self._ask("score", function, self.clients, args, final=self._final)
        self._log_notes(answer, self._sizes("test"))
        common = self._setup.population.at(self.round).common() if shared_model is not None else np.zeros(0)
        hands = {host: rows for host, rows in enumerate(np.array_split(common, len(self._hosts))) if len(rows)}
        shared = self._hosts.ask("mark", (self.round, shared_model), hands).values
        marks = dict(sorted(answer.values.items()))
        return Scores(self._setup.task, marks, list(shared.values()), shared_model)

    def measure(self, function: Callable[..., Any], *args: Any) -> float | None:
        """As `score`, for a diagnostic: the pooled headline figure of other predictors, for `log` alone."""
        began = time.perf_counter()
        marks = self._ask("score", function, self.clients, args).values
        self._scoring_seconds += time.perf_counter() - began
        return pooled([marks[client].test for client in self.clients], self._setup.task.metric)

    def trainer(self, name: object) -> Trainer:
        """A trainer on the server, for coroutines passed to `run`. Its name keys its randomness."""
        return Trainer(self._setup, self.round, f"server:{name}")

    def run(self, coroutines: Iterable[Work]) -> list[Any]:
        """Run coroutines on the server, with the clients' engine, and return their results in order."""
        try:
            with threads(self._threads):
                results = {place: trees.owned(result) for place, result in self._engine.run(enumerate(coroutines))}
        except Failure as failure:
            raise RunError(f"In round {self.round}, the server's job {failure.owner}: {failure}") from failure
        self._engines |= self._engine.used
        self._notices |= dict.fromkeys(self._engine.notices)
        return [results[place] for place in range(len(results))]

    def log(self, diagnostics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Add numbers, text or lists of them to this round's row."""
        for name, value in {**(diagnostics or {}), **more}.items():
            self._row[name] = value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value

    @cached_property
    def _engine(self) -> Engine:
        return self._setup.engine(self._setup.population.inputs, self._device)

    def _sizes(self, part: Any) -> np.ndarray:
        return self._setup.population.at(self.round).shares[part].sizes

    def _count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._row[name] = self._row.get(name, 0) + amount

    def _log_notes(self, answer: Answer, sizes: np.ndarray) -> None:
        for name, values in answer.notes.items():
            clients = sorted(values)
            self._row[name] = float(np.average([values[i] for i in clients], weights=np.maximum(sizes[clients], 1)))

    def _ask(
        self,
        operation: str,
        function: Callable[..., Any],
        clients: list[int],
        args: tuple[Any, ...],
        final: bool = False,
    ) -> Answer:
        each = tuple(position for position, arg in enumerate(args) if isinstance(arg, Each))
        common = tuple(None if isinstance(arg, Each) else arg for arg in args)
        hands = self._dealer.deal(clients, self._sizes("train"))
        own = {host: {i: tuple(args[position][i] for position in each) for i in hand} for host, hand in hands.items()}
        answer = self._hosts.ask(operation, Order(function, common, each, self.round, self.evaluating, final), own)
        self._dealer.settle(hands, answer.stateful)
        self._engines |= answer.engines
        self._notices |= dict.fromkeys(answer.notices)
        return answer
