"""What a finished run has spent under its conditions: ε, and simulated time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fedkin.data.population import EVERYONE
from fedkin.participation import sampling
from fedkin.privacy import accounting
from fedkin.privacy.accounting import Event
from fedkin.rounds.coordinator import Accounts, RoundCoordinator
from fedkin.runtime.setup import RunSetup
from fedkin.tasks.scores import Scores, defined, pooled
from fedkin.tasks.task import Task

Row = dict[str, Any]
FIGURES = ("epsilon", "noise", "simulated_seconds", "seconds_to_target")
OF_ALL_ROUNDS = (*FIGURES, "wasted_share")
"""The figures that cover the whole run, even where an earlier round's models are reported."""
NO_RELEASE: Event = (1.0, 0)


class Spending(NamedTuple):
    """Figures of the whole run, and figures of each client by its id."""

    of_run: Row
    by_client: dict[int, Row]


def spending(
    setup: RunSetup, coordinator: RoundCoordinator, rows: Sequence[Row], scores: Scores
) -> Spending:
    """Return the ε and the simulated time that a run has spent.

    Args:
        setup: All that fixes the run.
        coordinator: The coordinator that has run its rounds.
        rows: The figures of each round.
        scores: The members' final scores.
    """
    clients = [*scores.marks, *setup.population.newcomers]
    privacy = _privacy_spent(setup, coordinator.accounts, clients)
    time = _time_spent(setup, coordinator, rows, scores)
    by_client = {
        client: privacy.by_client.get(client, {}) | time.by_client.get(client, {})
        for client in clients
    }
    return Spending(privacy.of_run | time.of_run, by_client)


def of_clients(setup: RunSetup, releases: int) -> Event:
    """Return the event of so many releases under client privacy.

    Where time picks the clients, sampling gains nothing, but each client's turns are limited.
    """
    most_turns = setup.conditions.most_turns
    if most_turns:
        return 1.0, min(most_turns, releases)
    return sampling.chance(setup.train, len(setup.population.members)), releases


def _privacy_spent(setup: RunSetup, accounts: Accounts, clients: Sequence[int]) -> Spending:
    privacy = setup.conditions.privacy
    if privacy is None:
        return Spending({}, {})
    if privacy.unit == "client":
        epsilon, epsilons = _client_level(setup, accounts.memory.releases, privacy.delta, clients)
    else:
        epsilon, epsilons = _row_level(setup, accounts.steps, privacy.delta, clients)
    return Spending(
        {"epsilon": defined(epsilon), "noise": setup.conditions.noise},
        {client: {"epsilon": defined(spent)} for client, spent in epsilons.items()},
    )


def _client_level(
    setup: RunSetup, releases: int, delta: float, clients: Sequence[int]
) -> tuple[float, dict[int, float]]:
    """Return the run's ε and each client's. Newcomers are in no release."""
    epsilon = accounting.epsilon(setup.conditions.noise, of_clients(setup, releases), delta)
    epsilons = dict.fromkeys(clients, epsilon)
    if epsilon < math.inf:
        epsilons |= dict.fromkeys(setup.population.newcomers, 0.0)
    return epsilon, epsilons


def _row_level(
    setup: RunSetup, steps: Mapping[int, int], delta: float, clients: Sequence[int]
) -> tuple[float, dict[int, float]]:
    """Return the largest ε of any member, and each client's, from their steps of DP-SGD."""
    conditions = setup.conditions
    newcomers = set(setup.population.newcomers)
    events = {}
    for client, count in steps.items():
        rows = len(setup.population.index(client, "train"))
        events[client] = accounting.of_rows(rows, setup.train.batch, count)
    of_members = [event for client, event in events.items() if client not in newcomers]
    largest = accounting.largest(conditions.noise, of_members, delta)

    epsilons = {}
    for client in clients:
        event = events.get(client, NO_RELEASE)
        if client in newcomers:
            epsilons[client] = accounting.epsilon(conditions.newcomer_noise, event, delta)
        else:
            event = events.get(EVERYONE, event)  # the central trainer has used this client's rows
            epsilons[client] = min(largest, accounting.epsilon(conditions.noise, event, delta))
    return largest, epsilons


def _time_spent(
    setup: RunSetup, coordinator: RoundCoordinator, rows: Sequence[Row], scores: Scores
) -> Spending:
    time = setup.conditions.time
    if time is None:
        return Spending({}, {})
    task = setup.task
    spent = coordinator.accounts.spent
    lengths = {client: coordinator.clock.turn_seconds(client) for client in scores.marks}
    slowest_first = sorted(lengths, key=lambda client: -lengths[client])
    slowest_tenth = slowest_first[: math.ceil(len(lengths) / 10)]
    of_slowest = [scores.marks[client].test for client in slowest_tenth]
    of_run = {
        "simulated_seconds": spent.now,
        "seconds_to_target": _seconds_to_target(task, rows, time.target),
        "wasted_share": spent.wasted / spent.busy if spent.busy else None,
        "slowest_score": pooled(task, of_slowest, task.metric),
    }
    by_client = {
        client: {"turn_seconds": length, "turns": spent.turns.get(client, 0)}
        for client, length in lengths.items()
    }
    return Spending(of_run, by_client)


def _seconds_to_target(task: Task, rows: Sequence[Row], target: float | None) -> float | None:
    """Return the simulated time at which a score first reached `target`, if it ever did."""
    if target is None:
        return None
    names = (f"validation_{task.metric}", task.metric, f"global_{task.metric}")
    name = next((name for name in names if rows[-1].get(name) is not None), names[0])
    for row in rows:
        if row.get(name) is not None and task.sign * (row[name] - target) >= 0:
            return row.get("simulated_seconds", 0.0)
    return None
