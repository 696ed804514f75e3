"""What a run has spent under its conditions: ε, and simulated time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedkin.data.population import EVERYONE
from fedkin.participation import sampling
from fedkin.privacy import accounting
from fedkin.privacy.accounting import Event
from fedkin.rounds.coordinator import RoundCoordinator
from fedkin.runtime.setup import RunSetup
from fedkin.tasks.scores import Scores, defined, pooled

Row = dict[str, Any]
FIGURES = ("epsilon", "noise", "simulated_seconds", "seconds_to_target")
OF_ALL_ROUNDS = (*FIGURES, "wasted_share")


def of_clients(setup: RunSetup, releases: int) -> Event:
    """Where time picks the clients, sampling gains nothing, and each is in at most so many releases."""
    if most := setup.conditions.most_turns:
        return 1.0, min(most, releases)
    return sampling.chance(setup.train, len(setup.population.members)), releases


def of_rows(setup: RunSetup, client: int, steps: int) -> Event:
    return accounting.of_rows(
        len(setup.population.index(client, "train")), setup.train.batch, steps
    )


def _privacy(
    setup: RunSetup, course: RoundCoordinator, clients: Sequence[int]
) -> tuple[Row, dict[int, Row]]:
    privacy, noise, steps = setup.conditions.privacy, setup.conditions.noise, course.accounts.steps
    if privacy is None:
        return {}, {}
    if privacy.unit == "client":
        spent = accounting.epsilon(
            noise, of_clients(setup, course.accounts.memory.releases), privacy.delta
        )
        each = {
            client: spent * (client not in setup.population.newcomers) if spent < np.inf else spent
            for client in clients
        }
    else:
        events, late = (
            {i: of_rows(setup, i, count) for i, count in steps.items()},
            set(setup.population.newcomers),
        )
        spent, each = (
            accounting.largest(
                noise, (x for i, x in events.items() if i not in late), privacy.delta
            ),
            {},
        )
        for i in clients:
            if i in late:
                each[i] = accounting.epsilon(
                    setup.conditions.newcomer_noise, events.get(i, (1.0, 0)), privacy.delta
                )
            else:
                event = events.get(EVERYONE) or events.get(i, (1.0, 0))
                each[i] = min(spent, accounting.epsilon(noise, event, privacy.delta))
    return {"epsilon": defined(spent), "noise": noise}, {
        i: {"epsilon": defined(x)} for i, x in each.items()
    }


def _time(
    setup: RunSetup, course: RoundCoordinator, rows: Sequence[Row], scores: Scores
) -> tuple[Row, dict[int, Row]]:
    time, spent, task = setup.conditions.time, course.accounts.spent, setup.task
    if time is None:
        return {}, {}
    names = (f"validation_{task.metric}", task.metric, f"global_{task.metric}")
    name = next((name for name in names if rows[-1].get(name) is not None), names[0])
    reached = (
        x
        for x in rows
        if time.target is not None
        and x.get(name) is not None
        and task.sign * (x[name] - time.target) >= 0
    )
    lengths = {client: course.clock.expected(client) for client in scores.marks}
    slowest = sorted(lengths, key=lambda client: -lengths[client])[: -(-len(lengths) // 10)]
    figures = {
        "simulated_seconds": spent.now,
        "seconds_to_target": next((row.get("simulated_seconds", 0.0) for row in reached), None),
        "wasted_share": spent.wasted / spent.busy if spent.busy else None,
        "slowest_score": pooled(
            task, [scores.marks[client].test for client in slowest], task.metric
        ),
    }
    return figures, {
        i: {"turn_seconds": length, "turns": spent.turns.get(i, 0)} for i, length in lengths.items()
    }


def of(
    setup: RunSetup, course: RoundCoordinator, rows: Sequence[Row], scores: Scores
) -> tuple[Row, dict[int, Row]]:
    """The run's figures, and each client's."""
    private, theirs = _privacy(setup, course, [*scores.marks, *setup.population.newcomers])
    timed, more = _time(setup, course, rows, scores)
    return private | timed, {i: theirs.get(i, {}) | more.get(i, {}) for i in (*theirs, *more)}
