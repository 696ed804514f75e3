"""The server's side of its hosts: which of them serves whom, and the account of what has passed.

`Federation` writes the account as a method works, and `Server` reads it. Methods never see it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedkin.dealer import Dealer
from fedkin.messages import Answer, Each, Hosts, Order
from fedkin.population import Population


@dataclass
class Link:
    hosts: Hosts
    population: Population
    dealer: Dealer = field(init=False)
    row: dict[str, Any] = field(default_factory=dict)
    """The figures of the round in hand."""
    scoring_seconds: float = 0.0
    """Of that round's time, what went into diagnostics."""
    scored: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
    """The function and arguments of the latest evaluation."""
    changed: set[int] = field(default_factory=set)
    """The clients whose state has changed since the last checkpoint."""
    engines: set[str] = field(default_factory=set)
    notices: dict[str, None] = field(default_factory=dict)
    final: bool = False
    """Whether training is over, so that the predictors scored now are the run's."""
    admitting: bool = False
    """Whether the clients in hand are newcomers."""

    def __post_init__(self) -> None:
        self.dealer = Dealer(len(self.hosts), len(self.population.names))

    def deal(self, clients: Iterable[int], round: int) -> dict[int, list[int]]:
        return self.dealer.deal(clients, self.population.at(round).shares["train"].sizes)

    def ask(
        self,
        operation: str,
        function: Callable[..., Any],
        clients: list[int],
        args: tuple[Any, ...],
        round: int,
        evaluating: bool,
        final: bool = False,
    ) -> Answer:
        each = tuple(position for position, arg in enumerate(args) if isinstance(arg, Each))
        common = tuple(None if isinstance(arg, Each) else arg for arg in args)
        hands = self.deal(clients, round)
        own = {host: {i: tuple(args[position][i] for position in each) for i in hand} for host, hand in hands.items()}
        answer = self.hosts.ask(operation, Order(function, common, each, round, evaluating, final), own)
        self.dealer.settle(hands, answer.stateful)
        self.note(answer.engines, answer.notices)
        return answer

    def note(self, engines: set[str], notices: Iterable[str]) -> None:
        self.engines |= engines
        self.notices |= dict.fromkeys(notices)

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self.row[name] = self.row.get(name, 0) + amount

    def log_means(self, answer: Answer, sizes: np.ndarray) -> None:
        for name, values in answer.notes.items():
            clients = sorted(values)
            self.row[name] = float(np.average([values[i] for i in clients], weights=np.maximum(sizes[clients], 1)))
