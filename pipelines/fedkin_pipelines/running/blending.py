"""The stage of `pick`: it reads finished runs' predictors, and trains nothing."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedkin.api.client import Trainer
from fedkin.api.predictor import Blend, Predictor
from fedkin.core.errors import RunError
from fedkin.core.rows import Rows
from fedkin.runtime.outcome import Outcome, client_rows
from fedkin.runtime.pick import Pick
from fedkin.storage import packs
from fedkin.tasks.measures import Marks, Scores
from fedkin.tasks.task import Tally, chance_of
from fedkin_pipelines.planning.run_spec import RunSpec
from fedkin_pipelines.results.predictors import Predictors, PredictorWriter

COSTS = ("bytes_up", "bytes_down", "client_steps", "seconds")


def _held_out(spec: RunSpec, stored: Predictors) -> dict[int, torch.Tensor]:
    """Each client's probabilities on its validation rows and then its test rows."""
    population = spec.setup.population.at(spec.config.train.rounds)

    async def apply(client: int) -> torch.Tensor:
        predictor, trainer = stored[client], Trainer(spec.setup, 0, client)
        rows = Rows(np.concatenate([population.index(client, "validation"), population.index(client, "test")]))
        return predictor.probabilities([await trainer.predict(model, rows) for model in predictor.models])

    return dict(spec.setup.engine(population.inputs, "cpu").run((client, apply(client)) for client in stored))


def blend(spec: RunSpec, runs: Path, done: Mapping[str, Mapping[str, Any]]) -> Outcome:
    members = [member for member in spec.members if done[member.id]["status"] == "finished"]
    if len(members) < len(spec.members):
        raise RunError("A run that it blends has failed.")
    setup, rounds, pick = spec.setup, members[0].config.train.rounds, spec.setup.method
    assert isinstance(pick, Pick)
    population = setup.population.at(rounds)
    stores = [Predictors(runs / member.id) for member in members]
    found = list(map(_held_out, members, stores))
    chances = {}
    for client in range(len(population.names)):
        truth = population.rows(client, "validation").labels.numpy()
        chances[client] = np.stack([chance_of(p[client][: len(truth)].numpy(), truth) for p in found], -1)
    shares, unseen = pick.shares(chances, population.members), pick.unseen_shares(chances, population.members)

    marks, writer = {}, PredictorWriter(runs / spec.id, spec)
    shelf = packs.Shelf(writer.add)
    for client in stores[0]:
        weights = shares[client].tolist()
        validation, test = (population.rows(client, part).labels for part in ("validation", "test"))
        by_row = torch.from_numpy(np.concatenate([unseen[client], np.tile(shares[client], (len(test), 1))])).float()
        blended = torch.einsum("rm,mr...->r...", by_row, torch.stack([p[client] for p in found]))
        tally, by_class = setup.task.mark(blended[len(validation) :], test)
        judged = setup.task.mark(blended[: len(validation)], validation)[0]
        marks[client] = Marks(tally, judged, Tally(), by_class, None)
        shelf.add(client, Blend([p for store in stores if isinstance(p := store[client], Predictor)], weights))
    shelf.flush()
    writer.close()

    scores = Scores(setup.task, {client: marks[client] for client in population.members})
    row = {"round": rounds, "timestamp": time.time()} | scores.figures()
    row |= {cost: sum(done[member.id][cost] for member in members) for cost in COSTS}
    clients = client_rows(setup, rounds, Scores(setup.task, dict(sorted(marks.items()))))
    figures = {
        "engine": done[members[0].id]["engine"],
        "actors": 0,
        "seconds_per_round": None,
        "digest": packs.digest([[done[member.id]["digest"] for member in members], sorted(shares.items())]),
        "blends": [member.id for member in members],
    }
    if population.newcomers:
        newcomers = Scores(setup.task, {client: marks[client] for client in population.newcomers}).figures()
        figures |= {f"newcomer_{name}": newcomers[name] for name in ("accuracy", setup.task.metric, "macro_f1")}
    return Outcome.of(setup, [row], [c | {"blend": shares[c["id"]].tolist()} for c in clients], [], figures, [])
