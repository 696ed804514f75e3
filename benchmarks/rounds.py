"""Rounds through Ray beyond peers.py's: deep models and Ditto against plain loops, and scoring against training.

Usage: rounds.py [--repeats TURNS] [STUDY ...]
"""

import argparse
import copy
import statistics
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from common import TURNS, fedkin, settings_for
from drivers.workloads import WORKLOADS, Laps, Workload, epoch, fedavg, rows, rows_of
from fedkin import models
from fedkin.participation import sampling
from fedkin_pipelines import backends
from fedkin_pipelines.config import loading

ON_CPUS = {"cluster.gpus_per_actor": 0}
DITTO = {
    "data": {"source": "fashion-mnist", "limit": 20_000},
    "partition": {"kind": "dirichlet", "clients": 100, "alpha": 0.5},
    "method": "ditto",
    "model": "lenet",
    "train": {"rounds": 6, "per_round": 20, "eval_every": 1},
}


def _periods(run: dict) -> list[tuple[float, float]]:
    """For each round after the first: the seconds of its training, and of the evaluation before it."""
    pairs = list(pairwise(run["history"]))[1:]
    return [(row["seconds"], row["timestamp"] - row["seconds"] - before["timestamp"]) for before, row in pairs]


def deep(model: str) -> tuple[float, float, str]:
    """Four clients with six batches each. The rows are passed as a file, which spares scoring 10,000 more."""
    work, (x, y) = Workload(model, 1000, 4, 10, 0.01, 6), rows("train")
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(
            file := Path(scratch) / "rows.npz", x=((x[:248] + 1) * 127.5).round().byte().numpy(), y=y[:248].numpy()
        )
        own = {"data.source": str(file), "partition.clients": 4, "split.test": 2 / 62, "split.public": 0}
        (run,), _ = fedkin(settings_for(work) | ON_CPUS | own | {"train.keep_predictors": False})
    assert {row["client_steps"] for row in run["history"]} == {4 * 6}
    network = models.find(model)((1, 28, 28), 10)
    laps = fedavg(network, work, lambda client: epoch(network, work, *rows_of(work, client)))
    return laps.seconds(work.rounds), run["seconds_per_round"], run["engine"]


def _plain_ditto() -> tuple[float, float]:
    """On fedkin's clients and draws. Each round scores every private model and the shared one."""
    setup = backends.plan(loading.read({}, list(DITTO.items()))).specs[0].setup
    clients, train, laps = setup.population, setup.train, Laps()
    x, y = clients.inputs.take(np.arange(len(clients.labels))), clients.labels.long()
    shared = models.find("lenet")((1, 28, 28), 10)
    shared.load_state_dict(setup.models["lenet"].initial)
    private, local = [copy.deepcopy(shared) for _ in clients.members], copy.deepcopy(shared)

    def fit(model: torch.nn.Module, index: np.ndarray, pull: float) -> None:
        optimizer = torch.optim.SGD(model.parameters(), train.lr)
        for batch in torch.from_numpy(np.random.permutation(index)).split(train.batch):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch]).backward()
            for value, anchor in zip(model.parameters(), shared.parameters()) if pull else ():
                value.grad.add_(value.detach() - anchor.detach(), alpha=pull)
            optimizer.step()

    @torch.no_grad()
    def hits(model: torch.nn.Module, index: np.ndarray) -> int:
        return sum(int((model(x[part]).argmax(1) == y[part]).sum()) for part in torch.tensor(index).split(500))

    for round in range(1, train.rounds + 1):
        drawn = {i: clients.index(i, "train") for i in sampling.fixed(setup.seed, round, train, clients.members)}
        mean, total = {k: torch.zeros_like(v) for k, v in shared.state_dict().items()}, sum(map(len, drawn.values()))
        for client, index in drawn.items():
            fit(private[client], index, setup.method.lam)
            local.load_state_dict(shared.state_dict())
            fit(local, index, 0)
            for key, value in local.state_dict().items():
                mean[key].add_(value, alpha=len(index) / total)
        shared.load_state_dict(mean)
        right = sum(hits(model, clients.index(client, "test")) for client, model in enumerate(private))
        hits(shared, clients.common())
        laps.mark()
    return laps.seconds(train.rounds), right / len(clients.shares["test"].index)


def ditto() -> tuple[float, float, str]:
    ((run,), _), (seconds, accuracy) = fedkin(DITTO | ON_CPUS), _plain_ditto()
    ours = statistics.median(after["timestamp"] - before["timestamp"] for before, after in pairwise(run["history"]))
    return seconds, ours, f"accuracy {accuracy:.3f} and {run['accuracy']:.3f}"


def scoring() -> tuple[float, float, str]:
    settings = settings_for(WORKLOADS["device-mlp"]) | {"method": "fedper", "split.test": 0.25, "train.eval_every": 1}
    (run,), _ = fedkin(settings | ON_CPUS | {"train.keep_predictors": False})
    training, scoring = map(statistics.median, zip(*_periods(run)))
    return scoring, training, ""


STUDIES = {
    "resnet18": ("a round: the plain loop, and fedkin", partial(deep, "resnet18")),
    "mobilenetv2": ("a round: the plain loop, and fedkin", partial(deep, "mobilenetv2")),
    "ditto": ("a round with its evaluation: the plain loop, and fedkin", ditto),
    "scoring": ("FedPer: scoring 1,000 clients, and a round of 100", scoring),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=", ".join(STUDIES))
    parser.add_argument("--repeats", type=int, default=TURNS, help="turns; the median is reported")
    arguments = parser.parse_args()
    print("| study | what is timed | first, s | second, s | ratio | |\n" + "|---" * 6 + "|")
    for name in arguments.studies or STUDIES:
        words, study = STUDIES[name]
        *times, notes = zip(*(study() for _ in range(arguments.repeats)))
        first, second = map(statistics.median, times)
        print(f"| `{name}` | {words} | {first:.3f} | {second:.3f} | {first / second:.2f}× | {notes[-1]} |", flush=True)


if __name__ == "__main__":
    main()
