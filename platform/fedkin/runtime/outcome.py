"""A finished run's figures and tables."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import Any

from fedkin.runtime.setup import Setup
from fedkin.tasks import measures
from fedkin.tasks.measures import Scores

Row = dict[str, Any]
ALWAYS = ("accuracy", "mean_accuracy", "worst_accuracy", "macro_f1", "global_accuracy", "loss", "fairness", "ari")


@dataclass(frozen=True)
class Outcome:
    figures: Row
    rounds: list[Row]
    clients: list[Row]
    layers: list[Row]
    notices: list[str]

    @classmethod
    def of(
        cls, setup: Setup, rounds: list[Row], clients: list[Row], layers: list[Row], more: Row, notices: list[str]
    ) -> Outcome:
        last, population, metric = rounds[-1], setup.population, setup.task.metric
        timed = [row["seconds"] for row in rounds if row["round"] > 1]
        figures = {
            "rounds": last["round"],
            "clients": len(population.names),
            "rows": sum(len(shares.index) for shares in population.shares.values()),
            "classes": population.classes,
            "common_test_rows": len(population.common()),
            "metric": metric,
            **{name: last.get(name) for name in ALWAYS},
            **{name: value for name, value in last.items() if name in _scored_names(metric)},
            **measures.forgetting([row[metric] for row in rounds if row.get(metric) is not None]),
            **{name: sum(row.get(name, 0) for row in rounds) for name in ("bytes_up", "bytes_down", "client_steps")},
            "seconds": sum(row.get("seconds", 0.0) for row in rounds),
            "seconds_per_round": statistics.median(timed) if timed else None,
        }
        return cls(figures | more, rounds, clients, layers, notices)


def _scored_names(metric: str) -> set[str]:
    kinds = ("", "mean_", "worst_", "global_", "validation_", "transfer_")
    return {kind + name for kind in kinds for name in ("accuracy", metric)} | {
        "validation_loss",
        "forgetting",
        "class_forgetting",
    }


def client_rows(setup: Setup, round: int, scores: Scores) -> list[Row]:
    population, metric = setup.population.at(round), setup.task.metric
    newcomers, clustered = set(population.newcomers), bool(scores.clusters())
    rows = []
    for client, marks in scores.marks.items():
        row: Row = {"id": client, "client": population.names[client], "model": setup.model_of(client).name}
        row |= {f"n_{part}": int(shares.sizes[client]) for part, shares in population.shares.items()}
        row |= {name: measures.defined(getattr(marks.test, name)) for name in ("accuracy", metric, "macro_f1", "loss")}
        row[f"validation_{metric}"] = measures.defined(getattr(marks.validation, metric))
        if clustered:
            row["cluster"] = marks.cluster
        if population.groups is not None:
            row["group"] = int(population.groups[client])
        if newcomers:
            row["newcomer"] = client in newcomers
        rows.append(row)
    return rows
