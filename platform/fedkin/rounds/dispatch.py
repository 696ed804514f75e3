"""Sends each client's work to the host that serves it."""

from collections.abc import Callable, Iterable
from typing import Any

from fedkin.data.population import Population
from fedkin.rounds.ledger import Ledger
from fedkin.rounds.messages import CallOptions, CallOrder, Each, FunctionOrder, HostReply, Hosts
from fedkin.rounds.placement import Placement
from fedkin.user_code import opened_files


class Dispatch:
    def __init__(self, hosts: Hosts, population: Population, ledger: Ledger) -> None:
        self.hosts, self.population, self.ledger = hosts, population, ledger
        self.placement = Placement(len(hosts), len(population.names))

    def deal(self, clients: Iterable[int], round: int) -> dict[int, list[int]]:
        return self.placement.deal(clients, self.population.at(round).shares["train"].sizes)

    def ask(
        self,
        kind: type[FunctionOrder],
        function: Callable[..., Any],
        clients: list[int],
        args: tuple[Any, ...],
        round: int,
        evaluating: bool,
        final: bool = False,
        terms: CallOptions = CallOptions(),  # noqa: B008
    ) -> HostReply:
        each = tuple(position for position, arg in enumerate(args) if isinstance(arg, Each))
        common = tuple(None if isinstance(arg, Each) else arg for arg in args)
        hands = self.deal(clients, round)
        own = {
            host: {i: tuple(args[position][i] for position in each) for i in hand}
            for host, hand in hands.items()
        }
        occasion = self.ledger.phase.next_occasion() if kind is CallOrder else ""
        order = kind(
            function, common, each, round, evaluating, final, self.ledger.variant, terms, occasion
        )
        answer = self.hosts.ask(order, own)
        self.placement.settle(hands, answer.stateful)
        self.ledger.note(answer.engines, answer.notices)
        opened_files.merge(self.ledger.opened_files, answer.opened_files)
        return answer
