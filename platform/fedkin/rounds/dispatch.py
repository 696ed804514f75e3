"""Sends each client's work to the host that serves it."""

from collections.abc import Callable, Iterable
from typing import Any

from fedkin.data.population import Population
from fedkin.rounds.ledger import Ledger
from fedkin.rounds.messages import CallOptions, CallOrder, Each, FunctionOrder, HostReply, Hosts
from fedkin.rounds.placement import Placement
from fedkin.user_code import opened_files

NO_CONDITIONS = CallOptions()


class Dispatch:
    """Turns a function and its clients into an order, and a payload for each host."""

    def __init__(self, hosts: Hosts, population: Population, ledger: Ledger) -> None:
        self.hosts = hosts
        self.population = population
        self.ledger = ledger
        self.placement = Placement(len(hosts), len(population.names))

    def deal(self, clients: Iterable[int], round: int) -> dict[int, list[int]]:
        """Share some clients among the hosts, by their sizes in this round."""
        return self.placement.deal(clients, self.population.at(round).shares["train"].sizes)

    def ask(
        self,
        kind: type[FunctionOrder],
        function: Callable[..., Any],
        clients: list[int],
        args: tuple[Any, ...],
        round: int,
        evaluating: bool,
        options: CallOptions = NO_CONDITIONS,
    ) -> HostReply:
        """Have some clients run a function, in the ledger's current phase.

        Args:
            kind: The class of the order, which says what the hosts do with the results.
            function: The function, which takes the client and then `args`.
            clients: The ids of the clients.
            args: The arguments. Of an `Each`, a host is sent only its own clients' values.
            round: The number of the round.
            evaluating: Whether this round will be evaluated.
            options: What the run's conditions ask of the call.

        Returns:
            The merged replies of the hosts.
        """
        each = tuple(position for position, arg in enumerate(args) if isinstance(arg, Each))
        common = tuple(None if isinstance(arg, Each) else arg for arg in args)
        occasion = self.ledger.invocation.next_occasion() if kind is CallOrder else ""
        order = kind(
            function, common, each, round, evaluating, self.ledger.phase, options, occasion
        )

        def personal_arguments(client: int) -> tuple[Any, ...]:
            return tuple(args[position][client] for position in each)

        by_host = self.deal(clients, round)
        payloads = {
            host: {client: personal_arguments(client) for client in served}
            for host, served in by_host.items()
        }
        reply = self.hosts.ask(order, payloads)

        self.placement.settle(by_host, reply.stateful)
        self.ledger.note(reply.engines, reply.notices)
        opened_files.merge(self.ledger.opened_files, reply.opened_files)
        return reply
