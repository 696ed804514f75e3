"""The stage of `pick`: it reads finished runs' predictors, and trains nothing."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedkin.api.predictor import Blend
from fedkin.core.errors import RunError
from fedkin.runtime.outcome import COSTS, HELD_OUT, FinalScores, RunOutcome
from fedkin.runtime.pick import Pick, ValidationRows
from fedkin.storage import packs
from fedkin.storage.stores import Place
from fedkin.tasks.scores import ClientMetrics, Scores
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results.predictors import Predictors, PredictorWriter
from fedkin_pipelines.running import stored


def blend(spec: RunSpec, runs: Place, done: Mapping[str, Mapping[str, Any]]) -> RunOutcome:
    members = [member for member in spec.members if done[member.id]["status"] == "finished"]
    if len(members) < len(spec.members):
        raise RunError("A run that it blends has failed.")
    setup, rounds, pick = spec.setup, members[0].config.train.rounds, spec.setup.method
    assert isinstance(pick, Pick)
    population, task = setup.population.at(rounds), setup.task
    stores, everyone = [Predictors(runs / member.id) for member in members], population.reported
    rows = {i: np.concatenate([population.index(i, part) for part in HELD_OUT]) for i in everyone}
    found = [
        stored.linked(member.setup, store, population.inputs, rows)
        for member, store in zip(members, stores)
    ]
    labels = {
        i: {str(part): population.truth(population.index(i, part)) for part in HELD_OUT}
        for i in everyone
    }
    linked = {
        i: np.split(np.stack([x.pop(i) for x in found], -1), [len(labels[i]["validation"])])
        for i in everyone
    }
    trials = {i: ValidationRows(linked[i][0], labels[i]["validation"]) for i in everyone}
    shares, unseen = (
        weigh(task, trials, population.scored) for weigh in (pick.shares, pick.unseen_shares)
    )

    marks, writer = {}, PredictorWriter(runs / spec.id, spec)
    shelf = packs.Shelf(writer.add)
    for client in stores[0]:
        validation, test = linked[client]
        blended = {
            "validation": np.einsum(
                "r...m,rm->r...", validation, unseen[client].astype(np.float32)
            ),
            "test": test @ shares[client].astype(np.float32),
        }
        marks[client] = ClientMetrics.of(task, blended, labels[client], final=True)
        own = [
            (member.id, store[client], float(x))
            for member, store, x in zip(members, stores, shares[client])
        ]
        predictors = [replace(part, method=run) for run, whole, _ in own for part in whole.members]
        shelf.add(
            client,
            Blend(predictors, [share * part for _, whole, share in own for part in whole.shares]),
        )
    shelf.flush()
    writer.close()

    sides = filter(None, (population.scored, population.newcomers))
    finals = [
        FinalScores(rounds, Scores(task, {client: marks[client] for client in side}))
        for side in sides
    ]
    row = {"round": rounds, "timestamp": time.time()} | finals[0].scores.figures()
    row |= {cost: sum(done[member.id][cost] for member in members) for cost in COSTS}
    figures = {
        "engine": done[members[0].id]["engine"],
        "actors": 0,
        "seconds_per_round": None,
        "digest": packs.digest(
            [[done[member.id]["digest"] for member in members], sorted(shares.items())]
        ),
        "blends": [member.id for member in members],
    }
    for name in ("epsilon", "simulated_seconds"):
        spent = [done[member.id].get(name) for member in members]
        figures[name] = None if None in spent else sum(filter(None, spent), 0.0)
    notices = ["For `pick`, ε and δ are the sums of those of the runs that it blends."] * bool(
        figures["epsilon"]
    )
    outcome = RunOutcome.of(setup, [row], finals, [], figures, notices)
    for found_row in outcome.clients:
        found_row["blend"] = shares[found_row["id"]].tolist()
    return outcome
