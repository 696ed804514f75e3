"""A few rounds on a few rows, before training: they show whether a method takes the conditions, and its costs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedkin.core.conditions import ConditionRefused, Conditions, Cost, Time
from fedkin.core.errors import InputError, RunError
from fedkin.core.threads import threads
from fedkin.data.population import EVERYONE, Population
from fedkin.rounds.coordinator import cost_of
from fedkin.rounds.messages import ClientWork
from fedkin.runtime.host import LocalHosts
from fedkin.runtime.server import Server
from fedkin.runtime.setup import RunSetup

CLIENTS, ROUNDS, MOST_ROUNDS, RATE = 4, 3, 30, 1e-3


class DryRunResult(NamedTuple):
    cost: Cost
    once: float
    """The most epochs of DP-SGD that a client takes in all, beyond `each` for every turn."""
    each: float
    central: bool
    """Whether one trainer has all rows."""
    silent: bool
    """Whether nothing leaves any client."""


def _few(population: Population, rows: int) -> Population:
    """The first few members, with a few rows each."""
    members, shares = population.members[:CLIENTS], {}
    for part, own in population.shares.items():
        (kept := np.zeros(len(own.index), bool))[
            [i for c in members for i in range(*own.bounds[c : c + 2])[:rows]]
        ] = True
        shares[part] = own.where(kept)
    none = population.common_test[:0]
    return replace(
        population, shares=shares, common_test=none, sample=members, newcomers=[], change=None
    )


def _rounds(
    setup: RunSetup, conditions: Conditions, rounds: int
) -> tuple[list[dict[int, ClientWork]], Server]:
    train = replace(
        setup.train, rounds=rounds, dropout=0, lr=min(setup.train.lr, RATE), engine="eager"
    )
    some = conditions.unit == "row" and (train.per_round or setup.train.dropout or conditions.picks)
    train = replace(
        train, per_round=max(1, min(CLIENTS, len(setup.population.members)) - 1) if some else None
    )
    train = replace(
        train, eval_every=0, layer_study=(), keep_predictors=False, transfer=False, select="last"
    )
    population = _few(setup.population, max(2, min(train.batch, 8)))
    few = replace(setup, population=population, train=train, conditions=conditions)
    server = Server(few, LocalHosts(few))
    server.fed.clients, course = population.scored, server.course
    assert course
    server.begin()
    found = [course.last]
    for round in range(1, rounds + 1):
        server.advance(round, 0)
        found.append(course.last)
    server.wind_up()
    return [*found, course.last], server


def rehearse(setup: RunSetup, name: str, latest: int) -> DryRunResult:
    """`latest` is the last round that the method's options name."""
    conditions, rounds = (
        setup.conditions,
        max(ROUNDS, min(latest + 2, max(setup.train.rounds, MOST_ROUNDS))),
    )
    time = conditions.time and Time(
        mode=conditions.time.mode, deadline=1e300 if conditions.picks else None
    )
    try:
        with threads(1):
            work, server = _rounds(setup, replace(conditions, time=time, most_turns=None), rounds)
    except RunError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ConditionRefused):
            cause = cause.__cause__
        if cause:
            raise InputError(f"The method {name} {cause}.") from error
        raise InputError(
            f"The method {name} fails in a rehearsal of its conditions on a few rows. {error}"
        ) from error
    every = [own for round in work for own in round.values()]
    if (sends := any(own.up for own in every)) and EVERYONE not in work[1]:
        assert server.course
        if conditions.on_sums and not server.course.summed:
            raise InputError(
                f"The method {name} cannot take {conditions.on_sums}: it takes no mean of weights."
            )
        if conditions.compress and not any(own.compressed for own in every):
            raise InputError(
                f"The method {name} cannot take compress: its clients send no weights."
            )
    rows, usual = server.setup.population.index, work[-2]
    epochs = [
        max(
            (x.private_steps / setup.train.steps(len(rows(i, "train"))) for i, x in round.items()),
            default=0,
        )
        for round in work
    ]
    drawn = (
        server.setup.train.per_round or CLIENTS
    )  # a round that calls more is a turn for those who had none
    once = sum(
        own if len(round) > drawn else max(0, own - epochs[-2])
        for own, round in zip(epochs[1:-1], work[1:-1])
    )
    sizes = {i: len(rows(i, "train")) for i in usual}
    return DryRunResult(
        cost_of(usual, sizes),
        epochs[0] + once + epochs[-1],
        epochs[-2],
        EVERYONE in usual,
        not sends,
    )
