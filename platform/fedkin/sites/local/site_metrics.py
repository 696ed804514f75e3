"""What leaves a site of its scores, and how the server makes a run's figures of it.

A site tells its own value of each measure by which models are compared. All counts, by class, by threshold or by band
of risk, leave only as masked sums. A part with few rows tells nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedkin.data.population import Part, Population
from fedkin.data.settings import ENOUGH
from fedkin.sites.protocol import masked_sums
from fedkin.sites.protocol.masked_sums import MaskedValues, Masks
from fedkin.tasks.scores import ClientMetrics, defined
from fedkin.tasks.task import MetricTotals, Task

HELD_OUT: tuple[Part, ...] = ("test", "validation")


@dataclass(frozen=True)
class ScoreReply:
    values: dict[str, dict[str, float | None]]
    """By part and measure."""
    hidden: MaskedValues
    cluster: int | None
    notes: dict[str, float]
    private_steps: int


def telling(population: Population, present: Sequence[int], part: Part) -> list[int]:
    return [client for client in present if len(population.index(client, part)) >= ENOUGH]


def told(
    task: Task,
    population: Population,
    present: Sequence[int],
    client: int,
    marks: ClientMetrics,
    shared: np.ndarray | None,
    own: Masks,
) -> tuple[dict[str, dict[str, float | None]], MaskedValues]:
    """`shared` has a shared model's predictions on the test rows.

    Counts need others to hide among, and all of them: they are alike in every round, so two totals would show the
    counts of a site that is missing from one.
    """
    values, hidden, measures = {}, MaskedValues(), task.measures
    for part in HELD_OUT:
        if client not in (clients := telling(population, present, part)):
            continue
        tally, roster = getattr(marks, part), [population.names[other] for other in clients]
        covered = bool(roster[1:]) and set(clients) == set(
            telling(population, population.members, part)
        )
        values[str(part)] = {
            name: defined(value) for name, value in tally.values.items() if measures[name].sign
        }
        sums = {
            f"{part} {name}": x for name, x in tally.stats.items() if measures[name].sign or covered
        }
        if part == "test" and covered:
            sums["classes"] = marks.by_class.ravel().tolist()
        for name in tally.values if part == "test" and shared is not None else ():
            if measures[name].sign and measures[name].merge in (
                "sums",
                "clients" if covered else None,
            ):
                truth = population.truth(population.index(client, part))
                sums[f"shared {name}"] = measures[name].stat(shared, truth).tolist()  # type: ignore[arg-type]
        for name, stat in sums.items():
            hidden |= own.hide(name, roster, stat)
    return values, hidden


def merged(
    task: Task, population: Population, asked: Sequence[int], answers: Mapping[int, ScoreReply]
) -> tuple[dict[int, ClientMetrics], MetricTotals]:
    """Marks for all who were asked, and the shared model's. The first of them holds the totals of all."""

    def total(name: str, part: Part = "test") -> np.ndarray | None:
        found = masked_sums.total(
            name, (answers[i].hidden for i in telling(population, list(answers), part))
        )
        return None if found is None else np.array(found, float)

    def tallies(part: Part) -> dict[int, MetricTotals]:
        stats = {
            name: x for name in task.measures if (x := total(f"{part} {name}", part)) is not None
        }
        found = dict.fromkeys(asked, MetricTotals())
        for place, client in enumerate(telling(population, list(answers), part)):
            own = answers[client].values[part]
            values = dict.fromkeys(stats, np.nan) | {
                k: np.nan if x is None else x for k, x in own.items()
            }
            sums = {name: (stat * (not place)).tolist() for name, stat in stats.items()}
            found[client] = MetricTotals(len(population.index(client, part)), values, sums)
        return found

    (test, validation), none = (
        map(tallies, HELD_OUT),
        task.by_class(np.zeros((0, task.classes)), np.zeros(0, int)),
    )
    by_class = none if (counts := total("classes")) is None else counts.reshape(none.shape)
    clusters = {client: answer.cluster for client, answer in answers.items()}
    marks = {
        i: ClientMetrics(
            test[i], validation[i], MetricTotals(), by_class * (i == asked[0]), clusters.get(i)
        )
        for i in asked
    }
    stats = {name: total(f"shared {name}") for name in task.measures}
    shared = {
        name: float(task.measures[name].result(stat))
        for name, stat in stats.items()
        if stat is not None
    }
    return marks, MetricTotals(sum(tally.rows for tally in test.values()), shared)
