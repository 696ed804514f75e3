"""A finished run's figures and tables."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fedkin.data.population import EVERYONE, Part
from fedkin.rounds.messages import OWN_PASSES
from fedkin.runtime import accounts, convergence
from fedkin.runtime.setup import RunSetup
from fedkin.tasks.scores import COMMON, Scores, defined, forgetting, merit

Row = dict[str, Any]
ALWAYS = (
    "accuracy",
    "mean_accuracy",
    "worst_accuracy",
    "macro_f1",
    "global_accuracy",
    "loss",
    "fairness",
    "ari",
)
HELD_OUT: tuple[Part, ...] = ("validation", "test")
COSTS = ("bytes_up", "bytes_down", "client_steps", "seconds")
OF_ALL_ROUNDS = (
    "rounds",
    *COSTS,
    OWN_PASSES,
    "still_rising",
    "seconds_per_round",
    "zeta",
    "zeta_plus",
    *accounts.OF_ALL_ROUNDS,
)


def best_round(setup: RunSetup, rows: Sequence[Row]) -> int:
    """The first that is best on validation rows, or -1. Rounds before a drift were scored on data that is gone."""
    change = setup.population.change
    first = change.at if change and change.at <= setup.train.rounds else 0
    scored = (row for row in rows if row["round"] >= first and "validation_loss" in row)
    return max(scored, key=lambda row: merit(setup.task, row), default={"round": -1})["round"]


class FinalScores(NamedTuple):
    """The last evaluation of the members, or of the newcomers."""

    round: int
    scores: Scores


class Predicted(NamedTuple):
    """One client's predictions on one part, or the shared model's on the common test set."""

    client: int
    part: str
    rows: np.ndarray
    predictions: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class RunOutcome:
    figures: Row
    rounds: list[Row]
    clients: list[Row]
    layers: list[Row]
    notices: list[str]
    predicted: list[Predicted]

    @classmethod
    def of(
        cls,
        setup: RunSetup,
        rounds: list[Row],
        finals: Sequence[FinalScores],
        layers: list[Row],
        more: Row,
        notices: list[str],
    ) -> RunOutcome:
        last, population, task = rounds[-1], setup.population, setup.task
        timed = [row["seconds"] for row in rounds if row["round"] > 1]
        figures: Row = {
            "rounds": last["round"],
            "clients": len(population.names),
            "rows": sum(len(shares.index) for shares in population.shares.values()),
            "classes": population.classes,
            "common_test_rows": len(population.common()),
            "metric": task.metric,
            **{name: last.get(name) for name in ALWAYS},
            **finals[0].scores.figures(task.measures),
            **{name: last[name] for name in ("forgetting", "class_forgetting") if name in last},
            **forgetting(
                [task.sign * row[task.metric] for row in rounds if row.get(task.metric) is not None]
            ),
            **{
                name: sum(row.get(name, 0) for row in rounds)
                for name in ("bytes_up", "bytes_down", "client_steps")
            },
            "seconds": sum(row.get("seconds", 0.0) for row in rounds),
            "seconds_per_round": statistics.median(timed) if timed else None,
            "still_rising": convergence.is_still_rising(task, rounds),
            "trivial": task.trivial(population.truth(population.index(EVERYONE, "train"))).tolist(),
        }
        for _, newcomers in finals[1:]:
            figures |= {
                f"newcomer_{k}": x
                for k, x in newcomers.figures(task.measures).items()
                if k in task.measures
            }
        clients = sorted(
            (row for final in finals for row in _clients(setup, *final)), key=lambda row: row["id"]
        )
        predicted = sorted(
            (part for final in finals for part in _predicted(setup, *final)), key=lambda x: x.client
        )
        if (shared := finals[0].scores.shared_predictions) is not None and len(
            common := population.common_test
        ):
            predicted.append(Predicted(EVERYONE, COMMON, common, shared, population.truth(common)))
        return cls(figures | more, rounds, clients, layers, notices, predicted)

    def with_models_of(self, earlier: RunOutcome) -> RunOutcome:
        """An earlier round's scores and predictions, with the history and the costs of all rounds."""
        figures = earlier.figures | {
            name: self.figures[name] for name in OF_ALL_ROUNDS if name in self.figures
        }
        spent = [
            {name: row[name] for name in ("epsilon", "turns") if name in row}
            for row in self.clients
        ]
        clients = [row | own for row, own in zip(earlier.clients, spent)]
        notices = list(dict.fromkeys([*self.notices, *earlier.notices]))
        return replace(
            self, figures=figures, clients=clients, notices=notices, predicted=earlier.predicted
        )


def _predicted(setup: RunSetup, round: int, scores: Scores) -> Iterator[Predicted]:
    population = setup.population.at(round)
    for client, marks in scores.marks.items():
        for part in HELD_OUT if marks.held else ():
            index = population.index(client, part)
            yield Predicted(client, part, index, (marks.held or {})[part], population.truth(index))


def _clients(setup: RunSetup, round: int, scores: Scores) -> Iterator[Row]:
    population, task = setup.population.at(round), setup.task
    newcomers, clustered = set(population.newcomers), bool(scores.clusters())
    for client, marks in scores.marks.items():
        labels = {
            part: population.truth(shares[client]) for part, shares in population.shares.items()
        }
        row: Row = {
            "id": client,
            "client": population.names[client],
            "model": setup.model_of(client).name,
        }
        row |= {f"n_{part}": len(own) for part, own in labels.items()}
        row |= {name: defined(marks.test.value(name)) for name in task.measures}
        row |= {
            f"validation_{name}": defined(marks.validation.value(name))
            for name in (task.metric, "loss")
        }
        if task.events(labels["train"]) is not None:
            row |= {f"events_{part}": task.events(own) for part, own in labels.items()}
        if "sensitivity" in task.measures:
            row["threshold"] = marks.threshold
        if clustered:
            row["cluster"] = marks.cluster
        if population.groups is not None:
            row["group"] = int(population.groups[client])
        if newcomers:
            row["newcomer"] = client in newcomers
        if (counts := task.counts(labels["train"])) is not None:
            row["label_counts"] = counts.tolist()
        yield row | {"trivial": task.trivial(labels["train"]).tolist()}
