"""The functions that a method has its clients run, by name.

A site finds them by playing the method's server itself, on made-up rows. So an order can name only what the method
would ask for anyway, and cannot have a function that gives a personal model run as one that uploads.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fedkin.core.conditions import Conditions
from fedkin.core.errors import RunError
from fedkin.core.threads import threads
from fedkin.data.population import EVERYONE
from fedkin.rounds.messages import CallOrder, FunctionOrder, HostReply, Order, Own, ScoreOrder
from fedkin.runtime.dry_run import MOST_ROUNDS, RATE, ROUNDS
from fedkin.runtime.host import LocalHosts
from fedkin.runtime.server import Server
from fedkin.runtime.setup import RunSetup
from fedkin.sites.protocol import placeholder_data, wire
from fedkin.sites.protocol.wire import SiteRefusal

KINDS: dict[type, str] = {CallOrder: "call", ScoreOrder: "score"}
ROWS, POOL_ROWS = 8, 32
READS_FILES = "the code of its clients or its model reads a file, whose changes the analyst's cache cannot see"
Functions = dict[tuple[str, str], Callable[..., Any]]
"""By the kind of order, and their name."""


def name_of(function: Any, method: object) -> str:
    """It says all that the function holds beside the method."""
    if isinstance(function, partial):
        try:
            return name_of(function.func, method) + json.dumps([function.args, function.keywords])
        except TypeError as error:
            raise SiteRefusal(
                "it binds more than numbers and text to a function of its clients"
            ) from error
    owner, plain = getattr(function, "__self__", method), getattr(function, "__func__", function)
    held = (cell.cell_contents for cell in getattr(plain, "__closure__", None) or ())
    if not hasattr(plain, "__code__") or any(
        x is not method and not isinstance(x, type) for x in held
    ):
        raise SiteRefusal(
            "a function of its clients holds values of the server's, which a name cannot carry"
        )
    line = f":{plain.__code__.co_firstlineno}" * ("<" in plain.__qualname__)
    return f"{plain.__module__}.{plain.__qualname__}{line}" + f" of {owner!r}" * (owner != method)


def arguments(order: FunctionOrder, own: tuple[Any, ...]) -> tuple[Any, ...]:
    given = dict(zip(order.each, own))
    return tuple(given.get(place, common) for place, common in enumerate(order.args))


class _Listener(LocalHosts):
    def __init__(self, setup: RunSetup) -> None:
        super().__init__(setup)
        self.setup, self.functions = setup, Functions()

    def ask(self, order: Order[Own], own: Mapping[int, Own]) -> HostReply:
        if not isinstance(order, FunctionOrder) or not own:
            return super().ask(order, own)
        clients: Any = own[0]
        if EVERYONE in clients:
            raise SiteRefusal("it trains on all rows in one place")
        self.functions[KINDS[type(order)], name_of(order.function, self.setup.method)] = (
            order.function
        )
        answer = self.hosts[0].serve(order, clients)
        if answer.opened_files:
            raise SiteRefusal(READS_FILES)
        crossing = [answer.values, answer.uploads] if isinstance(order, CallOrder) else []
        wire.unpack(wire.pack([order.args, dict(clients), crossing]), self.setup)
        return answer


def rehearsed(setup: RunSetup, latest: int) -> Functions:
    """`latest` is the last round that the method's options name. Raises `SiteRefusal` for what cannot cross."""
    rounds = max(ROUNDS, min(latest + 2, max(setup.train.rounds, MOST_ROUNDS)))
    train = replace(
        setup.train,
        rounds=rounds,
        lr=min(setup.train.lr, RATE),
        engine="eager",
        epochs=1,
        eval_every=1,
    )
    train = replace(train, per_round=None, dropout=0, keep_predictors=False, select="last")
    population = replace(
        placeholder_data.made_up(setup.population, ROWS), pool=setup.population.pool[:POOL_ROWS]
    )
    few = replace(setup, population=population, train=train, conditions=Conditions())
    server = Server(few, listener := _Listener(few))
    try:
        with threads(1):
            server.begin()
            server.advance(rounds, float("inf"))
            server.conclude()
    except SiteRefusal:
        raise
    except RunError as error:
        raise SiteRefusal(
            f"it fails in a rehearsal on made-up rows. {str(error).rstrip('.')}"
        ) from error
    return listener.functions
