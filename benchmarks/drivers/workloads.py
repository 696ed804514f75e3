"""The work that every peer does: FedAvg on equal shards of Fashion-MNIST, one epoch of plain SGD a round, in float32.

Nothing here imports fedkin, since the peers have an environment of their own.
"""

import functools
import gzip
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

FOLDER = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
TRAINING_ROWS = 60_000


class Workload(NamedTuple):
    model: str
    clients: int
    per_round: int
    batch: int
    lr: float
    rounds: int


WORKLOADS = {
    "device-mlp": Workload("mlp", 1000, 100, 10, 0.05, 20),
    "device-lenet": Workload("lenet", 1000, 100, 10, 0.1, 30),
    "silo-cnn": Workload("cnn", 20, 20, 10, 0.005, 3),
}
# The channels between convolutions, and the widths between dense layers.
SIZES = {
    "mlp": ((), (784, 200, 200, 10)),
    "lenet": ((1, 6, 16), (256, 120, 84, 10)),
    "cnn": ((1, 32, 64), (1024, 512, 10)),
}


def network(name: str) -> nn.Module:
    """fedkin's model of that name."""
    channels, widths = SIZES[name]
    model = nn.Sequential()
    for pair in itertools.pairwise(channels):
        model.extend([nn.Conv2d(*pair, 5), nn.ReLU(), nn.MaxPool2d(2)])
    model.append(nn.Flatten())
    for pair in itertools.pairwise(widths[:-1]):
        model.extend([nn.Linear(*pair), nn.ReLU()])
    return model.append(nn.Linear(*widths[-2:]))


def _idx(name: str, axes: int) -> Tensor:
    with gzip.open(FOLDER / f"{name}-idx{axes}-ubyte.gz") as file:
        return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8, offset=4 + 4 * axes)


@functools.cache
def rows(part: str, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """All in memory and scaled, so that no peer pays for a DataLoader."""
    pixels, labels = _idx(f"{part}-images", 3), _idx(f"{part}-labels", 1)
    return pixels.to(device).view(-1, 1, 28, 28) / 127.5 - 1, labels.to(device).long()


def rows_of(work: Workload, client: int, device: str = "cpu") -> tuple[Tensor, Tensor]:
    size, (x, y) = TRAINING_ROWS // work.clients, rows("train", device)
    return x.narrow(0, client * size, size), y.narrow(0, client * size, size)


def epoch(model: nn.Module, work: Workload, x: Tensor, y: Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), work.lr)
    for batch in torch.randperm(len(y), device=y.device).split(work.batch):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()


def fedavg(model: nn.Module, work: Workload, train: Callable[[int], object]) -> "Laps":
    """The plain loop, in which `train(client)` trains `model`. It is left with the last mean."""
    laps, shared = Laps(), {key: value.clone() for key, value in model.state_dict().items()}
    for _ in range(work.rounds):
        mean = {key: torch.zeros_like(value, dtype=torch.float32) for key, value in shared.items()}
        for client in torch.randperm(work.clients)[: work.per_round].tolist():
            model.load_state_dict(shared)
            train(client)
            for key, value in model.state_dict().items():
                mean[key].add_(value, alpha=1 / work.per_round)  # the shards are equal
        next(iter((shared := mean).values())).cpu()  # waits for a GPU
        laps.mark()
    model.load_state_dict(shared)
    return laps


class Laps:
    """The end of each round. The first round is left out, as fedkin's is."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def mark(self, *_: object) -> None:
        self.ends.append(time.perf_counter())

    def seconds(self, rounds: int) -> float:
        return statistics.median(after - before for before, after in itertools.pairwise(self.ends[-rounds:]))

    def report(self, work: Workload, model: nn.Module) -> None:
        """One line of JSON. The accuracy shows that the work was done."""
        x, y = rows("t10k")
        with torch.no_grad():
            guesses = torch.cat([model.cpu()(part).argmax(1) for part in x.split(500)])
        print(json.dumps({"s_per_round": self.seconds(work.rounds), "accuracy": (guesses == y).sum().item() / len(y)}))
