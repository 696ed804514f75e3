"""Checks every method on a GPU against the CPU, and times some workloads beside the plain loop.

Usage: gpu.py [--device DEVICE] [--precision PRECISION] [METHOD or WORKLOAD ...]
It runs from a clone, with only torch 2.11 or later, numpy and scikit-learn. The exit status is 1 if a method differs.
"""

import argparse
import gc
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "platform"))

from drivers.workloads import TRAINING_ROWS, WORKLOADS, Workload, epoch, fedavg
from fedkin import methods, models
from fedkin.core import devices
from fedkin.core.rows import Inputs
from fedkin.core.settings import Training
from fedkin.data.population import ClientRows, Population
from fedkin.inspection.architecture import Architecture, Factory
from fedkin.runtime import method_modules
from fedkin.runtime.host import LocalHosts
from fedkin.runtime.server import Server
from fedkin.runtime.setup import RunSetup
from fedkin.tasks.classification import Classification


class Timed(NamedTuple):
    """A workload, with the rows that it trains on."""

    work: Workload
    rows: int = TRAINING_ROWS
    shape: tuple[int, ...] = (1, 28, 28)
    epochs: int = 1


CIFAR_10 = {"rows": 50_000, "shape": (3, 32, 32)}
TIMED = {
    **{name: Timed(work) for name, work in WORKLOADS.items()},
    "resnet18": Timed(Workload("resnet18", 300, 20, 50, 0.01, 3)),
    # These two have the sizes of pfl-research's and BlazeFL's own benchmarks.
    "pfl-cifar10": Timed(Workload("pfl-cnn", 1000, 50, 10, 0.1, 3), **CIFAR_10),
    "blazefl-cifar10": Timed(Workload("resnet18", 100, 100, 50, 0.1, 3), **CIFAR_10, epochs=5),
}
TASK, ROUNDS, TOLERANCE = Classification(tuple("0123456789")), 4, 0.01


def population(x: np.ndarray, y: np.ndarray, sizes: list[int], tested: int) -> Population:
    """Each client gets `tested` further rows, and the rest is the pool."""
    train, rows = sum(sizes), np.arange(len(y))
    parts = {"train": sizes, "validation": [0] * len(sizes), "test": [tested] * len(sizes)}
    shares = {part: ClientRows.sized(rows[train * (part != "train") :][: sum(own)], own) for part, own in parts.items()}
    inputs, names = Inputs(torch.from_numpy(x), "image"), list(map(str, range(len(sizes))))
    return Population(inputs, torch.from_numpy(y), 10, names, shares, rows[train + tested * len(sizes) :], rows[:0], [])


def server(clients: Population, model: str, method: str, train: Training, device: str) -> Server:
    built = Architecture(model, factory_of(model), clients.inputs.take(np.arange(8)), 10, 0)
    setup = RunSetup(clients, TASK, {model: built}, (model,), train, 0, methods.find(method)())
    setup = method_modules.added(setup, method) if hasattr(setup.method, "modules") else setup
    started = Server(setup, LocalHosts(setup, device=device), device)
    started.begin()
    return started


def normed(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, classes))


def dropping(shape: tuple[int, ...], classes: int) -> nn.Module:
    attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), attention, nn.Dropout(0.2), nn.Flatten(), nn.Linear(64, classes))


OWN = {"batch-norm": normed, "dropout": dropping}
"""Checked under FedAvg. Dropout's masks differ by device, so its oracle is the eager engine on that same one."""


def pfl_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The layers of the CNN that pfl-research trains on CIFAR-10."""
    features = 64 * ((shape[1] - 4) // 2) * ((shape[2] - 4) // 2)
    convolutions = [nn.Conv2d(shape[0], 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
    dense = [nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, classes)]
    return nn.Sequential(*convolutions, nn.Dropout(0.25), *dense)


def factory_of(model: str) -> Factory:
    return (OWN | {"pfl-cnn": pfl_cnn}).get(model) or models.find(model)


def check(name: str, device: str) -> bool:
    """The test rows' probabilities after a few rounds on ragged clients, against the eager engine's on the CPU.

    A stack that disagrees with the eager engine steps down by itself, so that counts as a failure too.
    """
    model, method = (name, "fedavg") if name in OWN else ("lenet", name)
    digits = load_digits()
    x, found = (digits.images[:400, None] * 15).astype(np.uint8), []
    clients = population(x, digits.target[:400], [70, 41, 33, 12], 30)
    for engine, where in (("eager", device if name == "dropout" else "cpu"), ("auto", device)):
        running = server(clients, model, method, Training(ROUNDS, engine=engine, keep_predictors=False), where)
        running.advance(ROUNDS, float("inf"))
        outcome = running.conclude()
        found.append(np.concatenate([part.predictions for part in outcome.predicted]))
    gap = np.linalg.norm(found[1] - found[0]) / np.linalg.norm(found[0] - 0.1)
    print(f"| `{name}` | {outcome.figures['engine']} | {gap:.1e} |", *outcome.notices, flush=True)
    return gap < TOLERANCE and not any("on a sample" in notice for notice in outcome.notices)


def plain(timing: Timed, x: np.ndarray, y: np.ndarray, device: str) -> float:
    work = timing.work._replace(rounds=ROUNDS)
    model = factory_of(work.model)(timing.shape, 10).to(device)
    rows, labels = torch.from_numpy(x).to(device) / 127.5 - 1, torch.from_numpy(y).to(device)
    shards = list(zip(rows.chunk(work.clients), labels.chunk(work.clients)))

    def train(client: int) -> None:
        for _ in range(timing.epochs):
            epoch(model, work, *shards[client])

    return fedavg(model, work, train).seconds(ROUNDS)


def timed(name: str, device: str, precision: str) -> None:
    """Random rows do as well as real ones for timing. It is one actor's work; a card gets up to four."""
    timing, random = TIMED[name], np.random.default_rng(0)
    work = timing.work
    x, y = random.integers(0, 256, (timing.rows, *timing.shape), np.uint8), random.integers(0, 10, timing.rows)
    settings = {"epochs": timing.epochs, "batch": work.batch, "lr": work.lr, "precision": precision}
    train = Training(ROUNDS + 1, work.per_round, eval_every=0, **settings)
    running = server(population(x, y, [len(y) // work.clients] * work.clients, 0), work.model, "fedavg", train, device)
    progress = running.advance(ROUNDS, float("inf"))
    del running  # The plain loop gets the card's memory back.
    gc.collect()
    fast, slow = statistics.median(row["seconds"] for row in progress.rows[1:]), plain(timing, x, y, device)
    print(f"| `{name}` | {slow:.3f} | {fast:.3f} | {slow / fast:.1f}× |", *progress.notices, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*methods.built_in(), *OWN, *TIMED])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", choices=["float32", "tf32"], default="float32", help="of the timed workloads")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and (reason := devices.why_no_gpu()):
        sys.exit(f"This needs a GPU, and {reason}.")
    if arguments.device == "cuda":
        devices.take_share(1.0)
    for library in (torch.backends.cudnn, torch.backends.cuda.matmul):  # for the plain loop, as in fedkin
        library.allow_tf32 = arguments.precision == "tf32"
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else arguments.device, torch.__version__)
    print("\n| method | engine | gap to the CPU, as a share of what was learned |\n|---|---|---|")
    agree = {}
    for name in (name for name in arguments.names if name not in TIMED):
        try:
            agree[name] = check(name, arguments.device)
        except Exception as error:
            agree[name] = False
            print(f"| `{name}` | fails | {error} |")
    print(f"\n{sum(agree.values())} of {len(agree)} checks agree.", *(name for name in agree if not agree[name]))
    print("\n| workload | plain loop, s a round | fedkin | speed-up |\n|---|---|---|---|")
    for name in (name for name in arguments.names if name in TIMED):
        timed(name, arguments.device, arguments.precision)
    sys.exit(not all(agree.values()))


if __name__ == "__main__":
    main()
